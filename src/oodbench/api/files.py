"""Reading, identifying and caching a plugin's files. It loads without torch."""

from oodbench.data.cache import cached, read_cached
from oodbench.data.fetch.archives import leaves_folder
from oodbench.data.fetch.hub import table_rows, with_columns
from oodbench.data.progress import progress
from oodbench.util.files import file_stamp, is_disk_full
from oodbench.util.hashing import digest

__all__ = [
    "cached",
    "digest",
    "file_stamp",
    "is_disk_full",
    "leaves_folder",
    "progress",
    "read_cached",
    "table_rows",
    "with_columns",
]
