"""Parsing WILDS's CSV files once, into a memory-mapped cache of the rows that are used."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oodbench.api import UserError
from oodbench.api.files import cached, digest, file_stamp, progress, read_cached
from oodbench.api.tables import cell_error, read_chunks, read_table, to_numbers
from oodbench.api.text import Texts
from oodbench.builtin.datasets.wilds.release import codes

IDENTITIES = (
    *("male", "female", "LGBTQ", "christian"),
    *("muslim", "other_religions", "black", "white"),
)

Corpus = tuple[Texts, dict[str, NDArray]]
"""The texts, and other facts about each. `position` is its record's in the file, from 0."""


def amazon(folder: Path) -> Corpus:
    """Return the reviews that are in a split, with their `split`, `stars` and `user` number."""
    return _corpus(_amazon, folder / "reviews.csv", folder / "splits" / "user.csv")


def civilcomments(folder: Path) -> Corpus:
    """Return the comments, with their `split` and whether `toxicity` and each identity hold."""
    return _corpus(_civilcomments, folder / "all_data_with_identities.csv")


def _corpus(parse: Callable[..., Iterator[pa.Table]], *files: Path) -> Corpus:
    def build(draft: Path) -> None:
        parts = parse(*files)
        first = next(parts)
        with pa.ipc.new_file(str(draft / "rows.arrow"), first.schema) as writer:
            writer.write(first)
            for part in parts:
                writer.write(part)
        (draft / "fingerprint").write_text(Texts(_mapped(draft)["text"]).fingerprint)
        pa.default_memory_pool().release_unused()

    key = f"wilds-{digest(list(map(file_stamp, files)))}"

    def read(folder: Path) -> Corpus:
        table = _mapped(folder)
        facts = {name: _numbered(table[name]) for name in table.column_names if name != "text"}
        fingerprint = (folder / "fingerprint").read_text()
        return Texts(lambda: _mapped(cached(key, build))["text"], fingerprint), facts

    return read_cached(key, build, read)


def _mapped(folder: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow"))).read_all()


def _numbered(column: pa.ChunkedArray) -> NDArray:
    """Return numbers as they are, and names as numbers in their order of appearance."""
    if pa.types.is_string(column.type):
        column = pc.index_in(column, column.unique())
    return column.to_numpy().copy()  # and no view of the cache


def _amazon(reviews: Path, splits: Path) -> Iterator[pa.Table]:
    split = codes(read_table(splits, ["split"])["split"], splits, range(-1, 5))
    if (split < 0).all():
        raise UserError(f"{splits} puts no review in any split.")
    seen = 0
    with progress(None, "Reading reviews", " rows", len(split)) as bar:
        for chunk in read_chunks(reviews, ["reviewText", "overall", "reviewerID"]):
            start, seen = seen, seen + len(chunk)
            position = start + np.flatnonzero(split[start:seen] >= 0)
            used = chunk.iloc[position - start]
            yield pa.table(
                {
                    "text": pa.array(used["reviewText"], pa.large_string()),
                    "user": pa.array(used["reviewerID"], pa.string()),
                    "position": position,
                    "stars": codes(used["overall"], reviews, range(1, 6)),
                    "split": split[position].astype(np.int8),
                }
            )
            bar.update(len(chunk))
    if seen != len(split):
        raise UserError(
            f"{reviews} has {seen:,} reviews and {splits} has {len(split):,}. They go together "
            "row for row, so one is incomplete. Remove both, and run: oodbench data get amazon"
        )


def _civilcomments(path: Path) -> Iterator[pa.Table]:
    frame = read_table(path, ["comment_text", "split", "toxicity", *IDENTITIES])
    split = frame["split"].str.strip().str.lower().map({"train": 0, "val": 1, "test": 2})
    if split.isna().any():
        raise cell_error(path, frame["split"][split.isna()], "is not train, val or test.")
    # An identity that nobody rated does not hold, as in WILDS.
    holds = {
        name: to_numbers(frame[name], path, allow_missing=name != "toxicity", thousands=False)
        >= 0.5
        for name in ("toxicity", *IDENTITIES)
    }
    facts = {"split": split.to_numpy(np.int8), "position": np.arange(len(frame))}
    yield pa.table({"text": pa.array(frame["comment_text"])} | facts | holds)
