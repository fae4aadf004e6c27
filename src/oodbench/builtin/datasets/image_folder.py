"""A user's own images, in folders."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import field_validator

from oodbench.api import (
    Classification,
    NoEffect,
    Protocol,
    Rows,
    Score,
    Split,
    Task,
    UserError,
    domain_splits,
    respelling,
    suggest,
)
from oodbench.api.images import ALL_EXTENSIONS, list_images, subfolders
from oodbench.builtin.datasets.entities import entity_splits, holdout_mask
from oodbench.builtin.datasets.fine_tuning import image_protocol
from oodbench.builtin.datasets.folders.base import ClassFolders
from oodbench.builtin.datasets.folders.layout import LEVELS, Leaf, guess_layout, leaves
from oodbench.builtin.datasets.roles import ROLES, role_of

_MOST_DOMAINS_IN_A_BATCH = 8
_PAPERWORK = (".csv", ".db", ".ini", ".json", ".md", ".txt", ".xml", ".toml", ".yaml")


class ImageFolder(ClassFolders):
    """Your own images, in a folder for each class, under DomainBed's protocol."""

    path: Path
    """The folder that holds them all."""
    layout: str = "auto"
    """What each level of folders is: `domain`, `class`, `split` (train, val and test) or `*`,
    which is passed over, as in "class/domain". `auto` finds "domain/class", "split/class" and
    "split/domain/class". With "class" alone the test images are a random share, with no shift."""
    entity: str | None = None
    """What keeps a patient's images on one side of every split: "folder", if each has a folder
    within its class's, or a regular expression that finds the patient in an image's path."""
    score: str = "average"
    """The metric that is searched on and reported, such as `balanced_accuracy`. `average` is
    accuracy."""
    exact_names: Annotated[bool, NoEffect("it only lifts a refusal")] = False
    """Take folders "Dog" and "dog" for two classes or domains, and not for a mistake."""

    @field_validator("layout")
    @classmethod
    def _check_layout(cls, layout: str) -> str:
        levels = layout.split("/")
        named = [level for level in levels if level != "*"]
        if layout != "auto" and (
            set(levels) - set(LEVELS) or "class" not in named or len(set(named)) < len(named)
        ):
            raise ValueError('it joins `class` and any of `domain`, `split` and `*` with "/"')
        return layout

    @field_validator("entity")
    @classmethod
    def _check_entity(cls, entity: str | None) -> str | None:
        try:
            re.compile(entity or "")
        except re.error as error:
            raise ValueError(f'it is neither "folder" nor a regular expression: {error}') from None
        return entity

    def protocol(self) -> Protocol:
        domains = len(self.domains())
        if domains > _MOST_DOMAINS_IN_A_BATCH + 1:
            return image_protocol(batch_size=32 * _MOST_DOMAINS_IN_A_BATCH)
        return image_protocol() if domains else image_protocol(batch_size=96, balance=False)

    def domains(self) -> Sequence[str]:
        levels = self._layout().split("/")
        if "split" in levels or "domain" not in levels:
            return ()
        down_to_domains = "/".join(levels[: levels.index("domain") + 1])
        return sorted({leaf.domain for leaf in leaves(self.path, down_to_domains)})

    def task(self) -> Task:
        classes, side = self._classes(leaves(self.path, self._layout())), self.image_size
        score = Score(None if self.score == "average" else self.score, pooled=True)
        task = Classification(
            shape=(3, side, side),
            outputs=len(classes),
            class_names=tuple(classes),
            val=score,
            id=score,
            ood=score,
        )
        if self.score not in (known := ["average", *task.declared()]):
            raise UserError(f'score: there is no "{self.score}". {suggest(self.score, known)}')
        return task

    def notes(self) -> Sequence[str]:
        layout, notes = self._layout(), []
        if self.layout == "auto" and layout != "domain/class":
            notes.append(f"the folders were read as {layout}/image. To change that, set `layout`")
        if "domain" not in layout and "split" not in layout:
            notes.append("the test images are a random share, so the OOD score measures no shift")
        files = list_images(self.path, ".", ("",))
        depth = layout.count("/") + 1
        used = {f for f in files if f.count("/") >= depth and f.lower().endswith(ALL_EXTENSIONS)}
        if others := [f for f in files if f not in used and not f.lower().endswith(_PAPERWORK)]:
            notes.append(
                f"{len(others):,} files are no images in a class's folder, and were left out, "
                f"such as {others[0]}"
            )
        if not self.entity and used and all(name.count("/") > depth for name in used):
            notes.append(
                "each class has folders within it. If those are patients or scenes, set "
                'entity = "folder", or validation will share them with training'
            )
        return notes

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        folders = leaves(self.path, self._layout())
        classes, domains = self._classes(folders), self.domains()
        listed = [list_images(self.path, leaf.path, ALL_EXTENSIONS) for leaf in folders]
        owners = [leaf for leaf, names in zip(folders, listed, strict=True) for _ in names]
        names = np.array([name for names in listed for name in names], object)
        lacking = sorted(set(domains) - {leaf.domain for leaf in owners})
        if lacking or not owners:
            raise self._no_images(*lacking[:1])
        targets = _numbered([leaf.label for leaf in owners], classes)
        env = _numbered([leaf.domain for leaf in owners])
        columns = {"entity": self._entities(names, owners)} if self.entity else {}
        rows = self.rows(self.path, names, classes, targets, env, upright=True, **columns)
        if domains:
            split = entity_splits if self.entity else domain_splits
            return self.scored(rows, split(rows, domains, seed, self.holdout))
        return self.scored(rows, self._fixed_splits(rows, owners, seed))

    def _layout(self) -> str:
        if not self.path.is_dir():
            raise UserError(f"image-folder: there is no folder {self.path}. Correct `path`.")
        if self.layout != "auto":
            return self.layout
        layout = guess_layout(self.path)
        if "domain" not in layout and "split" not in layout:
            found = ", ".join(leaf.path for leaf in leaves(self.path, layout)[:8]) or "none"
            raise UserError(
                f"image-folder: {self.path} must hold two or more domains, laid out as "
                f"domain/class/image, or else `train` and `test`. Its folders are: {found}.\n  "
                f'If those are its classes, layout = "{layout}" tests on a random share of the '
                "images, which measures no shift."
            )
        return layout

    def _classes(self, folders: Sequence[Leaf]) -> list[str]:
        """Return the classes of all domains together, so that one may lack some."""
        classes = sorted({leaf.label for leaf in folders})
        if len(classes) < 2:
            found = f'the one class "{classes[0]}"' if classes else "no class folders"
            raise UserError(
                f"{self.path} has {found}, and needs two or more, laid out as "
                f"{self._layout()}/image."
            )
        domains = sorted({leaf.domain for leaf in folders})
        if not self.exact_names and (pair := respelling(classes) or respelling(domains)):
            raise UserError(
                f'{self.path} has folders "{pair[1]}" and "{pair[0]}". Spell them alike, or else '
                "set exact_names = true."
            )
        return classes

    def _no_images(self, folder: str = "") -> UserError:
        return UserError(
            f"{self.path / folder} has no images in class folders. Lay it out as class/image, "
            f"with files that end in {', '.join(ALL_EXTENSIONS)}."
        )

    def _entities(self, names: NDArray, owners: Sequence[Leaf]) -> NDArray:
        by_folder, entities = self.entity == "folder", []
        pattern = re.compile("^([^/]+)/" if by_folder else str(self.entity))
        for name, leaf in zip(names, owners, strict=True):
            match = pattern.search(name[len(leaf.path) + 1 :] if by_folder else name)
            if not match or not (entity := "/".join(filter(None, match.groups() or [match[0]]))):
                need = f"in a folder within {leaf.path}" if by_folder else f"like {self.entity}"
                raise UserError(f"entity: {self.path / name} has none, as it is not {need}.")
            entities.append(entity)
        return _numbered(entities)

    def _fixed_splits(self, rows: Rows, owners: Sequence[Leaf], seed: int) -> Iterator[Split]:
        """Without a `test` folder `val` is the test set. A part that is absent is drawn by seed."""
        roles = {name: role_of(name) if name else "train" for name in {o.split for o in owners}}
        for name in (name for name, role in roles.items() if role is None):
            raise UserError(f'"{name}" in {self.path} is no split. Name it train, val or test.')
        role = np.array([roles[leaf.split] for leaf in owners], object)
        if "test" not in role:
            role[role == "val"] = "test"
        if "test" not in role and "" not in roles:
            raise self._no_images(next((f for f in subfolders(self.path) if f not in roles), ""))
        entity = rows.columns.get("entity", rows.index)
        for part in ("test", "val"):
            if part not in role and "train" in role:
                train = np.flatnonzero(role == "train")
                role[train[holdout_mask(entity[train], rows.env[train], seed, self.holdout)]] = part
        return (Split(part, part, rows[role == part]) for part in ROLES)


def _numbered(values: Sequence[str], names: Sequence[str] | None = None) -> NDArray:
    numbers = {name: number for number, name in enumerate(names or sorted(set(values)))}
    return np.array([numbers[value] for value in values], np.int64)
