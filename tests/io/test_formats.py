"""The table of formats, and the code that reads it."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

from helpers import scene
from regcli import Cloud, InputError, read_cloud
from regcli.io import formats
from regcli.io.clouds import output_format, write_cloud
from regcli.io.detection import detect


def test_the_table_imports_no_numpy():
    code = "import sys, regcli.io.formats; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("format", formats.TABLE, ids=list(formats.BY_NAME))
def test_each_module_does_what_its_row_says(format):
    module = importlib.import_module(f"regcli.io.{format.module}")
    assert callable(module.read)
    assert hasattr(module, "write") == format.writable


@pytest.mark.parametrize("name", formats.WRITABLE)
def test_what_is_written_is_recognised_without_its_name(tmp_path, name):
    path = tmp_path / f"cloud.{name}"
    assert output_format(path) == output_format(f"{path}.gz".upper()) == name
    write_cloud(path, Cloud(scene(np.random.default_rng(0), 200), faces=np.array([[0, 1, 2]])))
    assert detect(path.read_bytes(), "-") == formats.BY_NAME[name].module


def test_an_unknown_file_is_told_what_can_be_read(tmp_path):
    (tmp_path / "unknown").write_bytes(bytes(range(101)))
    with pytest.raises(InputError) as caught:
        read_cloud(tmp_path / "unknown")
    assert all(format.title in str(caught.value) for format in formats.TABLE)
