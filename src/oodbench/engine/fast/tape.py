"""Recording the operators of some work, to run them again on the same memory.

It is to a CPU what a CUDA graph is to a GPU. A replay has no modules, autograd, views or
allocations, which in a small model's step take longer than the arithmetic. It runs the same
kernels, so it gives the same bits, and it takes milliseconds to make where compiling takes seconds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class _Call:
    op: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Tensor | None]

    @cached_property
    def reads(self) -> set[int]:
        shape_only = self.op.overloadpacket.__name__.endswith("_like")
        return set() if shape_only else _memory([*self.args, *self.kwargs.values()])

    @cached_property
    def writes(self) -> set[int]:
        named = dict(zip((a.name for a in self.op._schema.arguments), self.args, strict=False))
        return _memory([(named | self.kwargs)[a.name] for a in _written(self.op)])

    def bound(self) -> Callable[[], object]:
        if self.op._schema.is_mutable:
            return partial(self.op._op, *self.args, **self.kwargs)
        if (into := _out_variant(self.op)) and all(one is not None for one in self.results):
            outs = dict(zip((a.name for a in _written(into)), self.results, strict=True))
            return partial(into._op, *self.args, **self.kwargs, **outs)
        return self._run_and_copy

    def _run_and_copy(self) -> None:
        found = _leaves(self.op._op(*self.args, **self.kwargs))
        for place, values in zip(self.results, found, strict=True):
            if place is not None:
                place.copy_(values)


class Recorder(TorchDispatchMode):
    """Notes each operator that runs inside its block. Python's own doings go unseen."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_Call] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _aliases(args), {name: _aliases(value) for name, value in (kwargs or {}).items()}
        result = op(*args, **kwargs or {})
        self._calls.append(_Call(op, *given, _leaves(_aliases(result))))
        return result

    def reads(self, tensor: Tensor) -> bool:
        memory = _memory(tensor)
        return any(memory <= call.reads for call in self._calls)

    def tape(self) -> list[Callable[[], object]] | None:
        """Return the calls that bring every result up to date, or None if Python read a value.

        Tensors from outside the block may change in place. What follows from none of them stays.
        """
        changed = {memory for call in self._calls for memory in call.writes}
        fixed: set[int] = set()
        tape = []
        for call in self._calls:
            tags, made = call.op.tags, _memory(call.results) - call.reads
            random = torch.Tag.nondeterministic_seeded in tags
            if call.reads <= fixed and not random and not (made | call.reads) & changed:
                fixed |= made
            elif _READS_VALUES.intersection(tags):
                return None
            elif "empty" in call.op.__name__ or torch.Tag.inplace_view in tags:
                continue
            elif made or call.writes:  # anything else is a view, which follows its base
                tape.append(call.bound())
        return tape


def _aliases(value: Any) -> Any:
    """The same memory, without autograd, in the shape that it has now."""
    if isinstance(value, list | tuple):
        return [_aliases(part) for part in value]
    return value.detach() if isinstance(value, Tensor) else value


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in _leaves(part)]
    return [value]


def _memory(value: Any) -> set[int]:
    return {v.untyped_storage()._cdata for v in _leaves(value) if isinstance(v, Tensor)}


@cache
def _written(op: OpOverload) -> list[torch.Argument]:
    return [a for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


@cache
def _out_variant(op: OpOverload) -> OpOverload | None:
    """Return the overload that takes the same arguments, and a tensor to fill for each result."""

    def inputs(one: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in one._schema.arguments if not a.is_out]

    if any(str(result.type) != "Tensor" for result in op._schema.returns):
        return None
    packet = op.overloadpacket
    others = (getattr(packet, name) for name in packet.overloads())
    return next((one for one in others if _written(one) and inputs(one) == inputs(op)), None)
