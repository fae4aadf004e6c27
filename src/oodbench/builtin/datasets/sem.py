"""The IRM paper's linear structural equation models (Arjovsky et al., 2019), and EIIL's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from oodbench.api import Array, Dataset, Protocol, Regression, Role, Rows, Split, Task
from oodbench.api.files import digest

CAUSES = 5
_ENVIRONMENTS: dict[str, tuple[Role, float]] = {
    "e=0.2": ("train", 0.2),
    "e=2": ("train", 2.0),
    "validation": ("val", 3.5),
    "test": ("test", 5.0),
}


class SEM(Dataset):
    """Regression on five causes and five effects of the target, under noise of changing scale."""

    variant: Literal["FOU", "FOS", "FEU", "FES", "POU", "POS", "PEU", "PES", "EIIL"] = "FOU"
    """Fully or Partly observed; hOmoskedastic or hEteroskedastic noise on the target; Unscrambled
    or Scrambled inputs. EIIL is the model of Creager et al. (2021), whose causes never shift."""
    size: Annotated[int, Field(ge=2, le=10**7)] = 1000
    """Rows in each environment: two for training, one for validation and one for the test."""

    def protocol(self) -> Protocol:
        infer = {"solver": "adam", "solver_lr": 1e-3, "solver_steps": 10_000, "per_feature": True}
        irm = {"weight": 9.0, "anneal": 0, "estimator": "square", "reset_optimizer": False}
        # IRM's penalty is so sharply curved that plain descent diverges at higher rates.
        descent = {"lr": 1e-5 if self.variant == "EIIL" else 1e-4}
        return Protocol(
            model={"name": "linear", "bias": False},
            # With no checkpoint on the way to choose, ERM's result is least squares.
            train={
                "steps": 10_000,
                "batch_size": "full",
                "eval_every": 10_000,
                "compile": False,
                "clip": 0.0,
            },
            defaults={
                **dict.fromkeys(("sgd", "momentum", "nesterov"), descent),
                "irm": irm | {"per_feature": True},
                "eiil": infer,
                "reiil": infer | {"keep": "best"},
                "rei-werm": infer | {"keep": "best"},
            },
        )

    def task(self) -> Task:
        return Regression(shape=(2 * CAUSES,))

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        # Drawn in the order of Mishra and Liu's code, so that seeds 0 to 2 are their three runs.
        stream, run = divmod(seed, 3)
        generator = torch.Generator().manual_seed(stream)
        scramble, inputs, targets = [self._draw(generator) for _ in range(run + 1)][-1]
        env = np.repeat(np.arange(len(_ENVIRONMENTS)), self.size)
        rows = Rows.of(self._inputs(inputs @ scramble, seed, "rows"), targets, env)
        for position, (name, (role, _)) in enumerate(_ENVIRONMENTS.items()):
            yield Split(name, role, rows[env == position], name if role == "train" else None)
        truth = np.repeat([1.0, 0.0], CAUSES)
        yield from self._probes("weights", np.eye(2 * CAUSES), scramble.T @ truth, seed)
        if self.variant.endswith("S"):
            yield from self._probes("unscrambled-weights", scramble, truth, seed)

    def _draw(self, generator: torch.Generator) -> tuple[NDArray, NDArray, NDArray]:
        """Return the scrambling matrix, every environment's causes and effects, and the targets."""

        def normal(rows: int, columns: int = CAUSES) -> NDArray:
            return torch.randn(rows, columns, generator=generator).double().numpy()

        scramble = np.eye(2 * CAUSES)
        if self.variant.endswith("S"):
            scramble = np.linalg.qr(normal(2 * CAUSES, 2 * CAUSES)).Q
        to_x, to_y, to_z = np.eye(CAUSES), np.zeros((CAUSES, CAUSES)), np.zeros((CAUSES, CAUSES))
        if self.variant.startswith("P"):
            to_x, to_y, to_z = (normal(CAUSES) / (2 * CAUSES) for _ in range(3))
        inputs, targets = [], []
        for _, e in _ENVIRONMENTS.values():
            n1, n2, n3, n4, _unused = (normal(self.size) for _ in range(5))
            noise_y, noise_z = (1, e) if self.variant[1] == "O" else (e, 1)
            hidden = e * n1
            x = 5 * n2 if self.variant == "EIIL" else hidden @ to_x + e * n2
            y = x + hidden @ to_y + noise_y * n3
            z = y + hidden @ to_z + noise_z * n4
            inputs.append(np.hstack([x, z]))
            targets.append(y.sum(1))
        return scramble, np.concatenate(inputs), np.concatenate(targets)

    def _probes(self, name: str, basis: NDArray, truth: NDArray, seed: int) -> Iterator[Split]:
        """Yield unit inputs, on which a linear model's squared error is that of its weights."""
        rows = Rows.of(self._inputs(basis, seed, name), truth)
        for kind, members in {"causal": truth != 0, "noncausal": truth == 0}.items():
            if members.any():
                yield Split(f"{name}/{kind}", "extra", rows[members])

    def _inputs(self, values: NDArray, seed: int, name: str) -> Array:
        return Array(values.astype(np.float32), digest(self.variant, self.size, seed, name))
