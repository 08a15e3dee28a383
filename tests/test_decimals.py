import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regcli.io import decimals


@given(
    st.integers(0, 999),
    st.integers(0, 12),
    st.integers(1, 5),
    st.sampled_from(" ,;\t"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_plain_rows_have_the_bits_that_float_gives(seed, places, width, separator, newline):
    rng = np.random.default_rng(seed)
    values = rng.uniform(-1, 1, (50, width)) * 10.0 ** rng.integers(-2, min(8, 15 - places), (50, width))
    words = [[f"{value:.{rng.choice([0, places])}f}" for value in row] for row in values]
    found = decimals.parse(newline.join(map(separator.join, words)).encode(), width, separator)
    assert found.tobytes() == np.array([[float(word) for word in row] for row in words]).tobytes()


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from(["1", "25", ".", "-", " ", " ", "\n", ",", "0.5", "7 8\n"]), max_size=9),
    st.sampled_from(" ,"),
)
def test_whatever_it_accepts_it_reads_as_python_does(parts, separator):
    text = "".join(parts)
    if (found := decimals.parse(text.encode(), 2, separator)) is not None:
        rows = [line.split(separator.strip() or None) for line in text.splitlines()]
        assert found.tolist() == [[float(word) for word in row] for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "1 2 3\n4",
        "1\n2 3 4",
        "1e3 2",
        "1.2.3 4",
        "1-2 3",
        "- 1",
        ". 1",
        "123456789 1",
        "0.9999999999999999 1",
        "1 2\n\n",
    ],
)
def test_anything_else_is_left_to_the_general_parser(text):
    assert decimals.parse(text.encode(), 2) is None
