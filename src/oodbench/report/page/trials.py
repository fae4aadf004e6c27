"""What the page's script needs to list every trial, and to open one."""

import base64
import gzip
from typing import Any

import numpy as np
import pandas as pd

from oodbench.report.plots.style import looks
from oodbench.report.tables import scores, units
from oodbench.report.view import View
from oodbench.store.results import LABELS, SHARE, Results

TRIALS_PER_CHUNK = 250
_KEPT_BITS = np.uint32(0xFFFFF800)  # nearly four digits, and the rest would not compress
_SCORES = ["OOD", "training", "validation"]
_IS_TERM = "split = 'train' AND starts_with(metric, 'objective') AND value IS NOT NULL"
_CURVES = f"""
SELECT trial::FLOAT, (list_position(?, series) - 1)::FLOAT, step::FLOAT,
       greatest(-3e38, least(value, 3e38))::FLOAT
FROM (
    SELECT trial_id, series, step, value FROM checkpoints UNPIVOT (
        value FOR series IN (train_score AS training, val_score AS validation, ood_score AS "OOD")
    )
    UNION ALL
    SELECT trial_id, metric, step, value FROM metrics JOIN listed USING (trial_id, stage)
    WHERE {_IS_TERM}
) JOIN listed USING (trial_id)
"""


def packed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, 3, mtime=0)).decode()


def listing(results: Results) -> dict[str, Any]:
    """Return the cells, and by column what no rule or metric changes about each trial."""
    trials, colours = results.trials, looks(results.optimizers)
    firsts = dict(zip(trials.cell_id[::-1], trials.index[::-1], strict=True))
    cells = [
        {label: cell[label] for label in LABELS}
        | {
            "colour": colours[cell.optimizer].colour,
            "varied": results.varied[cell_id],
            "settings": _texts(results.settings[firsts[cell_id]] if cell_id in firsts else {}),
        }
        for cell_id, cell in results.cells.iterrows()
    ]
    return {
        "cells": cells,
        "cell": results.cells.index.get_indexer(trials.cell_id).tolist(),
        **{name: trials[name].tolist() for name in ("trial_id", "number", "status")},
        "seed": trials.seed.astype(str).tolist(),  # JavaScript would round a long one
        "error": trials.error.fillna("").tolist(),
        "values": [
            [_text(settings.get(key)) for key in results.varied[cell]]
            for settings, cell in zip(results.settings, trials.cell_id, strict=True)
        ],
    }


def points(view: View) -> dict[str, Any]:
    """Return each trial's checkpoint under the view's rule, as text and as numbers to plot."""
    chosen = view.points.reindex(view.results.trials.index)
    columns: dict[str, Any] = {
        "step": ["" if np.isnan(step) else f"{step:.0f}" for step in chosen.step.astype(float)],
        "about": f"Selection: {view.rule.name}. {units(view)}",
        "winner": chosen.index.isin(view.winners.index).astype(int).tolist(),
    }
    for name, unit in (("id", "id_unit"), ("ood", "unit")):
        values = chosen[f"{name}_score"] * np.where(chosen[unit] == SHARE, 100, 1)
        columns[f"{name}_text"] = scores(chosen, f"{name}_score", unit=unit)
        columns[name] = [float(f"{v:.5g}") if np.isfinite(v) else None for v in values.tolist()]
    return columns


def curves(results: Results) -> dict[str, Any]:
    """Return every curve, in chunks of trials that the script unpacks only when one is opened.

    A chunk is four arrays of 32-bit floats: each point's trial, series, step and value.
    """
    trials = results.trials
    listed = pd.DataFrame({"trial_id": trials.trial_id, "stage": trials.final_stage})
    listed = listed.astype("string").assign(trial=trials.index)
    terms = results.query(f"SELECT DISTINCT metric FROM metrics WHERE {_IS_TERM}").metric
    names = [*_SCORES, *sorted(terms)]
    columns = results.query(_CURVES, [names], listed=listed).to_numpy("<f4").T
    columns = columns[:, np.lexsort(columns[2::-1])]
    columns[3] = ((columns[3].view(np.uint32) + (~_KEPT_BITS >> 1)) & _KEPT_BITS).view(np.float32)
    starts = np.searchsorted(columns[0], range(TRIALS_PER_CHUNK, len(trials), TRIALS_PER_CHUNK))
    chunks = [packed(chunk.tobytes()) for chunk in np.split(columns, starts, axis=1)]
    return {"names": names, "size": TRIALS_PER_CHUNK, "chunks": chunks}


def _texts(settings: dict[str, Any]) -> dict[str, str]:
    return {key: _text(value) for key, value in settings.items() if value is not None}


def _text(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
