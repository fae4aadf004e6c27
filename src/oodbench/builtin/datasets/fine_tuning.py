"""How WILDS fine-tunes a text model and DomainBed an image model, which suit a user's data."""

from collections.abc import Mapping
from typing import Any

from oodbench.api import Protocol

_FROZEN_RATE = 1e-2  # a new linear head would hardly move at a fine-tuning rate


def text_protocol(
    max_tokens: int, train: Mapping[str, Any], lr: float, **others: Mapping[str, Any]
) -> Protocol:
    """Return DistilBERT under a falling rate and clipping. `others` are plugins' defaults."""
    model = {"arch": "distilbert/distilbert-base-uncased", "max_tokens": max_tokens}
    return Protocol(
        model={"name": "transformers", **model},
        train={"balance": False, "schedule": "linear", "clip": 1.0, **train},
        defaults=_adaptive(lr) | others,
        when_frozen=_adaptive(_FROZEN_RATE) | others,
    )


def image_protocol(test: str = "each", **train: Any) -> Protocol:
    """Return ResNet-50 for 5,001 steps. Without a `batch_size`, each domain gives 32 images."""
    return Protocol(
        model={"name": "timm", "arch": "resnet50.tv_in1k", "batch_norm": "frozen"},
        train={"steps": 5001, "eval_every": 300, **train},
        test=test,
        batch_per_domain=None if "batch_size" in train else 32,
        defaults={"adam": {"lr": 5e-5}, "adamw": {"lr": 5e-5}},
        when_frozen={},  # a new head alone would hardly move at a fine-tuning rate
    )


def _adaptive(lr: float) -> dict[str, Mapping[str, Any]]:
    adamw = {"lr": lr, "weight_decay": 0.01, "decay_vectors": False}
    return {"adam": {"lr": lr}, "rmsprop": {"lr": lr}, "adamw": adamw}
