"""What the datasets of WILDS (Koh et al., 2021) share: their downloads and their metadata."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from oodbench.api import Remote, Source
from oodbench.api.tables import cell_error, to_numbers


def wilds_source(
    name: str, folder: str, bundle: str, expects: tuple[str, ...], size: int, **others: Any
) -> Source:
    """Describe the dataset in a CodaLab bundle."""
    url = f"https://worksheets.codalab.org/rest/bundles/{bundle}/contents/blob/"
    terms = "Its licence is at wilds.stanford.edu. A folder that WILDS made works as it is."
    notice = "WILDS's host, CodaLab, is reported to be down."
    files = (Remote(url, f"{folder}.tar.gz"),)
    return Source(name, folder, expects, files, size, terms=terms, notice=notice, **others)


def codes(column: pd.Series, path: Path, allowed: Sequence[int]) -> NDArray[np.int64]:
    """Return a column of `read_table` as integers, or raise naming a row that has another value."""
    numbers = to_numbers(column, path)
    if len(others := column[~np.isin(numbers, allowed)]):
        raise cell_error(path, others, f"should be one of {', '.join(map(str, allowed))}.")
    return numbers.astype(np.int64)
