import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from oodbench.api import Batch, InapplicableError, Network, Outputs, Phase, Rows, Run
from oodbench.builtin.algorithms.shared import Configured, ForClasses

_WIDEST = 2048


class SelfReg(ForClasses):
    """Pull the features and logits of rows of one class together (Kim et al., 2021)."""

    feature_weight: NonNegativeFloat = 0.3
    """The weight of the features' distance, where that of the logits is 1."""

    def fit(self, run: Run, data: Rows) -> Network:
        if run.settings.batch_size == 1:
            raise InapplicableError("it pairs the rows of a batch, and train.batch_size is 1.")
        return run.train("final", data, Phase(_SelfContrast(run.task, self)))


class _SelfContrast(Configured[SelfReg]):
    uses_envs = False

    def setup(self, net: Network, width: int) -> None:
        hidden = min(2 * width, max(width, _WIDEST))
        self.projection = nn.Sequential(
            *_normalised(width, hidden),
            nn.ReLU(),
            *_normalised(hidden, hidden),
            nn.ReLU(),
            *_normalised(hidden, width),
        )

    def forward(self, net: Network, batch: Batch) -> Tensor:
        out = Outputs.of(self.task, net, batch)
        share = batch.rng().beta(0.5, 0.5)
        partners = classmates(batch), classmates(batch)

        def distance(own: Tensor, theirs: Tensor) -> Tensor:
            """To one classmate, and to a blend of it with another."""
            first, second = (theirs.index_select(0, partner) for partner in partners)
            return F.mse_loss(own, second.lerp(first, share)).lerp(F.mse_loss(own, first), share)

        of_features = distance(out.features, self.projection(out.features))
        penalty = distance(out.logits, out.logits) + self.method.feature_weight * of_features
        self.log(risk=(risk := out.losses.mean()), penalty=penalty)
        return risk + risk.detach().clamp(max=1) * penalty


def _normalised(inputs: int, outputs: int) -> list[nn.Module]:
    norm = nn.BatchNorm1d(outputs, track_running_stats=False)
    return [nn.Linear(inputs, outputs, bias=False), norm]


def classmates(batch: Batch) -> Tensor:
    """Return a random permutation of the rows that keeps each within its class."""
    keys = batch.y * len(batch) + batch.send(torch.randperm(len(batch)))
    return keys.argsort()[batch.y.argsort(stable=True).argsort()]
