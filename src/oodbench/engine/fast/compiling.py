"""Compiling a step's loss. Weights and settings are inputs, so a worker's trials share its code."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from oodbench.api import Batch, Network, Objective

_MOST_GRAPHS, _MOST_BYTES = 64, 2**30
_recorded: list[int] = []
"""For each CUDA graph of this process, the bytes of weights that it may keep alive."""


class CompiledLoss:
    """An objective and its network as one graph, which a GPU replays as a CUDA graph.

    The result of a call, and the gradients that it gives, last only until the next call.
    """

    def __init__(self, objective: Objective, net: Network, device: torch.device) -> None:
        self._objective, self._net = objective, net
        self._graphs = device.type == "cuda"
        self._step = torch.zeros((), dtype=torch.long, device=device)
        if self._graphs:
            make_room_for_graph(sum(parameter.nbytes for parameter in net.parameters()))

    def __call__(self, batch: Batch) -> Tensor:
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        step: Any = self._step.fill_(batch.step)  # as a number, each step would compile anew
        self._objective.logged.clear()  # or its keys would decide which graph runs
        loss = compiled(_loss, self._graphs)(self._objective, self._net, replace(batch, step=step))
        return loss.clone()


def _loss(objective: Objective, net: Network, batch: Batch) -> Tensor:
    return objective(net, batch)


def make_room_for_graph(size: int) -> None:
    """Drop earlier trials' CUDA graphs once they add up. Tracing again takes seconds.

    Torch records a graph for each new set of weights, tries every one at each step, and holds
    the weights that a graph returns for the backward pass.
    """
    if len(_recorded) >= _MOST_GRAPHS or sum(_recorded) >= _MOST_BYTES:
        torch.compiler.reset()
        _recorded.clear()
    _recorded.append(size)


def compiled(function: Any, graphs: bool = False) -> Any:
    import torch._functorch.config
    import torch._inductor.config

    # A graph for each model, objective and batch size. Dask's tasks each start with the default.
    torch._dynamo.config.recompile_limit = 64
    torch._functorch.config.backward_pass_autocast = "off"  # backward runs outside autocast
    torch._inductor.config.compile_threads = torch.get_num_threads()  # the worker's own cores
    return _compiled(function, graphs)


@cache
def _compiled(function: Any, graphs: bool) -> Any:
    # With torch's own random numbers, dropout drops the same units as in an eager step.
    options: dict[str, Any] = {"triton.cudagraphs": graphs, "fallback_random": True}
    return torch.compile(function, dynamic=False, options=options)
