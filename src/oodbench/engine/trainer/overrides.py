"""Telling what an objective overrides from what it merely calls by the same name."""

import inspect

from torch import nn

from oodbench.api import Objective


def overrides(objective: Objective, name: str) -> bool:
    """Tell whether it has its own form of a method, and not a helper such as `update(losses)`."""
    own, base = getattr(objective, name), getattr(Objective, name)
    if getattr(own, "__func__", None) is base:
        return False
    _, *arguments = inspect.signature(base).parameters
    try:
        inspect.signature(own).bind(*arguments)
    except TypeError:
        return False
    return True


def module_rates(objective: Objective) -> dict[nn.Module, float]:
    """Return its `rates`, as far as they are those of modules."""
    rates = objective.rates if isinstance(objective.rates, dict) else {}
    return {module: rate for module, rate in rates.items() if isinstance(module, nn.Module)}
