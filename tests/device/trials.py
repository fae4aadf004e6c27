"""The smallest trials that go through all of a plugin's code."""

import pytest
import tomli_w
from device.steps import before_step
from harness import assert_same_results, run_spec, with_toys
from pydantic import BaseModel

from oodbench.plugin import registry
from oodbench.store import query

STEPS = 6
DIGITS = {
    "name": "rotated-digits",
    "test": [["45", "60", "75"]],
    "model": {"name": "mlp", "width": 8, "depth": 1, "dropout": 0.2},
}
# Settings of these names are made small, so that a penalty begins and rounds end.
_SHORT = {"anneal": 2, "rounds": 1, "draws": 1}


def registered(kind):
    return sorted(registry.catalogue().entries[kind])


def shortened(settings):
    values = {name: _SHORT[name] for name, _ in settings if name in _SHORT}
    return values | {name: shortened(v) for name, v in settings if isinstance(v, BaseModel)}


def run(
    folder,
    dataset=DIGITS,
    *,
    algorithm="erm",
    optimizer="adam",
    data=None,
    may_fail=False,
    saving=False,
    **train,
):
    """Run one trial with checkpoints at its first and last steps, and return its study."""
    settings = {"steps": STEPS, "eval_every": 100, "batch_size": 12, "train_sample": 12} | train
    method = registry.build("algorithm", {"name": algorithm})
    spec = {
        "save_every": 1e-9 if saving else 1e3,
        "search": {"name": "none"},
        "optimizers": [{"name": optimizer}],
        "algorithms": [{"name": algorithm} | shortened(method)],
        "datasets": [dataset | {"train": settings}],
    }
    return run_spec(folder, with_toys(tomli_w.dumps(spec)), data=data, may_fail=may_fail)


def trial(study):
    [row] = query(study, "FROM trials").itertuples()
    return row


def interrupted(folder, *args, **kwargs):
    """Run a trial up to the middle of its first stage, from where `run` resumes it."""

    def interrupt():
        raise KeyboardInterrupt

    with before_step(STEPS // 2, interrupt), pytest.raises(KeyboardInterrupt):
        run(folder, *args, saving=True, **kwargs)
    assert list(folder.glob("study/**/resume.pt"))


def assert_resumed(device, study, expected):
    """The results are the same, but on a real GPU only nearly: its sums come in no fixed order."""
    if device:
        assert_same_results(study, expected)
        return
    sql = "FROM metrics WHERE metric IN ('loss', 'objective') ORDER BY ALL"
    assert list(query(study, sql).value) == pytest.approx(list(query(expected, sql).value), 0.01)
