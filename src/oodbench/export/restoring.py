"""A finished trial's network, made again from its settings, its data and its weights."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch

from oodbench.api import Dataset, Inputs, Model, Network, Rows, Split, State, Task
from oodbench.engine.hardware import CPU
from oodbench.engine.trainer.evaluation import Evaluator
from oodbench.engine.trainer.rehearsal import Rehearsal
from oodbench.engine.workload import Workload, load_workload, unencoded_splits
from oodbench.export.trial import StoredTrial
from oodbench.plugin import registry
from oodbench.plugin.versions import edited
from oodbench.spec import PluginSpec, TrialSpec
from oodbench.store.journal import WEIGHTS
from oodbench.util.errors import UserError, one_line
from oodbench.util.files import is_disk_full
from oodbench.util.hashing import file_digest

_STAND_INS = {"optimizer": "adam", "algorithm": "erm"}


class WrongModelError(UserError):
    """What could be made of a trial is not the model that it scored."""


@dataclass(frozen=True, eq=False)
class Restored:
    model: Model
    net: Network
    """It takes what `model.encode` gives."""
    inputs: Inputs
    """The training rows' inputs, as the dataset gives them."""
    evaluator: Evaluator
    """Of the splits that the trial scored, with inputs as the dataset gives them."""
    legend: Mapping[str, Any]
    """What the model's user must know."""

    @classmethod
    def of(
        cls,
        spec: TrialSpec,
        workload: Workload,
        unencoded: Sequence[Split],
        weights: State,
        legend: Mapping[str, Any],
    ) -> Self:
        """The algorithm is rehearsed, as it may have changed the network or made another."""
        failure = "The trial's network cannot be made again"
        with explaining(failure, WrongModelError), CPU.own_randomness():
            net = Rehearsal(spec, workload).network()
            net.load_state_dict(weights)
        task = workload.task
        train = Rows.concat([split.rows for split in unencoded if split.role == "train"])
        whole = Workload(task, tuple(unencoded), train, workload.fingerprint)
        scored, _ = whole.hand_over(spec, spec.algorithm.build().validation_share())
        legend = {
            "modality": task.modality,
            "shape": task.shape,
            **({"classes": task.class_names} if task.class_names else {}),
            **({"context_rows": net.context_rows} if net.context_rows else {}),
            **train.inputs.legend(),
            **legend,
        }
        evaluator = Evaluator(scored, CPU, spec.train.train_sample, spec.seed)
        net.eval().requires_grad_(False)
        return cls(spec.model.build(), net, train.inputs, evaluator, legend)

    @property
    def task(self) -> Task:
        return self.evaluator.task


def restore(trial: StoredTrial, raw: Path) -> Restored:
    """Raise `UserError` unless the trial's weights, code and data are as they were."""
    weights, spec = _read_weights(trial), trial.spec
    # Most methods leave the network as the model built it, which a replay then confirms.
    # If a file is missing and no name is, a built-in has the name of one of that file's plugins.
    shadowed = _lacks_file(trial) and all(map(_is_known, spec.plugins))
    for plugin in (spec.optimizer, spec.algorithm):
        if shadowed or not _is_known(plugin):
            stand_in = PluginSpec(plugin.kind, {"name": _STAND_INS[plugin.kind]})
            spec = replace(spec, **{plugin.kind: stand_in})  # type: ignore[arg-type]
    if changed := edited(trial.versions, spec.plugins):
        raise WrongModelError(
            f"{', '.join(changed)} has been edited since trial {trial.id} ran, and may now make "
            "another model. Put the code back as it was, or rerun the trial."
        )
    dataset: Dataset = spec.dataset.build()
    for source in dataset.sources():
        if source.missing(raw):
            raise UserError(f"{source.name} is not in {raw}. Name the data folder with --data.")
    workload = load_workload(spec, raw)
    if workload.fingerprint != trial.fingerprint:
        raise UserError(
            "The data has changed since the trial ran, or is now split otherwise. "
            "Put it back as it was, or rerun the trial."
        )
    return Restored.of(spec, workload, unencoded_splits(spec, raw), weights, dataset.legend(raw))


@contextmanager
def advising(trial: StoredTrial) -> Iterator[None]:
    """Add to an error the options that may be all that is missing."""
    try:
        yield
    except UserError as error:
        lines = [str(error)]
        if _lacks_file(trial):
            options = " ".join(f"--plugin {shlex.quote(file)}" for file in trial.plugin_files)
            lines.append(f"If you trust the study's plugin files, add {options}")
        if not isinstance(error, WrongModelError):
            lines.append("If a file or folder has moved, add --moved OLD=NEW")
        raise type(error)("\n  ".join(lines)) from None


@contextmanager
def explaining(failure: str, kind: type[UserError] = UserError) -> Iterator[None]:
    """Turn whatever a plugin or the tracer raises into one message."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_disk_full(error):
            raise
        raise kind(f"{failure}: {type(error).__name__}: {one_line(error)}") from error


def _lacks_file(trial: StoredTrial) -> bool:
    """Tell whether the trial ran code from a plugin file that has not been loaded."""
    loaded = {path.name for path in registry.catalogue().files}
    return any(Path(file).name in trial.versions.keys() - loaded for file in trial.plugin_files)


def _is_known(plugin: PluginSpec) -> bool:
    return plugin.name in registry.names(plugin.kind)


def _read_weights(trial: StoredTrial) -> State:
    path = trial.folder / WEIGHTS
    damaged = WrongModelError(f"{path} is damaged. Copy it from a backup, or rerun the trial.")
    if trial.weights_digest not in (None, file_digest(path)):
        raise damaged
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError:
        raise damaged from None
