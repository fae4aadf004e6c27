"""Finding a table's header among a file's first rows, and a column by its name."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high

from oodbench.util.errors import UserError, suggest

HEADER_WITHIN = 50  # rows


@dataclass(frozen=True, order=True)
class Header:
    """A row that may be the header. Of several, the greatest is the likeliest."""

    found: int
    """How many of the required columns it names."""
    fits: bool
    """Whether it is as wide as the table, as a title is not."""
    earliness: int
    width: int
    names: tuple[str, ...]

    @property
    def row(self) -> int:
        """Its number, from 1. The table's rows are the later ones."""
        return -self.earliness


def find_header(
    rows: Sequence[Sequence[str]], required: Sequence[str], given: Sequence[str]
) -> Header | None:
    """Return the likeliest header, or None if all rows are empty.

    If names are `given`, the file has no header, and they stand for one above its first row.
    """
    filled = {
        number: tuple(cell.strip() for cell in row)
        for number, row in enumerate(rows, start=1)
        if "".join(row).strip()
    }
    if not filled:
        return None
    usual = median_high(map(len, filled.values()))
    if given:
        first = next((number for number, row in filled.items() if len(row) > 1), 1)
        return Header(0, usual == len(given), 1 - first, usual, tuple(given))
    wanted, headers = set(map(_folded, required)), []
    for number, names in filled.items():
        width = sum(map(bool, names))
        fits = len(names) == usual > 1 and 2 * width > usual
        headers.append(Header(len(wanted & set(map(_folded, names))), fits, -number, width, names))
    return max(headers)


def column_names(path: Path, header: Sequence[str], required: Sequence[str]) -> list[str]:
    """Return a name for each column: a required one's as it was asked for, and no two alike."""
    counts = Counter(header)
    spelt: dict[str, str] = {}
    for name in required:
        found = name if name in counts else find_column(counts, name)
        if found is None:
            raise UserError(f'{path} has no column "{name}". {suggest(name, filter(None, header))}')
        if counts[found] > 1:
            raise UserError(f'{path} has two columns called "{found}". Rename one.')
        if spelt.setdefault(found, name) != name:
            raise UserError(f'{path}: column "{name}" is also spelt another way. Use one.')
    return [
        f"{name} (column {number})" if name and counts[name] > 1 else spelt.get(name, name)
        for number, name in enumerate(header, start=1)
    ]


def find_column(columns: Iterable[str], name: str) -> str | None:
    """Return the column called `name`, or else the only one that differs in case or spacing."""
    columns = list(columns)
    near = [name] if name in columns else [c for c in columns if _folded(c) == _folded(name)]
    return near[0] if len(near) == 1 else None


def _folded(name: str) -> str:
    return "_".join(
        unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").split()
    )
