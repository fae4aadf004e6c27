"""The plugins that release 0.1's guide shows, with the imports that its docs use."""

# ruff: noqa: F401, F403, F405
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from oodbench import hookimpl
from oodbench.api import *
from oodbench.builtin.optimizers.plain import Momentum
from oodbench.data.images import Images
from oodbench.data.text import Texts


class RiskGap(Penalized):
    """Penalise the gap between the highest and the lowest risk of an environment."""

    def penalty(self, out, batch):
        risks = batch.env_means(out.losses)
        return risks.max() - risks.min()


class Clipped(Optimizer):
    """What `oodbench show` says first."""

    limit: Annotated[float, Field(gt=0), Search(0.01, 10, log=True)] = 1.0
    """What it says of this setting."""
    base: Optimizer = Momentum()

    def build(self, net: Network) -> torch.optim.Optimizer:
        opt = self.base.build(net)
        opt.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_value_(net.parameters(), self.limit)
        )
        return opt


class HardHalf(Algorithm):
    def fit(self, run: Run, data: Rows) -> Network:
        first = run.train("reference", data, Phase(Risk(run.task)))
        losses = run.task.losses(run.predict(first, data), torch.from_numpy(data.targets))
        hard = data[losses >= losses.median()]
        return run.train("final", hard, Phase(Risk(run.task), start=first))


class Focal(Objective):
    def __init__(self, task: Task, power: float) -> None:
        super().__init__(task)
        self.power = power

    def forward(self, net: Network, batch: Batch) -> Tensor:
        losses = self.task.losses(net(batch.x), batch.y)
        return batch.env_means((1 - (-losses).exp()) ** self.power * losses).mean()


class FocalERM(Algorithm):
    power: Annotated[float, Field(ge=1), Search(1, 4)] = 2.0

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(Focal(run.task, self.power)))


class Adagrad(Optimizer):
    adaptive: ClassVar[bool] = True  # its family, in reports

    lr: Annotated[float, Field(gt=0), Search(1e-3, 1, log=True)] = 0.1

    def build(self, net: Network) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(net.parameters(), self.lr)


class TanhNet(Model):
    width: PositiveInt = 32

    def build(self, task: Task) -> Network:
        hidden = nn.Linear(math.prod(task.shape), self.width)
        features = nn.Sequential(nn.Flatten(), hidden, nn.Tanh())
        return Network(features, head=nn.Linear(self.width, task.outputs))


class Hospitals(Dataset):
    def protocol(self) -> Protocol:
        return Protocol(model={"name": "mlp"}, train={"steps": 1001}, test="east")

    def domains(self) -> Sequence[str]:
        return ["north", "south", "east"]

    def task(self) -> Task:
        return Classification(shape=(20,), outputs=2)

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        file = np.load(raw / "hospitals.npz")
        rows = Rows.of(file["x"], file["y"], env=file["hospital"])
        return domain_splits(rows, self.domains(), seed)


@dataclass(frozen=True, kw_only=True)
class Recalling(Classification):
    def metrics(self, outputs, rows):
        recall = self.scores(outputs, rows)[rows.targets == 1].mean()
        return super().metrics(outputs, rows) | {"recall": recall}

    def adapt(self, net, train):
        return Network(nn.Sequential(nn.Identity(), net.features), net.head)


class RecalledHospitals(Hospitals):
    def task(self) -> Task:
        return Recalling(shape=(20,), outputs=2, ood=Score("recall"))


def named(*names):
    return {name: f"{__name__}:{name}" for name in names}


oodbench_datasets = hookimpl(lambda: named("RecalledHospitals"))
oodbench_models = hookimpl(lambda: named("TanhNet"))
oodbench_optimizers = hookimpl(lambda: named("Adagrad", "Clipped"))
oodbench_algorithms = hookimpl(lambda: named("RiskGap", "HardHalf", "FocalERM"))
