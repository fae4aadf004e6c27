import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oodbench.data.tables.reading import read_table, to_numbers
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
