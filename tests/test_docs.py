import re
import runpy
from pathlib import Path

import pytest
from harness import write_spec

from oodbench.cluster.description import Slurm
from oodbench.plugin.protocol import Train
from oodbench.search import SearchSettings
from oodbench.spec import Spec, load_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page

        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target


@pytest.mark.parametrize(
    ("settings", "page"),
    [(Spec, "spec"), (Train, "spec"), (SearchSettings, "spec"), (Slurm, "clusters")],
)
def test_every_key_is_documented(settings, page):
    text = (ROOT / "docs" / f"{page}.md").read_text()

    assert [key for key in settings.model_fields if not re.search(rf"[`[]{key}\b", text)] == []


def test_the_example_spec_has_sixteen_cells(tmp_path):
    example = (ROOT / "docs/spec.md").read_text().split("```toml")[1].split("```")[0]

    assert len(load_study(write_spec(tmp_path, example)).cells) == 2 * 2 * 2 * 2


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()

    stale = [name for name, text in pages.items() if (ROOT / "docs" / name).read_text() != text]
    assert not stale, "run: make docs"
