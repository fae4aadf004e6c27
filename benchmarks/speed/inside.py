"""Reaching the engine without a study."""

from oodbench.engine.hardware import Hardware
from oodbench.engine.workload import load_workload
from oodbench.spec import TrialSpec


def workload_of(dataset, model, data, held_out=()):
    """Return a dataset's rows as a worker has them, ready for this model's entry."""
    params = {"dataset": {"name": dataset}, "model": model}
    params |= {"optimizer": {}, "algorithm": {}, "train": {}}
    workload = load_workload(TrialSpec.from_params(params, held_out=tuple(held_out)), data)
    workload.preload(Hardware.choose("fp32").device)
    return workload
