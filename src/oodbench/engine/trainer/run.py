"""A trial's stages. Each is stored under a hash of all that decides it, to resume and to share."""

import copy
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from filelock import FileLock
from torch import Tensor

from oodbench.api import Algorithm, Model, Network, Optimizer, Phase, Risk, Rows, State, Train
from oodbench.engine.fast.placement import place
from oodbench.engine.hardware import Hardware
from oodbench.engine.trainer.evaluation import Evaluator
from oodbench.engine.trainer.stage import (
    Checkpoint,
    History,
    Observer,
    PausedError,
    Stage,
    load,
    make_checkpoint,
    save,
)
from oodbench.engine.workload import Workload
from oodbench.plugin import registry
from oodbench.store.journal import Journal
from oodbench.util.errors import UserError
from oodbench.util.files import replacing
from oodbench.util.hashing import derive_seed, digest

_PROGRESS_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class Finished:
    """A stage that has run."""

    name: str
    net: Network
    history: History
    penalty_from: int | None = None
    recipe: tuple[Rows, Phase, int] | None = None


class Trainer:
    """The `Run` that an algorithm gets."""

    def __init__(
        self,
        params: Mapping[str, Any],
        workload: Workload,
        seed: int,
        journal: Journal,
        stages: Path,
        save_every: float,
        share: float = 1.0,
    ) -> None:
        self._params, self._seed, self._journal = params, seed, journal
        self._stages, self._save_every, self._share = stages, save_every, share
        self._model: Model = registry.build("model", params["model"])
        self._optimizer: Optimizer = registry.build("optimizer", params["optimizer"])
        self._algorithm: Algorithm = registry.build("algorithm", params["algorithm"])
        self.task = workload.task
        self.settings = Train(**params["train"])
        self.rng = np.random.default_rng(derive_seed(seed, "algorithm"))
        self.hardware = Hardware.choose(self.settings.precision, self._optimizer.needs_closure)
        workload, self.validation = workload.lend_validation(
            self._algorithm.validation_share(), seed
        )
        self._data, self._fingerprint = workload.train, workload.fingerprint
        self._evaluator = Evaluator(workload, self.hardware, self.settings.train_sample, seed)
        self._finished: list[Finished] = []
        self._report_at = time.monotonic() + _PROGRESS_SECONDS

    def fit(self) -> Finished:
        """Run the algorithm, and return the stage that holds its result."""
        self._reseed("between")
        net = self._algorithm.fit(self, self._data)
        if not isinstance(net, Network):
            raise TypeError(f"fit must return a Network, not {type(net).__name__}")
        for stage in self._finished:
            if stage.net is net and _equal(net.state_dict(), stage.history.last):
                return stage
        step = self._finished[-1].history.checkpoints[-1]["step"] if self._finished else 0
        name = "result" if any(stage.name == "final" for stage in self._finished) else "final"
        place(net, self.hardware)
        checkpoint = make_checkpoint(step, self._evaluator.measure(net), self._evaluator)
        self._journal.write("checkpoint", stage=name, **checkpoint)
        history = History()
        history.add(checkpoint, net, self.task.higher_is_better)
        return Finished(name, net, history)

    def train(self, name: str, rows: Rows, phase: Phase) -> Network:
        if any(stage.name == name for stage in self._finished):
            raise ValueError(f'Stage names must differ, and "{name}" is used twice.')
        if not len(rows):
            raise ValueError(f'Stage "{name}" has no rows to train on.')
        position = len(self._finished)
        # A copy keeps the objective's state from leaking into `fit`, which a resume would miss.
        phase = replace(phase, objective=copy.deepcopy(phase.objective, {id(self.task): self.task}))
        net = self._network(phase, position)
        observer = self._observer(name, (phase.train or self.settings).total_steps(len(rows)))
        history = self._load_or_train(net, rows, phase, position, observer)
        net.load_state_dict(history.last)
        recipe = (rows, phase, position)
        self._finished.append(Finished(name, net, history, phase.objective.penalty_from, recipe))
        self._reseed("between")
        return net

    def checkpoints(self, net: Network) -> Iterator[tuple[int, Network]]:
        [stage] = [stage for stage in self._finished if stage.net is net]
        assert stage.recipe
        rows, phase, position = stage.recipe
        *earlier, last = (checkpoint["step"] for checkpoint in stage.history.checkpoints)
        yield last, net
        folder = self._folder(rows, phase, position)
        with self.hardware.own_randomness(), FileLock(folder / "lock"):
            if not all((folder / f"{step}.pt").exists() for step in earlier):
                again = self._stage(self._network(phase, position), rows, phase, position)
                again.run(Observer(), folder / "again.pt", self._save_every, folder)
        for step in reversed(earlier):
            snapshot = copy.deepcopy(net)
            snapshot.load_state_dict(load(folder / f"{step}.pt"))
            yield step, snapshot

    def new_network(self) -> Network:
        net = self._model.build(self.task)
        if not (hasattr(net, "features") and hasattr(net, "head")):
            raise UserError(
                f"{type(self._model).__name__}.build must return Network(features, head)."
            )
        return place(self.task.adapt(net, self._data), self.hardware)

    def predict(self, net: Network, rows: Rows) -> Tensor:
        return self._evaluator.outputs(net, rows)

    def features(self, net: Network, rows: Rows) -> Tensor:
        return self._evaluator.outputs(net, rows, head=False)

    def validate(self, net: Network) -> float | None:
        return self._evaluator.validate(net)

    def record(self, stage: str, split: str, values: Mapping[str, float], step: int = 0) -> None:
        metrics = {split: {key: float(value) for key, value in values.items()}}
        self._journal.write("checkpoint", stage=stage, step=int(step), metrics=metrics)

    def save(self, name: str, columns: Mapping[str, Any]) -> None:
        with replacing(self._journal.path.with_name(f"{name}.parquet")) as draft:
            pd.DataFrame(dict(columns)).to_parquet(draft)

    def _load_or_train(
        self, net: Network, rows: Rows, phase: Phase, position: int, observer: Observer
    ) -> History:
        folder = self._folder(rows, phase, position)
        result, resume = folder / "result.pt", folder / "resume.pt"
        # Another trial that needs this stage waits here, and then finds it done.
        with FileLock(folder / "lock"):
            if result.exists():
                history = History(**load(result))
                for checkpoint in history.checkpoints:
                    observer.on_checkpoint(checkpoint)
                return history
            keep_in = folder if phase.keep_checkpoints else None
            stage = self._stage(net, rows, phase, position)
            history = stage.run(observer, resume, self._save_every, keep_in)
            save(vars(history), result)
            resume.unlink(missing_ok=True)
            return history

    def _network(self, phase: Phase, position: int) -> Network:
        self._reseed("weights", position)
        if phase.start is None:
            return self.new_network()
        return place(copy.deepcopy(phase.start), self.hardware)

    def _stage(self, net: Network, rows: Rows, phase: Phase, position: int) -> Stage:
        self._reseed("training", position)
        return Stage(
            net,
            rows,
            copy.deepcopy(phase.objective),
            self._optimizer,
            phase.train or self.settings,
            self._evaluator,
            derive_seed(self._seed, "batches", position),
        )

    def _folder(self, rows: Rows, phase: Phase, position: int) -> Path:
        train, params = phase.train or self.settings, self._params
        # Only plain ERM from a new network is known to be the same whichever method asks for it.
        plain = type(phase.objective) is Risk and phase.objective.task is self.task
        shared = plain and phase.start is None and rows.inputs is self._data.inputs
        drawn_by_env = train.balance and train.batch_size != "full"
        key = digest(
            [self._fingerprint, self._data.index, self._seed, position],
            [params["dataset"], params["model"], params["optimizer"], train.model_dump()],
            [rows.index, rows.targets, rows.env if drawn_by_env or not shared else None],
            None if shared else params["algorithm"],
            self._algorithm.validation_share(),
            phase.start and [v.cpu().numpy() for v in phase.start.state_dict().values()],
            [self.hardware.device.type, self.hardware.precision],
            sorted(registry.catalogue().files.values()),
        )
        folder = self._stages / key
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _observer(self, stage: str, steps: int) -> Observer:
        scores: list[float] = []

        def on_checkpoint(checkpoint: Checkpoint) -> None:
            self._journal.write("checkpoint", stage=stage, **checkpoint)
            if (score := checkpoint["scores"]["val_score"]) is not None:
                scores.append(score)
            if stage == "final" and self._share * steps <= checkpoint["step"] + 1 < steps:
                raise PausedError(
                    (max if self.task.higher_is_better else min)(scores, default=None)
                )

        def on_step(step: int, total: int) -> None:
            if step > 1 and time.monotonic() >= self._report_at:  # the first step also sets up
                self._journal.write("progress", stage=stage, step=step, total=total)
                self._report_at = time.monotonic() + _PROGRESS_SECONDS

        return Observer(on_checkpoint, on_step)

    def _reseed(self, purpose: str, position: int | None = None) -> None:
        """Make what follows depend on the seed and the stage's position alone."""
        seed = derive_seed(
            self._seed, purpose, len(self._finished) if position is None else position
        )
        torch.default_generator.manual_seed(seed)
        if self.hardware.is_gpu:
            torch.cuda.manual_seed(seed)


def _equal(now: State, then: State) -> bool:
    return now.keys() == then.keys() and all(torch.equal(now[k].cpu(), then[k]) for k in now)
