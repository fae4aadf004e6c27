"""Results on the structural equation models, beside Table 1 of Mishra and Liu (2022)."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from oodbench.api.reports import LABELS, Results, grid_text

VARIANTS = ("FOU", "FOS", "FEU", "FES", "POU", "POS", "PEU", "PES")
MEASURES = {
    "validation": "validation MSE",
    "test": "test MSE",
    "weights/causal": "causal error",
    "weights/noncausal": "non-causal error",
    "unscrambled-weights/causal": "causal error, unscrambled",
    "unscrambled-weights/noncausal": "non-causal error, unscrambled",
}
"""By the split whose squared error each is."""

# Mean ± standard deviation of three runs, in the order of VARIANTS.
_PUBLISHED = {
    "erm": {
        "validation": "9.50±.26 9.29±.23 10.02±.40 9.34±.47 10.89±.46 12.61±1.28 12.29±2.23 "
        "11.68±1.06",
        "test": "16.39±.76 16.28±1.14 16.95±1.13 16.01±1.04 20.09±.95 22.42±2.00 22.47±5.43 "
        "20.45±2.06",
        "weights/causal": ".11±.01 .12±0 .44±.02 .45±0 .12±.02 .14±0 .44±.01 .47±.01",
        "weights/noncausal": ".11±0 - .44±.01 - .11±.01 - .42±.02 -",
    },
    "irm": {
        "validation": "5.11±.09 7.66±.17 14.84±.48 13.96±.68 6.50±.57 8.74±.43 16.16±1.62 "
        "16.26±1.38",
        "test": "5.50±.19 12.52±.81 27.12±1.52 26.18±2.09 9.06±1.06 13.67±1.33 30.23±3.69 "
        "30.22±2.75",
        "weights/causal": ".01±0 .09±.01 .25±.01 .29±.01 .01±0 .04±.01 .22±.02 .29±.01",
        "weights/noncausal": ".01±0 - .32±0 - .01±0 - .33±.01 -",
    },
    "eiil": {
        "validation": "10.38±.26 7.57±.35 14.01±3.30 18.32±1.39 10.07±.98 12.38±2.58 19.01±5.68 "
        "18.78±5.10",
        "test": "17.67±.64 9.51±1.51 26.06±8.6 32.75±3.43 18.06±2.50 19.89±4.91 35.37±11.46 "
        "35.92±11.33",
        "weights/causal": ".12±.02 .02±0 .40±.05 .46±.02 .10±.03 .09±.03 .31±.10 .42±.05",
        "weights/noncausal": ".10±.02 - .45±.01 - .05±.04 - .39±.08 -",
    },
    "reiil": {
        "validation": "7.17±.45 6.58±.88 8.97±.51 8.96±.33 8.75±.49 10.40±1.91 11.81±2.51 "
        "11.72±1.42",
        "test": "10.77±.72 8.31±1.96 14.72±1.29 15.63±1.36 14.06±1.50 17.09±4.13 21.41±6.00 "
        "20.86±2.97",
        "weights/causal": ".05±0 .02±0 .49±.04 .45±.02 .05±.04 .09±.02 .42±.06 .47±.02",
        "weights/noncausal": ".04±.01 - .51±.02 - .04±.03 - .47±.05 -",
    },
}
_PROTOCOL = {
    "dataset.size": 1000,
    "model.name": "linear",
    "optimizer.name": "adam",
    "train.steps": 10_000,
    "train.batch_size": "full",
}


def errors(results: Results, winners: pd.DataFrame) -> pd.DataFrame:
    """Return the `mean` and `std` over seeds of each `sem` cell's measures, and published ones.

    `outside` says that the mean, rounded as the paper's is, lies more than two published standard
    deviations from it. `unlike` names the main settings that are not the paper's.
    """
    cells = results.cells
    cells = cells[[definition.get("dataset.name") == "sem" for definition in cells.definition]]
    winners = winners[winners.cell_id.isin(cells.index)]
    values = results.metric_at(winners, "mse").merge(winners[["trial_id", "cell_id"]])
    found = dict(iter(values.groupby(["cell_id", "split"]).value))
    rows, (_, others) = [], grid_text(cells, "dataset.variant")
    for cell_id, cell in cells.iterrows():
        for split, measure in MEASURES.items():
            if (seeds := found.get((cell_id, split))) is None:
                continue
            published, spread = _look_up(cell.definition, split)
            rows.append(
                {**cell[LABELS], "sem": cell.definition["dataset.variant"], "measure": measure}
                | {"other_settings": others[cell_id]}
                | {"mean": seeds.mean(), "std": seeds.std(), "seeds": seeds.count()}
                | {"published": published, "published_std": spread}
                | {"outside": abs(round(seeds.mean(), 2) - published) > 2 * spread + 1e-9}
                | {"unlike": ", ".join(k for k, v in _PROTOCOL.items() if cell.definition[k] != v)}
            )
    return pd.DataFrame(rows)


def _look_up(definition: Mapping[str, Any], split: str) -> tuple[float, float]:
    row = _PUBLISHED.get(definition["algorithm.name"], {}).get(split, "")
    entry = dict(zip(VARIANTS, row.split(), strict=False)).get(definition["dataset.variant"], "-")
    if entry == "-":
        return math.nan, math.nan
    mean, std = entry.split("±")
    return float(mean), float(std)
