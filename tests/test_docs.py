import runpy
import tomllib
from pathlib import Path

from harness import write_spec

from oodbench.spec import load_study

ROOT = Path(__file__).parents[1]


def first_spec(page):
    return (ROOT / page).read_text().split("```toml")[1].split("```")[0]


def test_the_readme_shows_the_quickstart():
    bundled = (ROOT / "benchmarks/quickstart.toml").read_text()

    assert tomllib.loads(first_spec("README.md")) == tomllib.loads(bundled)


def test_the_example_spec_has_sixteen_cells(tmp_path):
    spec = write_spec(tmp_path, first_spec("docs/spec.md"))

    assert len(load_study(spec).cells) == 2 * 2 * 2 * 2


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()

    stale = [name for name, text in pages.items() if (ROOT / "docs" / name).read_text() != text]
    assert not stale, "run: make docs"
