"""Time environment inference on 50,000 examples, against the published autograd loop.

    OMP_NUM_THREADS=1 python benchmarks/speed/inference.py

The reference model's logits are drawn at random, with 15% wrong as on CMNIST. Each solver's time
runs from the logits to the split, and is CPU time.
"""

import time

import torch
from plain import split_by_autograd

from oodbench.api import Binary
from oodbench.builtin.algorithms.inference.environments import split_by_adam, split_exactly

ROWS, LR, STEPS = 50_000, 0.01, 5000
TASK = Binary(shape=(1,))


def autograd_loop(logits, labels, start):
    return split_by_autograd(logits[:, 0], labels, start, LR, STEPS).numpy()


def objective(slopes, side):
    return (slopes[side].sum() ** 2 + slopes[~side].sum() ** 2) / (2 * len(slopes) ** 2)


def main():
    torch.manual_seed(0)
    labels = torch.randint(2, (ROWS,)).float()
    margins = (1.7 + 0.7 * torch.randn(ROWS)) * torch.where(torch.rand(ROWS) < 0.15, -1, 1)
    logits, start = (margins * (2 * labels - 1))[:, None], torch.randn(ROWS)
    torch.optim.Adam([start])  # the first optimizer imports much of torch
    solvers = {
        "autograd loop": (1, lambda: autograd_loop(logits, labels, start)),
        "adam": (1, lambda: split_by_adam(TASK.slopes(logits, labels)[:, None], start, LR, STEPS)),
        "exact": (200, lambda: split_exactly(TASK.slopes(logits, labels))),
    }
    slopes, slowest = TASK.slopes(logits, labels).double().numpy(), 0.0
    print(f"{'solver':14} {'CPU s':>9} {'speed-up':>9} {'objective':>13}")
    for name, (repeats, solve) in solvers.items():
        began = time.process_time()
        for _ in range(repeats):
            side = solve()
        seconds = (time.process_time() - began) / repeats
        slowest = slowest or seconds
        print(
            f"{name:14} {seconds:9.5f} {slowest / seconds:8,.0f}× {objective(slopes, side):13.9f}"
        )


if __name__ == "__main__":
    main()
