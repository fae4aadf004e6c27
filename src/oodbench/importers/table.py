"""Any table of ID and OOD scores as a study: a trial per row, or a checkpoint per row."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from oodbench.data.tables.cells import cell_error, to_numbers
from oodbench.data.tables.header import find_column
from oodbench.data.tables.reading import read_table
from oodbench.importers.saving import MEASURE_COLUMNS, identifier, importing, is_adaptive
from oodbench.store.results import LABELS, SHARE
from oodbench.util.errors import UserError, respelling

# Columns with these names need no option. "model" is not among them: in a table of pretrained
# models it names the trial, and would leave every point alone in its panel.
_BY_NAME = ("dataset", "test_domain", "algorithm", "optimizer", "seed")


def import_table(
    path: Path,
    out: Path,
    columns: Mapping[str, str | None],
    scale: str = "auto",
    classes: int | None = None,
) -> list[str]:
    """Import the table and return notes on how it was read.

    `columns` maps roles (id, ood, trial, step, seed and the labels of a cell) to column names.
    `scale` is "fraction", "percent", "auto" for whichever fits, or "error" if lower is better.
    """
    named = {role: name for role, name in columns.items() if name}
    if named["id"].casefold() == named["ood"].casefold():
        raise UserError(f'--id and --ood both name "{named["id"]}". Name two columns.')
    if "step" in named and "trial" not in named:
        raise UserError("--step needs --trial, the column that says which run a row belongs to.")
    frame = read_table(path, list(named.values()))
    likely = {role: find_column(frame.columns, role) for role in _BY_NAME if role not in named}
    found = {role: name for role, name in likely.items() if name and name not in named.values()}
    notes = [f'Took the {role} from column "{name}".' for role, name in found.items()]
    named |= found

    scores = _scores(frame[[named["id"], named["ood"]]], path, scale, notes)
    rows = pd.DataFrame({label: _labels(frame, named.get(label)) for label in LABELS})
    for label in (label for label in LABELS if label in named):
        _refuse_respellings(rows[label], frame[named[label]], path)
    rows["dataset"] = rows.dataset.replace("", path.stem)
    if "test_domain" not in named:
        rows["test_domain"] = named["ood"]
    for role in ("seed", "step"):
        rows[role] = _integers(frame[named[role]], path) if role in named else 0
    rows["run"] = _labels(frame, named["trial"]) if "trial" in named else range(len(frame))
    rows["id_score"], rows["ood_score"] = scores.T
    left_out: list[str] = []
    rows = _complete(rows, path, left_out)
    if (again := rows.duplicated([*LABELS, "seed", "run", "step"])).any():
        raise cell_error(
            path,
            frame.loc[rows.index[again], named["trial"]],
            "repeats an earlier row's trial and step. If rows are checkpoints, give --step.",
        )

    rows["trial"] = rows.groupby([*LABELS, "seed", "run"], sort=False).ngroup()
    trials = rows.drop_duplicates("trial")[[*LABELS, "seed"]]
    trials["number"] = trials.groupby([*LABELS, "seed"]).cumcount()
    trials["cell_id"] = [identifier(*cell) for cell in trials[LABELS].to_numpy()]
    keys = trials[["cell_id", "seed", "number"]].itertuples(index=False)
    trials["trial_id"] = [identifier(*key) for key in keys]
    unused = frame.drop(columns=list({name for role, name in named.items() if role != "trial"}))
    trials["params"] = _params(unused.loc[trials.index], path)

    cells = trials.groupby(["cell_id", *LABELS], sort=False).seed.unique().rename("seeds")
    cells = cells.reset_index()
    cells = cells.assign(
        position=cells.index,
        adaptive=cells.optimizer.map(is_adaptive),
        val_metric=named["id"],
        id_metric=named["id"],
        ood_metric=named["ood"],
        higher_is_better=scale != "error",
        classes=classes,
    )
    checkpoints = rows[["step", "id_score", "ood_score"]].assign(
        trial_id=trials.trial_id.to_numpy()[rows.trial], stage="final", val_score=rows.id_score
    )
    metrics = checkpoints.melt(["trial_id", "stage", "step"], ["id_score", "ood_score"], "split")
    metrics["split"] = metrics.split.str.removesuffix("_score")
    metrics["metric"] = metrics.split.map(named)
    reading = (False, "") if scale == "error" else (True, SHARE)
    measures = [(cell, named[role], *reading) for cell in cells.cell_id for role in ("id", "ood")]
    with importing(out, path, left_out) as add:
        add("cells", cells)
        add("measures", pd.DataFrame(measures, columns=MEASURE_COLUMNS))
        add("trials", trials.assign(status="done"))
        add("scores", checkpoints)
        add("metrics", metrics)
    return notes + left_out


def _scores(pair: pd.DataFrame, path: Path, scale: str, notes: list[str]) -> np.ndarray:
    """Return [rows, 2] scores, accuracies as fractions."""
    values = np.column_stack(
        [
            to_numbers(pair[name], path, allow_missing=True, thousands=scale == "error")
            for name in pair
        ]
    )
    if scale == "error":
        return values
    signed = np.array([pair[name].astype(str).str.contains("%").any() for name in pair])
    large = (values > 1).any(axis=0) & ~signed
    if scale == "auto" and not signed.any() and large.any() != large.all():
        raise UserError(
            f'{path}: "{pair.columns[large][0]}" goes above 1 and "{pair.columns[~large][0]}" does '
            "not. Put both on one scale. If both are in percent, say so with --scale percent."
        )
    percent = ~signed & (large if scale == "auto" else scale == "percent")
    for i, name in enumerate(pair):
        small = pair[name][(values[:, i] > 0) & (values[:, i] <= 1)]
        if scale == "auto" and percent[i] and 2 * len(small) > np.isfinite(values[:, i]).sum():
            raise cell_error(
                path,
                pair[name][values[:, i] > 1],
                "is above 1, though most rows look like fractions. Correct it, or give --scale.",
            )
        values[:, i] /= 100 if percent[i] else 1
        if len(outside := pair[name][(values[:, i] < 0) | (values[:, i] > 1)]):
            raise cell_error(
                path, outside, "is not an accuracy. If lower is better, give --scale error."
            )
        notes.append(f'Read "{name}" as {"percent" if (percent | signed)[i] else "fractions"}.')
    return values


def _complete(rows: pd.DataFrame, path: Path, notes: list[str]) -> pd.DataFrame:
    lacking = rows[["id_score", "ood_score"]].isna().any(axis=1)
    if lacking.all():
        raise UserError(f"{path}: no row has both an ID and an OOD score.")
    if lacking.any():
        notes.append(
            f"Left out rows that lack a score: {lacking.sum():,}, from row {lacking.idxmax()}."
        )
    return rows[~lacking]


def _labels(frame: pd.DataFrame, name: str | None) -> pd.Series:
    """Return a column as labels. "Adam" and "adam " are one, spelt as it first appears."""
    if name is None:
        return pd.Series("", frame.index)
    text = frame[name].astype("string").fillna("").str.strip()
    return text.groupby(text.str.normalize("NFKC").str.casefold()).transform("first").astype(str)


def _refuse_respellings(labels: pd.Series, column: pd.Series, path: Path) -> None:
    if pair := respelling(labels.value_counts().index):
        complaint = f'looks like "{pair[1]}". Spell them alike, or tell them further apart.'
        raise cell_error(path, column[labels == pair[0]], complaint)


def _integers(column: pd.Series, path: Path) -> np.ndarray:
    numbers = to_numbers(column, path)
    if len(broken := column[(numbers % 1 != 0) | (np.abs(numbers) >= 2**63)]):
        raise cell_error(path, broken, "is not a whole number.")
    return numbers.astype(np.int64)


def _params(unused: pd.DataFrame, path: Path) -> list[str]:
    """Keep the other columns as each trial's settings, as numbers where they all are."""
    columns: dict[str, list[Any]] = {}
    for name, column in unused.items():
        try:
            numbers = to_numbers(column, path, allow_missing=True).tolist()
            columns[name] = [None if x != x else int(x) if x.is_integer() else x for x in numbers]
        except UserError:
            columns[name] = column.astype("string").fillna("").tolist()
    rows = ({name: values[i] for name, values in columns.items()} for i in range(len(unused)))
    return [json.dumps({"table": row}) for row in rows]
