"""The two families of optimizers at equal ID accuracy, as Naganuma et al. compare them."""

import numpy as np
import pandas as pd

from oodbench.analysis.labels import PANEL, groups
from oodbench.analysis.shape import binned
from oodbench.analysis.statistics import estimate

_SCORES = ["id_score", "ood_score"]


def matched(points: pd.DataFrame, adaptive: pd.Series) -> pd.DataFrame:
    """Return each panel's non-adaptive minus adaptive mean scores, in its top bin of ID accuracy.

    That is the highest bin in which at least half of the seeds have trials of both families.
    `adaptive` gives each cell's family, by cell id.
    """
    points = binned(points[[*PANEL, "seed", *_SCORES]]).assign(side=points.cell_id.map(adaptive))
    rows = []
    for panel, trials in groups(points.dropna(subset="side").astype({"side": bool}), PANEL):
        paired = trials[trials.groupby(["id_low", "seed"]).side.transform("nunique") == 2]
        seeds = paired.groupby("id_low").seed.nunique()
        if len(common := seeds.index[2 * seeds >= trials.seed.nunique()]):
            rows.append(panel | _gaps(paired[paired.id_low == common.max()]))
    return pd.DataFrame(rows)


def _gaps(trials: pd.DataFrame) -> dict[str, float]:
    """A bin is ten points wide, so `matched_gap` takes out what the ID gap within it explains.

    Its slope is that among the trials of one family and seed, and its interval takes it as given.
    """
    alike = trials.groupby(["side", "seed"])[_SCORES]
    x, y = (trials[_SCORES] - alike.transform("mean")).to_numpy().T
    slope = x @ y / (x @ x) if x @ x > 1e-20 else np.nan
    means = alike.mean()
    by_seed = means.xs(False) - means.xs(True)
    gaps = {
        "id_gap": by_seed.id_score,
        "ood_gap": by_seed.ood_score,
        "matched_gap": by_seed.ood_score - slope * by_seed.id_score,
    }
    row = {"id_low": trials.id_low.iloc[0], "id_high": trials.id_high.iloc[0]}
    for name, values in gaps.items():
        gap = estimate(values)
        row |= {name: gap.mean, f"{name}_low": gap.low, f"{name}_high": gap.high}
    return row | {"trials": len(trials), "seeds": len(by_seed)}
