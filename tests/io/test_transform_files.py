"""The `Sim3` type, and transforms and weights in files."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import TRUTH
from regcli import InputError, Sim3, read_transform
from regcli.core.sim3 import rotation_about
from regcli.io import transforms
from regcli.io.values import read_values

VECTORS = st.tuples(*[st.floats(-4, 4)] * 3).map(np.array)
SIM3S = st.builds(Sim3, st.floats(1e-3, 1e3), VECTORS.map(rotation_about), VECTORS)
MATRIX = transforms.encode(TRUTH, "matrix").decode()


@given(SIM3S, SIM3S)
def test_composition_and_inverse_are_those_of_the_matrices(a, b):
    np.testing.assert_allclose((a @ b).matrix, a.matrix @ b.matrix, atol=1e-8)
    np.testing.assert_allclose((a.inverse() @ a).matrix, np.eye(4), atol=1e-10)


@given(SIM3S, st.sampled_from(transforms.FORMATS))
def test_every_form_reads_back(tmp_path_factory, transform, format):
    file = tmp_path_factory.getbasetemp() / "transform"
    file.write_bytes(transforms.encode(transform, format))
    np.testing.assert_allclose(
        read_transform(file).matrix, transform.matrix, atol=1e-14 * max(transform.scale, 1)
    )


def test_quaternion_conventions():
    quarter = Sim3(2.0, np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]), np.array([1.0, 2, 3]))
    np.testing.assert_allclose(
        np.array(transforms.encode(quarter, "colmap").split(), float),
        [2, 0.5**0.5, 0, 0, 0.5**0.5, 1, 2, 3],
    )
    assert transforms.as_dict(quarter)["qz"] == pytest.approx(0.5**0.5)
    assert Sim3(rotation=np.diag([1.0, -1, -1])).degrees == 180


@pytest.mark.parametrize(
    "content",
    [
        MATRIX.replace(" ", ",").encode("utf-8-sig"),
        MATRIX.replace(" ", ";").replace(".", ",").encode(),
        MATRIX.replace("\n", "\r\n").encode("utf-16"),
        f"Scan 4 onto 3\n# by hand\n\n{MATRIX}".encode(),
        "".join(MATRIX.splitlines(True)[:3]).encode(),
        str(TRUTH.matrix).encode(),
        gzip.compress(MATRIX.encode(), mtime=0),
        json.dumps(TRUTH.matrix.tolist()).encode(),
        json.dumps({key: transforms.as_dict(TRUTH)[key] for key in transforms.POSE_KEYS}).encode(),
    ],
)
def test_transforms_as_people_save_them(tmp_path, content):
    (tmp_path / "t").write_bytes(content)
    np.testing.assert_allclose(read_transform(tmp_path / "t").matrix, TRUTH.matrix, atol=1e-7)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (str(TRUTH.matrix.T), "transposed"),
        (str(np.diag([1, 2, 1, 1])), "stretches"),
        (str(np.diag([1, -1, 1, 1])), "reflection"),
        (MATRIX.replace("0 0 0 1", "0 0 1"), "15 numbers"),
        (MATRIX.replace("0 0 0 1", "0 0 O 1"), "line 4: 'O'"),
        (
            '{"status": "failed", "matrix": null, "reason": "mirrored"}',
            "refused alignment.*mirrored",
        ),
        ('{"x": 1}', "needs a 4x4"),
        ('{"matrix": ', "damaged"),
    ],
)
def test_bad_transforms_are_named(tmp_path, content, words):
    (tmp_path / "t").write_text(content)
    with pytest.raises(InputError, match=words):
        read_transform(tmp_path / "t")


@pytest.mark.parametrize(
    "content",
    ["0.5\n2\n1e-3\n", "weight\r\n0,5\r\n2\r\n0,001", "0.5, 2, 0.001", '"0.5"\n"2"\n".001"\n\n'],
)
def test_weights_as_people_save_them(tmp_path, content):
    (tmp_path / "w").write_text(content)
    assert read_values(tmp_path / "w").ravel().tolist() == [0.5, 2, 0.001]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("1,500\n20\n", "decimals or thousands"),
        ("1 2\n3 4\n", "one number"),
        ("1\nN/A\n", "line 2"),
    ],
)
def test_doubtful_weights_are_refused(tmp_path, content, words):
    (tmp_path / "w").write_text(content)
    with pytest.raises(InputError, match=words):
        read_values(tmp_path / "w")


@pytest.mark.parametrize("row", ["1,0,0,(12.5)", "1;0;0;(12,5)", "1 0 0 (12)"])
def test_a_negative_in_brackets_does_not_lose_its_sign(tmp_path, row):
    (tmp_path / "t.csv").write_text(
        "Fit (2024)\n" + row + "\n0 1 0 0\n0 0 1 0\n".replace(" ", row[1])
    )
    with pytest.raises(InputError, match=r"line 2: \(12.*\) may be a spreadsheet's negative"):
        read_transform(tmp_path / "t.csv")


@pytest.mark.parametrize(
    "printed",
    [
        repr(TRUTH.matrix),
        repr(TRUTH.matrix.astype("f4")),
        repr(TRUTH.matrix).replace("array", "tensor")[:-1]
        + ", device='cuda:0',\n dtype=torch.float64)",
    ],
    ids=["float64", "float32", "torch"],
)
def test_a_matrix_as_python_prints_it(tmp_path, printed):
    (tmp_path / "t.txt").write_text(printed)
    np.testing.assert_allclose(read_transform(tmp_path / "t.txt").matrix, TRUTH.matrix, atol=1e-6)


def test_a_first_row_behind_other_text_is_missed_by_name(tmp_path):
    (tmp_path / "t.txt").write_text("[12:00:01] " + MATRIX)
    with pytest.raises(InputError, match="the last three rows of a 4x4"):
        read_transform(tmp_path / "t.txt")
