"""One step's examples, on the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.data.inputs import send
from oodbench.data.rows import Rows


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
    other_views: tuple[Any, ...] = ()
    unlabeled: Any = None
    """Inputs from the held-out domain, as many as an environment has, if the spec allows them."""
    spans: tuple[slice, ...] = ()
    """Where each environment's rows lie, if they lie together."""
    drawn: tuple[Rows, NDArray] | None = None
    """The stage's rows, and this batch's positions among them."""
    known: dict[str, Tensor] | None = None
    """`env`, and what has been derived from it. Batches that are laid out alike share this."""

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, part: slice) -> Self:
        return replace(
            self,
            x=self.x[part],
            y=self.y[part],
            env=self.env[part],
            other_views=tuple(view[part] for view in self.other_views),
            spans=(),
            drawn=self.drawn and (self.drawn[0], self.drawn[1][part]),
        )

    @property
    def views(self) -> tuple[Any, ...]:
        """`x`, and as many other augmentations of it as `Objective.views` asks for."""
        return self.x, *self.other_views

    @property
    def rows(self) -> Rows:
        """The same examples on the host, where reading targets or columns takes no wait."""
        if self.drawn is None:
            raise ValueError("This batch was not drawn from `Rows`.")
        return self.drawn[0][self.drawn[1]]

    @property
    def index(self) -> Tensor:
        """[rows]: each row's `Rows.index`, which for `fit`'s data counts from 0."""
        return self.send(self.rows.index)

    @property
    def columns(self) -> dict[str, Tensor]:
        """Each numeric column of the rows."""
        columns = self.rows.columns.items()
        return {name: self.send(values) for name, values in columns if values.dtype.kind in "biuf"}

    def send(self, values: Tensor | NDArray) -> Tensor:
        """Move values from the host to the batch's device, with no wait for it."""
        return send(values, self.y.device)

    def rng(self) -> np.random.Generator:
        """Return a generator for draws on the host. It follows torch's own, and so resumes."""
        return np.random.default_rng(int(torch.randint(2**62, ())))

    def by_env(self) -> list[Self]:
        """Return each environment's rows as a batch of their own."""
        parts: Any = self.spans or [self.env == env for env in range(len(self.env_ids))]
        return [
            replace(one := self[part], env=one.env * 0, env_ids=self.env_ids[env : env + 1])
            for env, part in enumerate(parts)
        ]

    @property
    def members(self) -> Tensor:
        """[environments, rows]: 1 where the row is in the environment, else 0."""
        return self._derived("members", _members)

    @property
    def shares(self) -> Tensor:
        """[environments, rows]: each row's weight in its environment's mean."""
        return self._derived("shares", lambda batch: _shares(batch.members))

    def env_means(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        """Average [rows, ...] within each environment, giving [environments, ...].

        `where` is a [rows] mask of those to count. An environment with none gets 0.
        """
        weights = self.shares if where is None else _shares(self.members * where)
        return torch.tensordot(weights.to(values.dtype), values, dims=1)

    def ranks(self) -> Tensor:
        """Return [rows]: each row's position within its own environment, from 0."""
        return self._derived("ranks", _ranks)

    def _derived(self, name: str, compute: Callable[["Batch"], Tensor]) -> Tensor:
        known = self.known
        if torch.compiler.is_compiling() or known is None or known["env"] is not self.env:
            return compute(self)
        if name not in known:
            known[name] = compute(self)
        return known[name]


def _members(batch: Batch) -> Tensor:
    envs = torch.arange(len(batch.env_ids), device=batch.env.device)
    return (batch.env == envs[:, None]).float()


def _shares(members: Tensor) -> Tensor:
    return members / members.sum(1, keepdim=True).clamp(min=1)


def _ranks(batch: Batch) -> Tensor:
    members = batch.members
    return (members.cumsum(1) * members).sum(0).long() - 1
