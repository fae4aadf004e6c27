"""Whole studies of small models, start-up included, beside a plain loop under Optuna.

    python benchmarks/speed/small.py [TASK ...] [--data DIR] [--workers N]

Both sides tune Adam by 20 trials under each of 6 seeds. The plain loop gets each seed's rows
ready in a file, and oodbench finds frozen features in its cache.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from watching import query, study_command, watch

HERE = Path(__file__).resolve().parent
TRIALS, TARGET, LEAST = 20, 2.0, 1.2
FROZEN = {"name": "timm", "arch": "resnet50.a1_in1k", "frozen": True}
PACS = {"name": "pacs", "test": "sketch"}
TABLE = {"name": "table", "path": "../table.csv", "target": "y", "domain": "site", "test": "0"}


def task(dataset, model, hidden, steps, batch_size, eval_every):
    train = {"steps": steps, "batch_size": batch_size, "eval_every": eval_every}
    own = {"balance": True, "schedule": "constant"}
    return dataset | {"model": model, "train": train | own}, train | {"hidden": hidden}


TASKS = {
    "table": task(TABLE, {"name": "mlp", "width": 96}, [96, 96], 801, 96, 100),
    "digits": task(
        {"name": "rotated-digits", "test": "0"},
        {"name": "mlp", "width": 128},
        [128] * 2,
        501,
        80,
        50,
    ),
    "frozen-linear": task(PACS, FROZEN, [], 601, 96, 100),
    "frozen-mlp": task(PACS, FROZEN | {"hidden": 128}, [128], 301, 96, 50),
}
SELECTED = """
SELECT avg(val) AS val, avg(ood) AS ood FROM (
    SELECT max(val_score) AS val, arg_max(ood_score, val_score) AS ood
    FROM scores JOIN trials USING (trial_id) GROUP BY seed)
"""


def write_rows(folder, data):
    """Give the plain loop the same rows. A process of its own keeps torch out of this one."""
    import pandas as pd
    import torch
    from sklearn.datasets import make_classification

    from oodbench.engine.workload import load_workload
    from oodbench.spec import load_study

    x, y = make_classification(4000, 30, n_informative=12, random_state=0)
    table = pd.DataFrame(x).add_prefix("x").assign(y=y, site=pd.RangeIndex(len(y)) % 4)
    table.to_csv(folder.with_name("table.csv"), index=False)
    study, by_seed = load_study(folder / "spec.toml"), []
    for seed in study.spec.seeds:
        workload = load_workload(study.cells[0].trial(seed=seed), data)
        workload.preload(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        by_role = {"train": [], "val": [], "test": []}
        for split in filter(lambda split: split.role in by_role, workload.splits):
            x = split.rows.inputs.read(split.rows.index).flatten(1)
            by_role[split.role].append((x, torch.from_numpy(split.rows.targets)))
        by_seed.append(by_role)
    torch.save(by_seed, folder / "rows.pt")


def compare(name, options, folder):
    dataset, settings = TASKS[name]
    spec = {"seeds": list(range(options.seeds)), "search": {"trials": TRIALS}}
    command = study_command(
        folder, spec | {"datasets": [dataset], "optimizers": [{"name": "adam"}]}
    )
    script = "import small, pathlib, sys; small.write_rows(*map(pathlib.Path, sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", script, folder, options.data], cwd=HERE, check=True)

    ours = watch([*command, f"--workers={options.workers}", f"--data={options.data}"], folder, "-")
    [our_scores] = query(folder, SELECTED)
    loop = [sys.executable, HERE / "plain.py", "tuned", folder]
    theirs = watch([*loop, json.dumps(settings | {"trials": TRIALS})], folder, "-")
    lines = list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))
    their_scores = [sum(line[key] for line in lines) / len(lines) for key in ("id", "ood")]

    for side, timing, (val, ood) in (
        ("oodbench", ours, our_scores.values()),
        ("plain", theirs, their_scores),
    ):
        cpu, wall = timing.total
        print(
            f"{name:15}{side:10}{cpu:8.1f}{wall:8.1f}{timing.memory:9.0f}"
            f"{100 * val:12.1f}{100 * ood:6.1f}"
        )
    ratio = theirs.total[options.by_wall] / ours.total[options.by_wall]
    print(f"{name:15}plain ÷ oodbench: {ratio:.2f}×", flush=True)
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    add("--data", type=Path, default=os.environ.get("OODBENCH_DATA"), help="a folder with PACS")
    add("--seeds", type=int, default=6)
    add("--workers", type=int, default=0, help="their CPU time goes uncounted: add --by-wall")
    add("--by-wall", action="store_true", help="ratios of wall time, for a GPU or several workers")
    options = parser.parse_args()
    has_pacs = options.data and (options.data / "PACS").is_dir()
    names = options.tasks or [name for name in TASKS if has_pacs or "frozen" not in name]
    options.data = (options.data or HERE).resolve()
    print(f"{'':25}{'CPU s':>8}{'wall s':>8}{'peak MB':>9}{'validation':>12}{'OOD':>6}")
    with TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in names]
        for folder in folders:
            folder.mkdir()
        ratios = [compare(folder.name, options, folder) for folder in folders]
    mean = geometric_mean(ratios)
    verdict = "met" if mean >= TARGET and min(ratios) >= LEAST else "MISSED"
    print(f"Geometric mean {mean:.2f}×, least {min(ratios):.2f}×; {TARGET}× and {LEAST}× {verdict}")


if __name__ == "__main__":
    main()
