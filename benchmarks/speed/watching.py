"""Timing a command from outside, by the checkpoints that it writes. Nothing here imports torch,
as a child's peak memory starts at its parent's size."""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil
import tomli_w

OODBENCH = [sys.executable, "-m", "oodbench"]
JOURNALS = "study/trials/*/journal.jsonl"


class Clock(NamedTuple):
    cpu: float
    """Seconds of the whole process tree."""
    wall: float

    def since(self, earlier: "Clock") -> "Clock":
        return Clock(self.cpu - earlier.cpu, self.wall - earlier.wall)


@dataclass
class Timing:
    marks: list[Clock] = field(default_factory=list)
    total: Clock = field(default=Clock(0, 0))
    memory: float = 0
    """Peak resident MB of the largest process."""
    gpu_memory: float | None = None


def watch(
    command: Sequence[object],
    folder: Path,
    files: str = JOURNALS,
    sign: bytes = b'"event": "checkpoint"',
    env: Mapping[str, str] | None = None,
    gpu: str | None = None,
    kill_at: float = math.inf,
) -> Timing:
    """Run `command` in `folder`, and mark the time at which each `sign` appears in `files`.

    It is killed once there are `kill_at` marks.
    """
    timing, counts, log = Timing(), {}, folder / "output.txt"
    with log.open("w") as output, _gpu_memory(gpu, timing, folder):
        began = time.perf_counter()
        child = psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            env={**os.environ, **(env or {})},
            stdout=output,
            stderr=output,
        )
        while not timing.total.wall:
            time.sleep(0.01)
            ended, status, usage = os.wait4(child.pid, os.WNOHANG)
            wall = time.perf_counter() - began
            if ended:
                timing.total = Clock(usage.ru_utime + usage.ru_stime, wall)
                timing.memory = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
            for path in folder.glob(files):
                if (size := path.stat().st_size) != counts.get(path, (0, 0))[0]:
                    counts[path] = (size, path.read_bytes().count(sign))
            if new := sum(count for _, count in counts.values()) - len(timing.marks):
                timing.marks += [timing.total if ended else Clock(_tree_cpu(child), wall)] * new
                if len(timing.marks) >= kill_at and not ended:
                    child.kill()
    if status and len(timing.marks) < kill_at:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-3000:]}")
    return timing


def study_command(folder: Path, spec: Mapping[str, object]) -> list[str]:
    """Write a spec without a search into `folder`, and return what runs it there."""
    whole = {"search": {"name": "none"}, "seeds": [0], **spec}
    (folder / "spec.toml").write_text(tomli_w.dumps(whole))
    return [*OODBENCH, "run", "spec.toml", "--out=study", "--workers=0"]


def query(folder: Path, sql: str) -> list[dict]:
    return json.loads(output_of(*OODBENCH, "sql", sql, "--format=json", f"--study={folder}/study"))


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def _tree_cpu(root: psutil.Process) -> float:
    seconds = 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])  # with the children that it has waited for
    return seconds


@contextmanager
def _gpu_memory(gpu: str | None, timing: Timing, folder: Path) -> Iterator[None]:
    if gpu is None:
        yield
        return
    options = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]
    log = folder / "gpu-memory.txt"
    with (
        log.open("w") as output,
        subprocess.Popen(["nvidia-smi", f"--id={gpu}", *options], stdout=output) as sampler,
    ):
        try:
            yield
        finally:
            sampler.terminate()
    if used := [int(line) for line in log.read_text().splitlines() if line.strip().isdigit()]:
        timing.gpu_memory = (max(used) - used[0]) * 2**20 / 1e6
