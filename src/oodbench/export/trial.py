"""One trial as its study stores it, and a spec that reruns it alone."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from oodbench.spec import TrialSpec
from oodbench.store.database import query
from oodbench.store.journal import WEIGHTS, trial_folder
from oodbench.store.records import Metrics, Status
from oodbench.util.errors import UserError

_KINDS = ("dataset", "model", "optimizer", "algorithm")


@dataclass(frozen=True)
class StoredTrial:
    study: Path
    id: str
    status: Status
    labels: Mapping[str, str]
    """Of its plugins, by kind."""
    params: Mapping[str, Any]
    plugin_files: Sequence[str]
    held_out: tuple[str, ...]
    seed: int
    unlabeled: bool
    selects_early: bool
    """Whether it has a penalty, and may select a checkpoint from before that."""
    fingerprint: str | None
    versions: Mapping[str, str]
    weights_digest: str | None
    precision: str
    device: str

    @classmethod
    def find(cls, study: Path, prefix: str) -> Self:
        """Return the one trial whose id starts with `prefix`."""
        trials = query(
            study,
            """SELECT trials.*, held_out, unlabeled,
                select_before_penalty AND penalty_from IS NOT NULL AS selects_early,
                (SELECT value FROM study WHERE key = 'plugins') AS plugins
            FROM trials JOIN cells USING (cell_id)
            WHERE starts_with(trial_id, ?) ORDER BY trial_id""",
            [prefix.strip().lower()],
        )
        if len(trials) > 1:
            ids = ", ".join(trials.trial_id[:4])
            raise UserError(f'Several trial ids start with "{prefix}": {ids}. Give more of one.')
        if trials.empty:
            raise UserError(
                f'{study} has no trial "{prefix}". '
                "To list the winners: oodbench report --table params"
            )
        row = trials.iloc[0].dropna()
        if not set(_KINDS) <= (params := json.loads(row.get("params", "{}"))).keys():
            raise UserError(
                f"Trial {row.trial_id} was imported from another tool, so oodbench has no weights "
                "for it and cannot rerun it. To see its settings: oodbench report --table params"
            )
        return cls(
            study,
            row.trial_id,
            row.status,
            {kind: row[kind] for kind in _KINDS},
            {"train": {}} | params,
            json.loads(row.get("plugins", "[]")),
            tuple(row.get("held_out", ())),
            int(row.seed),
            bool(row.unlabeled),
            bool(row.selects_early),
            row.get("fingerprint"),
            json.loads(row.get("versions", "{}")),
            row.get("weights_digest"),
            row.get("precision", "fp32"),
            row.get("device", "cpu"),
        )

    @property
    def folder(self) -> Path:
        return trial_folder(self.study, self.id)

    @property
    def spec(self) -> TrialSpec:
        return TrialSpec.from_params(
            self.params,
            held_out=self.held_out,
            seed=self.seed,
            select_before_penalty=self.selects_early,
            unlabeled=self.unlabeled,
        )

    def moved(self, moves: Sequence[str]) -> Self:
        """Return the trial with each `OLD=NEW` applied to the paths in its settings."""
        text = json.dumps([self.params, self.plugin_files])
        for move in moves:
            old, equals, new = move.partition("=")
            if not equals:
                raise UserError(f"--moved {move} needs the form OLD=NEW.")
            old, new = (json.dumps(str(Path(p).expanduser().resolve()))[:-1] for p in (old, new))
            for end in '/"':
                text = text.replace(old + end, new + end)
        params, files = json.loads(text)
        return replace(self, params=params, plugin_files=files)

    def why_no_weights(self) -> str | None:
        """Explain weights that were never meant to be there. Lost ones raise `UserError`."""
        if (self.folder / WEIGHTS).is_file():
            return None
        if self.status != "done":
            return f"Trial {self.id} has no weights: its status is {self.status}."
        rivals = query(
            self.study,
            """SELECT other.trial_id FROM trials other JOIN trials USING (cell_id, seed)
            WHERE trials.trial_id = ?""",
            [self.id],
        )
        if any((trial_folder(self.study, rival) / WEIGHTS).is_file() for rival in rivals.trial_id):
            return f"The study kept the weights of a better trial than {self.id}, and not its own."
        raise UserError(f"{self.folder / WEIGHTS} is missing.")

    def selected_metrics(self, higher_is_better: bool) -> Metrics:
        """Return what was measured of the checkpoint whose weights the trial kept."""
        found = query(
            self.study,
            """WITH eligible AS (
                FROM checkpoints JOIN trials USING (trial_id) WHERE trial_id = $id
                QUALIFY $early OR step >= least(coalesce(penalty_from, 0), max(step) OVER ())
            ), selected AS (
                SELECT trial_id, final_stage AS stage, step FROM eligible
                ORDER BY $sign * val_score NULLS LAST, if(val_score IS NULL, -step, step) LIMIT 1
            )
            SELECT split, metric, value FROM metrics JOIN selected USING (trial_id, stage, step)""",
            {"id": self.id, "early": self.selects_early, "sign": -1 if higher_is_better else 1},
        )
        metrics: Metrics = {}
        for split, metric, value in found.dropna().itertuples(index=False):
            metrics.setdefault(split, {})[metric] = value
        return metrics

    def rerun_spec(self) -> dict[str, Any]:
        """Return a spec with every setting of the trial pinned."""
        params = _without_nulls(self.params)

        def entry(kind: str) -> dict[str, Any]:
            name, label = params[kind]["name"], self.labels[kind]
            return {"name": name} | ({} if label == name else {"label": label}) | params[kind]

        dataset, held_out = entry("dataset"), list(self.held_out)
        if held_out:  # domains that are held out together are one item of `test`
            dataset["test"] = [held_out] if len(held_out) > 1 else held_out
        if self.unlabeled:
            dataset["unlabeled"] = True
        return {
            "name": f"trial-{self.id}",
            "seeds": [self.seed],
            **({"plugins": self.plugin_files} if self.plugin_files else {}),
            "search": {"name": "none"} | ({"space": "domainbed"} if self.selects_early else {}),
            "datasets": [dataset | {"model": params["model"], "train": params["train"]}],
            "optimizers": [entry("optimizer")],
            "algorithms": [entry("algorithm")],
        }


def _without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value is not None
    }
