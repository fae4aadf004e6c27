"""A trial's model as a file that PyTorch alone can run, and running it as its user would."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from oodbench.api import Network, Rows
from oodbench.data.text import Texts
from oodbench.export.restoring import Restored, WrongModelError, explaining
from oodbench.util.errors import UserError

PROGRAM, LEGEND, TOKENIZER = "model.pt2", "model.json", "tokenizer"

Predict = Callable[[Rows], Tensor]
"""From rows with a dataset's own inputs to [rows, outputs]."""
_Arguments = Callable[[Any], tuple[Tensor, ...]]
"""From a batch of a dataset's own inputs to what a portable module takes."""


def write_program(restored: Restored, folder: Path) -> Predict:
    """Write the model and its legend, and return the model as it loads from there."""
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    with explaining("The network cannot be traced"):
        module, examples = _portable(restored, folder)
        module.to(memory_format=torch.contiguous_format)
        # Any number of rows, and any length of text.
        free = range(2 if restored.task.modality == "text" else 1)
        shapes = [dict.fromkeys(free[: example.ndim], Dim.DYNAMIC) for example in examples]
        program = torch.export.export(module, examples, dynamic_shapes=shapes)
    # Given a file, not a path, torch lets the system's own error through when the disk is full.
    with explaining(f"{PROGRAM} cannot be written"), (folder / PROGRAM).open("wb") as file:
        torch.export.save(program, file)
    (folder / LEGEND).write_text(json.dumps(restored.legend, indent=1) + "\n")
    with explaining(f"{PROGRAM} does not load"), (folder / PROGRAM).open("rb") as file:
        loaded = torch.export.load(file).module()
    if arguments := _arguments(restored, examples, folder):
        return _through(loaded, arguments, restored)
    # Only its plugin knows how to feed this program, so it is held to its own examples.
    if not torch.allclose(loaded(*examples), module(*examples), 1e-3, 1e-4, equal_nan=True):
        raise WrongModelError(f"{PROGRAM} does not compute what the network does.")
    return _encoding(restored)


def predictor(restored: Restored, scratch: Path) -> Predict:
    """Return the model without tracing it. A built-in `encode` would cache all that it is given."""
    if restored.model.encode(restored.inputs) is restored.inputs:
        return _encoding(restored)
    try:
        module, examples = _portable(restored, scratch)
    except UserError:
        return _encoding(restored)
    arguments = _arguments(restored, examples, scratch)
    return _through(module, arguments, restored) if arguments else _encoding(restored)


def _portable(restored: Restored, folder: Path) -> tuple[nn.Module, tuple[Tensor, ...]]:
    module, examples = restored.model.portable(restored.net, restored.inputs, folder)
    return module.eval().requires_grad_(False), examples


def _encoding(restored: Restored) -> Predict:
    def predict(rows: Rows) -> Tensor:
        encoded = Rows(restored.model.encode(rows.inputs), rows.index, rows.targets, rows.env)
        return restored.evaluator.outputs(restored.net, encoded)

    return predict


def _through(module: nn.Module, arguments: _Arguments, restored: Restored) -> Predict:
    net = _Calling(lambda x: module(*arguments(x)))
    net.context_rows = restored.net.context_rows
    return lambda rows: restored.evaluator.outputs(net, rows)


class _Calling(Network):
    """Lets the engine batch rows for a module, and not change that module's mode or layout."""

    def __init__(self, call: Callable[[Any], Tensor]) -> None:
        super().__init__(nn.Identity(), nn.Identity())
        self._call = call

    def forward(self, x: Any) -> Tensor:
        return self._call(x)


def _arguments(restored: Restored, examples: tuple[Tensor, ...], folder: Path) -> _Arguments | None:
    if isinstance(restored.inputs, Texts):
        is_tokenised = len(examples) == 2 and (folder / TOKENIZER).is_dir()
        return _tokenising(folder / TOKENIZER) if is_tokenised else None
    x, first = restored.inputs.read(np.zeros(1, int)), examples[0]
    takes_inputs = torch.is_tensor(x) and (x.shape[1:], x.dtype) == (first.shape[1:], first.dtype)
    return (lambda batch: (batch,)) if takes_inputs and len(examples) == 1 else None


def _tokenising(folder: Path) -> _Arguments:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)

    def arguments(rows: list[Any]) -> tuple[Tensor, ...]:
        columns = [rows] if isinstance(rows[0], str) else map(list, zip(*rows, strict=True))
        texts = tokenizer(*columns, truncation=True)["input_ids"]
        # As in training, a text with no tokens is one of padding.
        ids = [text or [tokenizer.pad_token_id] for text in texts]
        batch = tokenizer.pad({"input_ids": ids}, return_attention_mask=True, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    return arguments
