"""The hooks through which packages, oodbench included, add plugins.

Each hook maps names to `"module:object"`, so an object is imported only when it is used.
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


@hookspec
def oodbench_searches() -> dict[str, str] | None:
    """Name subclasses of `oodbench.api.search.Strategy`."""


@hookspec
def oodbench_tables() -> dict[str, str] | None:
    """Name the functions behind `report --table NAME`. See `oodbench.api.reports`."""


@hookspec
def oodbench_plots() -> dict[str, str] | None:
    """Name the functions behind `report --plot NAME`. See `oodbench.api.reports`."""
