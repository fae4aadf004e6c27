"""A trial's model as a file that PyTorch alone can run, and a description of its inputs."""

import json
import logging
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.export import Dim

from oodbench.api import Dataset, Model
from oodbench.data.images import Images
from oodbench.engine.workload import load_workload, unencoded_splits
from oodbench.export.trial import LEGEND, PROGRAM
from oodbench.spec import TrialSpec
from oodbench.store.journal import WEIGHTS
from oodbench.util.errors import UserError, one_line
from oodbench.util.files import is_disk_full, replacing


def write_portable(spec: TrialSpec, fingerprint: str, raw: Path, out: Path) -> list[Path]:
    """Turn the weights in `out` into a program. The data shapes the network and names classes."""
    dataset: Dataset = spec.dataset.build()
    model: Model = spec.model.build()
    for source in dataset.sources():
        if source.missing(raw):
            raise UserError(f"{source.name} is not in {raw}. Name the data folder with --data.")
    workload = load_workload(spec, raw)
    if workload.fingerprint != fingerprint:
        raise UserError("The data has changed since the trial ran. Restore it.")
    task = workload.task
    inputs = next(s.rows.inputs for s in unencoded_splits(spec, raw) if s.role == "train")
    try:
        net = task.adapt(model.build(task), workload.train)
        net.load_state_dict(safetensors.torch.load_file(out / WEIGHTS))
        module, examples = model.portable(net, inputs, out)
        # Any number of rows, and any length of text.
        free = range(2 if task.modality == "text" else 1)
        shapes = [dict.fromkeys(free[: example.ndim], Dim.DYNAMIC) for example in examples]
        logging.getLogger("torch.export").setLevel(logging.ERROR)
        program = torch.export.export(
            module.eval().requires_grad_(False), examples, dynamic_shapes=shapes
        )
    except Exception as error:  # the tracer raises many kinds
        if isinstance(error, UserError) or is_disk_full(error):
            raise
        raise UserError(f"The network cannot be rebuilt and traced: {one_line(error)}") from None
    with replacing(out / PROGRAM) as draft:
        torch.export.save(program, draft)

    legend: dict[str, Any] = {"modality": task.modality, "shape": task.shape}
    if isinstance(inputs, Images):
        legend["resize"] = inputs.transform.resize or task.shape[1:]
    legend |= dataset.legend(raw)
    (out / LEGEND).write_text(json.dumps(legend, indent=1) + "\n")
    return [out / PROGRAM, out / LEGEND]
