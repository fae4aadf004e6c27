"""WILDS's folders, made again from the tables of their Hugging Face copies."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from oodbench.api.files import progress, table_rows, with_columns
from oodbench.builtin.datasets.copies import number_of, split_of, write_csv, write_image
from oodbench.builtin.datasets.roles import ROLES
from oodbench.builtin.datasets.wilds.files import IDENTITIES

PATCH_COLUMNS = ["patient", "node", "x_coord", "y_coord"]

_CENTRES = {
    "train-center1": 0,
    "validation-center": 1,
    "test-center": 2,
    "train-center2": 3,
    "train-center3": 4,
}


def patch_name(patient: Any, node: Any, x: Any, y: Any) -> str:
    stem = f"patient_{str(patient).zfill(3)}_node_{node}"  # a spreadsheet drops the zeros
    return f"patches/{stem}/patch_{stem}_x_{x}_y_{y}.png"


def waterbirds(tables: Sequence[Path], folder: Path) -> None:
    records: list[tuple[str, int, int, int]] = []
    for table, row in table_rows(tables, ["image", "label", "place"]):
        name = f"images/{len(records):05}.jpg"
        write_image(row["image"], folder, name)
        bird = number_of(row["label"], {"landbird": 0, "waterbird": 1}, table)
        place = number_of(row["place"], {"land": 0, "water": 1}, table)
        records.append((name, bird, place, ROLES.index(split_of(table))))
    write_csv(folder / "metadata.csv", ["img_filename", "y", "place", "split"], records)


def camelyon17(tables: Sequence[Path], folder: Path) -> None:
    records = []
    rows = table_rows(tables, ["image", "image_id", "label", "center", *PATCH_COLUMNS])
    for table, row in progress(rows, "Unpacking", " images"):
        place = [row[column] for column in PATCH_COLUMNS]
        write_image(row["image"], folder, patch_name(*place))
        tumour = number_of(row["label"], {"non-tumor": 0, "tumor": 1}, table)
        centre, held = number_of(row["center"], _CENTRES, table), split_of(table) != "train"
        records.append((row["image_id"], *place, tumour, centre, int(held)))
    header = ["image_id", *PATCH_COLUMNS, "tumor", "center", "split"]
    write_csv(folder / "metadata.csv", header, sorted(records))


def civilcomments(tables: Sequence[Path], folder: Path) -> None:
    columns = ["comment_text", "toxicity", *IDENTITIES]
    # One copy holds the release as it is, beside tables that are derived from it.
    whole = with_columns(tables, [*columns, "split"])

    def records() -> Iterator[list[Any]]:
        for table, row in table_rows(whole or tables, columns + ["split"] * bool(whole)):
            yield [*(row[column] for column in columns), row.get("split") or split_of(table)]

    write_csv(folder / "all_data_with_identities.csv", [*columns, "split"], records())
