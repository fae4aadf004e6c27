"""A picture of sample inputs from each domain of an image dataset."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from numpy.typing import NDArray

from oodbench.data.rows import Rows
from oodbench.data.splits import Split
from oodbench.report.plots.style import STYLE
from oodbench.util.files import replacing

_MOST_ENVIRONMENTS = 6
_MOST_STRIPS = 24


def save_gallery(
    splits: Sequence[Split], path: Path, title: str, count: int, augmented: bool, seed: int
) -> None:
    """Draw `count` inputs of each domain, or else of each split's environments, in a row."""
    strips = _strips(splits)
    if len(strips) > _MOST_STRIPS:
        title = f"{title}: the first {_MOST_STRIPS} of {len(strips):,} domains"
        strips = dict(list(strips.items())[:_MOST_STRIPS])
    rng = np.random.default_rng(seed)
    with rc_context(STYLE):
        figure = Figure(figsize=(1 + count, 0.4 + 1.15 * len(strips)), layout="constrained")
        figure.suptitle(title)
        grid = figure.subplots(len(strips), count, squeeze=False)
        for (name, rows), places in zip(strips.items(), grid, strict=True):
            shown = rows[_spread(rows.targets, count, rng)]
            draws = rng if augmented and rows.inputs.augments else None
            x = rows.inputs.read(shown.index, draws)
            labels = shown.columns.get("label", [f"y = {target:g}" for target in shown.targets])
            for place, picture, label in zip(places, _as_rgb(x.numpy()), labels, strict=False):
                place.imshow(picture)
                place.set_title(label if len(label) < 17 else f"{label[:15]}…", fontsize=7, pad=2)
            for place in places:
                place.set(xticks=[], yticks=[], frame_on=False)
            places[0].set_ylabel(name, rotation=0, ha="right", va="center")
        with replacing(path) as draft:
            figure.savefig(draft, dpi=150)


def _strips(splits: Sequence[Split]) -> dict[str, Rows]:
    strips: dict[str, Rows] = {}
    for split in (split for split in splits if len(split.rows)):
        envs = np.unique(split.rows.env)
        if split.domain is None and split.role == "train" and 1 < len(envs) <= _MOST_ENVIRONMENTS:
            strips |= {f"{split.name}, env {e}": split.rows[split.rows.env == e] for e in envs}
        else:
            strips.setdefault(split.domain or split.name, split.rows)
    return strips


def _spread(targets: NDArray, count: int, rng: np.random.Generator) -> NDArray:
    """Pick rows at random, taking the classes in turn so that domains line up by column."""
    order = rng.permutation(len(targets))
    if targets.dtype.kind == "f":
        return order[:count]
    order = order[np.argsort(targets[order], kind="stable")]
    ranks = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    return order[np.sort(np.argsort(ranks, kind="stable")[:count])]


def _as_rgb(x: NDArray) -> NDArray:
    """Turn [n, channels, rows, columns] into pictures. Two channels are red and green."""
    low, high = min(x.min(), 0), max(x.max(), 1)
    x = (x[:, :3].transpose(0, 2, 3, 1) - low) / (high - low)
    return x.repeat(3, 3) if x.shape[3] == 1 else np.pad(x, [(0, 0)] * 3 + [(0, 3 - x.shape[3])])
