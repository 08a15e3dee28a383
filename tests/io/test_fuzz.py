import subprocess
import sys

import pytest

from helpers import ROOT


@pytest.mark.skipif(
    sys.platform != "linux", reason="the caps on memory and time use Linux's interfaces"
)
def test_damaged_files_are_read_or_refused_within_caps():
    run = subprocess.run(
        [sys.executable, ROOT / "tests" / "io" / "fuzz.py", "0", "150"],
        capture_output=True,
        text=True,
    )
    assert (run.returncode, run.stderr, run.stdout.splitlines()[:-1]) == (0, "", [])
    assert min(map(int, run.stdout.split())) > 100
