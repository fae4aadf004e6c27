"""The built-in algorithms. Each folder is a family, whose `NAMES` say where its classes are."""

from importlib import import_module

from oodbench.api import hookimpl

FAMILIES = (
    "risks",
    "aligning",
    "adversaries",
    "gradients",
    "context",
    "inference",
    "imbalance",
    "finetuning",
)


@hookimpl
def oodbench_algorithms() -> dict[str, str]:
    families = (import_module(f"{__name__}.{family}") for family in FAMILIES)
    return {
        name: f"{family.__name__}.{target}"
        for family in families
        for name, target in family.NAMES.items()
    }
