import csv
import io
import json
import math
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from reports.studies import build, cli, sound_trials, trial

import oodbench
from oodbench.plugin import registry
from oodbench.report.files import save_plot
from oodbench.report.formats import render
from oodbench.report.plots import Plot
from oodbench.report.tables import with_error
from oodbench.report.view import NothingToShowError, Options, View
from oodbench.util.errors import UserError

PLOTS = ["probit", "scatter", "bins", "box", "budget", "curves", "histograms", "early-stopping"]
ODD = ["_a$^$<b>50%", "=1+1</script>"]


@pytest.fixture(scope="module")
def odd_study(tmp_path_factory):
    return build(tmp_path_factory.mktemp("odd"), sound_trials(ODD, dataset=r"<i>$\x$"))


@given(st.text("a_*`<>&|\\[]$%#~=;", min_size=1, max_size=12))
def test_a_markdown_reader_gets_back_any_name(name):
    text = render(pd.DataFrame({"name": [name]}), "markdown")
    html = MarkdownIt().enable(["table", "strikethrough"]).render(text)

    assert ElementTree.fromstring(html).find("tbody/tr/td").text == name


def test_latex_escapes_what_it_would_run():
    text = render(pd.DataFrame({"a_b": [r"50% of $x & <\y>"]}), "latex")

    assert r"a\_b" in text
    assert r"50\% of \$x \& \textless{}\textbackslash{}y\textgreater{}" in text


def test_csv_disarms_formulas_and_leaves_signed_numbers_alone():
    names = ["=1+1", "@SUM(A1)", "-2+cmd", "-90%", "+80%", -0.5, 'a,"b"\nc']
    rows = list(csv.reader(io.StringIO(render(pd.DataFrame({"name": names}), "csv"))))

    assert rows[1:] == [
        ["'=1+1"],
        ["'@SUM(A1)"],
        ["'-2+cmd"],
        ["-90%"],
        ["+80%"],
        ["-0.5"],
        [names[-1]],
    ]


def test_json_keeps_every_digit_and_has_no_nan():
    frame = pd.DataFrame({"x": [1 / 3, np.nan, np.inf], "n": pd.array([1, None, 2**60 + 1])})

    assert json.loads(render(frame, "json")) == [
        {"x": 1 / 3, "n": 1},
        {"x": None, "n": None},
        {"x": None, "n": 2**60 + 1},
    ]


@pytest.mark.parametrize("name", PLOTS)
def test_every_plot_keeps_names_as_text_and_saves_its_data(odd_study, tmp_path, name):
    cli("report", "--study", odd_study, "--plot", name, "--out", tmp_path / "plot.svg")
    text = " ".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())

    assert all(label in text for label in [*ODD, r"<i>$\x$"])
    assert "Selection: id" in text or "no selection" in text
    assert set(pd.read_csv(tmp_path / "plot.csv").optimizer) == {ODD[0], f"'{ODD[1]}"}


def test_an_optimizer_keeps_its_colour_under_a_filter(odd_study):
    def colours(**options):
        legend = oodbench.load(odd_study).figure("scatter", **options).legends[0]
        return {
            t.get_text(): h.get_color()
            for t, h in zip(legend.texts, legend.legend_handles, strict=True)
        }

    assert colours(optimizer=ODD[1])[ODD[1]] == colours()[ODD[1]] != colours()[ODD[0]]


def test_a_plots_data_never_replaces_a_file_of_the_users(odd_study, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    for _ in range(2):
        cli("report", "--study", odd_study, "--plot", "scatter", "--out", tmp_path / "results.pdf")

    assert (tmp_path / "results.csv").read_text() == "mine"
    assert (tmp_path / "results.pdf").read_bytes().startswith(b"%PDF")
    assert len(list(tmp_path.iterdir())) == 3


def test_a_tables_format_follows_its_file_name(odd_study, tmp_path):
    cli("report", "--study", odd_study, "--out", tmp_path / "best.tex")

    assert r"\begin{tabular}" in (tmp_path / "best.tex").read_text()


AWKWARD = {
    "nothing finished": ([trial(0.5, 0.5, status="running")], {}),
    "one checkpoint": ([trial(1, 0)], {}),
    "no validation": ([trial([None] * 2, [0.2, 0.3], optimizer=o) for o in ("sgd", "adam")], {}),
    "constant": (
        [trial([0.5] * 2, [0.5] * 2, seed=s, optimizer=o) for s in range(11) for o in ODD],
        {},
    ),
    "regression": (sound_trials(seeds=1), {"higher_is_better": False, "classes": None}),
    "partial": ([*sound_trials(["adam"], 1), trial(0, 0, optimizer="sgd", status="failed")], {}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", AWKWARD)
def test_an_awkward_study_gives_each_report_or_the_reason_why_not(tmp_path, case):
    trials, fields = AWKWARD[case]
    study = oodbench.load(build(tmp_path, trials, **fields))

    assert cli("report", "--study", tmp_path).exit_code == 0
    page = (tmp_path / "report/report.html").read_text()
    assert not re.search(r"[>:]nan\b", page.partition("<script>")[0])
    for name in registry.names("table"):
        try:
            assert len(study.table(name, select=None if case != "partial" else "oracle"))
        except NothingToShowError:
            assert name not in ("ranking", "best", "soundness")


def test_sql_reads_but_neither_writes_nor_leaves_the_study(odd_study, tmp_path):
    result = cli(
        "sql",
        "SELECT count(*) AS n, [1, NULL] AS l FROM trials",
        "--study",
        odd_study,
        "--format",
        "json",
    )
    assert json.loads(result.stdout) == [{"n": 72, "l": [1, None]}]

    for query in ("DELETE FROM trials", f"COPY trials TO '{tmp_path}/x.csv'", "FROM trails", ""):
        with pytest.raises(UserError, match="query"):
            cli("sql", query, "--study", odd_study)


def test_reporting_never_imports_torch_and_the_package_alone_not_pandas(odd_study):
    script = f"""
import sys, oodbench
assert "pandas" not in sys.modules
from oodbench.cli import app
import oodbench.report.page, oodbench.export.trial, oodbench.importers.table
app(["report", "soundness", "--study", {str(odd_study)!r}], standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (9.927, 6.96, "9.93 ± 6.96"),
        (10.532, 0.412, "10.53 ± 0.41"),
        (-0.0001, 0.35, "0.000 ± 0.350"),
        (15432.1, 1234.0, "15432 ± 1234"),
        (1.234e8, 4.5e7, "1.23e+08 ± 0.45e+08"),
        (9.927, 1e-17, "9.92700 ± 0.00000"),
        (9.9, math.nan, "9.900"),
    ],
)
def test_an_error_is_written_to_the_same_place_as_its_score(value, error, text):
    assert with_error(value, error, "") == text


def test_a_plot_with_columns_of_its_own_replaces_its_earlier_data(tmp_path):
    view = View.load(build(tmp_path / "study", [trial(0.9, 0.5)]), Options())
    for x in (1, 2):
        plot = Plot("Mine", pd.DataFrame({"x": [x]}), [], lambda _: Figure((1, 1)))
        save_plot(view, plot, tmp_path / "mine.png")

    assert [path.read_text() for path in tmp_path.glob("*.csv")] == ["x,select\n2,id\n"]
