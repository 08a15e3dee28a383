"""Bytes to text, and the decimal mark."""

import subprocess
import sys

import numpy as np
import pytest

from helpers import SAMPLES
from regcli import InputError, read_cloud
from regcli.io import text

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
WESTERN = ["Höhe", "intensité", "Temp °C", "é", "año", "µm", "høyde", "Größe"]
RUSSIAN = ["Высота", "интенсивность", "Класс", "Номер точки", "Съёмка"]


def read_csv(folder, name, encoding, rows, last_cell="4"):
    lines = [f"x,y,z,{name}", *["1.25,-2.5,3.75,4"] * (rows - 1), f"1.25,-2.5,3.75,{last_cell}"]
    (folder / "cloud.csv").write_bytes("\r\n".join(lines).encode(encoding))
    cloud = read_cloud(folder / "cloud.csv")
    assert cloud.points.tolist() == [[1.25, -2.5, 3.75]] * rows
    return cloud


@pytest.mark.parametrize("rows", [3, 5000])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "cp1252") for name in WESTERN),
        *((name, "cp1251") for name in RUSSIAN),
        *((name, encoding) for name in ("Höhe", "Высота", "高度") for encoding in UNICODE),
    ],
)
def test_column_names_come_out_right(tmp_path, name, encoding, rows):
    assert list(read_csv(tmp_path, name, encoding, rows).fields) == [name]


def test_a_short_name_in_a_short_utf8_file():
    content = "x,y,z,Код\r\n4.2,4.1,6.1,7.6\r\n"
    assert text.decode(content.encode()) == content


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_far_down_the_file(tmp_path, encoding):
    assert read_csv(tmp_path, "label", encoding, 5000, "Café").fields["label"][-1] == "Café"


@pytest.mark.parametrize(("name", "encoding"), [("測量", "shift_jis"), ("über", "cp850")])
def test_another_encoding_costs_no_points(tmp_path, name, encoding):
    assert len(read_csv(tmp_path, name, encoding, 3).fields) == 1


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("content", [".5\n.5\n", "1.\r\n1.\r\n0.\r\n", "1.5\t2.5\t3.5\n" * 900])
def test_text_that_is_mostly_punctuation(content, encoding):
    assert text.decode(text.utf16_to_utf8(content.encode(encoding))) == content


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", "<u2"])
def test_binary_data_is_not_taken_for_text(dtype):
    data = np.arange(300).astype(dtype).tobytes()
    assert text.utf16_to_utf8(data) is data
    with pytest.raises(InputError, match="neither text"):
        text.decode(data)


def test_a_binary_cloud_does_not_import_the_detector():
    code = (
        "import sys, regcli; regcli.read_cloud(sys.argv[1]); "
        "assert 'charset_normalizer' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, SAMPLES / "src.ply"], check=True)


@pytest.mark.parametrize(
    ("words", "mark"),
    [
        ("0,5 2", ","),
        ("1.234,5", ","),
        ("1,234 0,25", ","),
        ("0.5 1,234", "."),
        ("1,234.5", "."),
        ("1,234 20", None),
        ("1 2 a,b", None),
    ],
)
def test_decimal_mark(words, mark):
    assert text.decimal_mark(words.split()) == mark
