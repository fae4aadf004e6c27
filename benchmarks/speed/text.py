"""Time DistilBERT on CivilComments against a plain loop that pads to the limit, as WILDS's does.

    OMP_NUM_THREADS=1 python benchmarks/speed/text.py DATA_FOLDER [--steps N] [--arch NAME]

Both sides get the same weights and batches, AdamW and clipping, and take turns step by step.
A CPU is measured in CPU time, and a GPU by the clock.
"""

import argparse
import copy
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from inside import workload_of
from transformers import AutoTokenizer

from oodbench.api import Risk, Train
from oodbench.data.sampling import Sampler
from oodbench.engine.fast.placement import place
from oodbench.engine.hardware import Hardware, tune_process
from oodbench.engine.trainer.evaluation import Evaluator
from oodbench.engine.trainer.step import Stepper
from oodbench.plugin import registry

# WILDS scores 178,962 comments for every 269,038 that it trains on.
SCORED_PER_TRAINED = 178_962 / 269_038


class Plain:
    """The library's own classifier, in fp32."""

    def __init__(self, net, entry, device):
        self.model = copy.deepcopy(net.features.backbone)
        self.model.classifier = copy.deepcopy(net.head)
        self.model.num_labels = net.head.out_features
        self.model.to(device)
        self.tokenizer = AutoTokenizer.from_pretrained(entry["arch"])
        self.limit, self.device = entry["max_tokens"], device
        self.opt = torch.optim.AdamW(self.model.parameters(), 1e-5, weight_decay=0.01)

    def loss(self, rows):
        texts = rows.inputs.load(rows.index, None)
        x = self.tokenizer(
            texts, padding="max_length", truncation=True, max_length=self.limit, return_tensors="pt"
        ).to(self.device)
        logits = self.model(x.input_ids, x.attention_mask).logits
        return torch.nn.functional.cross_entropy(logits, torch.tensor(rows.targets).to(self.device))

    def step(self, rows):
        self.opt.zero_grad()
        self.loss(rows).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.opt.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--arch", default="distilbert/distilbert-base-uncased")
    args = parser.parse_args()
    tune_process()
    hardware, seconds = Hardware.choose("auto"), Counter()

    @contextmanager
    def timed(*key):
        clock = time.perf_counter if hardware.is_gpu else time.process_time
        start = clock()
        yield
        if hardware.is_gpu:
            torch.cuda.synchronize()
        seconds[key] += clock() - start

    dataset = registry.build("dataset", {"name": "civilcomments"})
    protocol = dataset.protocol()
    entry, train = {**protocol.model, "arch": args.arch}, Train(**protocol.train)
    workload = workload_of("civilcomments", entry, args.data)
    texts = next(dataset.prepare(args.data, 0)).rows.inputs
    torch.manual_seed(0)
    net = registry.build("model", entry).build(workload.task)
    plain = Plain(net, entry, hardware.device)
    place(net, hardware)
    adamw = registry.build("optimizer", {"name": "adamw", **protocol.defaults["adamw"]})
    stepper = Stepper(net, Risk(workload.task), adamw, train, args.steps + 1, hardware)
    sampler = Sampler(workload.train, train, balanced=False, seed=0)
    evaluator = Evaluator(workload, hardware, sample=1, seed=0)

    [test] = (split.rows for split in workload.splits if split.role == "test")
    test = test[: 16 * max(1, round(args.steps * SCORED_PER_TRAINED))]
    plain.model.eval()
    with timed("evaluate", "plain"), torch.no_grad():
        parts = (replace(test[i : i + 16], inputs=texts) for i in range(0, len(test), 16))
        theirs = torch.stack([plain.loss(part) for part in parts]).mean().item()
    with timed("evaluate", "oodbench"):
        ours = workload.task.losses(evaluator.outputs(net, test), torch.tensor(test.targets)).mean()
    print(f"Loss on the same {len(test)} comments: {theirs:.7f} plain, {ours:.7f} oodbench")

    plain.model.train()
    batches, lengths = sampler.batches(range(args.steps + 1), hardware.device), []
    for step in range(args.steps + 1):
        work = "train" if step else "first step"  # which also allocates the optimizer's state
        rows = workload.train[sampler.draw(step)]
        with timed(work, "plain"):
            plain.step(replace(rows, inputs=texts))
        with timed(work, "oodbench"):
            stepper(next(batches))
        lengths += rows.inputs.lengths[rows.index].tolist() if step else []
    print(
        f"{hardware.name}; {args.steps} steps; {sum(lengths) / len(lengths):.0f} tokens a comment"
    )
    for works in (["first step"], ["train"], ["evaluate"], ["train", "evaluate"]):
        slow, fast = (sum(seconds[work, side] for work in works) for side in ("plain", "oodbench"))
        print(
            f"{' and '.join(works):20}{slow:8.2f} s plain{fast:8.2f} s oodbench{slow / fast:6.2f}×"
        )


if __name__ == "__main__":
    main()
