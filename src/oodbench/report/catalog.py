"""Every table and plot by name. Each is a function of a `View`, imported only when it is used."""

from collections.abc import Callable
from typing import Any

from oodbench.plugin import registry
from oodbench.util.errors import UserError


def find(kind: str, name: str) -> Callable[..., Any]:
    """Return the function that makes the "table" or the "plot" called `name`."""
    other = "plot" if kind == "table" else "table"
    if name not in registry.names(kind) and name in registry.names(other):
        raise UserError(f'"{name}" is a {other}, not a {kind}. Ask for it as --{other} {name}.')
    return registry.load_function(kind, name)
