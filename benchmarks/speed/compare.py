"""Time oodbench's CLI beside plain PyTorch loops that do its peers' work, on this machine's device.

    python benchmarks/speed/compare.py [ROW ...] [--data DIR] [--domainbed DIR] [--wilds DIR]

The sides run one after the other. On a CPU each gets one thread, and ratios are of CPU time. On
a GPU they are of wall time. docs/performance.md has the method.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import slices
from slices import Slice
from watching import Timing, output_of, query, study_command, watch

HERE = Path(__file__).resolve().parent
TRIALS = {
    "colored-mnist-erm": partial(slices.colored_mnist, "erm"),
    "colored-mnist-irm": partial(slices.colored_mnist, "irm"),
    "pacs": slices.pacs,
    "civilcomments": slices.civilcomments,
    "inference": slices.inference,
}
SCRIPTS = {
    "parity": ["parity.py"],
    "small": ["small.py"],
    "search": ["search.py"],
    "overhead": ["driver.py", "--cells=1", "--trials=1000"],
    "reports": ["reports.py"],
    "extras": ["extras.py"],
}
ACCURACIES = """
WITH last AS (SELECT trial_id, max(step) AS step FROM checkpoints GROUP BY ALL)
SELECT algorithm AS method, avg(value) FILTER (role = 'val') AS id,
       avg(value) FILTER (role = 'test') AS ood
FROM metrics JOIN last USING (trial_id, step) JOIN trials USING (trial_id)
     JOIN splits USING (cell_id, seed, split)
WHERE stage = final_stage AND metric = 'accuracy' GROUP BY ALL
"""

Result = tuple[Timing, list[dict]]
"""A side's timing, and records of a `method` with its `id` and `ood` accuracy."""


@dataclass(frozen=True)
class Side:
    """One way to run a slice, in a folder of its own beside the sample."""

    work: Slice
    folder: Path
    gpu: str | None

    @property
    def data(self) -> Path:
        return self.folder.with_name("data")

    def watch(self, command: list[object], *marks: object, **env: object) -> Timing:
        # Every cache starts empty, and the sample holds all weights.
        caches = ("OODBENCH_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        env |= {name: self.folder / name.lower() for name in caches}
        env |= {"TORCH_HOME": self.data, "HF_HUB_OFFLINE": 1}
        variables = {name: str(value) for name, value in env.items()}
        return watch(command, self.folder, *marks, env=variables, gpu=self.gpu)

    def records(self) -> list[dict]:
        return list(map(json.loads, (self.folder / "results.jsonl").read_text().splitlines()))

    def oodbench(self) -> Result:
        work = self.work
        spec = {"datasets": [work.dataset], "algorithms": work.algorithms}
        command = study_command(self.folder, spec | {"optimizers": [{"name": work.optimizer}]})
        return self.watch([*command, f"--data={self.data}"]), query(self.folder, ACCURACIES)

    def plain(self, precision: str = "fp32") -> Result:
        arguments = [self.work.loop, self.data, json.dumps(self.work.settings), precision]
        timing = self.watch([sys.executable, HERE / "plain.py", *arguments], "results.jsonl", b"\n")
        return timing, self.records()

    def domainbed(self, checkout: Path) -> Result:
        settings, test = self.work.settings, self.work.peer_options["test_envs"]
        options = _options(data_dir=self.data, output_dir=".", **self.work.peer_options)
        options += _options(steps=settings["steps"], checkpoint_freq=settings["eval_every"])
        command = [sys.executable, "-m", "domainbed.scripts.train", "--skip_model_save", *options]
        timing = self.watch(command, "results.jsonl", b"\n", PYTHONPATH=_first_on_path(checkout))
        last = self.records()[-1]
        seen = [v for k, v in last.items() if k.endswith("_out_acc") and k != f"env{test}_out_acc"]
        scores = {"id": fmean(seen), "ood": last[f"env{test}_in_acc"]}
        return timing, [{"method": settings["method"], **scores}]

    def wilds(self, checkout: Path) -> Result:
        # It asks for the model by this name, and a folder of that name comes before the hub.
        (self.folder / "distilbert-base-uncased").symlink_to(self.data / "distilbert-base-uncased")
        options = _options(dataset="civilcomments", algorithm="ERM", root_dir=self.data)
        options += _options(n_epochs=self.work.settings["epochs"], save_best=False, save_last=False)
        command = [sys.executable, checkout / "examples" / "run_expt.py", *options]
        timing = self.watch(
            command, "logs/test_eval.csv", b"\n", PYTHONPATH=_first_on_path(checkout)
        )
        del timing.marks[0]  # the header
        scores = {}
        for key, split in (("id", "val"), ("ood", "test")):
            lines = (self.folder / "logs" / f"{split}_eval.csv").read_text().splitlines()
            scores[key] = float(list(csv.DictReader(lines))[-1]["acc_avg"])
        return timing, [{"method": "erm", **scores}]


def compare(name: str, options: argparse.Namespace, device: dict, folder: Path) -> Iterator[str]:
    gpu = device["gpu"]
    work = TRIALS[name](bool(gpu), options.scale)
    arguments = [work.sample, work.share, folder / "data", *filter(None, [options.data])]
    sample = json.loads(output_of(sys.executable, HERE / "samples.py", *arguments))
    flops = work.flops * work.periods * sample.get("tokens", 1)
    kind = "real" if sample["real"] else "generated"
    tokens = f", {sample['tokens']:.0f} tokens a text" if "tokens" in sample else ""
    yield f"\n{name}: {work.share:.2%} of the data ({kind}{tokens}), {json.dumps(work.settings)}"
    yield f"{'':10}{'cold CPU, wall s':>18}{'warm CPU, wall s':>18}  of limit  peak MB  ID/OOD %"

    sides = {"oodbench": Side.oodbench, "plain": Side.plain}
    if device["precision"] == "bf16":
        sides["autocast"] = partial(Side.plain, precision="bf16")
    if work.peer and (checkout := getattr(options, work.peer)):
        if work.share >= work.peer_share:
            sides[work.peer] = partial(getattr(Side, work.peer), checkout=checkout.resolve())
        else:
            yield f"{work.peer} is left out: raise --scale to {work.peer_share:.1%} of the data."
    seconds = {}
    for side, run in sides.items():
        (folder / side).mkdir()
        timing, records = run(Side(work, folder / side, gpu))
        cold, warm = timing.total, timing.marks[-1].since(timing.marks[work.warm_up - 1])
        seconds[side] = [clock.wall if gpu else clock.cpu for clock in (cold, warm)]
        share = flops / seconds[side][1] / max(device["rates"].values())
        on_gpu = f" (GPU {timing.gpu_memory:.0f})" if timing.gpu_memory else ""
        yield (
            f"{side:10}{cold.cpu:10.1f}{cold.wall:8.1f}{warm.cpu:10.2f}{warm.wall:8.2f}"
            f"{share:10.0%}{timing.memory:9.0f}{on_gpu}  {_accuracies(work, records)}"
        )
    target = work.targets[2 if gpu else device["precision"] == "bf16"]
    for side in list(sides)[1:]:
        cold, warm = (a / b for a, b in zip(seconds[side], seconds["oodbench"], strict=True))
        verdict = f"; target {target}× {'met' if warm >= target else 'MISSED'}"
        ratios = f"{side} ÷ oodbench: {cold:.2f}× cold, {warm:.2f}× warm"
        yield ratios if side == "autocast" else ratios + verdict


def _accuracies(work: Slice, records: list[dict]) -> str:
    last = {record["method"]: record for record in records}
    texts = []
    for method in (entry["name"] for entry in work.algorithms):
        scores = (last.get(method, {}).get(key) for key in ("id", "ood"))
        texts.append(
            f"{method} " + "/".join("-" if s is None else f"{100 * s:.1f}" for s in scores)
        )
    return ", ".join(texts)


def _options(**values: object) -> list[str]:
    return [f"--{k}={json.dumps(v) if isinstance(v, dict) else v}" for k, v in values.items()]


def _first_on_path(folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, known = parser.add_argument, [*TRIALS, *SCRIPTS]
    add("rows", nargs="*", metavar="ROW", help=f"{', '.join(known)}; `trials` is the first five")
    add("--data", type=Path, default=os.environ.get("OODBENCH_DATA"), help="real datasets")
    add("--domainbed", type=Path, metavar="CHECKOUT", help="also run this DomainBed")
    add("--wilds", type=Path, metavar="CHECKOUT", help="also run this WILDS")
    add("--scale", type=float, default=1.0, help="multiplies the length of each slice")
    options = parser.parse_args()
    named = (row for name in options.rows for row in (TRIALS if name == "trials" else [name]))
    options.rows = list(dict.fromkeys(named)) or known
    if unknown := [row for row in options.rows if row not in known]:
        parser.error(f'there is no row "{unknown[0]}". Choose from: trials, {", ".join(known)}')
    if not options.scale > 0:
        parser.error("--scale must be above 0")
    for option, inside in (("data", ""), ("domainbed", "domainbed"), ("wilds", "examples")):
        if (folder := getattr(options, option)) and not (folder / inside).is_dir():
            parser.error(f"--{option}: there is no folder {folder / inside}")
    return options


def main() -> None:
    options = parse_options()
    threads = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
    one_thread = dict.fromkeys(threads, "1")
    device = json.loads(
        subprocess.check_output([sys.executable, HERE / "limit.py"], env=os.environ | one_thread)
    )
    if not device["gpu"]:
        os.environ |= one_thread
    rates = ", ".join(f"{rate / 1e9:,.0f} ({name})" for name, rate in device["rates"].items())
    print(f"{device['name']}; a matrix product reaches, in GFLOP/s: {rates}", flush=True)
    for name in options.rows:
        if name in SCRIPTS:
            script, *arguments = SCRIPTS[name]
            if name == "parity" and not options.domainbed:
                print("\nparity is left out: it needs --domainbed.")
                continue
            if name == "parity":
                arguments += _options(domainbed=options.domainbed)
            if name in ("small", "search", "parity") and options.data:
                arguments += _options(data=options.data)
            if name == "small" and device["gpu"]:
                arguments += ["--by-wall", "--workers=4"]
            print(f"\n{name}: {script} {' '.join(arguments)}", flush=True)
            subprocess.run([sys.executable, HERE / script, *arguments], check=True)
            continue
        with TemporaryDirectory() as folder:
            for line in compare(name, options, device, Path(folder)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
