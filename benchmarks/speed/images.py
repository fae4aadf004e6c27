"""The cost per image beside torchvision's, and a study's peak memory at 10× the images.

    OMP_NUM_THREADS=1 python benchmarks/speed/images.py FOLDER

FOLDER is any folder of domain/class/image, such as PACS.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

SPEC = """
search = { name = "none" }
[[datasets]]
name = "image-folder"
accept = ["repeated-rows"]
path = "images"
test = ["0"]
model = "linear"
train = { epochs = 0.5, batch_size = 32, eval_every = 1000, train_sample = 64 }
"""


def peak_memory(files: list[Path], count: int, cache_gb: float, scratch: Path) -> float:
    """Return the peak resident MB of a whole run, from a cold cache, on `count` images."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for i, file in zip(range(count), itertools.cycle(files)):
        link = folder / "images" / str(i % 3) / str(i % 2) / f"{i}{file.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    (folder / "spec.toml").write_text(SPEC)
    run = subprocess.Popen(
        [sys.executable, "-m", "oodbench", "run", "spec.toml", "--workers", "0"],
        cwd=folder,
        env=os.environ | {"OODBENCH_CACHE": "cache", "OODBENCH_CACHE_GB": str(cache_gb)},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit("The run failed.")
    shutil.rmtree(folder)
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def cost_per_image(files: list[Path]) -> None:
    import numpy as np
    import torch
    import torchvision.transforms as T
    from PIL import Image

    from oodbench.api.images import DOMAINBED, Images, Transform
    from oodbench.engine.hardware import tune_process

    tune_process()
    batches = np.arange(len(files) // 32 * 32).reshape(-1, 32)
    images = Images(Path(), list(map(str, files)), Transform(224, augment=DOMAINBED))
    crop = [T.RandomResizedCrop(224, (0.7, 1)), T.RandomHorizontalFlip()]
    colour = [T.ColorJitter(0.3, 0.3, 0.3, 0.3), T.RandomGrayscale()]
    steps = {"training": crop + colour, "evaluation": [T.Resize((224, 224))]}

    def milliseconds(work: Callable[[np.ndarray], object]) -> float:
        started = time.process_time()
        for index in batches:
            work(index)
        return 1000 * (time.process_time() - started) / batches.size

    def theirs(transform: T.Compose, index: np.ndarray) -> object:
        return torch.stack([transform(Image.open(files[i]).convert("RGB")) for i in index])

    def ours(rng: np.random.Generator | None, index: np.ndarray) -> object:
        return images.read(index, rng)

    images.preload()
    for use, rng in (("training", np.random.default_rng(0)), ("evaluation", None)):
        peer = milliseconds(partial(theirs, T.Compose([*steps[use], T.ToTensor()])))
        whole, host = milliseconds(partial(ours, rng)), milliseconds(partial(images.load, rng=rng))
        print(
            f"{use}: torchvision {peer:.2f} ms an image; cached {whole:.2f} ms, "
            f"of which {host:.2f} ms would stay on a GPU's host"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=400, help="the smaller run's size")
    options = parser.parse_args()
    files = sorted(options.folder.resolve().glob("*/*/[!.]*"))
    files = files[:: max(1, len(files) // options.images)]
    with tempfile.TemporaryDirectory() as scratch:
        # Before torch is imported here, as a child's peak starts at its parent's size.
        for mode, cache_gb in (("cached", 16), ("decoded ahead", 0)):
            small, large = (
                peak_memory(files, options.images * factor, cache_gb, Path(scratch))
                for factor in (1, 10)
            )
            print(f"{mode}: peak {small:.0f} MB, and {large:.0f} MB at 10× ({large / small:.2f}×)")
        os.environ["OODBENCH_CACHE"] = scratch
        cost_per_image(files)


if __name__ == "__main__":
    main()
