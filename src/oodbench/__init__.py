"""A plugin-based harness for out-of-distribution generalisation studies."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from oodbench.hooks import hookimpl

if TYPE_CHECKING:
    from oodbench.report.frames import load

__version__ = "0.2.0"
__all__ = ["__version__", "hookimpl", "load"]


def __getattr__(name: str) -> Any:
    # On first use, as it brings in pandas and every plugin imports this package.
    if name == "load":
        return resolve_name("oodbench.report.frames:load")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
