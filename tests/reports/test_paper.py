"""Tables as a paper takes them."""

import shutil
import subprocess

import pandas as pd
import pytest
from reports.studies import build, cli, rows_of, trial

from oodbench.report.formats import render

needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
SCORES = {"erm": {"art": 0.6, "photo": 0.9}, "ρ_中 & co": {"art": 0.8, "photo": 0.84}}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    trials = [
        trial(val, score + seed / 100, algorithm=name, test_domain=domain, seed=seed)
        for name, by_domain in SCORES.items()
        for domain, score in by_domain.items()
        for seed in (-1, 0, 1)
        for val in (0.7, 0.8)
    ]
    return build(tmp_path_factory.mktemp("paper"), trials, size=100_000)


def latex_of(study, table):
    return cli("report", "--study", study, "--table", table, "--format", "latex").stdout


def compiled(folder, body, packages=""):
    text = (
        rf"\documentclass{{article}}{packages}\begin{{document}}" + f"\n{body}\n\\end{{document}}"
    )
    (folder / "paper.tex").write_text(text)
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout.decode(
        "latin-1"
    )


def test_each_domain_has_a_column_and_so_has_their_mean(study):
    rows = rows_of(study, "--table", "domains")

    ours = {row["column"]: row["ood_score"] for row in rows if row["first"] == "erm"}
    assert ours == pytest.approx({"art": 0.6, "photo": 0.9, "Mean": 0.75})


@pytest.mark.parametrize("table", ["ranking", "domains", "domainbed"])
def test_latex_has_methods_as_rows_the_best_in_bold_and_the_protocol_in_its_caption(study, table):
    text = latex_of(study, table)

    [erm] = (line.split(" & ") for line in text.splitlines() if line.startswith("erm &"))
    assert ["textbf" in cell for cell in erm[1:4]] == [False, True, False]
    assert text.count("textbf") == 3
    [caption] = (line for line in text.splitlines() if line.startswith(r"\caption"))
    assert "Selection: id" in caption
    assert "3 seeds, each a search of 2 trials" in caption


@needs_latex
def test_tables_compile_unedited_with_no_package(study, tmp_path):
    tables = ("ranking", "best", "compare", "domainbed", "soundness")

    assert "Output written" in compiled(tmp_path, "\n".join(latex_of(study, t) for t in tables))


@needs_latex
def test_a_wide_and_long_table_fits_the_page(tmp_path):
    frame = pd.DataFrame({f"a wide column {i}": [-1.5] * 70 for i in range(8)})
    frame["text"] = r"50% of $x & <\y> [a] `b` ±" * 4
    table = render(frame, "latex", 'A "wide" table', ["Try `--select last`."])

    log = compiled(tmp_path, table, r"\usepackage{booktabs,graphicx}")

    assert table.count("$-$1.5") == 70 * 8
    assert "Overfull" not in log
    assert "Float too large" not in log
