"""The report's page in a real browser, against the command line."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from reports.studies import add, build, cli, trial

from oodbench.report.page import choices

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
expect.set_options(timeout=60_000)

ODD = "<b>$x</script>'"
DOMAINS = ("-90%", "photo")


def trials():
    noise = np.random.default_rng(0).normal
    for name, level in {"erm": 0.6, ODD: 0.8}.items():
        for domain in DOMAINS:
            for seed in range(3):
                for lr, val in ((1e-4, 0.3), (1e-3, 0.9)):
                    ood = level * val / 0.9 + np.array([0, -0.05]) + noise(0, 0.005)
                    metrics = {("c/in", "ece"): [level / 4] * 2, ("a/out", "ece"): [0.1] * 2}
                    metrics["train", "objective/penalty"] = [0.5, 2e-6]
                    labels = {"algorithm": name, "test_domain": domain, "seed": seed}
                    yield trial([val, val - 0.1], ood, lr=lr, metrics=metrics, **labels)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = build(tmp_path_factory.mktemp("a study"), list(trials()), size=5000)
    ece = {"metric": "ece", "higher_is_better": False, "unit": "share"}
    cells = (f"digits/{d}/mlp/{name}/adam/" for d in DOMAINS for name in ("erm", ODD))
    add(folder, "measures", *(ece | {"cell_id": cell} for cell in cells))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choices, "_WORK_FOR_MORE", 8)  # one combination of two changes
        cli("report", "--study", folder, "--threshold", 0.5)
    return folder


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, study):
    problems, requests, pages = [], [], []

    def visit(width=1280, height=800, **options):
        page = browser.new_page(
            offline=True, viewport={"width": width, "height": height}, **options
        )
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((study / "report/report.html").as_uri())
        page.wait_for_selector("#list button")
        pages.append(page)
        return page

    yield visit
    for page in pages:
        page.close()
    assert not problems
    assert all(url.startswith(("data:", "blob:", study.as_uri())) for url in requests)


def run(command, *more):
    program, *arguments = shlex.split(command)
    assert program == "oodbench"
    return cli(*arguments, *more).stdout


def download(page, label):
    with page.expect_download() as saved:
        page.get_by_label(label, exact=True).click()
    return Path(saved.value.path()).read_bytes()


def assert_as_its_command(page, name):
    table = page.locator(f"[data-table={name}]")
    command = table.locator("code").text_content()
    printed = " ".join(run(command).split())
    for row in table.locator("tr").all():
        assert " ".join(" ".join(row.locator("th, td").all_text_contents()).split()) in printed
    return command


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (400, 800)])
def test_the_first_screen_has_the_question_the_answer_the_ranking_and_soundness(
    visit, width, height
):
    page = visit(width, height)

    expect(page.locator("h1")).to_contain_text(f"{ODD} is better than erm by 20.")
    expect(page.locator(".leader .name")).to_have_text(ODD)
    for part in (".question", "h1", "#answer a[href='#soundness']", "#bars"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    winner, other = (dot.bounding_box()["x"] for dot in page.locator(".dot").all())
    assert winner > other
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_each_choice_shows_the_numbers_of_its_command_and_back_undoes_it(visit):
    page, seen = visit(), []
    for changes in ({"Selection rule": "last"}, {"Metric": "ece"}, {"Held-out domain": "-90%"}):
        for label, value in changes.items():
            seen.append(page.locator("#scene").text_content())
            page.get_by_role("combobox", name=label).select_option(value)
            expect(page.locator("[data-table=best] code")).to_contain_text(f"={value}")
        assert "--threshold=0.5" in assert_as_its_command(page, "domains")
        assert page.locator("h1").text_content() in run(assert_as_its_command(page, "ranking"))
        assert_as_its_command(page, "best")

        page.go_back()

        expect(page.locator("#scene")).to_have_text(seen[-1])
        expect(page.get_by_role("combobox", name=label)).to_have_value("")


def test_a_combination_that_the_page_lacks_is_named_with_its_command(visit):
    page = visit()

    for label, value in {"Selection rule": "last", "Metric": "ece", "Algorithm": ODD}.items():
        page.get_by_role("combobox", name=label).select_option(value)

    expect(page.locator("#unheld")).to_be_visible()
    expect(page.locator("#wanted")).to_contain_text("--algorithm")
    rows = run(page.locator("#wanted").text_content(), "--table=best", "--format=csv").splitlines()
    assert [ODD in row and ",last," in row for row in rows[1:]] == [True, True]


def test_every_download_is_what_the_command_writes(visit):
    page = visit()
    page.get_by_role("combobox", name="Held-out domain").select_option("photo")
    expect(page.locator("[data-table=ranking] code")).to_contain_text("photo")
    command = page.locator("[data-table=ranking] code").text_content()

    for title in ("LaTeX", "Markdown", "CSV"):
        expected = run(command, f"--format={title.lower()}")
        assert download(page, f"ranking as {title}").decode() == expected
    assert download(page, "probit as PDF").startswith(b"%PDF")
    assert b"<svg" in download(page, "probit as SVG")
    assert (
        page.locator("details[data-table]").count()
        == page.locator("details [download$=tex]").count()
    )


def test_a_threshold_counts_the_trials_that_it_hides(visit):
    page = visit()
    expect(page.locator("#details .caution")).to_contain_text("hides 12 trials")

    page.get_by_label("Hide ID at or below").fill("50")
    page.keyboard.press("Tab")

    expect(page.locator("#count")).to_contain_text("3 trials, and 3 hidden")
    expect(page.locator("#chart .point")).to_have_count(3)


def test_the_keyboard_alone_opens_a_trial_and_returns_to_the_list(visit):
    page = visit(color_scheme="dark")
    first = page.locator("#list button").first
    for _ in range(150):
        page.keyboard.press("Tab")
        if page.evaluate("Boolean(document.activeElement.closest('#list'))"):
            break

    page.keyboard.press("Enter")

    expect(page.locator("#trial-title")).to_have_text("Trial t1")
    expect(page.locator("#trial-settings tr").first).to_have_text("optimizer.lr0.001")
    expect(page.locator("#trial-terms .legendtext")).to_have_text(["objective/penalty"])
    terms = page.evaluate("document.getElementById('trial-terms').data[0].y")
    assert terms == pytest.approx([0.5, 2e-6], rel=1e-3)
    page.keyboard.press("Escape")
    expect(first).to_be_focused()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 28)"


def test_back_returns_to_the_panel_before(visit):
    page = visit()
    panel = page.get_by_role("combobox", name="Panel")
    for name, first in ((f"photo / {ODD}", "t19"), ("photo / erm", "t7")):
        panel.select_option(name)
        expect(page.locator("#list button").first).to_have_text(first)

    page.go_back()

    expect(panel).to_have_value(f"photo / {ODD}")
    expect(page.locator("#list button").first).to_have_text("t19")
