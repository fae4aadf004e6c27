"""What every search of a study delivered, as arrays over cells and seeds."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.analysis.selection import is_accuracy, searches, sign, take, whole_space, winners
from oodbench.analysis.verdict.row_noise import BUNDLES, INFLUENCES, bundled, influence
from oodbench.store.results import SHARE, Results

_STORED = "SELECT trial_id, step, count(*) AS stored FROM predictions GROUP BY ALL"
_PREDICTIONS = """
SELECT pool, coalesce(entity, "row") AS entity, target, prediction, confidence, score, "group"
FROM predictions JOIN parts USING (trial_id, step, split) ORDER BY pool, "row"
"""
_ROWS_AT_ONCE = 500_000


class Paths(NamedTuple):
    """[cells, seeds, trials + 1] each: the search's winner after 0, 1, 2, ... trials, or NaN."""

    ood: NDArray[np.float64]
    merit: NDArray[np.float64]


@dataclass(frozen=True)
class Scoreboard:
    """Cells are in the order of `results.cells`, and then one that stands for none, at -1."""

    results: Results
    points: pd.DataFrame  # each trial at its selected checkpoint

    @cached_property
    def seeds(self) -> pd.Index:
        return pd.Index(np.unique(self.results.trials.seed) if len(self.results.trials) else [0])

    @cached_property
    def spent(self) -> NDArray[np.int64]:
        """[cells, seeds]: the trials that each search has finished."""
        spent = np.zeros(self._shape, int)
        for cell, seed, leaders in self._searches:
            spent[cell, seed] = len(leaders)
        return spent

    @cached_property
    def limit(self) -> NDArray[np.int64]:
        """[cells, seeds]: the trials to which a rival's search is cut, to be no longer than this.

        A search that has tried all of its few points is complete, and cuts nobody.
        """
        complete = self.spent == np.append(whole_space(self.results), 0)[:, None]
        return np.where(complete, self.spent.max(), self.spent)

    @cached_property
    def lost(self) -> NDArray[np.int64]:
        """[cells, seeds]: how many trials diverged before any trial of the search did not."""
        trials = self.results.trials
        trials = trials[trials.status.isin(["done", "diverged", "pruned"])]
        search = [self.results.cells.index.get_indexer(trials.cell_id), trials.seed.to_numpy()]
        runs = (trials.status == "diverged").groupby(search).cummin().groupby(search).sum()
        lost = np.zeros(self._shape, int)
        for (cell, seed), count in runs.items():
            lost[cell, self.seeds.get_loc(seed)] = count
        return lost

    @cached_property
    def paths(self) -> Paths:
        """A search whose trials all diverged scores `_failure`: leaving it out would reward it."""
        rows = np.full((*self._shape, self.spent.max() + 1), -1)
        for cell, seed, leaders in self._searches:
            rows[cell, seed, 1:] = leaders[-1]
            rows[cell, seed, 1 : len(leaders) + 1] = leaders
        ood, merit = (take(self.points, column, rows) for column in ("ood_score", "merit"))
        trials = np.minimum(np.arange(rows.shape[2]), self.spent[..., None])
        failed = (trials > 0) & (trials <= self.lost[..., None])
        return Paths(np.where(failed, self._failure[:, None, None], ood), merit)

    @cached_property
    def influence(self) -> dict[int, NDArray[np.float64]]:
        """[seeds, BUNDLES] of the test rows' influence on the score, for cells that store rows.

        The stored winner's rows serve for any checkpoint of its search, and the mean of a cell's
        seeds for a seed that has none.
        """
        sums: dict[int, NDArray] = defaultdict(lambda: np.full((len(self.seeds), BUNDLES), np.nan))
        unknown = set()  # cells whose rows do not give their metric
        for pool, rows in self._pools():
            values = influence(pool.metric, rows)
            if values is None or not np.isfinite(values).all():
                unknown.add(pool.cell)
                continue
            by_seed, seed = sums[pool.cell], self.seeds.get_loc(pool.seed)
            bundles = pool.weight * bundled(values, rows.entity.to_numpy(int))
            by_seed[seed] = np.nan_to_num(by_seed[seed]) + bundles
        return {
            cell: np.where(np.isnan(by_seed), np.nanmean(by_seed, 0), by_seed)
            for cell, by_seed in sums.items()
            if cell not in unknown
        }

    @cached_property
    def size_bound(self) -> NDArray[np.float64]:
        """[cells]: the binomial variance of a share on test splits of those sizes, or NaN."""
        parts = self.results.score_parts[self.results.score_parts.score == "ood"]
        terms = (parts.weight**2 / parts["size"]).astype(float)
        by_cell = terms.groupby([parts.cell_id, parts.seed]).sum(min_count=1).groupby(level=0).max()
        cells = self.results.cells
        p = self._winners.groupby("cell_id").ood_score.mean().clip(0, 1)
        bound = (p * (1 - p) * by_cell).reindex(cells.index).where(cells.unit == SHARE)
        return np.append(bound.to_numpy(float), np.nan)

    @cached_property
    def shared_luck(self) -> bool:
        """Were a seed's random settings tried on several test sets, as DomainBed's sweeps do?"""
        if any(one.get("search.name") == "random" for one in self.results.cells.definition):
            return True
        trials = self.results.trials
        trials = trials[(trials.number <= 2) & trials.params.notna()]
        seeds, places = defaultdict(set), defaultdict(set)
        for row in trials.itertuples():
            params = json.loads(row.params) or {}
            drawn = json.dumps([params.get(section) for section in ("optimizer", "algorithm")])
            seeds[drawn].add(row.seed)
            places[drawn].add((row.dataset, row.test_domain, row.data_point))
        # Defaults recur under every seed, and a few choices can meet by chance.
        shared = [len(places[drawn]) > 1 for drawn in seeds if len(seeds[drawn]) == 1]
        return sum(shared) > len(shared) / 4

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.results.cells) + 1, len(self.seeds)

    @cached_property
    def _winners(self) -> pd.DataFrame:
        return winners(self.points)

    @cached_property
    def _searches(self) -> list[tuple[int, int, NDArray]]:
        return [
            (self.results.cells.index.get_loc(cell), self.seeds.get_loc(seed), leaders)
            for cell, seed, _, leaders in searches(self.results, self.points)
        ]

    @cached_property
    def _failure(self) -> NDArray[np.float64]:
        """[cells]: the worse of chance and of the worst winner on the same test set."""
        cells, place = self.results.cells, ["dataset", "test_domain", "data_point"]
        chosen = self._winners
        merit = (chosen.ood_score * sign(chosen)).groupby([chosen[key] for key in place]).min()
        worst = cells.join(merit.rename("worst"), on=place).worst.to_numpy(float)
        chance = (1 / cells.classes.astype(float)).where(is_accuracy(cells)).to_numpy()
        return np.append(np.fmin(worst, chance) * sign(cells), np.nan)

    def _pools(self) -> Iterator[tuple[Any, pd.DataFrame]]:
        """Yield each pool of an OOD score (`cell`, `seed`, `metric`, `weight`) with its rows."""
        results, search = self.results, ["cell_id", "seed"]
        cells = results.cells[results.cells.ood_metric.isin(INFLUENCES)]
        if cells.empty or (stored := results.query(_STORED)).empty:
            return
        # One checkpoint for each search: an extended one may have left an earlier winner's rows.
        kept = stored.merge(results.trials[[*search, "trial_id", "number"]])
        kept["won"] = kept.trial_id.isin(self._winners.trial_id)
        kept = kept.sort_values(["won", "number", "step"]).drop_duplicates(search, keep="last")
        kept["batch"] = kept.stored.cumsum() // _ROWS_AT_ONCE
        parts = results.score_parts
        parts = parts[(parts.score == "ood") & parts.cell_id.isin(cells.index)].merge(kept)
        by_pool = parts.groupby([*search, "measured"])
        pools = by_pool.weight.sum().reset_index()
        pools["cell"] = results.cells.index.get_indexer(pools.cell_id)
        listed = list(pools.assign(metric=pools.cell_id.map(cells.ood_metric)).itertuples())
        wanted = parts[["trial_id", "step", "split"]].assign(pool=by_pool.ngroup())
        for _, some in wanted.groupby(parts.batch):
            for pool, rows in results.query(_PREDICTIONS, parts=some).groupby("pool"):
                yield listed[pool], rows
