"""Running studies from tests, as `oodbench run --workers 0` does, without a new process."""

import io
import json
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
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


def with_toys(text):
    """Return a spec that can also use the plugins of toys.py."""
    return f"plugins = [{json.dumps(str(Path(__file__).with_name('toys.py')))}]\n{text}"


def command(*arguments):
    return [sys.executable, "-m", "oodbench", *map(str, arguments)]


def oodbench(*arguments, **options):
    """Run the command line in a process of its own."""
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def results(study):
    """Return all that a study found, in an order that does not depend on when trials ran."""
    return {
        "trials": query(study, "SELECT * EXCLUDE (seconds) FROM trials ORDER BY trial_id"),
        "metrics": query(study, "FROM metrics ORDER BY ALL"),
        "scores": query(study, "FROM scores ORDER BY ALL"),
    }


def assert_same_results(study, expected):
    for ours, theirs in zip(results(study).values(), results(expected).values(), strict=True):
        assert len(ours)
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value
