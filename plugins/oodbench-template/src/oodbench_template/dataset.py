from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from oodbench.api import Classification, Dataset, Protocol, Rows, Split, Task, domain_splits

AGREEMENT = {"strong": 0.95, "weak": 0.8, "reversed": 0.1}


class Shortcut(Dataset):
    """Two features: a noisy cause, and a shortcut that depends on the domain."""

    size: Annotated[int, Field(ge=10)] = 500
    """Rows in each domain."""
    noise: PositiveFloat = 1.0
    """Standard deviation of the cause about ±1."""

    def protocol(self) -> Protocol:
        train = {"steps": 201, "batch_size": 64, "eval_every": 50}
        return Protocol(model={"name": "example-model"}, train=train, test="reversed")

    def domains(self) -> Sequence[str]:
        return list(AGREEMENT)

    def task(self) -> Task:
        return Classification(shape=(2,), outputs=2)

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        # A dataset with files reads them from under `raw`.
        rng = np.random.default_rng(seed)
        env = np.repeat(np.arange(len(AGREEMENT)), self.size)
        labels = rng.integers(2, size=len(env))
        signs = 2 * labels - 1
        agrees = rng.random(len(env)) < np.array(list(AGREEMENT.values()))[env]
        cause = rng.normal(signs, self.noise)
        shortcut = rng.normal(np.where(agrees, signs, -signs), 0.1)
        rows = Rows.of(np.stack([cause, shortcut], axis=1), labels, env)
        return domain_splits(rows, self.domains(), seed)
