import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sevjax.errors import InputError
from sevjax.tables.io import find_column, parse_numeric_columns, read_table, write_table

CLEAN_CSV = "id,Mass,Lung Opacity\n007,0.25,1\n1.10,0.5,\n"


def write_and_read(tmp_path, content, name="table.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ", "),
        CLEAN_CSV.replace("\n", ",,\n"),
        CLEAN_CSV.rstrip(",\n"),
        CLEAN_CSV.replace("0.25,1", "０．２５,１"),
        "id;Mass;Lung Opacity\n007;0,25;1,0\n1.10;0,5;\n",
        "sep=;\nid;Mass;Lung Opacity\n007;25 %;TRUE\n1.10;50%;NA\n",
        "Our results\nExported,today\n\n" + CLEAN_CSV + "\n,,\n",
        "Our results,,\n,,\n" + CLEAN_CSV,
        "id,Mass,Lung Opacity,\n007,0.25,1\n\nid,Mass,Lung Opacity\n1.10,0.5,\n",
        '"id","Mass","Lung Opacity"\n"007","0,25","1"\n"1.10","0,5",""\n',
    ],
)
def test_csv_dialects_parse_identically(tmp_path, content):
    frame = write_and_read(tmp_path, content)
    assert list(frame) == ["id", "Mass", "Lung Opacity"]
    assert list(frame["id"]) == ["007", "1.10"]
    values = parse_numeric_columns(frame, ["Mass", find_column(frame, "absent", "LUNG_OPACITY")])
    np.testing.assert_array_equal(values, [[0.25, 1], [0.5, np.nan]])


def test_bar_separated_findings_stay_in_one_column(tmp_path):
    frame = write_and_read(tmp_path, "id,findings\na,A|B|C|D\nb,A|B|C|D\nc,A|B|C|D\n")
    assert list(frame["findings"]) == ["A|B|C|D"] * 3


def test_row_may_exceed_csv_field_size_limit(tmp_path):
    names = [f"{index:0200}" for index in range(700)]
    assert list(write_and_read(tmp_path, ",".join(names) + "\n" + "1," * 699 + "1\n")) == names


@pytest.mark.parametrize("row", ["x,0.5,0.25,0.1,0.3", "x1,1,0,2,3"])
def test_header_with_unnamed_columns_is_not_skipped_as_title(tmp_path, row):
    frame = write_and_read(tmp_path, f"Results\nid,,Mass,,\n{row}\n{row.replace('1', '7')}\n")
    assert (list(frame)[::2], len(frame)) == (["id", "Mass", "Unnamed: 4"], 2)


def test_workbook_requires_exactly_one_visible_sheet(tmp_path):
    book = openpyxl.Workbook()
    for row in ["Results"], [], ["id", "Mass"], ["007", 0.25], [12, True]:
        book.active.append(row)
    book.create_sheet("Notes").append(["read me"])
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="'Sheet' and 'Notes'"):
        read_table(tmp_path / "t.xlsx")
    book["Notes"].sheet_state = "hidden"
    book.save(tmp_path / "t.xlsx")
    frame = read_table(tmp_path / "t.xlsx")
    assert frame["id"].to_dict() == {4: "007", 5: "12"}
    assert parse_numeric_columns(frame, ["Mass"]).tolist() == [[0.25], [1]]
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        write_and_read(tmp_path, CLEAN_CSV, "t.xlsx")


def test_index_holds_line_numbers(tmp_path):
    frame = write_and_read(tmp_path, "Title\n\nid,a,b\nx,1,2\n\ny,1\nz,oops,2\n")
    assert list(frame.index) == [4, 6, 7]
    with pytest.raises(InputError, match=r"table.csv, line 7, column 'a': 'oops' is not a number"):
        parse_numeric_columns(frame, ["a"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN_CSV.encode("utf-16"), "UTF-8"),
        ("id,a\né,1\n".encode("cp1252"), "UTF-8"),
        ("id,a,a\nx,1,2\n", "2 columns named 'a'"),
        ("id,a\nx,1\ny,1\nz,1,2\nw,1\n", "line 4 has 3 values"),
        ('id,a\nx,1\ny,"1\nz,1\n', "line 3: a quote"),
        ('id,a\nx,1\n"y,1\nz,1\n', "line 3: a quote"),
    ],
)
def test_malformed_table_raises_input_error(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        write_and_read(tmp_path, content)


def test_ambiguous_thousands_separator_is_rejected(tmp_path):
    with pytest.raises(InputError, match="thousands"):
        parse_numeric_columns(write_and_read(tmp_path, "id;a\nx;1,234\ny;2\n"), ["a"])


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.csv.gz", "t.parquet", "t.xlsx"])
def test_table_round_trips_in_each_format(tmp_path, name):
    ids = ["=1+1.png", "'=x", "-1", "@a", "007", 'a,"b"', "NA", "two\nlines"]
    values = np.random.default_rng(0).normal(size=len(ids)).round(15)
    write_table(tmp_path / name, pd.DataFrame({"id": ids, "=sum": values}))
    frame = read_table(tmp_path / name)
    assert list(frame["id"]) == ids
    np.testing.assert_array_equal(parse_numeric_columns(frame, ["=sum"])[:, 0], values)


def test_write_table_escapes_formulas(tmp_path):
    write_table(tmp_path / "t.csv", pd.DataFrame({"=a": ["=1+1.png"], "b": [-1.5]}))
    assert (tmp_path / "t.csv").read_text() == "'=a,b\n'=1+1.png,-1.5\n"


DETERMINISTIC = settings(derandomize=True, deadline=None, database=None, max_examples=150)
SPECIAL_CHARACTERS = "ab1 ,;|\t\"'=+-@<>\\\né肺"
STRINGS = st.text(SPECIAL_CHARACTERS, max_size=6).map(str.strip)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@DETERMINISTIC
@given(
    st.lists(st.tuples(STRINGS.filter(bool), st.floats(allow_nan=False), STRINGS), min_size=1),
    STRINGS,
    st.sampled_from(["t.csv", "t.tsv", "t.csv.gz", "t.parquet"]),
)
@example([(";", 0.0, "")], ";", "t.csv")
@example([("1", 0.0, "")], "'=", "t.parquet")
@example([("a|||", 0.0, ""), ("b", 1.0, "c\nd|||\ne|||\nf|||")], "|||", "t.tsv")
def test_arbitrary_table_round_trips(directory, rows, label, name):
    written = pd.DataFrame(rows, columns=["id", f"{label}x", "note"])
    write_table(directory / name, written)
    frame = read_table(directory / name)
    assert list(frame) == list(written)
    assert frame[["id", "note"]].to_numpy().tolist() == written[["id", "note"]].to_numpy().tolist()
    np.testing.assert_array_equal(
        parse_numeric_columns(frame, [f"{label}x"]), written[[f"{label}x"]]
    )


@DETERMINISTIC
@given(
    st.lists(st.lists(st.floats(0, 1), min_size=2, max_size=2), min_size=2, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(".,"),
    st.sampled_from([[], [["Results"]], [["Results", "", ""], []]]),
    st.integers(0, 8),
)
def test_arbitrary_csv_dialect_parses_to_same_values(
    directory, values, separator, line_ending, quoting, decimal_separator, title, blank_row_index
):
    strings = [[str(value).replace(".", decimal_separator) for value in row] for row in values]
    rows = [[f"0{index}", *row] for index, row in enumerate(strings)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_ending, quoting=quoting)
    writer.writerows(
        [*title, ["id", "a", "b"], *rows[:blank_row_index], [], *rows[blank_row_index:]]
    )
    frame = write_and_read(directory, text.getvalue())
    assert list(frame["id"]) == [row[0] for row in rows]
    np.testing.assert_array_equal(parse_numeric_columns(frame, ["a", "b"]), values)


@settings(DETERMINISTIC, max_examples=400)
@given(st.text(SPECIAL_CHARACTERS + "\r\0\n,,", max_size=40) | st.binary(max_size=20))
def test_arbitrary_content_parses_or_raises_error_with_path(directory, content):
    try:
        frame = write_and_read(directory, content)
        assert parse_numeric_columns(frame, list(frame)).shape == frame.shape
    except InputError as error:
        assert str(error).startswith(str(directory / "table.csv"))
