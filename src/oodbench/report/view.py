"""What every table and plot is made from: a study, filtered, under one selection rule."""

import shlex
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from oodbench.analysis.labels import count, describe, some
from oodbench.analysis.progress import CURVES
from oodbench.analysis.selection import (
    Rule,
    above_chance,
    choose_checkpoints,
    find_rule,
    is_accuracy,
    unvalidated,
)
from oodbench.analysis.shape import with_probits
from oodbench.analysis.soundness.evidence import Evidence
from oodbench.analysis.verdict.contest import Contest, contests
from oodbench.analysis.verdict.question import questions, stated
from oodbench.analysis.verdict.ranking import ranking
from oodbench.analysis.verdict.scoreboard import Scoreboard
from oodbench.plugin import registry
from oodbench.store.results import Results, load_results
from oodbench.util.errors import UserError, suggest

T = TypeVar("T")


class NothingToShowError(UserError):
    """The study lacks what this table or plot needs."""


@dataclass(frozen=True)
class Options:
    """The options of `oodbench report`, which describes them."""

    select: str | None = None
    metric: str | None = None
    dataset: Sequence[str] = ()
    test_domain: Sequence[str] = ()
    model: Sequence[str] = ()
    algorithm: Sequence[str] = ()
    optimizer: Sequence[str] = ()
    filtered: bool = False
    threshold: float | None = None
    between: str | None = None
    baseline: str | None = None
    top: int = 14
    rank: str | None = None
    setting: str | None = None
    page: int = 1

    def __post_init__(self) -> None:
        if self.rank not in (None, *CURVES):
            raise UserError(f'--rank cannot be "{self.rank}". {suggest(str(self.rank), CURVES)}')
        if self.threshold is not None and not 0 <= self.threshold < 1:
            raise UserError("--threshold is an accuracy as a fraction, such as 0.2.")
        if min(self.top, self.page) < 1:
            raise UserError("--top and --page count from 1.")

    @property
    def filters(self) -> dict[str, Sequence[str]]:
        labels = ("dataset", "test_domain", "model", "algorithm", "optimizer")
        given = {label: getattr(self, label) for label in labels}
        return {k: [names] if isinstance(names, str) else names for k, names in given.items()}


@dataclass(frozen=True)
class View(Evidence):
    options: Options
    _original: "View | None" = field(default=None, repr=False)  # before `--metric`
    _kept: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, results: Results, options: Options) -> "View":
        """`results` have the study's own scores."""
        rule = find_rule(options.select or results.facts.get("select") or "id")
        own = cls(results, rule, choose_checkpoints(results, rule), replace(options, metric=None))
        return own.showing(options.metric)

    @classmethod
    def load(cls, folder: Path, options: Options) -> "View":
        return cls.of(load_results(folder, options.filters), options)

    def showing(self, metric: str | None) -> "View":
        """Return the same trials and checkpoints, scored by another metric or else as they were."""
        own = self.as_scored
        if not metric:
            return own
        results = own.results.rescored(metric)
        points = choose_checkpoints(results, self.rule)
        return View(results, self.rule, points, replace(self.options, metric=metric), own)

    @property
    def as_scored(self) -> "View":
        """The view by the study's own scores, whatever `--metric` shows."""
        return self._original or self

    @cached_property
    def scoreboard(self) -> Scoreboard:
        return Scoreboard(self.results, self.points)

    @cached_property
    def contests(self) -> list[Contest]:
        """The study's questions, each on the cells whose scores can be averaged."""
        cells, options = self.results.cells, self.options
        asked = questions(cells, stated(self.results), options.between, options.baseline)
        return contests(self.scoreboard, asked)

    @cached_property
    def rankings(self) -> list[tuple[Contest, pd.DataFrame]]:
        return [(contest, ranking(contest)) for contest in self.contests]

    def metric_of(self, contest: Contest) -> str:
        """Name what a contest ranks by, which is a mean of several metrics over unlike datasets."""
        names = self.results.metric_names()[contest.cells.index].unique()
        return str(names[0]) if len(names) == 1 else "mean score"

    def arguments(self) -> list[str]:
        """Return the command that reports exactly this view, from any folder."""
        words = ["oodbench", "report", f"--study={self.results.folder.resolve()}"]
        given = vars(self.options) | self.options.filters | {"select": self.rule.name}
        for option in fields(Options):
            flag, value = f"--{option.name.replace('_', '-')}", given[option.name]
            if option.name in self.options.filters:
                words += [f"{flag}={name}" for name in value]
            elif value != option.default:
                words.append(flag if value is True else f"{flag}={value}")
        return words + [f"--plugin={file}" for file in registry.catalogue().files]

    def command(self, *more: str) -> str:
        return shlex.join([*self.arguments(), *more])

    def winners_by(self, rule: Rule) -> pd.DataFrame:
        """Return each cell and seed's selected trial under any rule."""
        if rule == self.rule:
            return self.winners
        if rule not in self._kept:
            points = choose_checkpoints(self.results, rule)
            self._kept[rule] = Evidence(self.results, rule, points).winners
        return self._kept[rule]

    def scored(self, filtered: bool = False) -> pd.DataFrame:
        """Return the trials with both an ID and an OOD score, less any that are filtered out."""
        points = self.points.dropna(subset=["id_score", "ood_score"])
        if points.empty:
            raise self.nothing("No finished trial has both an ID and an OOD score.")
        if filtered or self.filtering:
            if not filtered and self.options.threshold is None and points.classes.isna().all():
                raise NothingToShowError(
                    "--filtered needs the number of classes, which this study does not record. "
                    "Give the ID accuracy to exceed with --threshold."
                )
            points = above_chance(points, self.options.threshold)
        if points.empty:
            raise NothingToShowError("No trial is above the threshold. Lower it with --threshold.")
        return points

    @cached_property
    def accuracies(self) -> pd.DataFrame:
        """The `scored` trials whose scores are accuracies, with their probits."""
        points = self.scored()
        points = points[is_accuracy(points) & is_accuracy(points, "id_")]
        if points.empty:
            raise NothingToShowError(
                "This needs accuracies, and the study's scores are not. Try --plot scatter."
            )
        return with_probits(points, self.results.splits)

    @property
    def filtering(self) -> bool:
        return self.options.filtered or self.options.threshold is not None

    def nothing(self, reason: str) -> NothingToShowError:
        return NothingToShowError("\n  ".join([reason, *self.notes()]))

    def notes(self, shown: pd.DataFrame | None = None) -> list[str]:
        """Name the rule, count the trials, and say which of them the rule cannot use."""
        trials = self.results.trials
        statuses = trials.status.value_counts()
        tally = ", ".join(f"{n:,} {status}" for status, n in statuses.items()) or "none yet"
        used = ""
        if shown is not None and len(shown) != statuses.get("done", 0):
            used = f"; {len(shown):,} used here"
        if shown is not None and self.filtering:
            floor = "1/classes" if self.options.threshold is None else self.options.threshold
            used += f" (ID accuracy above {floor})"
        notes = [f"Selection: {self.rule}. Trials: {tally}{used}.", *self._gaps]
        if self.results.metric:
            notes.append(f"The study's own score selects, and {self.results.metric} is shown.")
        if len(seen := self.results.cells.dataset[self.results.cells.unlabeled].unique()):
            notes.append(
                f"Algorithms could see unlabeled inputs of the held-out domain: {some(seen)}."
            )
        return notes

    def dependence(self) -> list[str]:
        """Warn, for a statistic that treats trials as a sample, if the search steered them."""
        if self.results.cells.search.isin(["smac", "hyperband"]).any():
            return ["SMAC's trials are not independent samples: later ones follow earlier ones."]
        return []

    @cached_property
    def _gaps(self) -> list[str]:
        trials = self.results.trials
        done = trials.status == "done"
        if self.rule.name == "leave-one-out" and len(lacking := self.results.missing_pairs):
            runs = trials.loc[lacking.trial].assign(pair=lacking.pair.to_numpy())
            runs = runs.drop_duplicates(["dataset", "algorithm", "optimizer", "pair", "seed"])
            names = (
                f"{describe(run, ['dataset', 'algorithm', 'optimizer'])} holding out {run.pair}, "
                f"seed {run.seed}"
                for _, run in runs.iterrows()
            )
            return [
                f"Leave-one-out skips {count(lacking.trial.nunique(), 'trial')}, for lack of runs "
                f"with the same settings that hold out a pair of domains: {some(names)}."
            ]
        if (unusable := done & ~trials.index.isin(self.points.index)).any():
            cells = some(map(self.names.__getitem__, trials.cell_id[unusable].unique()))
            early = " under the penalty" * bool(trials.penalty_from[unusable].any())
            return [
                f"The {self.rule.name} rule has no score to choose by for "
                f"{count(unusable.sum(), 'trial')}{early}, in: {cells}."
            ]
        if self.rule.score == "val_score" and (blind := done & unvalidated(self.results)).any():
            return [
                f"No validation set, so the first trial's last step is reported, on: "
                f"{some(trials.dataset[blind].unique())}."
            ]
        return []


def once_per_view(function: Callable[[View], T]) -> Callable[[View], T]:
    """Keep a result with its view, as a page asks for it from several tables."""

    @wraps(function)
    def kept(view: View) -> T:
        if function not in view._kept:
            view._kept[function] = function(view)
        return view._kept[function]

    return kept
