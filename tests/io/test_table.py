"""Delimited text, as programs and spreadsheets save it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regcli.core.errors import InputError
from regcli.io.table import Table

PLAIN = "x,y,z\n1.5,-2,3\n4,5.25,6000\n"
ROWS = [[1.5, -2, 3], [4, 5.25, 6000]]

FORMS = {
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", " | "),
    "aligned": "   x     y     z\n 1.5    -2     3\n   4  5.25  6000",
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": PLAIN.replace(",", " ").replace(".", ","),
    "quoted decimal commas": 'x,y,z\n"1,5",-2,3\n4,"5,25",6000\n',
    "thousands": 'x,y,z\n1.5,-2,3\n4,5.25,"6,000"\n',
    "thousands by points": "x;y;z\n1,5;-2;3\n4;5,25;6.000\n",
    "case and units": PLAIN.replace("x,y,z", " X (m), Y [m] ,Z"),
    "titles": "Survey of 2024,,\nExported,3\n\n" + PLAIN,
    "blank lines": "\n" + PLAIN.replace("\n", "\n\n,,\n") + "\x1a",
    "comments": "# made by a scanner\n# " + PLAIN + "# the end\n",
    "cloudcompare": "//" + PLAIN,
    "trailing separators": "x,y,z\n1.5,-2,3,\n4,5.25,6000,\n",
    "text": 'x,note,y,z\n"1.5","a, ""b""\nc",\N{MINUS SIGN}2,3\n4,,5.25,6.0D+03\n',
    "index column": ",x,y,z\n0,1.5,-2,3\n1,4,5.25,6000\n",
}


def read(data, names="xyz", **options):
    table = Table(data.encode() if isinstance(data, str) else data, **options)
    return np.column_stack([table.column(name) for name in names]).tolist()


@pytest.mark.parametrize("usual", ["", "xyz"])
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_table(form, usual):
    assert read(FORMS[form], usual=usual) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings(encoding):
    assert read(PLAIN.replace("z", "z (\N{DEGREE SIGN})").encode(encoding)) == ROWS


def test_without_a_header_columns_are_numbered_and_titles_are_reported():
    table = Table(b"A scan\n2\n1.5 -2 3\n4 5.25 6000\n")
    assert table.named is False
    assert table.names == ["1", "2", "3"]
    assert table.column(0).tolist() == [1.5, 4]
    assert table.line(1) == 4
    assert table.titles == ["A scan", "2"]
    assert table.notes == [
        "line 1 is taken for a title: 'A scan'",
        "line 2 is taken for a title: '2'",
    ]


def test_missing_values_keep_their_rows():
    found = read("x,y,z\n#N/A,NA,\n1,TRUE,nan\n,no,3\n")
    np.testing.assert_array_equal(found, [[np.nan] * 3, [1, 1, np.nan], [np.nan, 0, 3]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "\n7,8\n", "line 5: there are 2 cells"),
        (PLAIN + "7,8,9,10\n", "line 4: there are 4 cells"),
        (PLAIN + "7,eight,9\n", "line 4, column y: 'eight' is not a number"),
        (PLAIN + "7,1_0,9\n", "line 4, column y"),
        (PLAIN + PLAIN, "line 4, column x"),
        (PLAIN + '7,"8,9\n1,2,3\n', "line 4: unexpected end"),
        (PLAIN.replace("z\n", "z\nlow,mid,high\n"), "line 2, column x"),
        ("n,x,y,z\n1,1,2,3\nTotal,1,2,3\n", "line 3 is a summary"),
        ("x;y;z\n1,234;2;3\n", "line 2, column x: the comma in '1,234' may mark"),
        ("x;y;z\n0,5;1,5;3\n1.5;2;3\n", "line 3, column x: '1.5' has a decimal point"),
        ("x,x,y,z\n1,2,3,4\n", "columns 1 and 2 are both named 'x'"),
        ("x,y\n1,2\n", "there is no column 'z'"),
        ("x,y,z\n", "no rows"),
        ("\n\n", "no rows"),
        ("\0\0\0\1", "binary data"),
    ],
)
def test_errors_name_the_line(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_damaged_first_row_is_not_a_title():
    with pytest.raises(InputError, match="line 1, column 2"):
        read("1,?!,?!\n1,2,3\n4,5,6\n", "123")


def test_the_decimal_mark_can_be_given():
    assert [read("x;y\n1,234;2\n", "x", decimal=mark) for mark in ",."] == [[[1.234]], [[1234]]]


@given(
    st.lists(st.lists(st.floats(allow_nan=False), min_size=3, max_size=3), min_size=1, max_size=5),
    st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,", "|."]),
)
def test_numbers_come_back_exactly(rows, marks):
    lines = [marks[0].join(f"{value:.17e}".replace(".", marks[1]) for value in row) for row in rows]
    assert read("\n".join([marks[0].join("xyz"), *lines])) == rows


@given(st.text('xy12.,;"\n \t#-\0', max_size=30))
def test_any_text_is_read_or_refused(text):
    try:
        table = Table(text.encode())
        lengths = {len(table.column(index)) for index in range(len(table.names))}
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert lengths == {len(table)}
