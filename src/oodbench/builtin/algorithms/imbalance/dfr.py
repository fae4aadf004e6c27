import warnings
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import nn

from oodbench.api import (
    Algorithm,
    InapplicableError,
    Network,
    Phase,
    Risk,
    Rows,
    Run,
    Search,
    Task,
    UserError,
)

_STATISTICS_ROWS = 10_000
_NEVER = -30.0  # the logit of a class that has no examples


class DFR(Algorithm):
    """Refit ERM's last layer on group-balanced validation rows (Kirichenko et al., 2023).

    A group is one label in one environment.
    """

    c: Annotated[float, Field(gt=0), Search(0.01, 10, log=True)] = 1.0
    """C, the inverse strength of the L1 penalty."""
    draws: PositiveInt = 20
    """Balanced subsets whose coefficients are averaged."""
    share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Share of the validation rows that the layer is fitted on. Only the rest are scored."""

    def check(self, task: Task) -> None:
        if task.classes is None:
            raise InapplicableError(
                '"dfr" balances groups of environment and class, and this is a regression. '
                '"groupdro" reweights the environments of a regression.'
            )

    def validation_share(self) -> float:
        return self.share

    def fit(self, run: Run, data: Rows) -> Network:
        held = _with_every_class(run.validation, data)
        net = run.train("reference", data, Phase(Risk(run.task)))
        layer = _last_layer(net)
        sample = data[np.sort(run.rng.permutation(len(data))[:_STATISTICS_ROWS])]
        with layer.register_forward_hook(lambda _, inputs, outputs: inputs[0]):
            seen, features = (run.predict(net, rows).double().numpy() for rows in (sample, held))
        weight, bias = self._refit(seen, features, held, layer, run.rng)
        with torch.no_grad():
            layer.weight.copy_(torch.from_numpy(weight))
            if layer.bias is not None:
                layer.bias.copy_(torch.from_numpy(bias))
        return net

    def _refit(
        self,
        seen: NDArray,
        features: NDArray,
        held: Rows,
        layer: nn.Linear,
        rng: np.random.Generator,
    ) -> tuple[NDArray, NDArray]:
        """Return the layer's weight and bias, fitted on features standardised by `seen`."""
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        biased = layer.bias is not None
        scaler = StandardScaler(with_mean=biased).fit(seen)
        features = scaler.transform(features)
        model = LogisticRegression(
            C=self.c, l1_ratio=1, solver="liblinear", fit_intercept=biased, random_state=0
        )
        # Each class is fitted against the rest. Two classes need only one such fit.
        fitted = [1] if layer.out_features <= 2 else np.unique(held.targets)
        weight = np.zeros((max(2, layer.out_features), layer.in_features))
        bias = np.where(np.isin(np.arange(len(weight)), held.targets), 0.0, _NEVER)
        for _ in range(self.draws):
            subset = balanced_subset(held, rng)
            x, y = features[subset], held.targets[subset]
            for label in fitted:
                # From 1.10 on, scikit-learn announces that 1.12 drops `C` and this solver.
                with warnings.catch_warnings(action="ignore", category=FutureWarning):
                    model.fit(x, y == label)
                weight[label] += model.coef_[0] / self.draws
                bias[label] += np.sum(model.intercept_) / self.draws
        weight /= scaler.scale_
        bias -= weight @ scaler.mean_
        return weight[-layer.out_features :], bias[-layer.out_features :]


def balanced_subset(rows: Rows, rng: np.random.Generator) -> NDArray:
    """Return random positions: from every group, as many as the smallest group has."""
    pairs = np.stack([rows.env, rows.targets], axis=1)
    _, group, sizes = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
    shuffled = np.lexsort((rng.random(len(rows)), group.ravel()))
    return shuffled[(np.cumsum(sizes) - sizes)[:, None] + np.arange(sizes.min())].ravel()


def _with_every_class(held: Rows | None, data: Rows) -> Rows:
    if held is None:
        raise UserError('"dfr" fits on validation rows, so it cannot be another method\'s stage.')
    if len(missing := np.setdiff1d(data.targets, held.targets)):
        raise UserError(
            f'"dfr" fits on {len(held)} validation rows, and none is of class {missing[0]}. '
            "Raise its `share`, or hold out more rows for validation."
        )
    return held


def _last_layer(net: Network) -> nn.Linear:
    *_, layer = net.head.modules()
    if not isinstance(layer, nn.Linear):
        raise UserError('"dfr" refits a linear layer, and this model\'s head does not end in one.')
    return layer
