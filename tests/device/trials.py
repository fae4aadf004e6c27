"""The smallest trials that go through all of a plugin's code."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from device.steps import before_step
from harness import write_spec
from pydantic import BaseModel

from oodbench.engine import workload
from oodbench.engine.worker.trial import Job, run_trial
from oodbench.plugin import registry
from oodbench.spec import load_study
from oodbench.store.journal import Journal
from oodbench.store.records import Attempt, Checkpoint, TrialResult

STEPS = 6
DIGITS = {
    "name": "rotated-digits",
    "test": [["45", "60", "75"]],
    "model": {"name": "mlp", "width": 8, "depth": 1, "dropout": 0.2},
}
# Settings of these names are made small, so that a penalty begins and rounds end.
_SHORT = {"anneal": 2, "irm_anneal": 3, "rounds": 1, "draws": 1}


def registered(kind):
    return sorted(registry.catalogue().entries[kind])


def shortened(settings):
    values = {name: _SHORT[name] for name, _ in settings if name in _SHORT}
    return values | {name: shortened(v) for name, v in settings if isinstance(v, BaseModel)}


@dataclass(frozen=True)
class Outcome:
    result: TrialResult
    values: dict
    """Every metric, by stage, step, split and name."""

    @property
    def losses(self):
        return [value for key, value in self.values.items() if key[-1] in ("loss", "objective")]


def run(
    folder, dataset=DIGITS, *, algorithm="erm", optimizer="adam", data=None, saving=False, **train
):
    """Run one trial as a worker does, with checkpoints at its first and last steps."""
    settings = {"steps": STEPS, "eval_every": 100, "batch_size": 12, "train_sample": 12} | train
    method = registry.build("algorithm", {"name": algorithm})
    entries = {
        "search": {"name": "none"},
        "optimizers": [{"name": optimizer}],
        "algorithms": [{"name": algorithm} | shortened(method)],
        "datasets": [dataset | {"train": settings}],
    }
    [cell] = load_study(write_spec(folder, tomli_w.dumps(entries))).cells
    spec, raw = replace(cell.trial(), unlabeled=bool(cell.held_out)), data or Path()
    fingerprint = workload.fingerprint(spec.dataset, raw, spec.seed)
    job = Job(spec, raw, folder / "trial", folder / "stages", fingerprint, 0 if saving else 1e3)
    result, values = run_trial(job), {}
    for event in Journal(job.folder).read()[0]:
        if isinstance(event, Attempt):
            values = {}
        elif isinstance(event, Checkpoint):
            for split, metrics in event.metrics.items():
                values |= {(event.stage, event.step, split, k): v for k, v in metrics.items()}
    return Outcome(result, values)


def finished(*args, **kwargs):
    outcome = run(*args, **kwargs)
    assert outcome.result.status == "done", outcome.result.error or outcome.result.status
    return outcome


def interrupted(folder, *args, **kwargs):
    """Run a trial up to the middle of its first stage, from where `run` resumes it."""

    def interrupt():
        raise KeyboardInterrupt

    with before_step(STEPS // 2, interrupt), pytest.raises(KeyboardInterrupt):
        finished(folder, *args, saving=True, **kwargs)
    assert list(folder.glob("stages/**/resume.pt")), "nothing was saved"


def assert_resumed(device, found, expected):
    """The results are the same, but on a real GPU only nearly: its sums come in no fixed order."""
    assert expected.losses
    if device:
        np.testing.assert_equal(found.values, expected.values)
    np.testing.assert_allclose(found.losses, expected.losses, rtol=0.01, atol=1e-3)
