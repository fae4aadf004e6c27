"""What every search of a study delivered, as arrays over cells and seeds."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.analysis.selection import is_accuracy, searches, sign, take, whole_space, winners
from oodbench.analysis.verdict.row_noise import BUNDLES, bundled, influence
from oodbench.store import reading
from oodbench.store.results import SHARE, Results

# One checkpoint for each seed: a search that was extended may have left an earlier winner's rows.
_PREDICTIONS = """
WITH kept AS (
    SELECT DISTINCT ON (seed) seed, trial_id, step FROM predictions JOIN trials USING (trial_id)
    WHERE cell_id = $cell AND trial_id IN (SELECT unnest($trials))
    ORDER BY seed, list_contains($winners, trial_id) DESC, number DESC, step DESC
)
SELECT seed, split, coalesce(entity, "row") AS entity,
       target, prediction, confidence, score, "group"
FROM predictions JOIN kept USING (trial_id, step) WHERE trial_id IN (SELECT unnest($trials))
"""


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
        results, found = self.results, {}
        stored = results.query("SELECT DISTINCT trial_id FROM predictions").trial_id
        trials = results.trials[results.trials.trial_id.isin(stored)]
        parts = results.score_parts[results.score_parts.score == "ood"]
        parts = dict(iter(parts.groupby("cell_id")))
        selected = winners(self.points).groupby("cell_id").trial_id.agg(list)
        with reading(results.folder) as connection:
            for cell_id, own in trials.groupby("cell_id").trial_id:
                given = {
                    "cell": cell_id,
                    "trials": list(own),
                    "winners": selected.get(cell_id, [""]),
                }
                rows = connection.execute(_PREDICTIONS, given).df()
                if by_seed := cell_id in parts and self._bundles(cell_id, rows, parts[cell_id]):
                    usual = np.mean(list(by_seed.values()), 0)
                    cell = results.cells.index.get_loc(cell_id)
                    found[cell] = np.array([by_seed.get(seed, usual) for seed in self.seeds])
        return found

    @cached_property
    def size_bound(self) -> NDArray[np.float64]:
        """[cells]: the binomial variance of a share on test splits of those sizes, or NaN."""
        parts = self.results.score_parts[self.results.score_parts.score == "ood"]
        terms = (parts.weight**2 / parts["size"]).astype(float)
        by_cell = terms.groupby([parts.cell_id, parts.seed]).sum(min_count=1).groupby(level=0).max()
        cells = self.results.cells
        p = winners(self.points).groupby("cell_id").ood_score.mean().clip(0, 1)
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
    def _searches(self) -> list[tuple[int, int, NDArray]]:
        return [
            (self.results.cells.index.get_loc(cell), self.seeds.get_loc(seed), leaders)
            for cell, seed, _, leaders in searches(self.results, self.points)
        ]

    @cached_property
    def _failure(self) -> NDArray[np.float64]:
        """[cells]: the worse of chance and of the worst winner on the same test set."""
        cells, place = self.results.cells, ["dataset", "test_domain", "data_point"]
        chosen = winners(self.points)
        merit = (chosen.ood_score * sign(chosen)).groupby([chosen[key] for key in place]).min()
        worst = cells.join(merit.rename("worst"), on=place).worst.to_numpy(float)
        chance = (1 / cells.classes.astype(float)).where(is_accuracy(cells)).to_numpy()
        return np.append(np.fmin(worst, chance) * sign(cells), np.nan)

    def _bundles(self, cell_id: str, rows: pd.DataFrame, parts: pd.DataFrame) -> dict[int, NDArray]:
        """Return each seed's bundled influence, or nothing if the rows do not give the metric."""
        weights = parts.groupby(["seed", "measured"]).weight.sum()
        rows = rows.merge(parts[["seed", "split", "measured"]])
        by_seed: dict[int, NDArray] = defaultdict(lambda: np.zeros(BUNDLES))
        for (seed, measured), pool in rows.groupby(["seed", "measured"]):
            values = influence(str(self.results.cells.ood_metric[cell_id]), pool)
            if values is None or not np.isfinite(values).all():
                return {}
            by_seed[seed] += weights[seed, measured] * bundled(values, pool.entity.to_numpy(int))
        return by_seed
