"""One update: loss, gradients, schedule and optimizer, with no wait for the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from oodbench.api import Batch, Network, Objective, Optimizer, Train
from oodbench.engine.fast.compiling import CompiledLoss, warn_uncompiled
from oodbench.engine.fast.placement import TunedFeatures
from oodbench.engine.hardware import Hardware
from oodbench.util.errors import UserError


class Stepper:
    def __init__(
        self,
        net: Network,
        objective: Objective,
        optimizer: Optimizer,
        train: Train,
        total: int,
        hardware: Hardware,
    ) -> None:
        self.net, self.objective = net, objective.to(hardware.device)
        self.optimizer, self.train, self.total = optimizer, train, total
        self._features = TunedFeatures(net.features, hardware)
        self._tuned = Network(self._features, net.head)
        self._compiled_loss: CompiledLoss | None = None
        # Texts come in ever new shapes, each of which would compile anew.
        pays = hardware.is_gpu and total >= 1000 and objective.task.modality != "text"
        if pays if train.compile == "auto" else train.compile:
            if objective.traceable and not train.micro_batch and not optimizer.needs_closure:
                self._compiled_loss = CompiledLoss(self.objective, self._tuned, hardware.device)
            else:
                self._features.compiled = True
        self._parameters = [p for p in net.parameters() if p.requires_grad]
        self._objective_state = [] if objective.traceable else list(self.objective.buffers())
        self._scaler = torch.amp.GradScaler(
            hardware.device.type, enabled=hardware.precision == "fp16"
        )
        self._micro_batch = train.micro_batch
        self.opt = optimizer.build(net)
        self._rates = [group["lr"] for group in self.opt.param_groups]

    def __call__(self, batch: Batch) -> Tensor:
        """Update the network, and return the objective's value before the update."""
        if batch.step == self.objective.reset_optimizer_at:
            self.opt = self.optimizer.build(self.net)
        factor = self.train.lr_factor(batch.step, self.total)
        for group, rate in zip(self.opt.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        if self.optimizer.needs_closure:
            return self._step_with_closure(batch)
        loss = self._gradients(batch)
        self._scaler.step(self.opt)
        self._scaler.update()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {key: part.state_dict() for key, part in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, part in self._stateful().items():
            part.load_state_dict(state[key])

    def _stateful(self) -> dict[str, Any]:
        return {
            "net": self.net,
            "objective": self.objective,
            "optimizer": self.opt,
            "scaler": self._scaler,
        }

    def _step_with_closure(self, batch: Batch) -> Tensor:
        losses: list[Tensor] = []

        def closure() -> Tensor:
            buffers = [*self.net.buffers(), *self.objective.buffers()] if losses else []
            with torch.enable_grad(), _unchanged(buffers):
                losses.append(self._gradients(batch))
            return losses[-1]

        self.optimizer.step(self.opt, closure)
        return losses[0]

    def _gradients(self, batch: Batch) -> Tensor:
        before = [buffer.clone() for buffer in self._objective_state]
        while True:
            for parameter in self._parameters:
                parameter.grad = None
            try:
                loss = self._accumulate(batch)
                break
            except Exception as error:
                if self._compiled_loss or self._features.compiled:
                    # If the fault is not the compiler's, it comes again with a plain traceback.
                    self._compiled_loss, self._features.compiled = None, False
                    warn_uncompiled(error)
                elif isinstance(error, torch.OutOfMemoryError):
                    self._shrink(len(batch))
                else:
                    raise
                _restore(self._objective_state, before)
        self._scaler.unscale_(self.opt)
        if self.train.l2:
            self._add_l2(batch.step)
        if self.train.clip:
            nn.utils.clip_grad_norm_(self._parameters, self.train.clip)
        return loss

    def _accumulate(self, batch: Batch) -> Tensor:
        size = self._micro_batch
        if self._compiled_loss:
            return self._backward(self._compiled_loss(batch), batch.step)
        if not 0 < size < len(batch):
            return self._backward(self.objective(self._tuned, batch), batch.step)
        if self.objective.additive:
            parts = (batch[start : start + size] for start in range(0, len(batch), size))
            shares = (self.objective(self._tuned, p) * (len(p) / len(batch)) for p in parts)
            return torch.stack([self._backward(share, batch.step) for share in shares]).sum()
        # A penalty couples the rows, so it sees the whole batch's features, and each
        # micro-batch's activations are recomputed on the way back.
        self._features.recompute_rows = size
        loss = self.objective(self._tuned, batch)
        with _unchanged(list(self.net.buffers())):
            return self._backward(loss, batch.step)

    def _backward(self, loss: Tensor, step: int) -> Tensor:
        divisor = self.objective.divisor(step)
        self._scaler.scale(loss if divisor == 1 else loss / divisor).backward()
        return loss.detach()

    @torch.no_grad()
    def _add_l2(self, step: int) -> None:
        slope = 2 * self.train.l2 / self.objective.divisor(step)
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad.add_(parameter, alpha=slope)

    def _shrink(self, rows: int) -> None:
        size = min(self._micro_batch or rows, rows)
        if size == 1 or live_batch_norms(self.net):
            cause = "the model is too large" if size == 1 else "BatchNorm needs them together"
            raise UserError(
                f"Out of GPU memory at {size} rows a pass, and {cause}. Lower train.batch_size, "
                "set train.micro_batch, choose a smaller model, or run fewer --workers."
            ) from None
        self._micro_batch = (size + 1) // 2


def live_batch_norms(net: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    """Return the layers that now normalise by their batch's statistics."""
    norms = (m for m in net.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return [norm for norm in norms if norm.training]


@contextmanager
def _unchanged(buffers: list[Tensor]) -> Iterator[None]:
    before = [buffer.clone() for buffer in buffers]
    yield
    _restore(buffers, before)


@torch.no_grad()
def _restore(buffers: list[Tensor], values: list[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value)
