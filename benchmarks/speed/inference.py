"""Time environment inference on 50,000 examples, against the published autograd loop.

    OMP_NUM_THREADS=1 python benchmarks/speed/inference.py

The reference model's logits are drawn at random, with 15% wrong as on CMNIST. Each solver's time
runs from the logits to the split, and is CPU time.
"""

import time

import torch
import torch.nn.functional as F

from oodbench.api import Binary
from oodbench.builtin.algorithms.environments import split_by_adam, split_exactly

ROWS, LR, STEPS = 50_000, 0.01, 5000
TASK = Binary(shape=(1,))


def autograd_loop(logits, labels, start):
    scale, u = torch.ones((), requires_grad=True), start.clone().requires_grad_()
    losses = F.binary_cross_entropy_with_logits(scale * logits[:, 0], labels, reduction="none")
    adam = torch.optim.Adam([u], LR)
    for _ in range(STEPS):
        risks = [(losses * q).mean() for q in (u.sigmoid(), 1 - u.sigmoid())]
        slopes = [torch.autograd.grad(risk, scale, create_graph=True)[0] for risk in risks]
        adam.zero_grad()
        (-torch.stack(slopes).square().mean()).backward(retain_graph=True)
        adam.step()
    return u.detach().numpy() > 0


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
