"""The built-in models."""

from oodbench.api import hookimpl


@hookimpl
def oodbench_models() -> dict[str, str]:
    targets = {
        "linear": "small:Linear",
        "mlp": "small:MLP",
        "tabular": "tabular:Tabular",
        "convnet": "small:ConvNet",
        "timm": "vision:Timm",
        "transformers": "huggingface.model:Transformers",
    }
    return {name: f"{__name__}.{target}" for name, target in targets.items()}
