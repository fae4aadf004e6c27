"""One step's examples, on the device."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Batch:
    """A flat batch with an environment column. Environments may differ in size."""

    x: Any
    y: Tensor
    env: Tensor
    """[rows]: each row's environment, from 0 among those in this batch."""
    env_ids: Tensor
    """[environments in this batch]: their numbers, from 0 among all those being trained on."""
    step: int = 0

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, x=self.x[part], y=self.y[part], env=self.env[part])

    @property
    def members(self) -> Tensor:
        """[environments, rows]: 1 where the row is in the environment, else 0."""
        envs = torch.arange(len(self.env_ids), device=self.env.device)
        return (self.env == envs[:, None]).float()

    def env_means(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        """Average [rows, ...] within each environment, giving [environments, ...].

        `where` is a [rows] mask of those to count. An environment with none gets 0.
        """
        members = self.members if where is None else self.members * where
        weights = members / members.sum(1, keepdim=True).clamp(min=1)
        return torch.tensordot(weights.to(values.dtype), values, dims=1)

    def ranks(self) -> Tensor:
        """Return [rows]: each row's position within its own environment, from 0."""
        members = self.members
        return (members.cumsum(1) * members).sum(0).long() - 1
