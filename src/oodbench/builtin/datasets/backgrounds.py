"""The Backgrounds Challenge (Xiao et al., 2021): train on ImageNet-1k, score on ImageNet-9."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodbench.api import (
    Classification,
    Metrics,
    Network,
    Protocol,
    Remote,
    Rows,
    Score,
    Source,
    Split,
    Task,
    UserError,
)
from oodbench.api.images import IMAGENET, Images, ImageSize, Transform, list_classes, subfolders
from oodbench.builtin.datasets.folders.reading import ImageDataset

_CLASSES = 1000
_NINE = {
    "00_dog": np.r_[151:171, 173:269],
    "01_bird": np.r_[7:25, 87:101, 127:147],
    "02_wheeled vehicle": np.r_[
        (407, 408, 428, 436, 444, 468, 511, 547, 555, 561, 565, 569, 573, 586),
        (603, 609, 612, 627, 656, 661, 665, 670, 671, 675, 690, 705, 717, 734),
        (751, 757, 791, 802, 803, 817, 820, 829, 847, 864, 866, 867, 870, 880),
    ],
    "03_reptile": np.r_[33:69],
    "04_carnivore": np.r_[269:281, 286:300, 356:363, 387:389],
    "05_insect": np.r_[300:327],
    "06_musical instrument": np.r_[
        (401, 402, 420, 432, 486, 494, 513, 541, 546, 558, 566, 577, 579),
        (593, 594, 641, 642, 683, 684, 687, 699, 776, 822, 875, 881, 889),
    ],
    "07_primate": np.r_[365:385],
    "08_fish": np.r_[0:7, 389:398],
}
_MEMBERS = torch.from_numpy(np.array([np.isin(range(_CLASSES), of) for of in _NINE.values()]))
_NEEDED = ("original", "mixed_same", "mixed_rand")
_VARIANTS = (*_NEEDED, "mixed_next", "only_fg", "no_fg", "only_bg_b", "only_bg_t")

_IMAGENET = Source(
    "imagenet",
    "imagenet",
    expects=("train/n*/*", "val/n*/*"),
    size=150 * 10**9,
    terms="Register at image-net.org for ILSVRC2012, and sort both parts into a folder per class.",
)
_IMAGENET_9 = Source(
    "imagenet-9",
    "bg_challenge",
    expects=tuple(f"{variant}/val/*/*" for variant in _NEEDED),
    files=(
        Remote(
            "https://github.com/MadryLab/backgrounds_challenge/releases/download/data/"
            "backgrounds_challenge_data.tar.gz"
        ),
    ),
    size=279_581_133,
    terms="ImageNet's terms apply.",
    extras=_VARIANTS,
)


@dataclass(frozen=True, kw_only=True)
class _NineOfThousand(Classification):
    """A target of 1000 + c is ImageNet-9's class c, which any of its ImageNet classes answers."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Splits are measured on the CPU, so a GPU never waits for this test.
        if not (targets.is_cpu and (targets >= _CLASSES).any()):
            return super().losses(outputs, targets)
        right = outputs.masked_fill(~_MEMBERS[targets - _CLASSES], -torch.inf)
        return outputs.logsumexp(1) - right.logsumexp(1)

    def scores(self, outputs: Tensor, rows: Rows) -> NDArray:
        if (rows.targets < _CLASSES).all():
            return super().scores(outputs, rows)
        return _MEMBERS.numpy()[rows.targets - _CLASSES, self.predict(outputs).numpy()]

    def derived(self, metrics: Mapping[str, Mapping[str, float]], net: Network) -> Metrics:
        gap = metrics["mixed_same"]["accuracy"] - metrics["mixed_rand"]["accuracy"]
        return {"mixed_rand": {"background_gap": gap}}


class Backgrounds(ImageDataset):
    """ImageNet-1k for training, and ImageNet-9's objects on other backgrounds for testing."""

    image_size: ImageSize = 224
    """Side of the square that the network sees."""

    def protocol(self) -> Protocol:
        return Protocol(
            model={"name": "timm", "arch": "resnet50.tv_in1k", "pretrained": False},
            train={
                "epochs": 90,
                "batch_size": 4096,
                "micro_batch": 128,
                "balance": False,
                "eval_every": "epoch",
                "schedule": "decay",
            },
        )

    def task(self) -> Task:
        return _NineOfThousand(
            shape=(3, self.image_size, self.image_size),
            outputs=_CLASSES,
            id=Score(splits=("original",)),
        )

    def legend(self, raw: Path) -> Mapping[str, Any]:
        return {"classes": _synsets()}

    def sources(self) -> Sequence[Source]:
        return [_IMAGENET, _IMAGENET_9]

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        # The small parts first, so that their faults show before a million files are read.
        variants = [self._variant(raw / _IMAGENET_9.folder, name) for name in _VARIANTS]
        validation = self._imagenet(raw / _IMAGENET.folder, "val")
        yield Split(
            "train", "train", self._imagenet(raw / _IMAGENET.folder, "train"), None, 1281167
        )
        yield Split("val", "val", validation, published=50_000)
        for name, rows in zip(_VARIANTS, variants, strict=True):
            yield Split(name, "test" if name == "mixed_rand" else "extra", rows, published=4050)

    def _imagenet(self, root: Path, part: str) -> Rows:
        # Numbered among all thousand, so that a subset's classes still map to the nine.
        synsets = _synsets()
        _refuse_others(root / part, synsets, "ImageNet-1k, such as n01440764")
        names, targets = list_classes(root, part, synsets)
        resize = round(self.image_size * 256 / 224)
        transform = Transform(self.image_size, resize, IMAGENET, upright=False)
        return Rows.of(Images(root, names, transform), targets, name=names)

    def _variant(self, root: Path, variant: str) -> Rows:
        names, targets = np.array([], object), np.array([], int)
        if (folder := root / variant / "val").is_dir():
            _refuse_others(folder, list(_NINE), "ImageNet-9, such as 00_dog")
            names, targets = list_classes(root, f"{variant}/val", list(_NINE))
        images = Images(root, names, Transform(self.image_size, upright=False))
        labels = np.array(list(_NINE), object)[targets]
        return Rows.of(images, _CLASSES + targets, name=names, label=labels)


def _synsets() -> list[str]:
    from timm.data import ImageNetInfo

    return ImageNetInfo().label_names()


def _refuse_others(folder: Path, classes: Sequence[str], kind: str) -> None:
    if others := sorted(set(subfolders(folder)) - set(classes)):
        raise UserError(f"{folder / others[0]} is not a class of {kind}. Rename or remove it.")
