"""A frozen backbone's features, computed once and then used as the inputs."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from oodbench.data.cache import cached
from oodbench.data.inputs import Array, Inputs
from oodbench.data.progress import progress
from oodbench.data.sampling import ahead
from oodbench.util.hashing import digest

_LARGEST_RESIDENT = 2**28


def frozen_features(inputs: Inputs, backbone: Callable[[], nn.Module], key: str) -> Inputs:
    """Return each row's [width] features, in fp32 and without augmentation, from the cache.

    `backbone` makes the module that maps a batch to [rows, width]. It is called only if the
    features are not cached yet, always with the same random state. `key` must cover its weights.
    """
    fingerprint = digest(inputs.fingerprint, key)
    folder = cached(f"features-{fingerprint}", lambda draft: _compute(inputs, backbone, draft))
    features = _Mapped(folder, fingerprint)
    if (folder / "features.bin").stat().st_size > _LARGEST_RESIDENT:
        return features
    return Array(np.array(features.open()), fingerprint)


def fixed_backbone(backbone: Callable[[], nn.Module]) -> nn.Module:
    """Return the module behind the features. Even random weights are the same at every call."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return backbone().eval()


class _Mapped(Inputs):
    """Features that stay on disk."""

    slow = True

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._folder, self._fingerprint = folder, fingerprint
        self._rows, self._width = json.loads((folder / "shape.json").read_text())

    def __len__(self) -> int:
        return self._rows

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def open(self) -> NDArray:
        shape = (self._rows, self._width)
        return np.memmap(self._folder / "features.bin", np.float32, "r", shape=shape)

    def load(self, index: NDArray, rng: np.random.Generator | None) -> Tensor:
        return torch.from_numpy(self.open()[index])

    def finish(self, loaded: Tensor, device: torch.device) -> Tensor:
        return loaded.to(device, non_blocking=True)


@torch.no_grad()
def _compute(inputs: Inputs, backbone: Callable[[], nn.Module], folder: Path) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    net = fixed_backbone(backbone).to(device)
    order = inputs.order(np.arange(len(inputs)))
    size = 128 if device.type == "cuda" else 8
    chunks = np.split(order, range(size, len(order), size))
    batches = ahead(lambda index: inputs.load(index, None), chunks)
    bar = progress(None, "Computing features", " rows", len(inputs))
    with bar, (folder / "features.bin").open("wb") as file:
        for index, loaded in zip(chunks, batches, strict=True):
            features = net(inputs.finish(loaded, device)).float().cpu().numpy()
            for row, values in zip(index.tolist(), features, strict=True):
                file.seek(row * values.nbytes)
                file.write(values.tobytes())
            bar.update(len(index))
    (folder / "shape.json").write_text(json.dumps([len(inputs), features.shape[1]]))
    del net
    torch.cuda.empty_cache()  # the driver lives on beside the workers
