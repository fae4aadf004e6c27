"""The hooks. They name classes without importing them, so that listing plugins stays instant."""

from oodbench.api import hookimpl


@hookimpl
def oodbench_datasets() -> dict[str, str]:
    return {"example-dataset": "oodbench_template.dataset:Shortcut"}


@hookimpl
def oodbench_models() -> dict[str, str]:
    return {"example-model": "oodbench_template.model:TanhNet"}


@hookimpl
def oodbench_optimizers() -> dict[str, str]:
    return {"example-optimizer": "oodbench_template.optimizer:Adagrad"}


@hookimpl
def oodbench_algorithms() -> dict[str, str]:
    return {"example-algorithm": "oodbench_template.algorithm:RiskGap"}
