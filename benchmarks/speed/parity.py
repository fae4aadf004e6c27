"""Train oodbench's engine and DomainBed's algorithms from the same weights on the same batches.

    python benchmarks/speed/parity.py --domainbed CHECKOUT --data DIR

A short slice's accuracy is mostly the luck of its draws. Here there are none: whatever differs is
the fast paths' rounding, or a fault. Training magnifies rounding, so DomainBed is also set beside
itself, from weights that differ by a millionth.
"""

import argparse
import copy
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import samples
import torch
from inside import workload_of
from torch import nn

from oodbench.api import Risk, Rows, Train
from oodbench.engine.fast.placement import place
from oodbench.engine.hardware import Hardware, tune_process
from oodbench.engine.trainer.evaluation import Evaluator
from oodbench.engine.trainer.stage import Recipe, Stage
from oodbench.plugin import registry

RESNET = {"name": "timm", "batch_norm": "frozen"}
CASES = [  # dataset, its sample, held out, model, algorithm, rows per domain, steps
    ("colored-mnist", ("mnist", 0.05), "-90%", {"name": "convnet"}, "erm", 64, 20),
    ("colored-mnist", ("mnist", 0.05), "-90%", {"name": "convnet"}, "irm", 64, 20),
    ("pacs", ("pacs", 0.05), "art_painting", RESNET, "erm", 6, 10),
]


def copy_weights(ours, theirs):
    for kind in (nn.Conv2d, nn.GroupNorm, nn.BatchNorm2d, nn.Linear):
        layers = ([m for m in net.modules() if isinstance(m, kind)] for net in (ours, theirs))
        for source, target in zip(*layers, strict=True):
            target.load_state_dict(source.state_dict())


def compare(dataset, held_out, model, method, rows, steps, data, hardware):
    from domainbed import algorithms, hparams_registry

    work = workload_of(dataset, model, data, [held_out])
    task, domains = work.task, work.train.env_count
    peer_name = {"pacs": "PACS", "colored-mnist": "ColoredMNIST"}[dataset]
    hparams = hparams_registry.default_hparams(method.upper(), peer_name)
    hparams |= {"resnet50_augmix": False, "freeze_bn": True, "irm_penalty_anneal_iters": steps // 2}
    peer = getattr(algorithms, method.upper())(task.shape, task.outputs, domains, hparams)

    torch.manual_seed(0)
    net = registry.build("model", model).build(task)
    copy_weights(net, peer.network)
    place(net, hardware)
    twin = copy.deepcopy(peer.to(hardware.device))
    for parameter in twin.parameters():
        parameter.data *= 1 + 1e-6 * torch.randn_like(parameter)
    irm = registry.build("algorithm", {"name": "irm", "anneal": steps // 2})
    objective = irm.objective(task) if method == "irm" else Risk(task)
    adam = registry.build("optimizer", {"name": "adam", "lr": hparams["lr"]})
    evaluator = Evaluator(work, hardware, 1, 0)
    train = Train(steps=steps, batch_size=rows * domains)
    stage = Stage(net, Recipe(work.train, objective, train, adam), evaluator, 0)

    def normalised(x):  # DomainBed's loader does this, and oodbench's network
        return (x - net.features.mean) / net.features.std if dataset == "pacs" else x

    losses = []
    for batch in stage.sampler.batches(range(steps), hardware.device):
        parts = list(zip(normalised(batch.x).split(rows), batch.y.split(rows), strict=True))
        theirs = [side.update(parts)["loss"] for side in (peer, twin)]
        losses.append([*theirs, stage.stepper(batch).item()])
    scored = Rows.concat([split.rows for split in work.splits if split.role == "val"])
    with torch.no_grad():
        x = normalised(scored.inputs.read(scored.index).to(hardware.device)).split(32)
        outputs = [torch.cat([side.eval().predict(part) for part in x]) for side in (peer, twin)]
    guesses = [out.argmax(1).cpu().numpy() for out in (*outputs, evaluator.outputs(net, scored))]
    gaps = np.abs(np.array(losses).T / np.array(losses)[:, 0] - 1)
    print(f"{dataset}, {method}, {steps} steps; the loss's relative gap to DomainBed's:")
    for side, gap, guess in zip(("DomainBed", "its twin", "oodbench"), gaps, guesses, strict=True):
        print(
            f"  {side:10} first {gap[0]:.0e}, median {np.median(gap):.0e}, most {gap.max():.0e}; "
            f"validation accuracy {(guess == scored.targets).mean():.1%} of {len(guess)}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--domainbed", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("--data", type=Path, help="real datasets; without it they are generated")
    parser.add_argument("--precision", default="auto", help="oodbench's; DomainBed's is fp32")
    options = parser.parse_args()
    hardware = Hardware.choose(options.precision, heavy=True)
    sys.path.insert(0, str(options.domainbed))
    tune_process()
    torch.backends.cudnn.allow_tf32 = False
    for dataset, (sample, share), held_out, model, *training in CASES:
        with TemporaryDirectory() as scratch:
            os.environ |= {"TORCH_HOME": scratch, "OODBENCH_CACHE": f"{scratch}/cache"}
            samples.WRITERS[sample][1](share, Path(scratch), options.data)
            arch = {"arch": f"{scratch}/resnet50"} if model is RESNET else {}
            compare(dataset, held_out, model | arch, *training, Path(scratch), hardware)
