"""The built-in optimizers."""

from oodbench.api import hookimpl


@hookimpl
def oodbench_optimizers() -> dict[str, str]:
    targets = {
        "sgd": "plain:SGD",
        "momentum": "plain:Momentum",
        "nesterov": "plain:Nesterov",
        "rmsprop": "adaptive:RMSprop",
        "adam": "adaptive:Adam",
        "adamw": "adamw:AdamW",
        "muon": "muon:Muon",
    }
    return {name: f"{__name__}.{target}" for name, target in targets.items()}
