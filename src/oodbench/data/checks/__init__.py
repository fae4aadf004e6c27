"""Checking data, before training, for what would make a score meaningless.

Only what the checks find is here, as workers import it and need no pandas.
"""

from dataclasses import dataclass
from typing import Literal

Refusal = Literal["alike-inputs", "repeated-rows", "placeholder-targets"]


@dataclass(frozen=True)
class Note:
    """Something about the data that belongs beside its scores: a row of `notes`."""

    kind: str
    message: str
