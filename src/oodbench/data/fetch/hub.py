"""Copies of a dataset on the Hugging Face hub, which are mostly tables that hold the files."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from oodbench.util.errors import UserError, one_line
from oodbench.util.files import is_disk_full

TABLES = (".parquet", ".arrow")

_REPOSITORY = re.compile(
    r"(?:hf://|https://huggingface\.co/)datasets/([\w.-]+/[\w.-]+)(?:(?:@|/tree/)([\w.-]+))?/?"
)
_ROWS_AT_ONCE = 64


def is_repository(origin: str) -> bool:
    return bool(_REPOSITORY.fullmatch(origin))


def download_repository(origin: str, work: Path) -> Path:
    """Return a folder in `work` with a repository's files. None of its code is run."""
    from huggingface_hub import snapshot_download

    name, revision = _REPOSITORY.findall(origin)[0]
    folder = work / name.replace("/", "--")
    print(f"Downloading {origin}", file=sys.stderr)
    try:
        snapshot_download(name, repo_type="dataset", revision=revision or None, local_dir=folder)
    except Exception as error:  # the hub's client raises its HTTP library's kinds
        if is_disk_full(error):
            raise
        raise UserError(f"{origin}: the download failed ({one_line(error)}).") from None
    return folder


def find_tables(path: Path) -> list[Path]:
    """Return a table, or those in a repository, in `datasets`' cache or from `save_to_disk`."""
    files = (file for depth in range(5) for file in path.glob("[!.]*/" * depth + "[!.]*"))
    return sorted(
        file
        for file in ([path] if path.is_file() else files)
        # `datasets` keeps the results of `map` and `filter` beside the data.
        if file.suffix in TABLES and not file.name.startswith("cache-")
    )


def with_columns(tables: Sequence[Path], columns: Sequence[str]) -> list[Path]:
    """Return the tables that have all these columns. A repository may hold several kinds."""
    return [path for path in tables if set(columns) <= set(next(_batches(path)).schema.names)]


def table_rows(
    tables: Sequence[Path], columns: Sequence[str]
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each row with its file. Classes that are stored as numbers get their names back."""
    if not (fitting := with_columns(tables, columns)):
        found = ", ".join(next(_batches(tables[0])).schema.names)
        raise UserError(
            f"no table in it has the columns {', '.join(columns)}. {tables[0].name} has {found}."
        )
    for path in fitting:
        batches = _batches(path)
        described = (next(batches).schema.metadata or {}).get(b"huggingface", "{}")
        features = json.loads(described).get("info", {}).get("features", {})
        names = {c: features[c]["names"] for c in columns if "names" in features.get(c, {})}
        for batch in batches:
            for row in batch.select(columns).to_pylist():
                for column, known in names.items():
                    if row[column] not in range(len(known)):
                        raise UserError(f'{path} has a row without a "{column}".')
                    row[column] = known[row[column]]
                yield path, row


def _batches(path: Path) -> Iterator[Any]:
    """Yield an empty table with the file's schema, and then its rows, a few at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        if path.suffix == ".parquet":
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                yield file.schema_arrow.empty_table()
                yield from file.iter_batches(_ROWS_AT_ONCE)
        else:
            with pa.ipc.open_stream(pa.memory_map(str(path))) as stream:
                yield stream.schema.empty_table()
                yield from stream
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is damaged, or is a Git LFS pointer and not the file ({one_line(error)})."
        ) from None
