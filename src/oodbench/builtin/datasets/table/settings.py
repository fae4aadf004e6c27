"""What a spec says of a table."""

import codecs
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, model_validator

from oodbench.api import Dataset, NoEffect, OnlyWith
from oodbench.api.images import ImageSize
from oodbench.api.tables import Layout

T = TypeVar("T")
Modality = Literal["images", "text", "numbers"]
Problem = Literal["classification", "regression"]
Names = str | tuple[str, ...]
Paths = Path | Annotated[tuple[Path, ...], Field(min_length=1)]

MOST_INPUTS = {"images": 1, "text": 2}
"""Columns, by modality."""

_READING = NoEffect("it says how the file is written")


class TableSettings(Dataset):
    path: Paths
    """The file, or a list of files with the same columns. Each row is an example."""
    target: str
    """The column to predict."""
    inputs: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Columns of numbers, categories and dates; one or two of texts; or one of image paths.
    Default: every column that has no other role, but identifiers."""
    ignore: Annotated[Names, OnlyWith(inputs=None)] = ()
    """Columns to leave out of the default `inputs`."""
    domain: str | None = None
    """The column of domains, which are held out by name. Default: each of several files is one."""
    split: str | None = None
    """A column that fixes each row as train, val or test, in place of holding out a domain."""
    test_path: Paths | None = None
    """The file of test rows, or a list of them, in place of holding out a domain."""
    time: str | None = None
    """A column of dates or numbers. The latest rows are the test, and those before, validation."""
    test_from: Annotated[str | float | None, OnlyWith(time=...)] = None
    """The first `time` of the test, such as "2023-01-01". Default: it has a fifth of the rows."""
    entity: str | None = None
    """The column of patients, users or the like, whose rows never have two roles.
    Without it, near-copies are kept on one side of validation."""
    groups: Names = ()
    """Columns whose combinations are scored apart, for worst-group metrics. One may be `target`."""
    score: str = "average"
    """`average` is accuracy or squared error. Else `worst-group`, whose ID score stays the
    average, or a metric such as `balanced_accuracy`, `macro_f1`, `auroc` or `mae`."""
    environments: Annotated[Literal["domain", "groups"], OnlyWith(domain=...)] = "domain"
    """What methods such as IRM compare. Without a `domain`, the groups, or else three periods."""
    modality: Modality | Literal["auto"] = "auto"
    """What `inputs` holds. `numbers` includes categories and dates."""
    problem: Problem | Literal["auto"] = "auto"
    """`auto` takes names, and whole numbers with up to 20 values, for classes."""
    categories: Names = ()
    """Inputs that are categories though they look like numbers, dates or texts."""
    exact_names: Annotated[bool, NoEffect("it only lifts a refusal")] = False
    """Take names as written: "North" and "NORTH" are two, and "a|b", "?" or "-1" is a class."""
    holdout: Annotated[float, Field(gt=0, lt=1), OnlyWith(split=None)] = 0.2
    """Share for validation: of each domain, or of the train rows if `split` has no val rows."""
    columns: Annotated[tuple[str, ...], _READING] = ()
    """The names of all the columns, for a file without a header."""
    sheet: Annotated[str | None, _READING] = None
    """A workbook's sheet. Default: the one that has the columns."""
    encoding: Annotated[str | None, _READING] = None
    """A text file's encoding, such as "cp1252". Default: UTF-8 or UTF-16."""
    missing: Annotated[Names, _READING] = ()
    """Further ways in which the file says that a cell has no value, such as "-999"."""
    day_first: Annotated[bool | None, _READING] = None
    """Whether 01/02/2024 is in February, where no other date in the column says."""
    images: Path | None = None
    """The folder that image paths start from. Default: the table's."""
    image_size: Annotated[ImageSize, OnlyWith(modality="images")] = 224
    """Side of the square that the network sees."""
    augment: Annotated[bool, OnlyWith(modality="images")] = True
    """Crop, flip, jitter the colour of and sometimes grey each training image."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        inputs = listed(self.inputs)
        if not (self.domain or self.has_fixed_test() or len(listed(self.path)) > 1):
            raise ValueError(
                "a table needs `domain`, the column of domains, or else `split`, `time` or "
                "`test_path`, to say which rows are the test"
            )
        if self.split and self.test_path:
            raise ValueError("`split` and `test_path` both say which rows are the test. Give one")
        if self.test_from is not None and (not self.time or self.split or self.test_path):
            raise ValueError("`test_from` needs `time`, and neither `split` nor `test_path`")
        if self.target in (*inputs, self.domain, self.split, self.time, self.entity):
            raise ValueError(f'the target "{self.target}" cannot also be an input or split rows')
        if self.entity and self.entity == self.domain:
            raise ValueError("`entity` cannot be the `domain`, as validation is part of each")
        if len(inputs) > MOST_INPUTS.get(self.modality, len(inputs)):
            raise ValueError("`inputs` takes one column of image paths, or one or two of texts")
        if not self.groups and (self.score == "worst-group" or self.environments == "groups"):
            raise ValueError("scoring or training by group needs columns in `groups`")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise ValueError(f'there is no encoding "{self.encoding}"') from None
        return self

    def has_fixed_test(self) -> bool:
        return bool(self.split or self.test_path or self.time)

    def role_columns(self) -> tuple[str, ...]:
        """Name the columns that are no input unless `inputs` says so."""
        roles = (self.target, self.domain, self.split, self.time, self.entity)
        return (*(name for name in roles if name), *listed(self.groups))

    def files(self) -> tuple[Path, ...]:
        return (*listed(self.path), *listed(self.test_path))

    def layout(self) -> Layout:
        return Layout(self.columns, self.sheet, self.encoding)

    def image_root(self) -> Path:
        return self.images or listed(self.path)[0].parent


def listed(values: T | tuple[T, ...] | None) -> tuple[T, ...]:
    if values is None:
        return ()
    return tuple(dict.fromkeys(values)) if isinstance(values, tuple) else (values,)
