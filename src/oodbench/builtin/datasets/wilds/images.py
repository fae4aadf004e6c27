"""Waterbirds and Camelyon17, from the folders of WILDS (Koh et al., 2021)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from torch import Tensor

from oodbench.api import (
    Classification,
    Protocol,
    Rows,
    Score,
    Source,
    Split,
    Task,
    group_means,
)
from oodbench.api.images import Images, ImageSize, Transform
from oodbench.api.tables import read_table
from oodbench.builtin.datasets.folders.reading import ImageDataset
from oodbench.builtin.datasets.groups import WORST_GROUP, GroupedClassification, with_empty_groups
from oodbench.builtin.datasets.wilds import copies
from oodbench.builtin.datasets.wilds.release import codes, wilds_source

_BIRDS = ("landbird on land", "landbird on water", "waterbird on land", "waterbird on water")
_WATERBIRDS = wilds_source(
    "waterbirds",
    "waterbirds_v1.0",
    "0x505056d5cdea4e4eaa0e242cbfe2daa4",
    ("metadata.csv", "*/*"),
    500_000_000,
    copies=("hf://datasets/grodino/waterbirds",),
    from_tables=copies.waterbirds,
)
_CAMELYON17 = wilds_source(
    "camelyon17",
    "camelyon17_v1.0",
    "0xe45e15f39fb54e9d9e919556af67aabe",
    ("metadata.csv", "patches/*/*.png"),
    10_658_709_504,
    copies=("hf://datasets/wltjr1007/Camelyon17-WILDS",),
    from_tables=copies.camelyon17,
)
_EPOCHS = {"balance": False, "eval_every": "epoch"}
_PENALTY = {"weight": 1.0}


@dataclass(frozen=True, kw_only=True)
class _TrainWeighted(GroupedClassification):
    """Adds the mean of groups' accuracies, weighted by their numbers of training rows."""

    def metrics(self, outputs: Tensor, rows: Rows) -> dict[str, float]:
        groups, count = rows.columns["group"], len(self.groups)
        scores = list(group_means(self.scores(outputs, rows), groups, count).values())
        weights = list(group_means(rows.columns["train_rows"], groups, count).values())
        metrics = super().metrics(outputs, rows)
        if any(weights):
            metrics["train_weighted_accuracy"] = float(np.average(scores, weights=weights))
        return metrics


class Waterbirds(ImageDataset):
    """Birds pasted on land or water, which agrees with their kind in 95% of the training images."""

    image_size: ImageSize = 224
    """Side of the square that the network sees."""

    def protocol(self) -> Protocol:
        return Protocol(
            model={"name": "timm", "arch": "resnet50.tv_in1k"},
            train={"epochs": 300, "batch_size": 128, **_EPOCHS},
            defaults={
                "momentum": {"lr": 1e-5, "weight_decay": 1.0},
                "adam": {"lr": 1e-5},
                "adamw": {"lr": 1e-5},
                "irm": _PENALTY,
            },
            when_frozen={"irm": _PENALTY},
        )

    def task(self) -> Task:
        return _TrainWeighted(
            shape=(3, self.image_size, self.image_size),
            outputs=2,
            class_names=("landbird", "waterbird"),
            groups=_BIRDS,
            val=WORST_GROUP,
            id=Score("train_weighted_accuracy"),
            ood=WORST_GROUP,
        )

    def sources(self) -> Sequence[Source]:
        return [_WATERBIRDS]

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        path = raw / _WATERBIRDS.folder / "metadata.csv"
        table = read_table(path, ["img_filename", "y", "place", "split"])
        bird, place = (codes(table[column], path, range(2)) for column in ("y", "place"))
        part, group = codes(table["split"], path, range(3)), 2 * bird + place
        side = round(self.image_size * 256 / 224)
        transform = Transform(self.image_size, (side, side), upright=False)
        images = Images(path.parent, table["img_filename"].to_numpy(object), transform)
        rows = Rows.of(images, bird, group, group=group, name=images.names).assign(
            train_rows=np.bincount(group[part == 0], minlength=len(_BIRDS))[group],
            shuffled=bird != place,
        )
        splits = [
            Split("train", "train", rows[part == 0], published=4795),
            Split("val", "val", rows[part == 1], published=1199),
            Split("test", "test", rows[part == 2], published=5794),
        ]
        return with_empty_groups(splits, _BIRDS)


class Camelyon17(ImageDataset):
    """Tumour in patches of tissue from five hospitals, of which three are trained on."""

    image_size: ImageSize = 96
    """Side of the square that the network sees."""
    select_on: Literal["id_val", "val"] = "id_val"
    """`id_val` is from the training hospitals. `val`, which WILDS uses, is a fourth hospital."""

    def protocol(self) -> Protocol:
        return Protocol(
            model={"name": "timm", "arch": "densenet121.tv_in1k", "pretrained": False},
            train={"epochs": 10, "batch_size": 32, "envs_per_batch": 2, **_EPOCHS},
            defaults={"momentum": {"lr": 1e-3, "weight_decay": 0.01}, "irm": _PENALTY},
        )

    def task(self) -> Task:
        shape = (3, self.image_size, self.image_size)
        return Classification(
            shape=shape, outputs=2, class_names=("normal", "tumour"), id=Score(splits=("id_val",))
        )

    def sources(self) -> Sequence[Source]:
        return [_CAMELYON17]

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        path = raw / _CAMELYON17.folder / "metadata.csv"
        place = copies.PATCH_COLUMNS
        table = read_table(path, [*place, "tumor", "center", "split"])
        tumour, part = (codes(table[column], path, range(2)) for column in ("tumor", "split"))
        centre = codes(table["center"], path, range(5))
        names = [copies.patch_name(*row) for row in table[place].itertuples(index=False)]
        images = Images(path.parent, names, Transform(self.image_size, upright=False))
        rows = Rows.of(images, tumour, centre, name=images.names)
        seen = ~np.isin(centre, (1, 2))
        yield Split("train", "train", rows[seen & (part == 0)], published=302_436)
        for name, chosen, size in (
            ("id_val", seen & (part == 1), 33_560),
            ("val", centre == 1, 34_904),
        ):
            yield Split(
                name, "val" if name == self.select_on else "extra", rows[chosen], None, size
            )
        yield Split("test", "test", rows[centre == 2], published=85_054)
