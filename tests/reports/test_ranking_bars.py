"""The axis and the title of the ranking on the page's first screen."""

from dataclasses import replace

from reports.studies import build, trial

from oodbench.report.page.bars import ranking_bars
from oodbench.report.view import Options, View


def view_of(folder):
    trials = [
        trial(0.9, ood, algorithm=name, dataset=dataset, seed=seed)
        for name in ("erm", "irm")
        for dataset in ("digits", "reviews")
        for seed, ood in enumerate((0.1, 0.5, 0.9))
    ]
    return View.load(build(folder, trials), Options())


def test_a_wide_interval_of_an_accuracy_ends_at_0_and_100(tmp_path):
    (bars,) = ranking_bars(view_of(tmp_path))
    assert bars.title == "OOD accuracy (%) of the algorithms"
    assert bars.ticks == {"0": 0, "50": 50, "100": 100}
    assert bars.bars[0].places == [0, 50, 100]


def test_a_mean_of_unlike_metrics_is_not_named_after_one_of_them(tmp_path):
    results = view_of(tmp_path).results
    metrics = results.cells.dataset.map({"digits": "accuracy", "reviews": "macro_f1"})
    results = replace(results, cells=results.cells.assign(ood_metric=metrics))
    (bars,) = ranking_bars(View.of(results, Options()))
    assert bars.title == "OOD mean score (%) of the algorithms"
