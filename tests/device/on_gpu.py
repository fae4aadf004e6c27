"""`make gpu`: all that needs a real GPU, in ten minutes and with no network.

Every part runs whatever became of the others. Logs, the study and its plot go to build/gpu.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OUT, WHEELS, SITE = (ROOT / "build" / name for name in ("gpu", "wheels", "site"))
SECONDS = 570
FAST_PATHS = "tests/engine/test_fast_paths.py"
MINIATURES = """
import sys, pathlib
from text import miniatures
raw = pathlib.Path(sys.argv[1])
miniatures.amazon(raw), miniatures.civilcomments(raw), miniatures.save_model(raw / "bert")
"""


def parts(options):
    """Yield each part's name, its share of the time at most, and its arguments to Python."""
    raw, study = OUT / "data", OUT / "wilds"
    shortened = [
        "seeds=[0]",
        "search.trials=2",
        "datasets.*.train.steps=20",
        f"datasets.*.model.arch={raw}/bert",
    ]
    run = ["run", "benchmarks/wilds.toml", f"--data={raw}", f"--out={study}"]
    run += [f"--device={options.device}", *(f"--set={setting}" for setting in shortened)]
    workers = f"--numprocesses={min(8, os.cpu_count() // 2)}"
    yield "doctor", 0.2, ["-m", "oodbench", "doctor"]
    yield "tests", 0.4, ["-m", "pytest", "-q", workers, "tests/device", FAST_PATHS]
    yield "miniatures", 0.1, ["-c", MINIATURES, raw]
    yield "wilds", 0.2, ["-m", "oodbench", *run]
    yield "plot", 0.1, ["-m", "oodbench", "report", f"--study={study}", "--plot=probit"]
    yield "speed", 1, ["benchmarks/speed/compare.py", *options.rows, f"--scale={options.scale}"]


def environment():
    """Put the wheels that were carried here in a folder of their own, after this tree's source."""
    if wheels := sorted(WHEELS.glob("*.whl")):
        shutil.rmtree(SITE, ignore_errors=True)
        install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", f"--target={SITE}"]
        subprocess.run([sys.executable, *install, *wheels], check=True)
    paths = [ROOT / "src", ROOT / "tests", *([SITE] if wheels else [])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "OODBENCH_CACHE": str(OUT / "cache"),
    }


def attempt(name, arguments, seconds, env):
    """Run a part, showing and keeping its output, and say how it ended."""
    late = threading.Event()
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *arguments]
    with (
        subprocess.Popen(command, cwd=ROOT, env=env, process_group=0, **merged) as process,
        (OUT / f"{name}.log").open("w") as log,
    ):

        def end():
            late.set()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(seconds, end)
        timer.start()
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                log.write(line)
            process.wait()
            return "OUT OF TIME" if late.is_set() else "FAILED" if process.returncode else "ok"
        finally:
            timer.cancel()
            end()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="PART", help="run these parts alone")
    parser.add_argument("--device", default="cuda", help="`cpu` rehearses it without a GPU")
    parser.add_argument("--rows", nargs="+", default=["trials"], help="of the speed table")
    parser.add_argument("--scale", default=1, help="of the speed table's slices")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all parts together")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir(parents=True)
    env, endings = environment(), {}
    for name, share, arguments in parts(options):
        if name in (options.only or [name]):
            print(f"\n== {name}", flush=True)
            started = time.monotonic()
            ending = attempt(name, arguments, min(share * options.seconds, deadline - started), env)
            endings[name] = ending, time.monotonic() - started
    print()
    for name, (ending, seconds) in endings.items():
        print(f"{name:12}{seconds:5.0f} s  {ending}")
    # The speed table prints each row as it ends, so running out of time only makes it shorter.
    wrong = {(name, ending) for name, (ending, _) in endings.items() if ending != "ok"}
    sys.exit(bool(wrong - {("speed", "OUT OF TIME")}))


if __name__ == "__main__":
    main()
