"""Loss scaling for fp16, with no wait for the device whatever the optimizer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_START, _GROWTH, _BACKOFF, _INTERVAL = 2.0**16, 2.0, 0.5, 2000  # as torch.amp.GradScaler's


class LossScale(nn.Module):
    """Leaves losses, gradients and steps as they are."""

    def scale(self, loss: Tensor) -> Tensor:
        return loss

    def unscaled(self, grads: list[Tensor]) -> list[Tensor]:
        return grads

    def screened(self, grads: list[Tensor]) -> list[Tensor]:
        """Return finite gradients, so that an overflow leaves no NaN in a method's own state."""
        return grads

    def unscale_(self, parameters: list[nn.Parameter]) -> None:
        pass

    def step(self, opt: torch.optim.Optimizer, direct: Callable[[], None]) -> None:
        direct()

    def end_update(self) -> None:
        pass


class DynamicLossScale(LossScale):
    """Once a gradient overflows, skips the rest of that update's steps and halves the scale."""

    factor: Tensor
    streak: Tensor
    overflowed: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("factor", torch.full((), _START, device=device))
        self.register_buffer("streak", torch.zeros((), dtype=torch.int32, device=device))
        self.register_buffer("overflowed", torch.zeros((), device=device))

    def scale(self, loss: Tensor) -> Tensor:
        return loss * self.factor

    def unscaled(self, grads: list[Tensor]) -> list[Tensor]:
        return list(torch._foreach_div(grads, self.factor))

    def screened(self, grads: list[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            self.overflowed.masked_fill_(~nn.utils.get_total_norm(grads, torch.inf).isfinite(), 1)
        return [grad.nan_to_num(0, 0, 0) for grad in grads]

    def unscale_(self, parameters: list[nn.Parameter]) -> None:
        if grads := [parameter.grad for parameter in parameters if parameter.grad is not None]:
            inverse = self.factor.reciprocal()
            torch._amp_foreach_non_finite_check_and_unscale_(grads, self.overflowed, inverse)

    def step(self, opt: Any, direct: Callable[[], None]) -> None:
        if getattr(opt, "_step_supports_amp_scaling", False):  # a fused kernel skips by itself
            opt.grad_scale, opt.found_inf = None, self.overflowed
            opt.step()
            del opt.grad_scale, opt.found_inf
        else:
            self._step_and_undo(opt)

    def end_update(self) -> None:
        torch._amp_update_scale_(
            self.factor, self.streak, self.overflowed, _GROWTH, _BACKOFF, _INTERVAL
        )
        self.overflowed.zero_()

    @torch.no_grad()
    def _step_and_undo(self, opt: torch.optim.Optimizer) -> None:
        """Step in any case, as only the device knows of an overflow, and let it choose the result.

        A skipped step still counts in the optimizer's counters, and state that it makes stays as
        a gradient of zero leaves it.
        """
        stepped = [p for group in opt.param_groups for p in group["params"] if p.grad is not None]
        for parameter in stepped:
            parameter.grad.nan_to_num_(0, 0, 0)
        kept = 1 - self.overflowed
        torch._foreach_mul_([parameter.grad for parameter in stepped], kept)
        before = self._changeable(opt, stepped)
        shares = torch._foreach_mul(list(before.values()), self.overflowed)
        opt.step()
        after = self._changeable(opt, stepped)
        changed = [after[key] for key in before]
        torch._foreach_mul_(changed, kept)
        torch._foreach_add_(changed, shares)

    def _changeable(self, opt: torch.optim.Optimizer, stepped: list[Tensor]) -> dict[Any, Tensor]:
        def tensors(parameter: Tensor) -> Iterator[tuple[Any, Tensor]]:
            for name, value in {"": parameter, **opt.state.get(parameter, {})}.items():
                # What an optimizer keeps on the host, as NAdam does, counts steps.
                beside = torch.is_tensor(value) and value.device == parameter.device
                if beside and value.is_floating_point() and name != "step":
                    yield (id(parameter), name), value

        return {key: value for parameter in stepped for key, value in tensors(parameter)}
