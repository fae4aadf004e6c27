import csv
from unittest import mock

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oodbench.api.tables import Layout, read_table, to_days, to_numbers
from oodbench.data.tables import formats
from oodbench.util.errors import UserError

CLEAN = "name,score\nNA,0.5\nb,0.25\n"


def saved(folder, text, encoding="utf-8"):
    path = folder / "table.csv"
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace("\n", "\r\n"), "utf-8"),
        ("Name ; SCORE\nNA;0,5\nb;0,25", "utf-8"),
        ("sep=;\nname;score\nNA;50 %\nb;25,0%\n", "utf-8"),
        ("Results, by name\n\nname,score,\nNA,0.5,\n,,\n\n  \nb, 2.5e-1,\n", "utf-8"),
        ("name,score\nNA,0.5\nname,score\nb,0.25\n", "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, text, encoding):
    path = saved(tmp_path, text, encoding)
    frame = read_table(path, ["name", "score"])

    assert frame.name.tolist() == ["NA", "b"]
    assert to_numbers(frame.score, path).tolist() == [0.5, 0.25]


def test_a_row_may_be_longer_than_the_csv_modules_limit_on_a_cell(tmp_path):
    names = [f"{number:0700}" for number in range(200)]
    path = saved(tmp_path, ",".join([*names, "score"]) + "\n" + "1," * 200 + "0.5\n")

    assert to_numbers(read_table(path, ["score"]).score, path).tolist() == [0.5]


def test_parquet_keeps_its_types(tmp_path):
    path = tmp_path / "table.parquet"
    pd.DataFrame({"Score": [0.5, None]}).to_parquet(path)

    with pytest.raises(UserError, match='row 2, column "score"'):
        to_numbers(read_table(path, ["score"]).score, path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("name,score\n", "no rows"),
        ("name,scor\na,1\n", 'no column "score". Did you mean "scor"'),
        ("score,score\n1,2\n", 'two columns called "score"'),
        ("name,score\na,1\nb,2,3\n", "row 3: 3 cells"),
        ("Title\nname,score\n\na,1\nb,high\n", 'row 5, column "score": "high"'),
        ("name,score\na,inf\n", '"inf" is not a finite number'),
        ("name;score\na;1,234\nb;12\n", "either a decimal comma or a thousands separator"),
        ("name,score\na,50%\nb,40\n", 'row 3, column "score": "40" has no % sign'),
        ("name,score\ncafé,1\n", "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, text, cause):
    path = saved(tmp_path, text, "cp1252")

    with pytest.raises(UserError, match=cause):
        to_numbers(read_table(path, ["score"]).score, path)


@pytest.mark.parametrize(
    "cells", [["1,234.5", "2"], ["1.234,5", "2"], ["1 234,5", "2,0"], ["1234.5", "+2"]]
)
def test_the_whole_column_settles_what_a_comma_means(tmp_path, cells):
    np.testing.assert_array_equal(to_numbers(pd.Series(cells), tmp_path), [1234.5, 2])


@given(
    st.lists(st.text('a,;\t|"\n é=0', max_size=8), min_size=1, max_size=5), st.sampled_from(",;\t|")
)
def test_any_text_comes_back_as_it_was_written(tmp_path_factory, texts, separator):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("row", "text"), *enumerate(texts)])

    assert read_table(path, ["row", "text"]).text.tolist() == texts


@pytest.mark.parametrize("text", ["a;b\n59,5;1.510\n60;2.300\n", "a;b\n1;1.510\n2;750\n"])
def test_a_point_that_may_separate_thousands_is_refused(tmp_path, text):
    (path := tmp_path / "rows.csv").write_text(text)

    with pytest.raises(UserError, match=r'row 2, column "b".*"1\.510" has either'):
        to_numbers(read_table(path)["b"], path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1,1.510\n2,750\n", [1.51, 750]),
        ("a;b\n1;1.510\n2;7.500\n", [1.51, 7.5]),
        ("a;b\n1,5;1.510,5\n2;750\n", [1510.5, 750]),
    ],
)
def test_a_point_is_read_where_the_file_settles_it(tmp_path, text, expected):
    (path := tmp_path / "rows.csv").write_text(text)

    assert to_numbers(read_table(path)["b"], path).tolist() == expected


def test_stray_quotes_do_not_swallow_rows_of_a_tsv_file(tmp_path):
    (path := tmp_path / "rows.tsv").write_text('text\ty\n"Great\t1\nfine\t0\nit is 12"\t1\nok\t0\n')

    with pytest.raises(UserError, match=r"(?s)row 2.*takes in the rows that follow"):
        read_table(path)


def test_a_quote_that_is_never_closed_does_not_swallow_the_rest_of_a_csv_file(tmp_path):
    path = saved(tmp_path, 'y,text\n1,fine\n0,"bad\n1,good\n0,poor\n')

    with pytest.raises(UserError, match=r"(?s)row 3.*takes in the rows that follow"):
        read_table(path)


def test_a_csv_file_over_16_mib_is_read_whole_and_its_rows_keep_their_numbers(tmp_path):
    line = f"{'x' * 1000},{{}}\n"
    text = "".join(line.format(row) if row % 5000 else " \n" for row in range(3, 17_000))
    path = saved(tmp_path, f"A title\ntext,row\n{text}")
    frame = read_table(path, ["row"])

    assert path.stat().st_size > 2**24
    assert len(frame) == 16_997 - 3
    assert to_numbers(frame.row, path).tolist() == frame.index.tolist()


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path),
    "t.csv.gz": lambda frame, path: frame.to_csv(path, index=False, na_rep="NA"),
    "german.csv": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", float_format="%.2f"),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t", na_rep="?", encoding="utf-16"),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, **ISO),
    "t.json": lambda frame, path: frame.to_json(path, orient="records", indent=1, **ISO),
    "t.xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1),
}
ISO = {"date_format": "iso"}


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=8)
@given(
    st.lists(
        st.tuples(
            st.none() | st.integers(-(10**6), 10**6).map(lambda n: n / 4),
            st.integers(0, 30_000),
            st.text('a,"é 0', max_size=6).map(lambda text: f"<{text}>"),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_every_format_gives_the_same_numbers_dates_and_texts(tmp_path_factory, name, rows):
    frame = pd.DataFrame(rows, columns=["amount", "day", "text"]).astype({"amount": float})
    path = tmp_path_factory.mktemp("table") / name
    WRITERS[name](frame.assign(day=pd.to_datetime(frame.day, unit="D")), path)
    read = read_table(path, list(frame))

    np.testing.assert_array_equal(to_numbers(read.amount, path, allow_missing=True), frame.amount)
    assert to_days(read.day, path).tolist() == frame.day.tolist()
    assert read.text.tolist() == frame.text.tolist()


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path, name):
    path, rng = tmp_path / name, np.random.default_rng(0)
    WRITERS[name](pd.DataFrame({"a": np.arange(40) / 4, "b": ["x", "y"] * 20}), path)
    whole, refused = path.read_bytes(), 0
    for start in rng.integers(len(whole), size=10):
        for damaged in (whole[:start], whole[:start] + rng.bytes(9) + whole[start + 9 :]):
            path.write_bytes(damaged)
            try:
                assert len(to_numbers(read_table(path, ["a", "b"]).a, path)) <= 40
            except UserError as error:
                refused += name in str(error)
    assert refused >= 5


def test_the_sheet_that_has_the_columns_is_read_and_two_such_are_not_chosen_between(tmp_path):
    path = tmp_path / "t.xlsx"
    write_workbook(path, notes=[["Read me"]], a=[["Title"], ["x", "y"], [1, 2.5]], b=[["x"], [7]])

    assert read_table(path, ["x", "y"]).to_dict("index") == {3: {"x": "1", "y": "2.5"}}
    assert read_table(path, ["x"], Layout(sheet="b")).x.tolist() == ["7"]
    with pytest.raises(UserError, match='sheets "a" and "b" both'):
        read_table(path, ["x"])


def test_a_file_without_a_header_keeps_its_first_row(tmp_path):
    frame = read_table(
        saved(tmp_path, "1,5;é\n2,5;b\n", "cp1252"), [], Layout("xy", None, "cp1252")
    )

    assert frame.to_dict("index") == {1: {"x": "1,5", "y": "é"}, 2: {"x": "2,5", "y": "b"}}


def test_a_name_may_repeat_among_columns_that_are_not_asked_for(tmp_path):
    frame = read_table(saved(tmp_path, "note,x,note\na,1,b\n"), ["x"])

    assert list(frame) == ["note (column 1)", "x", "note (column 3)"]


@pytest.mark.parametrize(
    ("cells", "day_first"),
    [
        (["1970-02-01", "1970-01-14T12:00:00Z"], None),
        (["01/02/1970", "14/01/1970 12:00"], None),
        (["2/1/1970", "1/14/1970 12:00 PM"], True),
        (["1-Feb-1970", "Jan 14, 1970 12:00"], None),
        (["1970/02/01", "1970-01-14 13:00+01:00"], None),
    ],
)
def test_dates_are_days_since_1970_however_they_are_written(tmp_path, cells, day_first):
    days = to_days(pd.Series([*cells, "NA"]), tmp_path, day_first)

    np.testing.assert_array_equal(days, [31, 13.5, np.nan])


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/02/2024"], "day or its month first"),
        (["13/02/2024", "02/13/2024"], "another order"),
        (["2024-01-01", "2024-02-30"], 'row 1.*"2024-02-30" is not a date'),
        (["2024-01-01", "2024-13-01"], "is not a date"),
    ],
)
def test_a_doubtful_date_is_refused(tmp_path, cells, cause):
    with pytest.raises(UserError, match=cause):
        to_days(pd.Series(cells), tmp_path)


def test_a_cell_merged_down_a_workbook_holds_for_each_of_its_rows(tmp_path):
    frame = pd.DataFrame({"site": ["a", "a", "b"], "visit": [1, 2, 1], "x": [4, 5, 6]})
    frame.set_index(["site", "visit"]).to_excel(tmp_path / "t.xlsx", merge_cells=True)

    assert read_table(tmp_path / "t.xlsx", ["site"]).site.tolist() == ["a", "a", "b"]


@given(st.lists(st.text('a,"\n\r', max_size=9), min_size=1, max_size=12), st.integers(1, 30))
def test_where_a_file_is_cut_into_chunks_changes_nothing(tmp_path_factory, texts, size):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    with path.open("w", newline="") as file:
        file.write('row,text\n2,12" wide\n')
        csv.writer(file).writerows(enumerate(texts, start=3))
    with mock.patch.object(formats, "_CHUNK_CHARACTERS", size):
        frame = read_table(path, ["row", "text"])

    assert frame.text.tolist() == ['12" wide', *texts]
    assert frame.row.astype(int).tolist() == frame.index.tolist()


def test_an_accountants_negatives_are_read_and_the_row_of_totals_is_not(tmp_path):
    path = saved(tmp_path, 'name,sum\na,"($1,200.50)"\nb,3-\nc,$4\nTotal,"($1,199.50)"\n')

    assert to_numbers(read_table(path)["sum"], path).tolist() == [-1200.5, -3, 4]
