"""Compiling a step's loss. Weights and settings are inputs, so a worker's trials share a graph."""

import warnings
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from oodbench.api import Batch, Network, Objective


class CompiledLoss:
    """An objective and its network as one graph, which a GPU replays as a CUDA graph.

    The result of a call, and the gradients that it gives, last only until the next call.
    """

    def __init__(self, objective: Objective, net: Network, device: torch.device) -> None:
        self._objective, self._net = objective, net
        self._graphs = device.type == "cuda"
        self._step = torch.zeros((), dtype=torch.long, device=device)

    def __call__(self, batch: Batch) -> Tensor:
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        step: Any = self._step.fill_(batch.step)  # as a number, each step would compile anew
        loss = compiled(_loss, self._graphs)(self._objective, self._net, replace(batch, step=step))
        return loss.clone()


def _loss(objective: Objective, net: Network, batch: Batch) -> Tensor:
    return objective(net, batch)


@cache
def compiled(function: Any, graphs: bool = False) -> Any:
    torch._dynamo.config.recompile_limit = 64  # one for each model, objective and batch size
    return torch.compile(function, dynamic=False, mode="reduce-overhead" if graphs else None)


def warn_uncompiled(error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0]
    warnings.warn(f"Training without torch.compile, which failed: {cause}", stacklevel=1)
