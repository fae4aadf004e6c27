"""A trial's stages. Each is stored under a hash of all that decides it, to resume and to share."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from oodbench.api import Algorithm, Model, Network, Optimizer, Phase, Rows
from oodbench.api.run import FINAL
from oodbench.cluster.lease import leased
from oodbench.engine.fast.placement import place
from oodbench.engine.hardware import Hardware
from oodbench.engine.trainer.evaluation import Evaluator
from oodbench.engine.trainer.history import History
from oodbench.engine.trainer.keys import StageKeys
from oodbench.engine.trainer.saving import load, save
from oodbench.engine.trainer.stage import Observer, PausedError, Recipe, Stage, freezing
from oodbench.engine.workload import Workload
from oodbench.spec import TrialSpec
from oodbench.store.records import Checkpoint, Event, Progress
from oodbench.util.errors import UserError
from oodbench.util.files import replacing
from oodbench.util.hashing import derive_seed

_PROGRESS_SECONDS = 2.0


@dataclass(frozen=True)
class Workspace:
    """Where a trial keeps its files, and whom it tells of its progress."""

    folder: Path
    stages: Path
    """Where stages are stored, with those of trials that may share them."""
    report: Callable[[Event], None] = lambda event: None
    save_every: float = math.inf
    share: float = 1.0
    """Pause at the final stage's first eligible checkpoint after this share of its steps."""
    code: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The versions behind each kind of plugin. Only the code that stored a stage may load it."""


@dataclass(frozen=True, eq=False)
class Planned:
    """A stage that an algorithm has asked for."""

    recipe: Recipe
    start: Network | None
    position: int
    keep_checkpoints: bool = False


@dataclass(frozen=True, eq=False)
class Finished:
    """A stage that has run, or a network that an algorithm made by other means."""

    name: str
    net: Network
    history: History
    planned: Planned | None = None

    @property
    def penalty_from(self) -> int | None:
        return self.history.penalty_from


class Trainer:
    """The `Run` that an algorithm gets."""

    def __init__(
        self, spec: TrialSpec, workload: Workload, hardware: Hardware, workspace: Workspace
    ) -> None:
        self._spec, self._workspace, self.hardware = spec, workspace, hardware
        self._model: Model = spec.model.build()
        self._algorithm: Algorithm = spec.algorithm.build()
        self.optimizer: Optimizer = spec.optimizer.build()
        self.task, self.settings = workload.task, spec.train
        self.rng = np.random.default_rng(derive_seed(spec.seed, "algorithm"))
        workload, given = workload.hand_over(spec, self._algorithm.validation_share())
        self._data, self.validation, self.unlabeled = given.train, given.validation, given.unlabeled
        self._keys = StageKeys(spec, workload, self._data, hardware, workspace.code)
        self._evaluator = Evaluator(workload, hardware, spec.train.train_sample, spec.seed)
        self._finished: list[Finished] = []
        self._new_networks = 0
        self._report_at = time.monotonic() + _PROGRESS_SECONDS

    def train(self, name: str, rows: Rows, phase: Phase) -> Network:
        if any(stage.name == name for stage in self._finished):
            raise ValueError(f'Stage names must differ, and "{name}" is used twice.')
        if not len(rows):
            raise ValueError(f'Stage "{name}" has no rows to train on.')
        planned = self._plan(rows, phase)
        net = self._network(planned)
        history = self._load_or_train(net, planned, self._observer(name, planned.recipe))
        net.train().load_state_dict(history.last)  # in one mode, whether trained here or loaded
        self._finished.append(Finished(name, net, history, planned))
        self._new_networks = 0
        self._reseed("between")
        return net

    def checkpoints(self, net: Network) -> Iterator[tuple[int, Network]]:
        [stage] = [stage for stage in self._finished if stage.net is net]
        assert stage.planned
        *earlier, last = (checkpoint.step for checkpoint in stage.history.checkpoints)
        yield last, net
        for step in reversed(earlier):
            snapshot = copy.deepcopy(net)
            snapshot.load_state_dict(self._weights_at(stage.planned, step))
            yield step, snapshot

    def new_network(self) -> Network:
        repeats = [self._new_networks] if self._new_networks else []
        self._new_networks += 1
        with self.hardware.own_randomness():
            self._reseed("weights", len(self._finished), *repeats)
            return self._build()

    def predict(self, net: Network, rows: Rows) -> Tensor:
        return self._evaluator.outputs(net, rows)

    def features(self, net: Network, rows: Rows) -> Tensor:
        return self._evaluator.outputs(net, rows, head=False)

    def validate(self, net: Network) -> float | None:
        return self._evaluator.validate(net)

    def record(self, stage: str, split: str, values: Mapping[str, float], step: int = 0) -> None:
        metrics = {split: {key: float(value) for key, value in values.items()}}
        self._workspace.report(Checkpoint(stage, int(step), metrics))

    def save(self, name: str, columns: Mapping[str, Any]) -> None:
        import pandas as pd  # a quarter of a second, in every worker

        with replacing(self._workspace.folder / f"{name}.parquet") as draft:
            pd.DataFrame(dict(columns)).to_parquet(draft)

    def fit(self) -> "Fitted":
        """Run the algorithm."""
        net = self._run_algorithm()
        unchanged = (s for s in self._finished if s.net is net and s.history.ends_as(net))
        final = next(unchanged, None) or self._evaluate_apart(net)
        return Fitted(final, self._finished, self._evaluator)

    def _run_algorithm(self) -> Network:
        self.hardware.activate()
        self._reseed("between")
        net = self._algorithm.fit(self, self._data)
        if not isinstance(net, Network):
            raise TypeError(f"fit must return a Network, not {type(net).__name__}")
        return net

    def _evaluate_apart(self, net: Network) -> Finished:
        step = self._finished[-1].history.checkpoints[-1].step if self._finished else 0
        name = "result" if any(stage.name == FINAL for stage in self._finished) else FINAL
        history, found = History(), self._evaluator.measure(place(net, self.hardware))
        self._workspace.report(replace(history.add(step, found, net, self._evaluator), stage=name))
        return Finished(name, net, history)

    def _plan(self, rows: Rows, phase: Phase) -> Planned:
        # A copy keeps the objective's state from leaking into `fit`, which a resume would miss.
        objective = copy.deepcopy(phase.objective, {id(self.task): self.task})
        train = phase.train or self.settings
        unlabeled = self.unlabeled
        if train.augment not in ("auto", self.settings.augment):
            rows = _augmented(rows, train.augment)
            unlabeled = unlabeled and _augmented(unlabeled, train.augment)
        recipe = Recipe(
            rows,
            objective,
            train.model_copy(update={"compile": False}) if self._spec.reshaped else train,
            phase.optimizer or self.optimizer,
            phase.rate,
            (phase.freeze,) if isinstance(phase.freeze, str) else tuple(phase.freeze),
            unlabeled,
            self._spec.select_before_penalty,
        )
        return Planned(recipe, phase.start, len(self._finished), phase.keep_checkpoints)

    def _load_or_train(self, net: Network, planned: Planned, observer: Observer) -> History:
        folder = self._folder(planned)
        result, resume = folder / "result.pt", folder / "resume.pt"
        # Another trial that needs this stage waits here, and then finds it done.
        with leased(folder / "lock"):
            if state := load(result):
                history = History.from_state_dict(state)
                observer.catch_up(history, planned.recipe)
                return history
            history = self._train(net, planned, observer, resume, planned.keep_checkpoints)
            save(history.state_dict(), result)
            resume.unlink(missing_ok=True)
            return history

    def _weights_at(self, planned: Planned, step: int) -> dict[str, Tensor]:
        folder = self._folder(planned)
        with self.hardware.own_randomness(), leased(folder / "lock"):
            if (weights := load(folder / f"{step}.pt")) is None:
                self._train(self._network(planned), planned, Observer(), folder / "again.pt", True)
                (folder / "again.pt").unlink(missing_ok=True)
        return weights or self._weights_at(planned, step)

    def _train(
        self, net: Network, planned: Planned, observer: Observer, resume: Path, keep: bool
    ) -> History:
        with freezing(net, planned.recipe.frozen):
            stage, every = self._stage(net, planned), self._workspace.save_every
            return stage.run(observer, resume, every, resume.parent if keep else None)

    def _build(self) -> Network:
        net = self._model.build(self.task)
        if not isinstance(net, Network):
            raise UserError(
                f"{type(self._model).__name__}.build must return Network(features, head)."
            )
        adapted = self.task.adapt(net, self._data)
        if adapted is not net and type(adapted) is Network:
            net.features, net.head, adapted = adapted.features, adapted.head, net
        return place(adapted, self.hardware)

    def _network(self, planned: Planned) -> Network:
        self._reseed("weights", planned.position)
        if planned.start is None:
            return self._build()
        return place(copy.deepcopy(planned.start), self.hardware)

    def _stage(self, net: Network, planned: Planned) -> Stage:
        self._reseed("training", planned.position)
        seed = derive_seed(self._spec.seed, "batches", planned.position)
        return Stage(net, planned.recipe, self._evaluator, seed)

    def _folder(self, planned: Planned) -> Path:
        key = self._keys.of(planned.recipe, planned.start, planned.position)
        folder = self._workspace.stages / key
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _observer(self, stage: str, recipe: Recipe) -> Observer:
        scores: list[float] = []
        workspace, steps = self._workspace, recipe.steps

        def on_checkpoint(checkpoint: Checkpoint, selectable: bool) -> None:
            workspace.report(replace(checkpoint, stage=stage))
            if not selectable:
                return
            if checkpoint.scores and checkpoint.scores.val_score is not None:
                scores.append(checkpoint.scores.val_score)
            if stage == FINAL and workspace.share * steps <= checkpoint.step + 1 < steps:
                raise PausedError(
                    min(scores, key=self._evaluator.scoring.val.metric.cost, default=None)
                )

        def on_step(step: int, total: int) -> None:
            if step > 1 and time.monotonic() >= self._report_at:  # the first step also sets up
                workspace.report(Progress(stage, step, total))
                self._report_at = time.monotonic() + _PROGRESS_SECONDS

        return Observer(on_checkpoint, on_step)

    def _reseed(self, purpose: str, *position: int) -> None:
        """Make what follows depend on the seed and the stage's position alone."""
        self.hardware.seed(
            derive_seed(self._spec.seed, purpose, *position or [len(self._finished)])
        )


def _augmented(rows: Rows, name: str) -> Rows:
    return replace(rows, inputs=rows.inputs.with_augmentation(name))


@dataclass(frozen=True, eq=False)
class Fitted:
    """What an algorithm's `fit` came to."""

    final: Finished
    stages: list[Finished]
    evaluator: Evaluator

    @property
    def updates(self) -> int:
        return sum(stage.planned.recipe.steps for stage in self.stages if stage.planned)

    @property
    def gradients(self) -> int:
        return sum(stage.history.backward_passes for stage in self.stages)

    @property
    def micro_batch(self) -> int | None:
        return min(filter(None, (stage.history.micro_batch for stage in self.stages)), default=None)
