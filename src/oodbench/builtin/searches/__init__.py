"""The built-in searches."""

from oodbench.api import hookimpl


@hookimpl
def oodbench_searches() -> dict[str, str]:
    classes = {"smac": "Smac", "hyperband": "Hyperband", "random": "Random", "none": "Defaults"}
    return {name: f"{__name__}.strategies:{cls}" for name, cls in classes.items()}
