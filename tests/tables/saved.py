"""Small tables, saved and opened as datasets."""

import numpy as np
import pandas as pd

from oodbench.api import Rows
from oodbench.builtin.datasets.table.dataset import Table


def visits(rows=300, **columns):
    """Return three sites, where the label follows two numbers with some noise."""
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, rows)).round(3)
    frame = pd.DataFrame({"a": a, "b": b, "site": np.resize(["east", "north", "south"], rows)})
    return frame.assign(y=np.where(a + b + noise / 3 > 0, "ill", "well"), **columns)


def opened(folder, frame, **settings):
    frame.to_csv(folder / "rows.csv", index=False)
    return Table(**{"path": folder / "rows.csv", "target": "y", "domain": "site"} | settings)


def by_role(dataset, seed=0):
    splits = list(dataset.prepare(None, seed))
    return {
        role: Rows.concat([split.rows for split in splits if split.role == role])
        for role in {split.role for split in splits}
    }


def raw_values(dataset):
    inputs = by_role(dataset)["train"].inputs
    return inputs.read(np.arange(len(inputs)))
