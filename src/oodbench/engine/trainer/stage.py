"""Training one stage, from its start or from where it was interrupted."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oodbench.api import Batch, Network, Objective, Optimizer, Rows, Train
from oodbench.data.sampling import Needs, Sampler
from oodbench.engine.fast.placement import live_batch_norms
from oodbench.engine.trainer.averaging import make_average
from oodbench.engine.trainer.evaluation import DivergedError, Evaluator
from oodbench.engine.trainer.history import History
from oodbench.engine.trainer.overrides import overrides
from oodbench.engine.trainer.saving import load, save
from oodbench.engine.trainer.step import Stepper
from oodbench.store.records import Checkpoint
from oodbench.util.errors import UserError, suggest

_STATISTICS_BATCHES = 20


class PausedError(BaseException):
    """An observer stops the stage at this checkpoint, from which it can go on later.

    Like an interrupt, it passes through an algorithm's own `except Exception`.
    """

    def __init__(self, val_score: float | None) -> None:
        self.val_score = val_score


@dataclass(frozen=True)
class Observer:
    on_checkpoint: Callable[[Checkpoint, bool], None] = lambda checkpoint, selectable: None
    on_step: Callable[[int, int], None] = lambda step, total: None

    def catch_up(self, history: History, recipe: "Recipe") -> None:
        for checkpoint in history.checkpoints:
            self.on_checkpoint(checkpoint, recipe.may_select(checkpoint.step, history))


@dataclass(frozen=True, eq=False)
class Recipe:
    """A `Phase`, with the trial's settings filled in."""

    rows: Rows
    objective: Objective
    train: Train
    optimizer: Optimizer
    rate: float = 1.0
    frozen: tuple[str, ...] = ()
    unlabeled: Rows | None = None
    select_before_penalty: bool = False

    @property
    def steps(self) -> int:
        return self.train.total_steps(len(self.rows))

    def may_select(self, step: int, history: History) -> bool:
        """The last step always may be."""
        return self.select_before_penalty or step >= min(history.penalty_from or 0, self.steps - 1)

    def check(self, objective: Objective, net: Network) -> None:
        """Raise if the objective cannot work as it is meant to."""
        check = type(objective).check if overrides(objective, "check") else Objective.check
        check(objective, net, self.rows)
        size = self.train.batch_size
        if size != "full" and size < objective.min_envs:
            raise UserError(f"it needs a train.batch_size of at least {objective.min_envs}.")
        if objective.views > 1 and not self.rows.inputs.augments:
            raise UserError("it compares augmented views, and these inputs are not augmented.")


class Stage:
    def __init__(self, net: Network, recipe: Recipe, evaluator: Evaluator, seed: int) -> None:
        """`net` is placed, and the parts that the recipe names are frozen."""
        self.net, self.recipe, self.evaluator = net, recipe, evaluator
        self.hardware, self.total, train = evaluator.hardware, recipe.steps, recipe.train
        objective = self._set_up(copy.deepcopy(recipe.objective))
        unlabeled = recipe.unlabeled if objective.uses_unlabeled else None
        balanced = train.balance or objective.uses_envs or objective.min_envs > 1
        needs = Needs(objective.min_envs, objective.views, unlabeled)
        self.sampler = Sampler(recipe.rows, train, balanced, seed, needs)
        self.stepper = Stepper(
            net, objective, recipe.optimizer, train, self.total, self.hardware, recipe.rate
        )
        self.average = make_average(net, train, objective.average_from)
        start = objective.penalty_from
        self.history = History(penalty_from=None if start is None else int(start))
        self._next_step = 0
        self._sums: dict[str, tuple[Any, int]] = {}
        self._twin: Network | None = None
        self._train_mode(net)

    def run(
        self, observer: Observer, resume_file: Path, save_every: float, keep_in: Path | None = None
    ) -> History:
        """Train to the last step. `keep_in` receives the weights of every checkpoint."""
        if state := load(resume_file):
            self._load(state)
        observer.catch_up(self.history, self.recipe)
        train, rows = self.recipe.train, len(self.recipe.rows)
        save_at = time.monotonic() + save_every
        for batch in self.sampler.batches(range(self._next_step, self.total), self.hardware.device):
            if batch.step == self.stepper.objective.penalty_from:
                # SWAD would otherwise end its valley here, and keep a model with no penalty.
                self.average = make_average(self.net, train, self.stepper.objective.average_from)
            self.step(batch)
            is_checkpoint = train.is_checkpoint(batch.step, rows)
            # Reading the loss would make a GPU wait, so there it is read only at checkpoints.
            reads = is_checkpoint or not self.hardware.is_gpu
            if reads and not math.isfinite(self._sums["objective"][0]):
                raise DivergedError
            if is_checkpoint:
                selectable = self.recipe.may_select(batch.step, self.history)
                checkpoint = self._checkpoint(batch.step, selectable)
                if keep_in:
                    save(self.history.last, keep_in / f"{batch.step}.pt")
                try:
                    observer.on_checkpoint(checkpoint, selectable)
                except PausedError:
                    self._save(resume_file)
                    raise
            observer.on_step(self._next_step, self.total)
            if time.monotonic() >= save_at and self._next_step < self.total:
                self._save(resume_file)
                save_at = time.monotonic() + save_every
        self.stepper.finish()
        return self.history

    def step(self, batch: Batch) -> None:
        self._add("objective", self.stepper(batch))
        logged = self.stepper.objective.logged
        for name, term in logged.items():
            self._add(f"objective/{name}", term)
        logged.clear()
        self._next_step = batch.step + 1
        if self.average:
            self.average.update(batch.step)

    def _add(self, name: str, term: Tensor | float) -> None:
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = total + (term if torch.is_tensor(term) else float(term)), count + 1

    def _set_up(self, objective: Objective) -> Objective:
        rows = self.recipe.rows
        if not hasattr(objective, "envs"):
            objective.envs = rows.env_count
        self.recipe.check(objective, self.net)
        if overrides(objective, "setup"):
            width = self.evaluator.outputs(self.net, rows[:2], head=False).shape[1]
            objective.setup(self.net, width)
        return objective

    def _train_mode(self, net: Network) -> Network:
        net.train()
        for name in self.recipe.frozen:
            net.get_submodule(name).eval()
        return net

    def _checkpoint(self, step: int, selectable: bool) -> Checkpoint:
        net, stepper, history = self._evaluated_network(), self.stepper, self.history
        found = self.evaluator.measure(net)
        found.metrics["train"] |= {name: float(sum_) / n for name, (sum_, n) in self._sums.items()}
        self._sums = {}
        history.backward_passes = stepper.backward_passes
        if stepper.micro_batch != self.recipe.train.micro_batch:
            history.micro_batch = stepper.micro_batch
        return history.add(step, found, net, self.evaluator, selectable)

    def _evaluated_network(self) -> Network:
        optimizing = self.stepper.optimizing
        weights = optimizing.plugin.weights(optimizing.opt, self.net)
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
        if not (norms := live_batch_norms(self._train_mode(net))):
            return
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None  # a plain mean
        size = self.stepper.micro_batch
        with self.hardware.own_randomness():
            for batch in self.sampler.batches(range(_STATISTICS_BATCHES), self.hardware.device):
                net(batch.x[: max(size, 2)] if size else batch.x)

    def _save(self, path: Path) -> None:
        state = {
            "next_step": self._next_step,
            "sums": self._sums,
            "stepper": self.stepper.state_dict(),
            "average": self.average and self.average.state,
            "history": self.history.state_dict(),
            "random": self.hardware.random_state(),
        }
        save(state, path)

    def _load(self, state: dict[str, Any]) -> None:
        self._next_step, self._sums = state["next_step"], state["sums"]
        self.stepper.load_state_dict(state["stepper"])
        if self.average:
            self.average.state = state["average"]
        self.history = History.from_state_dict(state["history"])
        self.hardware.set_random_state(state["random"])


@contextmanager
def freezing(net: nn.Module, names: tuple[str, ...]) -> Iterator[None]:
    """Keep the named parts of a network from training, inside the block."""
    parts = dict(net.named_modules(remove_duplicate=False))
    for name in set(names) - parts.keys():
        hint = suggest(name, dict(net.named_children()))
        raise UserError(f'The network has no part "{name}" to freeze. {hint}')
    frozen = [p for name in names for p in parts[name].parameters() if p.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(True)
