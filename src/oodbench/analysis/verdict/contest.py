"""Setting a question's contenders against each other, on cells whose scores can be averaged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.analysis.labels import groups
from oodbench.analysis.statistics import ALPHA, probability_of_improvement
from oodbench.analysis.verdict.decision import BETTER, WORSE, Gaps, alpha_per_look, decide
from oodbench.analysis.verdict.question import Question
from oodbench.analysis.verdict.row_noise import BUNDLES, shared_variance
from oodbench.analysis.verdict.scoreboard import Scoreboard
from oodbench.analysis.verdict.seed_noise import Noise, fewest_seeds, gap_weights, seed_noise
from oodbench.store.results import LABELS, SHARE

FAMILIES = ("non-adaptive", "adaptive")
MARGIN = 0.01  # of a share; of any other score, that share of its mean
# The points of a grid over a dataset's own settings draw their rows and weights from one seed.
_TEST_SET = ["dataset", "test_domain"]


@dataclass(frozen=True)
class Contest:
    """`cells` are some of the question's. Arrays are over contenders or pairs, contexts, seeds."""

    question: Question
    cells: pd.DataFrame
    scoreboard: Scoreboard
    alpha: float = ALPHA  # the chance of a false claim that it may take

    @property
    def higher_is_better(self) -> bool:
        return bool(self.cells.higher_is_better.iloc[0])

    @cached_property
    def names(self) -> list[str]:
        return self.cells.contender.unique().tolist()

    @cached_property
    def baselines(self) -> list[str]:
        """The baseline, or each point of its grid."""
        named = self.cells[["entry", "contender"]].eq(self.question.baseline).any(axis=1)
        return self.cells.contender[named].unique().tolist()

    @cached_property
    def contexts(self) -> pd.DataFrame:
        """Each context's labels and `weight`. Datasets weigh alike, as do a dataset's domains."""
        contexts = self.cells.drop_duplicates(LABELS)[LABELS]
        domains = contexts.groupby("dataset").test_domain.transform("nunique")
        alike = contexts.groupby(_TEST_SET).dataset.transform("size")
        return contexts.assign(
            weight=1 / (domains * alike), test_set=contexts.groupby(_TEST_SET, sort=False).ngroup()
        )

    @cached_property
    def margin(self) -> float:
        if self.question.margin is not None:
            return self.question.margin
        if self.cells.unit.iloc[0] == SHARE:
            return MARGIN
        return (
            MARGIN * pd.Series(self.scoreboard.paths.ood[self._table, :, -1].ravel()).abs().median()
        )

    @cached_property
    def standings(self) -> pd.DataFrame:
        """Each contender's mean over the contexts, by name. One that lacks a context has none."""
        values = self.scoreboard.paths.ood[self._table, :, -1]
        found = np.asarray(np.isfinite(values).any(2))
        whole = found[:, found.any(0)].all(1) & found.any()
        table = pd.DataFrame({"contexts": found.sum(1), "seeds": fewest_seeds(values)}, self.names)
        table["seeds"] *= found.any(1)
        table[["ood_score", "ood_low", "ood_high"]] = np.nan
        if whole.any():
            cells = np.broadcast_to(self._table[..., None], values.shape)[whole]
            means = self._gaps(values[whole], cells, np.full_like(cells, -1))
            half = means.half_width()
            table.loc[whole, "ood_score":] = np.c_[means.mean, means.mean - half, means.mean + half]
        return table

    @cached_property
    def measured(self) -> tuple[pd.DataFrame, Gaps] | None:
        """The pairs that the question asks about and the study has, and their mean gaps."""
        parts = [part for part in (self._families(), self._pairs()) if part]
        if not parts:
            return None
        tables, gaps = zip(*parts, strict=True)
        return pd.concat(tables, ignore_index=True), Gaps.joined(gaps)

    @cached_property
    def decided(self) -> pd.DataFrame:
        """A row for each of the `measured` pairs, with its interval and its outcome."""
        if self.measured is None:
            return pd.DataFrame()
        table, gaps = self.measured
        repeats = self.repeats
        distinct, tests = np.unique(np.arange(len(table)).clip(repeats), return_inverse=True)
        decision = decide(gaps.at(distinct), self.margin, self.higher_is_better, self.alpha)
        table = table.assign(**{name: values[tests] for name, values in decision._asdict().items()})
        if repeats and self.cells.adaptive.iloc[0]:
            table.iloc[:1] = reversed_pairs(table.iloc[1:]).assign(
                first=FAMILIES[0], second=FAMILIES[1]
            )
        return table

    @property
    def repeats(self) -> int:
        """Families of one optimizer each repeat that pair's test, which must count only once."""
        return int(self.measured is not None and len(self.names) == 2 == len(self.measured[0]))

    def within(self, cells: pd.DataFrame) -> "Contest":
        return self if len(cells) == len(self.cells) else replace(self, cells=cells)

    @cached_property
    def _table(self) -> NDArray[np.int64]:
        """[contenders, contexts]: the position of the cell in the study, or -1."""
        table = np.full((len(self.names), len(self.contexts)), -1)
        contender = pd.Index(self.names).get_indexer(self.cells.contender)
        context = self.cells.groupby(LABELS, sort=False).ngroup().to_numpy()
        table[contender, context] = self.scoreboard.results.cells.index.get_indexer(
            self.cells.index
        )
        return table

    def _pairs(self) -> tuple[pd.DataFrame, Gaps] | None:
        numbers = range(len(self.names))
        bases = [i for i in numbers if self.names[i] in self.baselines]
        others = [i for i in numbers if i not in bases]
        listed = product(others, bases) if bases and others else combinations(numbers, 2)
        pairs = np.array([*listed], int).reshape(-1, 2)
        cells = np.repeat(self._table[..., None], len(self.scoreboard.seeds), 2)
        first, second = cells[pairs[:, 0]], cells[pairs[:, 1]]
        limit = np.minimum(
            self._at(self.scoreboard.limit, first), self._at(self.scoreboard.limit, second)
        )
        return self._compared(np.array(self.names)[pairs], first, second, limit, pairs)

    def _families(self) -> tuple[pd.DataFrame, Gaps] | None:
        """In each context and seed, a family is the member that validates best."""
        if self.question.between != "optimizer" or self.baselines:
            return None
        adaptive = self.cells.groupby("contender", sort=False).adaptive.first()
        members = [self._table[adaptive.eq(flag).fillna(False)] for flag in (False, True)]
        if not all(map(len, members)):
            return None
        limit, sides = self.scoreboard.limit[np.concatenate(members)].min(0), []
        for cells in members:
            merit = self.scoreboard.paths.merit[cells[..., None], np.arange(limit.shape[1]), limit]
            best = np.nan_to_num(merit, nan=-np.inf).argmax(0)
            sides.append(cells[best, np.arange(len(best))[:, None]][None])
        return self._compared(np.array([FAMILIES]), sides[0], sides[1], limit[None])

    def _compared(
        self,
        names: NDArray,
        first: NDArray,
        second: NDArray,
        limit: NDArray,
        pairs: NDArray | None = None,
    ) -> tuple[pd.DataFrame, Gaps] | None:
        """Compare the cells `first` and `second`, both cut to `limit` trials."""
        ood, seeds = self.scoreboard.paths.ood, np.arange(len(self.scoreboard.seeds))
        ours, theirs = ood[first, seeds, limit], ood[second, seeds, limit]
        both = np.isfinite(ours - theirs)
        if not (kept := both.any((1, 2))).any():
            return None
        names, first, second, limit, ours, theirs, both = (
            array[kept] for array in (names, first, second, limit, ours, theirs, both)
        )
        gaps = self._gaps(ours - theirs, first, second, None if pairs is None else pairs[kept])
        spent = np.maximum(
            self._at(self.scoreboard.spent, first), self._at(self.scoreboard.spent, second)
        )
        up = 1 if self.higher_is_better else -1
        chances = probability_of_improvement(*np.where(both, [up * ours, up * theirs], np.nan))
        weights = both.any(2) * self.contexts.weight.to_numpy()
        table = {
            "first": names[:, 0],
            "second": names[:, 1],
            "seeds": gaps.seeds,
            "budget": np.minimum(limit, spent).min((1, 2), where=both, initial=spent.max()),
            "cut": (both & (limit < spent)).any((1, 2)),
            "difference": gaps.mean,
            "improvement": np.nansum(chances * weights, 1) / weights.sum(1),
        }
        return pd.DataFrame(table), gaps

    def _gaps(
        self, gaps: NDArray, first: NDArray, second: NDArray, pairs: NDArray | None = None
    ) -> Gaps:
        weights, blocks = self.contexts.weight.to_numpy(), self.contexts.test_set.to_numpy()
        parts = gap_weights(gaps, weights)
        of_rows = np.array([*map(self._row_noise, parts, first, second)])
        return Gaps(
            np.nansum(gaps * parts, (1, 2)),
            fewest_seeds(gaps),
            seed_noise(gaps, weights, blocks * (not self.scoreboard.shared_luck), pairs),
            Noise(*of_rows.T),
        )

    def _row_noise(self, parts: NDArray, first: NDArray, second: NDArray) -> tuple[float, float]:
        """Return what the test rows add to a pair's variance, by the rows or their number."""
        stored, summed = self.scoreboard.influence, np.zeros((parts.shape[1], BUNDLES))
        bounds = np.zeros(len(parts))
        for context, seed in zip(*np.nonzero(parts), strict=True):
            a, b, part = first[context, seed], second[context, seed], parts[context, seed]
            if a in stored and (b in stored or b < 0):
                summed[seed] += part * (stored[a][seed] - (stored[b][seed] if b >= 0 else 0))
            else:  # two models' mistakes are at worst independent
                bounds[context] += part * np.nansum(self.scoreboard.size_bound[[a, b]]) ** 0.5
        variance, df = shared_variance(summed[parts.any(0)])
        bound = (np.bincount(self.contexts.test_set, bounds) ** 2).sum()
        return variance + bound, df if variance else np.inf

    @staticmethod
    def _at(by_search: NDArray, cells: NDArray) -> NDArray:
        return by_search[cells, np.arange(cells.shape[-1])]


def reversed_pairs(table: pd.DataFrame) -> pd.DataFrame:
    """Return rows of `Contest.decided` with `first` and `second` exchanged."""
    return table.assign(
        first=table["second"],
        second=table["first"],
        difference=0 - table.difference,
        low=-table.high,
        high=-table.low,
        improvement=1 - table.improvement,
        outcome=table.outcome.replace({BETTER: WORSE, WORSE: BETTER}),
    )


def contests(scoreboard: Scoreboard, asked: Sequence[Question]) -> list[Contest]:
    """Split each question by the kind of score. The contests share the 5% equally."""
    found = [Contest(q, cells, scoreboard) for q in asked for cells in _comparable(q.cells)]
    rivalled = [contest for contest in found if contest.cells.duplicated(LABELS).any()]
    alpha = alpha_per_look(asked[0].max_seeds) / max(1, len(rivalled))
    return [replace(contest, alpha=alpha) for contest in rivalled or found]


def _comparable(cells: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield cells whose scores have one scale, and whose algorithms could see the same data."""
    scale = cells.ood_metric.where(cells.unit != SHARE, "")
    keys = ["unlabeled", "higher_is_better", "unit", "scale"]
    return (part for _, part in groups(cells.assign(scale=scale), keys))
