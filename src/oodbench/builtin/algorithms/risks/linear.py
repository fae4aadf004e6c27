"""The forms that the papers give their methods for regression, as on the `sem` datasets."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oodbench.api import (
    Batch,
    Network,
    Objective,
    Outputs,
    Penalized,
    Phase,
    Regression,
    Rows,
    Run,
    Task,
    UserError,
)
from oodbench.builtin.algorithms.shared import cost

# Multiples of the largest r. From r = 0.1, they are the grid of the IRM paper's code.
_RATIOS = (1, 1e-1, 1e-2, 1e-3, 1e-4, 0)


def require_regression(task: Task) -> None:
    if not isinstance(task, Regression):
        raise UserError("per_feature = true is for regression. Leave it out for this dataset.")


def is_linear(run: Run) -> bool:
    """Tell whether the trial's model trains nothing but a linear head."""
    net = run.new_network()
    fixed = not any(parameter.requires_grad for parameter in net.features.parameters())
    return fixed and isinstance(net.head, nn.Linear)


def least_squares(run: Run, rows: Rows) -> Network:
    """Return the linear model that minimises the squared error on `rows`."""
    net = run.new_network()
    x = _design(run.features(net, rows), _has_bias(net)).double()
    y = torch.from_numpy(rows.targets).double()[:, None]
    return _with_weights(net, torch.linalg.lstsq(x, y, driver="gelsd").solution[:, 0])


def head_slopes(out: Outputs) -> Tensor:
    """Return [rows, features]: each loss's gradient in a linear head's weights, 2(ŷ − y)·x."""
    return 2 * (out.logits - out.targets[:, None]) * out.features


def feature_slopes(run: Run, net: Network, rows: Rows) -> Tensor:
    """Return [rows, features]: each loss's gradient in a scale on each feature, on the CPU."""
    features = run.features(net, rows).requires_grad_()
    outputs = net.from_features(features.to(next(net.parameters()).device)).cpu()
    losses = run.task.losses(outputs, torch.from_numpy(rows.targets))
    return torch.autograd.grad(losses.sum(), features)[0] * features.detach()


def fit_factored(run: Run, data: Rows, method: Penalized, halves: bool) -> Network:
    """Train IRM's predictor x·Φ·v for each r side by side, and return the best on validation."""
    net = run.new_network()
    ratios = torch.tensor(_RATIOS) / (1 + method.weight)
    factors = _Factors(len(ratios), net.head.get_parameter("weight").shape[1], _has_bias(net))
    objective = _FactoredRisk(run.task, method, ratios, halves)
    trained = run.train("sweep", data, Phase(objective, start=Network(net.features, factors)))
    candidates = [_with_weights(net, phi.sum(1)) for phi in trained.head.get_parameter("phi")]
    scores, metric = [run.validate(one) for one in candidates], run.task.metric_of(run.task.val)
    for number, (ratio, score) in enumerate(zip(ratios.tolist(), scores, strict=True)):
        measured = {} if score is None else {metric.name: score}
        run.record("ratios", "validation", {"r": ratio} | measured, number)
    costs = [cost(run.task, score) for score in scores]
    return candidates[costs.index(min(costs))]


class _Factors(nn.Module):
    """Independent predictors x·Φ·v, an output each. Φ starts at the identity, and v is all ones."""

    def __init__(self, count: int, width: int, bias: bool) -> None:
        super().__init__()
        self.intercept = bias
        self.phi = nn.Parameter(torch.eye(width + bias).repeat(count, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        return _design(features, self.intercept) @ self.phi.sum(2).T


class _FactoredRisk(Objective):
    """Σ over predictors of r·Σ_e MSE_e + (1 − r)·Σ_e mean((∇_v MSE_e)²), where r = ½ in warm-up."""

    ratios: Tensor

    def __init__(self, task: Task, method: Penalized, ratios: Tensor, halves: bool) -> None:
        super().__init__(task)
        self.halves, self.anneal = halves, method.anneal
        self.reset_optimizer_at = method.anneal if method.reset_optimizer else None
        self.register_buffer("ratios", ratios)
        self._last: tuple[object, list[Tensor]] = (None, [])

    def forward(self, net: Network, batch: Batch) -> Tensor:
        phi = net.head.get_parameter("phi")
        # The residual is (x, y)·(w, −1), so the second moments of (x, y) give every term.
        weights = F.pad(phi.sum(2), (0, 1), value=-1)
        whole, *parts = (moments @ weights.T for moments in self._moments(net, batch))
        risks = (whole * weights.T).sum((0, 1))
        slopes = [part[:, :-1].permute(2, 0, 1) @ phi for part in parts or [whole]]
        penalties = (slopes[0] * slopes[-1]).sum((1, 2)) * (4 / phi.shape[2])
        return penalties.lerp(risks, self.ratios if batch.step >= self.anneal else 0.5).sum()

    @torch.no_grad()
    def _moments(self, net: Network, batch: Batch) -> list[Tensor]:
        """Return [environments, d + 1, d + 1] for all rows, then for `halves` even and odd ones."""
        if batch.x is not self._last[0]:  # a full batch is one object at every step
            x = _design(net.features(batch.x), bool(net.head.intercept))
            both = torch.cat([x, batch.y[:, None]], 1)
            products, even = both[:, :, None] * both[:, None], batch.ranks() % 2 == 0
            masks = (None, even, ~even) if self.halves else (None,)
            self._last = (batch.x, [batch.env_means(products, mask) for mask in masks])
        return self._last[1]


def _has_bias(net: Network) -> bool:
    return net.head.bias is not None


def _design(features: Tensor, bias: bool) -> Tensor:
    return F.pad(features, (0, int(bias)), value=1)


@torch.no_grad()
def _with_weights(net: Network, weights: Tensor) -> Network:
    """Return a copy whose head has these weights, the bias last."""
    result = copy.deepcopy(net)
    sizes = [parameter.numel() for parameter in result.head.parameters()]
    for parameter, values in zip(result.head.parameters(), weights.split(sizes), strict=True):
        parameter.copy_(values)
    return result
