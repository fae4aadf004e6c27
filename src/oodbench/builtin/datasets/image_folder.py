"""Datasets laid out as domain/class/image, under DomainBed's protocol."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from oodbench.api import (
    Classification,
    Dataset,
    NoEffect,
    Protocol,
    Rows,
    Split,
    Task,
    UserError,
    domain_splits,
)
from oodbench.data.images import Images
from oodbench.data.images.augment import DOMAINBED
from oodbench.data.images.pictures import EXTENSIONS, ImageSize, Transform, list_classes, subfolders
from oodbench.util.errors import respelling


class DomainFolders(Dataset):
    """A folder for each domain, which holds a folder for each class."""

    eval_every: ClassVar[int] = 300
    extensions: ClassVar[tuple[str, ...]] = EXTENSIONS
    upright: ClassVar[bool] = False

    image_size: ImageSize = 224
    """Side of the square that the network sees."""
    augment: bool = True
    """Crop, flip, jitter the colour of and sometimes grey each training image."""
    augment_validation: bool = False
    """Score each `out` image under one fixed augmentation. DomainBed draws a new one each time."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Share of each domain in its `out` part, which is validation for a training domain."""

    @abstractmethod
    def locate(self, raw: Path) -> tuple[Path, Sequence[str]]:
        """Return the dataset's folder, and the folder in it of each of `domains`."""

    @abstractmethod
    def class_count(self) -> int: ...

    def held_out(self) -> str:
        return "each"

    def published(self) -> Sequence[int] | None:
        return None

    def protocol(self) -> Protocol:
        return Protocol(
            model={"name": "timm", "arch": "resnet50.tv_in1k", "batch_norm": "frozen"},
            train={"steps": 5001, "eval_every": self.eval_every},
            test=self.held_out(),
            batch_per_domain=32,
            defaults={"adam": {"lr": 5e-5}, "adamw": {"lr": 5e-5}},
            when_frozen={},  # a new head alone would hardly move at a fine-tuning rate
        )

    def task(self) -> Task:
        side = self.image_size
        return Classification(shape=(3, side, side), outputs=self.class_count())

    def legend(self, raw: Path) -> Mapping[str, Any]:
        return {"classes": _classes(*self.locate(raw))}

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        root, folders = self.locate(raw)
        classes = _classes(root, folders)
        if len(classes) > self.class_count():
            stray = min(classes, key=lambda c: sum((root / d / c).is_dir() for d in folders))
            raise UserError(
                f"{root} has {len(classes)} classes, and should have {self.class_count()}. "
                f'Remove or rename the folders that do not belong, such as "{stray}".'
            )
        listed = [list_classes(root, folder, classes, self.extensions) for folder in folders]
        names, targets = map(np.concatenate, zip(*listed, strict=True))
        env = np.repeat(np.arange(len(folders)), [len(names) for names, _ in listed])
        augment = DOMAINBED if self.augment else None
        images = Images(root, names, Transform(self.image_size, None, augment, self.upright))
        labels = np.array(classes, object)[targets]
        rows = Rows.of(images, targets, env, name=names, label=labels)
        scored = images.augmented() if self.augment_validation else images
        for split in domain_splits(rows, self.domains(), seed, self.holdout, self.published()):
            inputs = scored if split.role == "val" else images
            yield replace(split, rows=replace(split.rows, inputs=inputs))


class ImageFolder(DomainFolders):
    """Your own images, as `path`/domain/class/image, under DomainBed's protocol."""

    extensions: ClassVar[tuple[str, ...]] = (*EXTENSIONS, ".avif", ".gif", ".heic", ".jfif")
    upright: ClassVar[bool] = True

    path: Path
    """The folder that holds a folder for each domain."""
    exact_names: Annotated[bool, NoEffect("it only lifts a refusal")] = False
    """Take folders "Dog" and "dog" for two classes or domains, and not for a mistake."""

    def domains(self) -> Sequence[str]:
        if not self.path.is_dir():
            raise UserError(f"image-folder: there is no folder {self.path}. Correct `path`.")
        domains = subfolders(self.path)
        if len(domains) < 2 or not _classes(self.path, domains):
            raise UserError(
                f"image-folder: {self.path} must hold two or more domains, laid out as "
                f"domain/class/image. Its folders are: {', '.join(domains[:8]) or 'none'}."
            )
        return domains

    def locate(self, raw: Path) -> tuple[Path, Sequence[str]]:
        return self.path, self.domains()

    def class_count(self) -> int:
        classes = _classes(self.path, self.domains())
        if len(classes) < 2:
            raise UserError(
                f'{self.path} has the one class "{classes[0]}", and needs two or more, laid out '
                "as domain/class/image."
            )
        if not self.exact_names and (pair := respelling(classes) or respelling(self.domains())):
            raise UserError(
                f'{self.path} has folders "{pair[1]}" and "{pair[0]}". Spell them alike, or else '
                "set exact_names = true."
            )
        return len(classes)


def _classes(root: Path, domains: Sequence[str]) -> list[str]:
    """Return the classes of all domains together, so that one may lack some."""
    return sorted({name for domain in domains for name in subfolders(root / domain)})
