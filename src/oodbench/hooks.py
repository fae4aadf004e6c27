"""The hooks through which packages, oodbench included, add plugins.

Each hook maps names to `"module:Class"`, so a class is imported only when a study uses it.
"""

import pluggy

hookspec = pluggy.HookspecMarker("oodbench")
hookimpl = pluggy.HookimplMarker("oodbench")


@hookspec
def oodbench_datasets() -> dict[str, str] | None:
    """Name subclasses of `oodbench.api.Dataset`."""


@hookspec
def oodbench_models() -> dict[str, str] | None:
    """Name subclasses of `oodbench.api.Model`."""


@hookspec
def oodbench_optimizers() -> dict[str, str] | None:
    """Name subclasses of `oodbench.api.Optimizer`."""


@hookspec
def oodbench_algorithms() -> dict[str, str] | None:
    """Name subclasses of `oodbench.api.Algorithm`."""
