"""Each cell's result: the OOD score of its selected model, over seeds."""

import math

import numpy as np
import pandas as pd

from oodbench.analysis.labels import groups
from oodbench.analysis.selection import planned_seeds, sign
from oodbench.analysis.statistics import estimate
from oodbench.store.journal import FINISHED
from oodbench.store.results import LABELS, READING, Results

AVERAGE = "Avg"
ROW = ["model", "algorithm", "optimizer", "variant"]


def best(results: Results, winners: pd.DataFrame, ceilings: pd.DataFrame) -> pd.DataFrame:
    """Summarise `winners` by cell. Regret is how far they fall short of the same seeds' `ceilings`.

    Every cell gets a row, with NaN where it has no winner.
    """
    ceilings = ceilings[["cell_id", "seed"]].assign(test_max=ceilings.ood_score)
    scored = winners.dropna(subset="ood_score").merge(ceilings, on=["cell_id", "seed"])
    scored["regret"] = sign(scored) * (scored.test_max - scored.ood_score) + 0.0
    by_cell, trials = scored.groupby("cell_id"), results.trials
    ood = pd.DataFrame(
        [estimate(scores)[:4] for _, scores in by_cell.ood_score],
        index=list(by_cell.groups),
        columns=["ood_score", "ood_se", "ood_low", "ood_high"],
        dtype=float,
    )
    counts = pd.DataFrame(
        {
            "seeds": by_cell.size(),
            "trials": trials.status.isin(FINISHED).groupby(trials.cell_id).sum(),
            "done": (trials.status == "done").groupby(trials.cell_id).sum(),
        },
        index=results.cells.index,
    )
    return (
        results.cells[LABELS]
        .join(by_cell.id_score.mean())
        .join(ood)
        .join(by_cell[["test_max", "regret"]].mean())
        .join(counts.fillna(0).astype(int))
        .join(results.cells[["ood_metric", *READING]])
    )


def domainbed(results: Results, winners: pd.DataFrame) -> pd.DataFrame:
    """Return DomainBed's table in long form, each dataset's average under the domain "Avg".

    Its error is the population standard deviation over seeds, divided by √n. An average is taken
    within each seed first, and is void if a domain is missing.
    """
    scores = winners.pivot(index="seed", columns="cell_id", values="ood_score")
    rows, kind = [], ["higher_is_better", "unit", "unlabeled"]
    for _, dataset in groups(results.cells, ["dataset"]):
        domains = dataset.test_domain.unique()
        for labels, cells in groups(dataset, ["dataset", *ROW, *kind]):
            table = scores.reindex(columns=cells.index).set_axis(cells.test_domain, axis=1)
            table = table.reindex(columns=domains)
            columns = [(domain, table[domain].dropna()) for domain in domains]
            for domain, values in [*columns, (AVERAGE, table.dropna().mean(axis=1))]:
                n = len(values)
                se = np.std(values.to_numpy()) / math.sqrt(n) if n > 1 else math.nan
                rows.append(
                    labels
                    | {"test_domain": domain, "ood_score": values.mean(), "ood_se": se, "seeds": n}
                )
            # As DomainBed prints it: the mean of the row, even if its cells differ in their seeds.
            rows[-1]["ood_score"] = table.mean().mean(skipna=False)
    return pd.DataFrame(rows)[[*LABELS, "ood_score", "ood_se", "seeds", *kind]]


def missing_seeds(results: Results, winners: pd.DataFrame) -> dict[str, list[int]]:
    """Return the planned seeds of each cell that have no selected OOD score."""
    scored = winners.dropna(subset="ood_score")
    found = set(zip(scored.cell_id, scored.seed, strict=True))
    missing = {
        cell: [seed for seed in seeds if (cell, seed) not in found]
        for cell, seeds in planned_seeds(results).items()
    }
    return {cell: seeds for cell, seeds in missing.items() if seeds}
