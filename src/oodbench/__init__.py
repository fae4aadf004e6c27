"""A plugin-based harness for out-of-distribution generalisation studies."""

from oodbench.hooks import hookimpl

__version__ = "0.1.0"
__all__ = ["__version__", "hookimpl"]
