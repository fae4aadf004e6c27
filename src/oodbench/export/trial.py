"""One trial out of its study: the selected weights, and a spec that reruns it alone."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w

from oodbench.store.database import query
from oodbench.store.journal import WEIGHTS, trial_folder
from oodbench.util.errors import UserError

SPEC, PROGRAM, LEGEND, TOKENIZER = "spec.toml", "model.pt2", "model.json", "tokenizer"


def find_trial(folder: Path, prefix: str) -> pd.Series:
    """Return the one trial whose id starts with `prefix`."""
    trials = query(
        folder,
        """SELECT trials.*, held_out, (SELECT value FROM study WHERE key = 'plugins') AS plugins
        FROM trials JOIN cells USING (cell_id)
        WHERE starts_with(trial_id, ?) ORDER BY trial_id""",
        [prefix.strip().lower()],
    )
    if len(trials) > 1:
        examples = ", ".join(trials.trial_id[:4])
        raise UserError(f'Several trial ids start with "{prefix}": {examples}. Give more of one.')
    if trials.empty:
        raise UserError(
            f'{folder} has no trial "{prefix}". To list the winners: oodbench report --table params'
        )
    return trials.iloc[0]


def relocated(trial: pd.Series, moves: Sequence[str]) -> pd.Series:
    """Return the trial with each `OLD=NEW` applied to the paths in its settings."""
    trial = trial.copy()
    for move in moves:
        old, equals, new = move.partition("=")
        if not equals:
            raise UserError(f"--moved {move} needs the form OLD=NEW.")
        before, after = (json.dumps(str(Path(p).expanduser().resolve()))[:-1] for p in (old, new))
        for column in ("params", "plugins"):
            if isinstance(text := trial[column], str):
                for end in '/"':
                    text = text.replace(before + end, after + end)
                trial[column] = text
    return trial


def rerun_spec(trial: pd.Series) -> dict[str, Any]:
    """Return a spec with every setting of the trial pinned."""
    params = _without_nulls(json.loads(trial.params)) if isinstance(trial.params, str) else {}
    if not {"dataset", "model", "optimizer", "algorithm"} <= params.keys():
        raise UserError(
            f"Trial {trial.trial_id} was imported from another tool, so oodbench has no weights "
            "for it and cannot rerun it. To see its settings: oodbench report --table params"
        )

    def entry(kind: str) -> dict[str, Any]:
        label = {} if trial[kind] == params[kind]["name"] else {"label": trial[kind]}
        return {"name": params[kind]["name"]} | label | params[kind]

    held_out = list(trial.held_out) if pd.api.types.is_list_like(trial.held_out) else []
    # Domains that are held out together are one item of `test`.
    test = {"test": [held_out] if len(held_out) > 1 else held_out} if held_out else {}
    dataset = entry("dataset") | test
    plugins = json.loads(trial.plugins) if isinstance(trial.plugins, str) else []
    return {
        "name": f"trial-{trial.trial_id}",
        "seeds": [int(trial.seed)],
        **({"plugins": plugins} if plugins else {}),
        "search": {"name": "none"},
        "datasets": [dataset | {"model": params["model"], "train": params.get("train", {})}],
        "optimizers": [entry("optimizer")],
        "algorithms": [entry("algorithm")],
    }


def export_trial(folder: Path, trial: pd.Series, out: Path) -> list[Path]:
    """Write the spec, and the weights and tables that the study kept. Return the files written."""
    text = tomli_w.dumps(rerun_spec(trial))
    spec, kept = out / SPEC, trial_folder(folder, trial.trial_id)
    ours = spec.is_file() and spec.read_text("utf-8") == text
    if not ours and any(
        (out / name).exists() for name in (SPEC, WEIGHTS, PROGRAM, LEGEND, TOKENIZER)
    ):
        raise UserError(f"{out} already holds other files of those names. Name a new --out folder.")
    out.mkdir(parents=True, exist_ok=True)
    spec.write_text(text, "utf-8")
    files = [*kept.glob(WEIGHTS), *sorted(kept.glob("*.parquet"))]
    return [spec, *(shutil.copyfile(file, out / file.name) for file in files)]


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value is not None
    }
