"""Turning the tables of a Hugging Face copy back into a benchmark's own files."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from oodbench.api import Role, UserError
from oodbench.api.files import leaves_folder, progress, table_rows
from oodbench.builtin.datasets.roles import role_of


def write_class_folders(tables: Sequence[Path], folder: Path) -> None:
    """Write domain/class/image. Files keep their names and bytes, and so their place in splits."""
    rows = progress(table_rows(tables, ["image", "domain", "label"]), "Unpacking", " images")
    for number, (_, row) in enumerate(rows):
        label = f"{row['label']:03}" if isinstance(row["label"], int) else row["label"]
        name = Path(row["image"].get("path") or f"{number:07}.jpg").name
        write_image(row["image"], folder, f"{row['domain']}/{label}/{name}")


def write_image(image: Mapping[str, Any], folder: Path, name: str) -> None:
    if leaves_folder(name):
        raise UserError(f"it is unsafe to unpack: {name!r} would lie outside its folder.")
    if not image.get("bytes"):
        raise UserError(f"it names the image {image.get('path')}, and does not hold it.")
    path = folder / name
    if path.exists() and path.read_bytes() != image["bytes"]:
        raise UserError(f"it holds two images called {name}. Give one version of the dataset.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(image["bytes"])


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def split_of(table: Path) -> Role:
    """Return train, val or test, which the name of a table or of its folder says."""
    if role := role_of(table.stem) or role_of(table.parent.name):
        return role
    raise UserError(f"the name of {table} does not say whether it is train, validation or test.")


def number_of(value: int | str, names: Mapping[str, int], table: Path) -> int:
    """Return the benchmark's own number for a class. A copy may number its names otherwise."""
    if str(value).isdecimal():
        return int(value)
    if value not in names:
        raise UserError(f'{table} has "{value}" where it should have one of {", ".join(names)}.')
    return names[str(value)]
