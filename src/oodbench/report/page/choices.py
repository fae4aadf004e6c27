"""The choices of rule, metric and filter whose results a page holds.

Each is computed as the command line would, so the page's script needs no statistics. All of their
combinations would take too long, so those nearest the page's own come first, up to a budget.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, product
from typing import Any

from oodbench.analysis.selection import RULES
from oodbench.report.view import Options, View
from oodbench.store.results import Results, load_results
from oodbench.util.errors import UserError

Choice = tuple[tuple[str, str], ...]
"""The options that differ from the page's own, with their values, in the order of the controls."""

# A scene's work is 1, and 1 more for this many trials.
_TRIALS_PER_WORK = 2500
_WORK_FOR_ONE_CHANGE, _WORK_FOR_MORE = 110, 30
_UNSHOWN_METRICS = ("top_share",)


@dataclass(frozen=True)
class Control:
    option: str
    title: str
    own: str
    """What the page shows at first."""
    others: Mapping[str, str]
    """The text of each other value."""


def controls(view: View) -> list[Control]:
    results = view.results
    rules = {
        rule.name: rule.name + " (sees the test)" * rule.sees_test
        for rule in RULES.values()
        if rule != view.rule and len(view.winners_by(rule))
    }
    stored = results.query("SELECT DISTINCT metric FROM measures ORDER BY metric").metric
    shown = {results.metric} if results.metric else set(results.cells.ood_metric)
    metrics = {m: m.replace("_", " ") for m in stored if {m} != shown and m not in _UNSHOWN_METRICS}
    found = [
        Control("select", "Selection rule", view.rule.name, rules),
        Control("metric", "Metric", " or ".join(results.metric_names().unique()), metrics),
    ]
    for label in view.options.filters:
        if len(names := results.cells[label].unique().tolist()) > 1:
            title = "Held-out domain" if label == "test_domain" else label.title()
            found.append(Control(label, title, "all", {name: name for name in names if name}))
    return [control for control in found if control.others]


def scenes(view: View, offered: list[Control]) -> Iterator[tuple[Choice, View]]:
    """Yield the views that differ from this one, by the fewest changes first."""

    @lru_cache(1)  # as rules change faster than filters
    def loaded(filters: Choice) -> Results:
        if not filters:
            return view.as_scored.results
        return load_results(view.results.folder, _options(view, filters).filters)

    @lru_cache(1)  # and as metrics change fastest
    def as_scored(choice: Choice) -> View:
        if not choice:
            return view.as_scored
        options = _options(view.as_scored, choice)
        filters = tuple(pair for pair in choice if pair[0] != "select")
        return View.of(loaded(filters), options)

    work = 0.0
    for changes in range(1, len(offered) + 1):
        for choice in _choices(offered, changes):
            if work > (_WORK_FOR_ONE_CHANGE if changes == 1 else _WORK_FOR_MORE):
                return
            metric, work = dict(choice).get("metric", view.options.metric), work + 1
            with suppress(UserError):  # no cell has those labels, or that metric
                scene = as_scored(tuple(p for p in choice if p[0] != "metric")).showing(metric)
                work += len(scene.results.trials) / _TRIALS_PER_WORK
                if scene.contests:
                    yield choice, scene


def _choices(offered: list[Control], changes: int) -> Iterator[Choice]:
    """Filters come before metrics, and short lists before long ones."""
    order = sorted(offered, key=lambda control: (control.option == "metric", len(control.others)))
    if changes == 1:
        order.sort(key=lambda control: control.option not in ("select", "metric"))
    for some in combinations(order, changes):
        changed = sorted(some, key=lambda c: (c.option == "metric", c.option == "select"))
        for values in product(*(control.others for control in changed)):
            chosen = dict(zip((control.option for control in changed), values, strict=True))
            yield tuple((c.option, chosen[c.option]) for c in offered if c.option in chosen)


def _options(view: View, choice: Choice) -> Options:
    changed: dict[str, Any] = {k: [v] if k in view.options.filters else v for k, v in choice}
    return replace(view.options, **changed)
