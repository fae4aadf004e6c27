"""Slices of whole trials. Data and steps shrink together, so evaluation keeps its share.

A slice has several periods: the steps between two checkpoints, and one checkpoint.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

TRAIN_SAMPLE = 1024


@dataclass(frozen=True)
class Slice:
    targets: tuple[float, float, float]
    """The ratio to reach on a CPU without bf16, on one with it, and on a GPU."""
    sample: str
    share: float
    """Of the dataset."""
    dataset: Mapping[str, Any]
    algorithms: list[Mapping[str, Any]]
    loop: str
    settings: Mapping[str, Any]
    """The plain loop's."""
    flops: float
    """What the protocol needs in a period (of a token, for text), with training at three forward
    passes. Padding, repeated stages and scoring the training set are not needed."""
    periods: int = 1
    """Those that count as warm, which are the last ones."""
    warm_up: int = 1
    """Checkpoints before them."""
    optimizer: str = "adam"
    peer: str | None = None
    peer_options: Mapping[str, Any] = field(default_factory=dict)
    peer_share: float = 0
    """The least `share` for the peer. DomainBed waits for ever on a domain smaller than a batch."""


def colored_mnist(method: str, gpu: bool, scale: float) -> Slice:
    every, periods, warm_up = (100, 5, 2) if gpu else (10, 2, 1)
    every = min(100, math.ceil(every * scale))
    share, steps = every / 100, every * (periods + warm_up - 1) + 1
    irm = {"anneal": max(1, steps // 10)} if method == "irm" else {}  # 500 of 5,001
    forward = 2 * 9 * (28**2 * 2 * 64 + 14**2 * 128 * (64 + 128 + 128))
    timing = {"steps": steps, "eval_every": every}
    return Slice(
        targets=(2.1, 3, 20),
        sample="mnist",
        share=share,
        dataset={"name": "colored-mnist", "train": _train(share, gpu, **timing)},
        algorithms=[{"name": method, **irm}],
        loop="colored_mnist",
        settings={"method": method, **timing, **irm},
        flops=forward * (3 * 128 * every + 32_666 * share),
        periods=periods,
        warm_up=warm_up,
        peer="domainbed",
        peer_share=64 / 18_666,
        peer_options={"dataset": "ColoredMNIST", "algorithm": method.upper(), "test_envs": 2}
        | {"hparams": {"irm_penalty_anneal_iters": irm.get("anneal")}},
    )


def pacs(gpu: bool, scale: float) -> Slice:
    every, periods, warm_up = (40, 2, 2) if gpu else (2, 1, 1)
    every = min(277, math.ceil(every * scale))
    share = every / (5001 / 18)  # a whole trial has 18 checkpoints
    timing = {"steps": every * (periods + warm_up - 1) + 1, "eval_every": every}
    model = {"name": "timm", "arch": "../data/resnet50"}
    return Slice(
        targets=(2.1, 4, 4),
        sample="pacs",
        share=share,
        dataset={"name": "pacs", "model": model, "train": _train(share, gpu, **timing)},
        algorithms=[{"name": "erm"}],
        loop="pacs",
        settings={"method": "erm", **timing},
        flops=2 * 4.09e9 * (3 * 96 * every + 3_635 * share),
        periods=periods,
        warm_up=warm_up,
        peer="domainbed",
        peer_share=32 / 1_336,
        peer_options={"dataset": "PACS", "algorithm": "ERM", "test_envs": 0}
        | {"hparams": {"resnet50_augmix": False, "freeze_bn": True}},
    )


def civilcomments(gpu: bool, scale: float) -> Slice:
    steps, periods = (150, 2) if gpu else (2, 1)
    share = 16 * math.ceil(steps * scale) / 269_038
    model = {"name": "transformers", "arch": "../data/distilbert-base-uncased"}
    train = _train(share, False, epochs=periods + 1)
    return Slice(
        targets=(3.8, 6, 8),
        sample="civilcomments",
        share=share,
        dataset={"name": "civilcomments", "model": model, "train": train},
        algorithms=[{"name": "erm"}],
        optimizer="adamw",
        loop="civilcomments",
        settings={"epochs": periods + 1},
        flops=2 * 6 * 12 * 768**2 * (3 * 269_038 + 178_962) * share,
        periods=periods,
        peer="wilds",
    )


def inference(gpu: bool, scale: float) -> Slice:
    """Its one period runs from the first checkpoint of the five methods to their last."""
    share, length = (1, 1 / 3) if gpu else (0.04, 0.1)
    length = min(1, length * scale)
    steps, anneal, solver_steps = (math.ceil(n * length) for n in (901, 190, 5000))
    irm = {"name": "irm", "anneal": anneal}
    ending_in_irm = [{"name": name, "final": irm} for name in ("eiil", "reiil")]
    trainings = 5 + 9 * 0.85  # nine references train on the majority
    return Slice(
        targets=(2.9, 4, 8),
        sample="mnist",
        share=share,
        dataset={"name": "cmnist", "train": _train(share * length, False, steps=steps)},
        algorithms=[{"name": "erm"}, irm, *ending_in_irm, {"name": "rei-werm"}],
        loop="inference",
        settings={"steps": steps, "anneal": anneal, "solver_steps": solver_steps},
        # The first layer needs no gradient for its input.
        flops=2 * 390 * (2 * 392 + 3 * 390) * 50_000 * share * steps * trainings,
    )


def _train(share: float, compiled: bool, **settings: Any) -> dict[str, Any]:
    """A slice is too short to be compiled by default where its whole trial would be."""
    sample = {"train_sample": math.ceil(TRAIN_SAMPLE * share)}
    return settings | sample | ({"compile": True} if compiled else {})
