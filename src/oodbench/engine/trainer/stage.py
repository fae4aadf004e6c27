"""Training one stage, from its start or from where it was interrupted."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from oodbench.api import Batch, Network, Objective, Optimizer, Rows, State, Train
from oodbench.data.sampling import Sampler
from oodbench.engine.fast.placement import TunedFeatures
from oodbench.engine.trainer.averaging import make_average
from oodbench.engine.trainer.evaluation import DivergedError, Evaluator
from oodbench.engine.trainer.step import Stepper, live_batch_norms
from oodbench.util.files import replacing

Checkpoint = dict[str, Any]
"""The `step`, `metrics` and `scores` of one evaluation."""

_STATISTICS_BATCHES = 20


@dataclass
class History:
    """What a stage has produced so far."""

    checkpoints: list[Checkpoint] = field(default_factory=list)
    last: State = field(default_factory=dict)
    selected: State = field(default_factory=dict)
    """Weights of the earliest checkpoint with the best validation score, or else of the last."""
    val_score: float | None = None

    def add(self, checkpoint: Checkpoint, net: Network, higher_is_better: bool) -> None:
        self.checkpoints.append(checkpoint)
        self.last = {key: v.to("cpu", copy=True) for key, v in net.state_dict().items()}
        score, best = checkpoint["scores"]["val_score"], self.val_score
        if best is None or (
            score is not None and (score > best if higher_is_better else score < best)
        ):
            self.selected, self.val_score = self.last, score


class PausedError(BaseException):
    """An observer stops the stage at this checkpoint, from which it can go on later.

    Like an interrupt, it passes through an algorithm's own `except Exception`.
    """

    def __init__(self, val_score: float | None) -> None:
        self.val_score = val_score


@dataclass(frozen=True)
class Observer:
    on_checkpoint: Callable[[Checkpoint], None] = lambda checkpoint: None
    on_step: Callable[[int, int], None] = lambda step, total: None


class Stage:
    def __init__(
        self,
        net: Network,
        rows: Rows,
        objective: Objective,
        optimizer: Optimizer,
        train: Train,
        evaluator: Evaluator,
        seed: int,
    ) -> None:
        self.net, self.rows, self.train, self.evaluator = net, rows, train, evaluator
        self.hardware = evaluator.hardware
        self.total = train.total_steps(len(rows))
        self.sampler = Sampler(rows, train, train.balance or objective.uses_envs, seed)
        self.stepper = Stepper(net, objective, optimizer, train, self.total, self.hardware)
        self.average = make_average(net, train)
        self.history = History()
        self._next_step = 0
        self._loss_sum = torch.zeros((), device=self.hardware.device)
        self._twin: Network | None = None

    def run(
        self, observer: Observer, resume_file: Path, save_every: float, keep_in: Path | None = None
    ) -> History:
        """Train to the last step. `keep_in` receives the weights of every checkpoint."""
        if resume_file.exists():
            self._load(resume_file)
        for checkpoint in self.history.checkpoints:
            observer.on_checkpoint(checkpoint)
        self.net.train()
        save_at = time.monotonic() + save_every
        for batch in self.sampler.batches(range(self._next_step, self.total), self.hardware.device):
            if batch.step == self.stepper.objective.penalty_from:
                # SWAD would otherwise end its valley here, and keep a model with no penalty.
                self.average = make_average(self.net, self.train)
            self.step(batch)
            is_checkpoint = self.train.is_checkpoint(batch.step, len(self.rows))
            # Reading the loss would make a GPU wait, so there it is read only at checkpoints.
            if (is_checkpoint or not self.hardware.is_gpu) and not math.isfinite(self._loss_sum):
                raise DivergedError
            if is_checkpoint:
                checkpoint = self._checkpoint(batch.step)
                if keep_in:
                    save(self.history.last, keep_in / f"{batch.step}.pt")
                try:
                    observer.on_checkpoint(checkpoint)
                except PausedError:
                    self._save(resume_file)
                    raise
            observer.on_step(self._next_step, self.total)
            if time.monotonic() >= save_at and self._next_step < self.total:
                self._save(resume_file)
                save_at = time.monotonic() + save_every
        return self.history

    def step(self, batch: Batch) -> None:
        self._loss_sum += self.stepper(batch)
        self._next_step = batch.step + 1
        if self.average:
            self.average.update()

    def _checkpoint(self, step: int) -> Checkpoint:
        net = self._evaluated_network()
        metrics = self.evaluator.measure(net)
        previous = self.history.checkpoints[-1]["step"] if self.history.checkpoints else -1
        metrics["train"]["objective"] = self._loss_sum.item() / (step - previous)
        self._loss_sum.zero_()
        checkpoint = make_checkpoint(step, metrics, self.evaluator)
        self.history.add(checkpoint, net, self.evaluator.task.higher_is_better)
        return checkpoint

    def _evaluated_network(self) -> Network:
        weights = self.stepper.optimizer.weights(self.stepper.opt, self.net)
        if self.average:
            weights |= self.average.checkpoint(lambda: self.evaluator.validate(self.net, "loss"))
        if all(weights[k].data_ptr() == p.data_ptr() for k, p in self.net.named_parameters()):
            return self.net
        if self._twin is None:
            self._twin = copy.deepcopy(self.net)
        self._twin.load_state_dict(weights)
        self._refresh_statistics(self._twin)
        return self._twin

    @torch.no_grad()
    def _refresh_statistics(self, net: Network) -> None:
        """Re-estimate BatchNorm's statistics, which belong to the weights that were trained."""
        if not (norms := live_batch_norms(net.train())):
            return
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None  # a plain mean
        tuned = Network(TunedFeatures(net.features, self.hardware), net.head)
        with self.hardware.own_randomness():
            for batch in self.sampler.batches(range(_STATISTICS_BATCHES), self.hardware.device):
                tuned(batch.x[: self.train.micro_batch or len(batch)])

    def _save(self, path: Path) -> None:
        state = {
            "next_step": self._next_step,
            "loss_sum": self._loss_sum,
            "stepper": self.stepper.state_dict(),
            "average": self.average and self.average.state,
            "history": vars(self.history),
            "rng": torch.get_rng_state(),
            "gpu_rng": torch.cuda.get_rng_state() if self.hardware.is_gpu else None,
        }
        save(state, path)

    def _load(self, path: Path) -> None:
        state = load(path)
        self._next_step, self._loss_sum = state["next_step"], state["loss_sum"]
        self.stepper.load_state_dict(state["stepper"])
        if self.average:
            self.average.state = state["average"]
        self.history = History(**state["history"])
        torch.set_rng_state(state["rng"])
        if self.hardware.is_gpu:
            torch.cuda.set_rng_state(state["gpu_rng"])


def make_checkpoint(step: int, metrics: dict[str, dict[str, float]], by: Evaluator) -> Checkpoint:
    plain = {split: {k: float(v) for k, v in values.items()} for split, values in metrics.items()}
    return {"step": step, "metrics": plain, "scores": by.scores(plain)}


def save(state: Any, path: Path) -> None:
    # Given a file, not a path, torch lets the system's own error through when the disk is full.
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(state, file)


def load(path: Path) -> Any:
    return torch.load(path, weights_only=True)
