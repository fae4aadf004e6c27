from typing import Annotated, ClassVar

import torch
from pydantic import Field, PositiveFloat

from oodbench.api import Network, Optimizer, Search, State, Steps, Under


class ScheduleFree(Optimizer):
    """AdamW with averaging in place of momentum and of a schedule (Defazio et al., 2024)."""

    adaptive: ClassVar[bool] = True

    lr: Annotated[
        float,
        Field(gt=0),
        Search(1e-4, 1e-1, log=True),
        Under("fine-tuning", search=Search(3e-6, 3e-3, log=True), default=1e-4),
    ] = 2.5e-3
    """η, the learning rate."""
    weight_decay: Annotated[float, Field(ge=0), Search(1e-4, 1, log=True)] = 0.0
    """λ, decoupled."""
    beta1: Annotated[float, Field(gt=0, lt=1), Search(0.8, 0.98, complement=True)] = 0.9
    """β₁: gradients are taken this share of the way from the iterate to its average."""
    beta2: Annotated[float, Field(ge=0, lt=1), Search(0.9, 0.999, complement=True)] = 0.999
    """β₂, the decay of the mean square."""
    eps: PositiveFloat = 1e-8
    """ε, added outside the root."""
    warmup: Annotated[int, Field(ge=0), Search(1, Steps(0.1), log=True)] = 100
    """Steps over which the rate rises to `lr`. Its default is at most a tenth of `steps`."""

    def build(self, net: Network) -> torch.optim.Optimizer:
        from pytorch_optimizer import ScheduleFreeAdamW

        betas = (self.beta1, self.beta2)
        return ScheduleFreeAdamW(
            net.parameters(),
            self.lr,
            betas,
            self.weight_decay,
            warmup_steps=self.warmup,
            eps=self.eps,
        )

    def weights(self, opt: torch.optim.Optimizer, net: Network) -> State:
        # The library's eval() and train() move the live weights there and back, with rounding,
        # which would make training depend on how often it is evaluated.
        averages = {
            name: parameter.detach().lerp(opt.state[parameter]["z"], 1 - 1 / self.beta1)
            for name, parameter in net.named_parameters(remove_duplicate=False)
            if "z" in opt.state.get(parameter, ())
        }
        return net.state_dict() | averages
