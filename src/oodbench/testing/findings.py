"""What a check found."""

import textwrap
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oodbench.engine.trainer.evaluation import DivergedError
from oodbench.util.errors import UserError
from oodbench.util.files import is_disk_full

Status = Literal["pass", "warn", "fail", "skip"]
Verdict = tuple[Status, str]

LEARNS = "learns"
DETERMINISTIC = "is deterministic"
RESUMES = "resumes exactly"
TRAINS = "trains every parameter"
OPTIMIZED = "uses the study's optimizer"
DIFFERS = "differs from ERM"
EXPORTS = "exports what it scored"
SCHEDULED = "follows the schedule"
EFFECTIVE = "each setting has an effect"
WELL_FORMED = "matches its task"
DISJOINT = "has disjoint splits"


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str = ""

    def __str__(self) -> str:
        detail = textwrap.indent(self.detail, " " * 6)
        return f"{self.status:<4}  {self.check}\n{detail}".rstrip()


def judge(check: str, test: Callable[[], Verdict]) -> Finding:
    """Run a test. Whatever the plugin raises on the way is its failure."""
    try:
        return Finding(check, *test())
    except Exception as error:
        return Finding(check, "fail", explain(error))


def explain(error: Exception) -> str:
    """Return an error in one line, with the innermost place that is not in a library."""
    if is_disk_full(error):
        raise error
    if isinstance(error, DivergedError):
        return "the loss is not finite"
    message = " ".join(str(error).split())
    if isinstance(error, UserError):
        return message
    frames = traceback.extract_tb(error.__traceback__)
    libraries = {"torch", "numpy", "pydantic"}
    own = [f for f in frames if libraries.isdisjoint(Path(f.filename).parts[-5:-1])]
    frame = (own or frames)[-1]
    return f"{type(error).__name__}: {message[:300]} ({frame.filename}:{frame.lineno})"
