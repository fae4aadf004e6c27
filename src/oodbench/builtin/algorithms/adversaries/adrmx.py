from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from oodbench.api import (
    SMALL_IMAGES,
    Batch,
    Network,
    Outputs,
    Phase,
    Rows,
    Run,
    Search,
    Task,
    Under,
)
from oodbench.builtin.algorithms.adversaries.critic import (
    CriticDepth,
    CriticSteps,
    CriticWidth,
    TakingTurns,
    WithCritic,
)
from oodbench.builtin.algorithms.shared import (
    ForClasses,
    mlp,
    others,
    require_small_batches,
    same,
)

_TEMPERATURE = 0.07
_LEAST_SHARE = 1e-5  # bounds the pull of a classmate that lies far off


class ADRMX(ForClasses, WithCritic):
    """Learn features as an invariant part plus an environment's part (Demirel et al., 2023).

    A second copy of the model gives the environment's part, so training costs twice as much.
    """

    adjusts: ClassVar = {
        "optimizer.lr": [
            Under("domainbed", search=Search(choices=[2e-5, 3e-5, 4e-5, 5e-5]), default=3e-5),
            Under(
                "domainbed",
                search=Search(choices=[5e-4, 1e-3, 2e-3, 3e-3]),
                default=3e-3,
                on=SMALL_IMAGES,
            ),
        ],
        "optimizer.beta1": [Under("domainbed", search=None, default=0.5)],
        "optimizer.beta2": [Under("domainbed", search=None, default=0.9)],
        "optimizer.weight_decay": [Under("domainbed", search=None, default=0.0)],
    }

    weight: NonNegativeFloat = 0.75
    """The weight of the critic's loss on the invariant part, which the network maximises."""
    domain_weight: NonNegativeFloat = 1.0
    """The weight of predicting the environment from its own part."""
    remix_weight: NonNegativeFloat = 1.0
    """The weight of classifying one row's invariant part plus a classmate's other part."""
    contrast_weight: NonNegativeFloat = 1.0
    """The weight of the contrastive losses, which draw classmates together."""
    critic_steps: CriticSteps = 2
    """How many of the trial's steps the critic takes for each one that the network takes."""
    critic_width: CriticWidth = 256
    """Units in each of the critic's hidden layers."""
    critic_depth: Annotated[CriticDepth, Search(choices=[7, 8, 9])] = 8
    """The critic's hidden layers."""

    def fit(self, run: Run, data: Rows) -> Network:
        require_small_batches(run, data)
        net, second = run.new_network(), run.new_network()
        return run.train("final", data, Phase(_Remix(run.task, self, second.features), start=net))


class _Remix(TakingTurns[ADRMX]):
    def __init__(self, task: Task, method: ADRMX, specific: nn.Module) -> None:
        super().__init__(task, method)
        self.specific = specific

    def setup(self, net: Network, width: int) -> None:
        narrowing = width, max(1, width // 2), max(1, width // 4)
        self.critic = mlp(width, *self.method.hidden_widths, self.envs)
        self.invariant_head = mlp(*narrowing, self.task.outputs)
        self.domain_head = mlp(*narrowing, self.envs)

    def shown(self, net: Network, batch: Batch) -> Tensor:
        return net.features(batch.x) - self.specific(batch.x)

    def critic_loss(self, shown: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(self.critic(shown), batch.env_ids[batch.env])

    def network_loss(self, net: Network, batch: Batch) -> Tensor:
        method, out, specific = (
            self.method,
            Outputs.of(self.task, net, batch),
            self.specific(batch.x),
        )
        invariant = out.features - specific
        risk = out.losses.mean()
        invariant_risk = self.task.losses(self.invariant_head(invariant), batch.y).mean()
        domain = F.cross_entropy(self.domain_head(specific), batch.env_ids[batch.env])
        remix = self._remixed_risk(net, invariant, specific, batch)
        contrast = _contrast(torch.stack([out.features, invariant]), batch)
        critic = self.critic_loss(invariant, batch)
        self.log(risk=risk, invariant_risk=invariant_risk, domain=domain, critic=critic)
        self.log(remix=remix, contrast=contrast)
        return (
            risk
            + invariant_risk
            + method.domain_weight * domain
            + method.remix_weight * remix
            + method.contrast_weight * contrast
            - method.weight * critic
        )

    def _remixed_risk(
        self, net: Network, invariant: Tensor, specific: Tensor, batch: Batch
    ) -> Tensor:
        """Remix two random rows of each class, from different environments."""
        classes = torch.arange(self.task.classes or 0, device=batch.y.device)
        lots = (batch.y == classes[:, None]) * (1 + batch.send(torch.randperm(len(batch))))
        first = lots.argmax(1)
        lot, second = (lots * (batch.env != batch.env[first, None])).max(1)
        remixed = invariant.index_select(0, first) + specific.index_select(0, second)
        return (self.task.losses(net.from_features(remixed), classes) * (lot > 0)).mean()


def _contrast(features: Tensor, batch: Batch) -> Tensor:
    """Return the sum of the supervised contrastive losses of [kinds, rows, width]."""
    directions, different = F.normalize(features, dim=2), others(batch)
    affinities = (directions @ directions.mT / _TEMPERATURE).masked_fill(~different, -torch.inf)
    classmates = same(batch.y) & different
    counts = classmates.sum(1, keepdim=True)
    pulls = -(affinities.softmax(2) + _LEAST_SHARE).log() * (classmates / counts.clamp(min=1))
    return pulls.sum() / ((counts > 0).sum() + 1)
