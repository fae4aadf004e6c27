"""Plugins with one fault each, and a few that only look as if they had one."""

import itertools
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn

from oodbench.api import (
    Algorithm,
    Array,
    Classification,
    Dataset,
    Model,
    Network,
    NoEffect,
    Objective,
    OnlyWith,
    Optimizer,
    Penalized,
    Phase,
    Protocol,
    Risk,
    Rows,
    Split,
)

_calls = itertools.count()


class Descent(Optimizer):
    def build(self, net):
        return torch.optim.SGD(net.parameters(), lr=0.1)


class Ascent(Optimizer):
    def build(self, net):
        return torch.optim.SGD(net.parameters(), lr=1e-3, maximize=True)


class IgnoredSetting(Descent):
    momentum: float = 0.9


class StateOutsideStateDict(Optimizer):
    def build(self, net):
        opt, steps = Descent().build(net), itertools.count()

        def warm_up(*_):
            share = min(1, next(steps) / 5)
            for parameter in net.parameters():
                parameter.grad *= share

        opt.register_step_pre_hook(warm_up)
        return opt


class StateThatDoesNotLoad(Descent):
    def build(self, net):
        opt = super().build(net)
        opt.param_groups[0]["history"] = itertools.repeat(0)
        return opt


class OwnRate(Descent):
    def build(self, net):
        opt = super().build(net)
        opt.register_step_pre_hook(lambda *_: opt.param_groups[0].update(lr=0.1))
        return opt


class Conditional(Optimizer):
    heavy: bool = False
    momentum: Annotated[float, Field(lt=1), OnlyWith(heavy=True)] = 0.9
    verbose: Annotated[bool, NoEffect("it only prints")] = False

    def build(self, net):
        return torch.optim.SGD(net.parameters(), lr=0.1, momentum=self.momentum * self.heavy)


class Undeclared(Conditional):
    momentum: Annotated[float, Field(lt=1)] = 0.9


class Misdeclared(Conditional):
    momentum: Annotated[float, OnlyWith(haevy=True)] = 0.9


class DetachedPenalty(Algorithm):
    weight: float = 1.0

    def fit(self, run, data):
        return run.train("final", data, Phase(_Logged(run.task, self.weight)))


class _Logged(Objective):
    def __init__(self, task, weight):
        super().__init__(task)
        self.weight = weight

    def forward(self, net, batch):
        losses = self.task.losses(net(batch.x), batch.y)
        return losses.square().mean() + self.weight * batch.env_means(losses).var().detach()


def algorithm_of(objective):
    return lambda self, run, data: run.train("final", data, Phase(objective(run.task)))


class _Smoothed(Objective):
    def forward(self, net, batch):
        outputs = net(batch.x)
        return self.task.losses(outputs, batch.y).mean() + 0.01 * outputs.square().mean()


class _Critic(_Smoothed):
    def setup(self, net, width):
        self.critic = nn.Linear(width, 1)


class _CriticInAList(Objective):
    def setup(self, net, width):
        self.critics = [nn.Linear(width, 1)]

    def forward(self, net, batch):
        features, outputs = net.with_features(batch.x)
        return self.task.losses(outputs, batch.y).mean() + self.critics[0](features).std() / 10


class UnusedCritic(Algorithm):
    fit = algorithm_of(_Critic)


class HiddenCritic(Algorithm):
    fit = algorithm_of(_CriticInAList)


class LateCritic(Algorithm):
    start: int = 1000
    weight: float = 0.1

    def fit(self, run, data):
        method = self

        class Late(_Critic):
            def forward(self, net, batch):
                features, outputs = net.with_features(batch.x)
                late = method.weight * (batch.step >= method.start)
                penalty = self.critic(features).square().mean()
                return self.task.losses(outputs, batch.y).mean() + late * penalty

        return run.train("final", data, Phase(Late(run.task)))


class _ByHand(Objective):
    def update(self, net, batch, step):
        grads = step.grads(self.task.losses(net(batch.x), batch.y).mean())
        for parameter, grad in zip(net.parameters(), grads, strict=True):
            parameter.data -= 0.1 * grad


class StepsByHand(Algorithm):
    fit = algorithm_of(_ByHand)


class OwnLoop(Algorithm):
    def fit(self, run, data):
        net, x = run.new_network(), data.inputs.read(data.index)
        opt = torch.optim.Adam(net.parameters(), 0.02)
        for _ in range(15):
            opt.zero_grad()
            run.task.losses(net(x), torch.from_numpy(data.targets)).mean().backward()
            opt.step()
        return net


class _MeanOfMeans(Objective):
    def forward(self, net, batch):
        return batch.env_means(self.task.losses(net(batch.x), batch.y)).mean()


class ErmInDisguise(Algorithm):
    fit = algorithm_of(_MeanOfMeans)


class _Scaled(Network):
    def forward(self, x):
        return super().forward(x) * self.scale


class StateOutsideTheNetwork(Algorithm):
    def fit(self, run, data):
        net = run.train("final", data, Phase(Risk(run.task)))
        scaled = _Scaled(net.features, net.head)
        scaled.scale = 1 + run.predict(net, data).std().item() / 100
        return scaled


class _Consistent(Objective):
    views, uses_unlabeled = 2, True

    def forward(self, net, batch):
        first, second = map(net, batch.views)
        spread = (first - second).square().mean() + net(batch.unlabeled).square().mean() / 100
        return self.task.losses(first, batch.y).mean() + spread


class NeedsViewsAndUnlabeled(Algorithm):
    fit = algorithm_of(_Consistent)


class ForgetsTheBiases(Optimizer):
    def build(self, net):
        return torch.optim.Adam([p for p in net.parameters() if p.ndim > 1], lr=0.01)


class CounterOutsideBuffers(Algorithm):
    def fit(self, run, data):
        return run.train("final", data, Phase(_Counting(run.task)))


class _Counting(Objective):
    calls = 0

    def forward(self, net, batch):
        self.calls += 1
        return self.task.losses(net(batch.x), batch.y).mean() * (1 + self.calls / 100)


class UnseededPenalty(Penalized):
    def penalty(self, out, batch):
        return np.random.default_rng().random() * batch.env_means(out.losses).var()


class Untrained(Algorithm):
    def fit(self, run, data):
        return run.new_network()


class Typo(Algorithm):
    def fit(self, run, data):
        return run.trian("final", data)


class NumbersOnly(Model):
    def build(self, task):
        return Network(nn.Flatten(), nn.Linear(int(np.prod(task.shape)), task.outputs))


class GlobalSeed(NumbersOnly):
    def build(self, task):
        torch.manual_seed(next(_calls))
        return super().build(task)


class Sound(Dataset):
    def protocol(self):
        return Protocol(model={"name": "linear"}, train={"steps": 10})

    def task(self):
        return Classification(shape=(3,), outputs=2)

    def rows(self, seed):
        x = np.random.default_rng(seed).normal(size=(600, 3))
        return Rows.of(x, x[:, 0] > 0)

    def prepare(self, raw, seed):
        rows = self.rows(seed)
        yield Split("train", "train", rows[:400])
        yield Split("val", "val", rows[400:500])
        yield Split("test", "test", self.held_out(rows))

    def held_out(self, rows):
        return rows[500:]


class Discrete(Sound):
    def rows(self, seed):
        x = np.random.default_rng(seed).integers(2, size=(600, 3))
        return Rows.of(x.astype(float), x[:, 0])


class OneSharedRow(Sound):
    def held_out(self, rows):
        return rows[[399, *range(500, 600)]]


class CopiedRows(Sound):
    def held_out(self, rows):
        return Rows.of(rows.inputs.values[380:][:20].clone(), rows.targets[380:400])


class UnseededData(Sound):
    def rows(self, seed):
        return super().rows(None)


class UnseededAugmentation(Sound):
    def rows(self, seed):
        rows = super().rows(seed)
        return replace(rows, inputs=_Jittered(rows.inputs.values))


class _Jittered(Array):
    augments = True

    def load(self, index, rng):
        return super().load(index, rng), 0.01 * np.random.default_rng().random() if rng else 0

    def finish(self, loaded, device):
        return super().finish(loaded[0], device) + loaded[1]


class MisalignedLabels(Sound):
    def rows(self, seed):
        rows = super().rows(seed)
        return rows.assign(targets=np.roll(rows.targets, 1))


class LabelsFromOne(Sound):
    def rows(self, seed):
        rows = super().rows(seed)
        return rows.assign(targets=rows.targets + 1)


class WrongShape(Sound):
    def task(self):
        return Classification(shape=(4,), outputs=2)


class DomainWithoutSplits(Sound):
    def domains(self):
        return ["north", "south"]


class IgnoredVariant(Sound):
    variant: Literal["a", "b"] = "a"
