"""Running studies from tests, as `oodbench run --workers 0` does, without a new process."""

import io
from contextlib import nullcontext

from rich.console import Console

from oodbench.cluster.pool import InlinePool
from oodbench.spec import load_study
from oodbench.store import query
from oodbench.study.display import Display
from oodbench.study.driver import run_study


def write_spec(folder, text):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "spec.toml"
    path.write_text(text)
    return path


def run_spec(folder, text, *overrides, data=None, may_fail=False, pool=None):
    """Run a spec written into `folder`, and return the study's folder."""
    study = load_study(write_spec(folder, text), overrides)
    out = folder / "study"
    display = Display(Console(file=io.StringIO()))
    run_study(study, out, data or folder, lambda _: nullcontext(pool or InlinePool()), display)
    if not may_fail:
        errors = query(out, "SELECT error FROM trials WHERE status = 'failed'").error
        assert errors.empty, errors.iloc[0]
    return out
