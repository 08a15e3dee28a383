"""The reader of pickled chunks.

Each refused pickle is harmless: at worst it would make a folder in `tmp_path`.
"""

import datetime
import io
import os
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from regcli.core.errors import InputError
from regcli.io.pickles import read_record
from regcli.jobs.chunks.inputs import read_chunk


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def wrapped(stream):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "|O", "fortran_order": False, "shape": ()})
    return file.getvalue() + stream


def saved(value, protocol=4):
    box = np.empty((), object)
    box[()] = value
    return wrapped(pickle.dumps(box, protocol))


NUMBERS = st.one_of(arrays.floating_dtypes(), arrays.integer_dtypes(), arrays.boolean_dtypes())


@given(
    arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from([3, 4]),
    st.booleans(),
)
def test_arrays_come_back_as_saved(array, protocol, transposed):
    array = array.T if transposed else array
    plain = {
        "none": None,
        "list": [1, -70_000, 2**70, 0.5, "é", (True, False)],
        "scalar": np.float32(1.5),
    }
    record = read_record(saved({"a": array, "again": array, **plain}, protocol))
    for key in ("a", "again"):
        np.testing.assert_array_equal(record.pop(key), array, strict=True)
    assert record == plain


def test_numpy_1_names_are_read():
    data = saved({"a": np.arange(3)}, 3).replace(b"numpy._core", b"numpy.core")
    assert read_record(data)["a"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("place", ["alone", "value", "object array", "nested", "bytes", "appended"])
def test_no_code_runs(tmp_path, protocol, place):
    marker = tmp_path / "ran"
    call = Call(os.mkdir, str(marker))
    inner = pickle.dumps(call, protocol)
    data = {
        "alone": wrapped(inner),
        "value": saved({"depth": call}, protocol),
        "object array": saved({"depth": np.array([call, 1], object)}, protocol),
        "nested": saved({"depth": Call(pickle.loads, inner)}, protocol),
        "bytes": saved({"depth": inner}, protocol),
        "appended": saved({"depth": 1}) + inner,
    }[place]
    with pytest.raises(InputError, match="not allowed"):
        read_record(data)
    assert not marker.exists()
    pickle.loads(inner)  # the marker does show a call
    assert marker.exists()


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (np.array([1, None], object), "object array"),
        (np.array(None, object), "object array"),
        (np.array([{"a": 1}], object), "object array"),
        (np.zeros(2, [("a", "O")]), "type 'V8'"),
        (np.array(["text"]), "type 'U4'"),
        (np.zeros(2, complex), "type 'c16'"),
        (np.ma.zeros(2), "numpy.ma"),
        (datetime.date(2020, 1, 1), "datetime.date"),
        ({1, 2}, "EMPTY_SET"),
        (np.ndarray, "a class"),
        (Call(np.ndarray, (4,), "O", bytes(32)), "a call"),
        (Call(np.load, "other.npy"), "numpy.load"),
        ({(1, 2): 3}, "a key"),
    ],
)
def test_anything_else_is_refused_by_name(value, named):
    with pytest.raises(InputError, match=f"{named}.*not allowed"):
        read_record(saved({"extra": [value]}))


def test_no_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "harmless_module.py").write_text("name = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    for stream in (
        b"charmless_module\nname\n.",
        b"(iharmless_module\nname\n.",
        b"\x82\x01.",
        b"Pid\n.",
    ):
        with pytest.raises(InputError, match="not allowed"):
            read_record(wrapped(stream))
    assert "harmless_module" not in sys.modules


def test_an_npz_is_never_unpickled(tmp_path):
    call = Call(os.mkdir, str(tmp_path / "ran"))
    for depth, complaint in (
        (np.array([call], object), "holds a pickle"),
        (call, "no array 'depth'"),
    ):
        np.savez(tmp_path / "chunk_0.npz", depth=depth)
        with pytest.raises(InputError, match=complaint):
            read_chunk(str(tmp_path / "chunk_0.npz"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [3, 4])
def test_damage_is_an_input_error(protocol):
    whole = saved({"a": np.arange(6.0).reshape(2, 3), "b": [np.float32(1), None]}, protocol)
    for size in range(len(whole)):
        with pytest.raises(InputError):
            read_record(whole[:size])
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[rng.integers(len(wrapped(b"")), len(whole))] = rng.integers(256)
        try:
            assert isinstance(read_record(bytes(damaged)), dict)
        except InputError:
            refused += 1
    assert refused > 750
