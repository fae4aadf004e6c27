"""Count how often one optimizer, entered twice, is called different from itself.

    python benchmarks/twins.py [FOLDER]

It trains 20 small studies of three seeds, each with seeds of its own. To start up only once, they
run as one study, which is then cut apart.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

import oodbench
from oodbench.store import DATABASE, writing

STUDIES, SEEDS = 20, 3
SPEC = f"""
seeds = {list(range(STUDIES * SEEDS))}
search = {{ name = "smac", trials = 5 }}
optimizers = [{{ name = "adam", label = "one" }}, {{ name = "adam", label = "two" }}]

[[datasets]]
name = "rotated-digits"
test = ["0", "30", "45", "75"]
model = {{ name = "mlp", width = 32 }}
train = {{ steps = 61, batch_size = 40, eval_every = 30 }}
"""


def verdict(whole: Path, number: int) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(whole / DATABASE, folder)
        with writing(Path(folder)) as connection:
            connection.execute("DELETE FROM trials WHERE seed // ? <> ?", [SEEDS, number])
        return oodbench.load(folder).table("compare").query("asked")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "twins.toml").write_text(SPEC)
    command = ["run", folder / "twins.toml", "--out", folder / "study", "--workers", "1"]
    subprocess.run([sys.executable, "-m", "oodbench", *command], check=True)
    found = pd.concat(verdict(folder / "study", number) for number in range(STUDIES))
    print(found[["difference", "low", "high", "p", "outcome"]].to_string(index=False))
    print(f"Called different in {found.significant.sum()} of {STUDIES} studies.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
