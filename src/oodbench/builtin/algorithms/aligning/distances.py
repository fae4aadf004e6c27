"""How far apart groups of features lie, as a mean over all pairs of groups."""

import torch
from torch import Tensor, nn

from oodbench.builtin.algorithms.shared import gaussian_kernel


class MomentDistance(nn.Module):
    """The mean squared difference of the means, plus that of the covariances."""

    def forward(self, features: Tensor, members: Tensor) -> Tensor:
        """`members` is [groups, rows]: 1 where the row is in the group, else 0."""
        (rows, width), sizes = features.shape, members.sum(1, keepdim=True)
        means = (members / sizes.clamp(min=1)) @ features
        centred = features - members.T @ means
        shares = members / (sizes - 1).clamp(min=1)
        if rows >= width:
            return _from_values(means) + _from_values((shares[:, None] * centred.T) @ centred)
        # Two covariances' inner product is a weighted sum of their rows' squared inner products,
        # which takes rows² numbers and not width² for each group.
        products = shares @ (centred @ centred.T / width).square() @ shares.T
        return _from_values(means) + _from_products(products)


class KernelDistance(nn.Module):
    """The squared maximum mean discrepancy, under Gaussian kernels of seven widths."""

    precisions: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("precisions", torch.logspace(-3, 3, 7), persistent=False)

    def forward(self, features: Tensor, members: Tensor) -> Tensor:
        shares = members / members.sum(1, keepdim=True).clamp(min=1)
        return _from_products(shares @ gaussian_kernel(features, self.precisions) @ shares.T)


def _from_values(values: Tensor) -> Tensor:
    """Return the mean squared difference of [groups, ...], over all pairs and entries."""
    groups = len(values)
    return 2 * groups / (groups - 1) * (values - values.mean(0)).square().mean()


def _from_products(products: Tensor) -> Tensor:
    """Return the mean squared distance of vectors that have these inner products."""
    groups = len(products)
    return 2 * groups / (groups - 1) * (products.diagonal().mean() - products.mean())
