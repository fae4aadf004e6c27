"""One small network and batch, given by formulas so that a peer can be run on the same ones."""

import torch
from torch import nn

from oodbench.api import Batch, Classification, Network

TASK = Classification(shape=(4,), outputs=3)


def wave(*shape, phase=0.0):
    return (torch.arange(torch.Size(shape).numel()).square() * 0.7 + phase).sin().view(shape)


def network():
    net = Network(nn.Sequential(nn.Linear(4, 5), nn.Tanh()), nn.Linear(5, 3))
    for phase, parameter in enumerate(net.parameters(), start=1):
        parameter.data = wave(*parameter.shape, phase=phase)
    return net


def batch_of(x, y, env, step=0):
    env_ids, env = torch.as_tensor(env).unique(return_inverse=True)
    return Batch(x, torch.as_tensor(y), env, env_ids, step)


def three_envs(step=0):
    """Twelve rows, with the environments interleaved."""
    return batch_of(wave(12, 4), torch.arange(12) ** 2 % 5 % 3, torch.arange(12) % 3, step)
