"""The fast parser of decimals, against Python's `float`."""

from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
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
    values = rng.uniform(-1, 1, (50, width)) * 10.0 ** rng.integers(
        -2, min(8, 15 - places), (50, width)
    )
    words = [[f"{value:.{rng.choice([0, places])}f}" for value in row] for row in values]
    found = decimals.parse(newline.join(map(separator.join, words)).encode(), width, separator)
    assert found.tobytes() == np.array([[float(word) for word in row] for row in words]).tobytes()


def as_python_reads(words):
    return np.array([float(word) for word in words]).tobytes()


@pytest.mark.parametrize("form", [".18e", ".17g", "+.6E", ".15f", ".25e"])
@pytest.mark.parametrize("extended", [False, True])
def test_exponents_and_long_numbers_have_those_bits_too(form, extended, monkeypatch):
    monkeypatch.setattr(decimals, "_X87", extended and decimals._X87)
    rng = np.random.default_rng(0)
    words = [
        f"{value:{form}}" for value in rng.normal(size=4000) * 10.0 ** rng.integers(-9, 3, 4000)
    ]
    assert decimals.table("\n".join(words).encode()).tobytes() == as_python_reads(words)


@pytest.mark.skipif(not decimals._X87, reason="needs 80-bit floats")
def test_numbers_almost_half_way_between_two_floats_are_rounded_once():
    rng = np.random.default_rng(0)
    values = rng.normal(size=3000) * 10.0 ** rng.integers(-8, 40, 3000)
    halves = [f"{(Decimal(value) + Decimal(np.nextafter(value, 0))) / 2:.18e}" for value in values]
    words = [word for half in halves for word in (half, "1", "2.5", "-0.0", "1e2")]
    assert decimals.parse("\n".join(words).encode(), 1).tobytes() == as_python_reads(words)


@pytest.mark.parametrize(
    "word",
    [
        "1e400",
        "-1e-400",
        "5e-324",
        "1e23",
        "0e99",
        "1e" + "9" * 30,
        "1e-" + "9" * 30,
        "." + "0" * 40 + "1e41",
        str(2**53 + 1),
        str(2**64 - 1),
        str(2**64 + 5),
        "1" + "0" * 30,
        "0.9999999999999999",
        "+.5",
        "5.E+0",
    ],
)
def test_extremes(word):
    assert decimals.parse(f"{word} 1".encode(), 2).tobytes() == as_python_reads([word, 1])


@pytest.mark.parametrize("separator", " ,\t")
def test_whatever_it_accepts_it_reads_as_python_does(separator):
    rng = np.random.default_rng(0)
    accepted = 0
    parts = [
        "1",
        "25",
        "7",
        "0.5",
        ".",
        "-",
        "+",
        "e",
        "e-1",
        " ",
        "\n",
        ",",
        separator,
        f"7{separator}8\n",
    ]
    for _ in range(4000):
        text = separator.join("".join(rng.choice(parts, rng.integers(1, 4))) for _ in range(2))
        found = decimals.parse(text.encode(), 2, separator)
        if found is not None:
            rows = [line.split(separator.strip(" ") or None) for line in text.splitlines()]
            assert found.tolist() == [[float(word) for word in row] for row in rows]
            accepted += 1
    assert accepted > 100


@pytest.mark.parametrize(
    "text",
    [
        "1 2 3\n4",
        "1\n2 3 4",
        "1 2\n\n",
        "1,5 2",
        "nan 1",
        "1.2.3 4",
        "1-2 3",
        "- 1",
        ". 1",
        ". .",
        "--1 2",
        "1e 2",
        "e1 2",
        "1e+ 2",
        "1e2.5 3",
        "1e2e3 4",
        "1e+-2 3",
    ],
)
def test_anything_else_is_left_to_the_general_parser(text):
    assert decimals.parse(text.encode(), 2) is None
