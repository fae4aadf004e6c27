"""One update: loss, gradients, schedule and optimizer, with no wait for the device."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oodbench.api import Batch, Network, Objective, Optimizer, Train
from oodbench.engine.fast.checking import CompileCheck
from oodbench.engine.fast.compiling import CompiledLoss
from oodbench.engine.fast.placement import even_passes, feature_passes, live_batch_norms
from oodbench.engine.fast.replaying import ReplayedLoss, suits
from oodbench.engine.hardware import Hardware
from oodbench.engine.trainer.optimizing import Optimizing, rate_multiples, trainable
from oodbench.engine.trainer.overrides import module_rates, overrides
from oodbench.engine.trainer.rewinding import Rewinder, unchanged_buffers
from oodbench.engine.trainer.scaling import DynamicLossScale, LossScale
from oodbench.engine.trainer.updates import Reached, Update, Wanted
from oodbench.util.errors import UserError


class Stepper:
    """Updates a placed network by an objective that has been set up."""

    def __init__(
        self,
        net: Network,
        objective: Objective,
        optimizer: Optimizer,
        train: Train,
        total: int,
        hardware: Hardware,
        rate: float = 1.0,
    ) -> None:
        self.net, self.objective = net, objective.to(hardware.device)
        self._train, self._total, self._hardware, self._rate = train, total, hardware, rate
        self._is_loss = not overrides(objective, "update")
        self._passes = feature_passes(net, objective)
        self._scale = (
            DynamicLossScale(hardware.device) if hardware.precision == "fp16" else LossScale()
        )
        multiples = rate_multiples(net, train, module_rates(objective))
        joint = _joined(net, objective) if trainable(objective) else net
        if not multiples.keys() <= {*net.parameters(), *objective.parameters()}:
            raise UserError(
                f"{type(objective).__name__}.rates names a module that is not being trained. "
                "For a part of the network, set it in `setup`, which gets the stage's own copy."
            )
        self.optimizing = Optimizing(optimizer, joint, multiples, train, self._scale)
        self._inner: dict[str, tuple[nn.Module, Optimizing]] = {}
        self._rewinder = Rewinder(objective, hardware, optimizer.needs_closure)
        self.micro_batch = train.micro_batch
        self.backward_passes = 0
        self._compiled_loss: CompiledLoss | None = None
        self._compile_check = CompileCheck(hardware)
        self._compiling = self._choose_compiling()
        self._replayed: ReplayedLoss | None = None
        on_cpu = not (hardware.is_gpu or self._compiling)
        if on_cpu and self._is_one_graph() and suits(net, objective, optimizer, total):
            self._replayed = ReplayedLoss(objective, net, self.optimizing.parameters, self._undoing)

    def __call__(self, batch: Batch) -> Tensor:
        """Update the network, and return the objective's value before the update."""
        resets = self.objective.reset_optimizer_at
        if batch.step in (resets if isinstance(resets, tuple) else (resets,)):
            self.optimizing.reset()
        self._rewinder.mark()
        while True:
            update, passes = Update(self, batch), self.backward_passes
            self._size_passes()
            try:
                self._compiling = self._compiling and self._compiled_agrees(batch)
                self._run(update)
                self._scale.end_update()
                return update.value
            except torch.OutOfMemoryError:
                if update.moved:
                    raise
            self._shrink(len(batch))  # out here, where the failed pass's memory is free again
            self._rewinder.restore_buffers()
            self.backward_passes = passes

    def rate(self, step: int) -> float:
        scheduled = self._train.lr_factor(step, self._total)
        return float(self._rate * self.objective.rate_factor(step) * scheduled)

    def replay(self, batch: Batch, wanted: Wanted) -> Tensor:
        """Compute one step's gradients again, from the update's first state, and change nothing."""
        with self._rewinder.at_start(*{self.optimizing.net, wanted.optimizing.net}):
            try:
                self._run(Update(self, batch, wanted))
            except Reached as reached:
                return reached.loss
        name = type(self.objective).__name__
        raise UserError(f"{name}.update must take the same steps whenever it gets the same batch.")

    def backward(self, loss: Tensor, batch: Batch, parameters: list[nn.Parameter]) -> Tensor:
        """Give these parameters the loss's gradients."""
        self._accumulate(loss, batch, parameters)
        self._scale.unscale_(parameters)
        self.backward_passes += 1
        return loss.detach()

    def gradients(self, loss: Tensor, of: list[nn.Parameter], create_graph: bool) -> list[Tensor]:
        with self._recomputing():
            grads = torch.autograd.grad(
                self._scale.scale(loss), of, None, True, create_graph, materialize_grads=True
            )
        self.backward_passes += 1
        return self._scale.screened(self._scale.unscaled(list(grads)))

    def inner_copy(self, of: nn.Module) -> tuple[nn.Module, Optimizing]:
        name = next((name for name, module in self._modules().items() if module is of), None)
        if name is None:
            raise ValueError("step.inner takes the network, or a part of it or of the objective.")
        if name not in self._inner:
            twin, outer = copy.deepcopy(of), self.optimizing
            pairs = zip(of.parameters(), twin.parameters(), strict=True)
            multiples: dict[Tensor, float] = {
                ours: outer.multiples[p] for p, ours in pairs if p in outer.multiples
            }
            net = twin if isinstance(twin, Network) else Network(nn.Identity(), twin)
            self._inner[name] = (
                twin,
                Optimizing(outer.plugin, net, multiples, self._train, self._scale),
            )
            self._passes += feature_passes(twin)
            self._size_passes()
        return self._inner[name]

    def finish(self) -> None:
        """Leave the network as it was placed."""
        self.optimizing.clear()
        for one in self._passes:
            one.compiled, one.recompute_rows = False, 0

    def state_dict(self) -> dict[str, Any]:
        return {key: part.state_dict() for key, part in self._stateful().items()} | {
            "inner": {name: inner.state_dict() for name, (_, inner) in self._inner.items()},
            "counts": [self.micro_batch, self.backward_passes],
            "compiling": self._compiling,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, part in self._stateful().items():
            part.load_state_dict(state[key])
        for name, inner in state["inner"].items():
            self.inner_copy(self._modules()[name])[1].load_state_dict(inner)
        self.micro_batch, self.backward_passes = state["counts"]
        self._compiling &= state["compiling"]

    def _stateful(self) -> dict[str, Any]:
        return {
            "net": self.net,
            "objective": self.objective,
            "optimizer": self.optimizing,
            "scale": self._scale,
        }

    def _modules(self) -> dict[str, nn.Module]:
        both = self.net.named_modules(prefix="net"), self.objective.named_modules(prefix="own")
        return {name: module for named in both for name, module in named}

    def _size_passes(self) -> None:
        whole = self._is_loss and self.objective.additive
        for one in self._passes:
            # A penalty couples the rows, so it sees the whole batch's features, and each pass's
            # activations are computed again on the way back.
            one.recompute_rows = 0 if whole else self.micro_batch

    def _run(self, update: Update) -> None:
        if self._is_loss:
            update.descend(self.optimizing, lambda: self._differentiate(update.batch))
        else:
            self.objective.update(self.net, update.batch, update)

    def _differentiate(self, batch: Batch) -> Tensor:
        if self._replayed:
            loss = self._replayed(
                batch, lambda own: self._accumulate(self.objective(self.net, own), batch)
            )
        else:
            loss = self._accumulate_loss(batch, self._compiling)
        self._scale.unscale_(self.optimizing.parameters)
        self.backward_passes += 1
        return loss

    def _accumulate_loss(self, batch: Batch, compiling: bool) -> Tensor:
        for one in self._passes:
            one.compiled = compiling and not self._compiled_loss
        if compiling and self._compiled_loss:
            return self._accumulate(self._compiled_loss(batch), batch)
        if not (self.objective.additive and 0 < self.micro_batch < len(batch)):
            return self._accumulate(self.objective(self.net, batch), batch)
        parts = (batch[part] for part in even_passes(len(batch), self.micro_batch, self.net))
        shares = (self.objective(self.net, part) * (len(part) / len(batch)) for part in parts)
        return torch.stack([self._accumulate(share, batch) for share in shares]).sum()

    def _accumulate(self, loss: Tensor, batch: Batch, inputs: Any = None) -> Tensor:
        divisor = self.objective.divisor(batch.step)
        with self._recomputing():
            self._scale.scale(loss if divisor == 1 else loss / divisor).backward(inputs=inputs)
        return loss.detach()

    def _recomputing(self) -> Any:
        """Return a block in which passes that run again do not count in BatchNorm's statistics."""
        again = [one.features for one in self._passes if one.recompute_rows]
        return unchanged_buffers(*again) if again else nullcontext()

    def _choose_compiling(self) -> bool:
        train, objective = self._train, self.objective
        # Texts come in ever new shapes, each of which would compile anew.
        pays = self._hardware.is_gpu and self._total >= 1000 and objective.task.modality != "text"
        # Compiled code has no second derivatives, which a method's own update may take.
        if not self._is_loss or not (pays if train.compile == "auto" else train.compile):
            return False
        if self._is_one_graph():
            self._compiled_loss = CompiledLoss(objective, self.net, self._hardware.device)
        return True

    def _is_one_graph(self) -> bool:
        """Tell whether every step takes one gradient, by the same operators."""
        once = not (self._train.micro_batch or self.optimizing.plugin.needs_closure)
        return once and self._is_loss and self.objective.traceable

    @contextmanager
    def _undoing(self) -> Iterator[None]:
        """Run a block from the update's start, and leave no trace of it, gradients included."""
        self.optimizing.clear()
        with self._rewinder.at_start(self.net):
            yield
        self.optimizing.clear()

    def _compiled_agrees(self, batch: Batch) -> bool:
        """Hold compiled code against eager code, on each shape of batch and under each penalty."""
        case = len(batch), len(batch.env_ids), batch.step >= (self.objective.penalty_from or 0)
        return self._compile_check.passes(case, partial(self._dry_run, batch))

    def _dry_run(self, batch: Batch, compiling: bool) -> list[Tensor]:
        """Return the loss and every gradient, and change nothing."""
        with self._undoing():
            loss = self._accumulate_loss(batch, compiling).clone()
            grads = [
                torch.zeros_like(p) if p.grad is None else p.grad.clone()
                for p in self.optimizing.parameters
            ]
        return [loss, *self._scale.unscaled(grads)]

    def _shrink(self, rows: int) -> None:
        size = min(self.micro_batch or rows, rows)
        if size == 1 or live_batch_norms(self.net):
            cause = "the model is too large" if size == 1 else "BatchNorm needs them together"
            raise UserError(
                f"Out of GPU memory at {size} rows a pass, and {cause}. Lower train.batch_size, "
                "set train.micro_batch, choose a smaller model, or run fewer --workers."
            )
        self.micro_batch, self._compiling = (size + 1) // 2, False


def _joined(net: Network, objective: Objective) -> Network:
    """Return a network that also holds the objective's parameters, for the optimizer to find."""
    joint = Network(net.features, net.head, net.taps)
    joint.others = nn.ModuleList([net, objective])
    return joint
