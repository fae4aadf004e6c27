"""A user's own data, as one table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from oodbench.api import (
    Dataset,
    Inputs,
    NoEffect,
    OnlyWith,
    Protocol,
    Rows,
    Score,
    Split,
    Task,
    domain_splits,
)
from oodbench.builtin.datasets.fine_tuning import text_protocol
from oodbench.builtin.datasets.groups import with_empty_groups
from oodbench.builtin.datasets.image_folder import ImageFolder
from oodbench.builtin.datasets.table.columns import Kind, Problem
from oodbench.builtin.datasets.table.contents import ROLES, Contents, listed, read_contents
from oodbench.builtin.datasets.table.tasks import TableClassification, TableRegression
from oodbench.data.images import Images
from oodbench.data.images.augment import DOMAINBED
from oodbench.data.images.pictures import ImageSize, Transform
from oodbench.util.files import file_stamp


class Table(Dataset):
    """Your own data, as a CSV or Parquet file of image paths, texts or numbers."""

    path: Path
    """The file. It has a header, and a row for each example."""
    inputs: str | Annotated[tuple[str, ...], Field(min_length=1)]
    """A column of image paths or of texts, or a list of numeric columns."""
    target: str
    """The column to predict."""
    domain: str | None = None
    """The column of domains, which are held out by name. Needed unless there is a `split`."""
    split: str | None = None
    """A column that fixes each row as train, val or test, in place of holding out a domain."""
    groups: str | tuple[str, ...] = ()
    """Columns whose combinations are scored apart, for worst-group metrics. One may be `target`."""
    score: Literal["average", "worst-group"] = "average"
    """What the validation and OOD scores are. The ID score is always the average."""
    environments: Annotated[Literal["domain", "groups"], OnlyWith(domain=...)] = "domain"
    """What methods such as IRM and GroupDRO compare. Without a `domain`, the groups."""
    modality: Kind | Literal["auto"] = "auto"
    """What `inputs` holds."""
    problem: Problem | Literal["auto"] = "auto"
    """`auto` takes names, and whole numbers with up to 20 values, for classes."""
    exact_names: Annotated[bool, NoEffect("it only lifts a refusal")] = False
    """Take "North" and "NORTH" for two classes, domains or groups, and not for a mistake."""
    holdout: Annotated[float, Field(gt=0, lt=1), OnlyWith(split=None)] = 0.2
    """Share for validation: of each domain, or of the train rows if `split` has no val rows."""
    images: Path | None = None
    """The folder that image paths start from. Default: the table's."""
    image_size: Annotated[ImageSize, OnlyWith(modality="images")] = 224
    """Side of the square that the network sees."""
    augment: Annotated[bool, OnlyWith(modality="images")] = True
    """Crop, flip, jitter the colour of and sometimes grey each training image."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        inputs = listed(self.inputs)
        if self.domain is None and self.split is None:
            raise ValueError("a table needs `domain`, the column of domains, or else `split`")
        if self.target in (*inputs, self.domain, self.split):
            raise ValueError(f'the target "{self.target}" cannot also be an input, domain or split')
        if len(inputs) > 1 and self.modality in ("images", "text"):
            raise ValueError(f'modality = "{self.modality}" takes one column in `inputs`')
        if not self.groups and (self.score == "worst-group" or self.environments == "groups"):
            raise ValueError("scoring or training by group needs columns in `groups`")
        return self

    def protocol(self) -> Protocol:
        contents = self._contents()
        protocol = _protocol(contents.kind, len(contents.targets))
        # Drawing equally from groups would turn ERM into a method against their imbalance.
        if self._by_groups() or self.split:
            return replace(protocol, train={**protocol.train, "balance": False})
        return protocol

    def domains(self) -> Sequence[str]:
        domain = self._contents().domain
        return domain.names if domain and not self.split else ()

    def task(self) -> Task:
        contents = self._contents()
        shapes = {
            "images": (3, self.image_size, self.image_size),
            "text": (),
            "numbers": (len(listed(self.inputs)),),
        }
        kind = TableClassification if contents.classes else TableRegression
        score = Score(f"worst_group_{kind.metric}" if self.score == "worst-group" else None)
        return kind(
            shape=shapes[contents.kind],
            outputs=len(contents.classes) or 1,
            groups=contents.groups.names if contents.groups else (),
            val=score,
            ood=score,
        )

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        contents = self._contents()
        domain, groups = contents.domain, contents.groups
        rows = Rows.of(
            self._inputs(contents),
            contents.targets,
            domain.codes if domain else None,
            name=contents.names,
            **({"group": groups.codes} if groups else {}),
        )
        if contents.roles is None:
            splits = domain_splits(rows, self.domains(), seed, self.holdout)
        else:
            splits = _fixed_splits(rows, contents.roles, seed, self.holdout)
        if self._by_groups():
            splits = (replace(s, rows=s.rows.assign(env=s.rows.columns["group"])) for s in splits)
        return with_empty_groups(splits, groups.names if groups else ())

    def legend(self, raw: Path) -> Mapping[str, Any]:
        classes = self._contents().classes
        return {"columns": listed(self.inputs)} | ({"classes": classes} if classes else {})

    def _by_groups(self) -> bool:
        return bool(self.groups) and (self.environments == "groups" or self.domain is None)

    def _inputs(self, contents: Contents) -> Inputs:
        if contents.inputs is not None:
            return contents.inputs
        transform = Transform(self.image_size, augment=DOMAINBED if self.augment else None)
        return Images(self.images or self.path.parent, contents.names, transform)

    def _contents(self) -> Contents:
        return read_contents(self, file_stamp(self.path) if self.path.is_file() else None)


def _fixed_splits(rows: Rows, roles: NDArray, seed: int, holdout: float) -> Iterator[Split]:
    if "val" not in roles:
        train = np.random.default_rng(seed).permutation(np.flatnonzero(roles == "train"))
        roles = roles.copy()
        roles[train[: int(holdout * len(train))]] = "val"
    for role in ROLES:
        yield Split(role, role, rows[roles == role])


def _protocol(kind: Kind, rows: int) -> Protocol:
    """Return defaults that train for longer on a longer table."""
    if kind == "images":
        protocol = ImageFolder(path=Path()).protocol()
        # One size, as a table may have hundreds of domains.
        return replace(protocol, train={**protocol.train, "batch_size": 96}, batch_per_domain=None)
    if kind == "text":
        long = rows >= 2000
        length = {"epochs": 3, "eval_every": "epoch"} if long else {"steps": 201, "eval_every": 50}
        return text_protocol(512, {"batch_size": 16, **length}, 2e-5)
    every = max(50, rows // 500)
    return Protocol(
        model={"name": "mlp"},
        train={"steps": 40 * every + 1, "batch_size": 128, "eval_every": every},
        defaults={name: {"lr": 1e-2} for name in ("sgd", "momentum", "nesterov")},
    )
