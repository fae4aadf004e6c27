"""A frozen backbone's features, computed once, by the workers, and then used as the inputs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from oodbench.data.cache import code_stamp, discard, fill_unless_busy, is_cached, read_cached
from oodbench.data.inputs import Array, Inputs, send
from oodbench.data.progress import progress
from oodbench.data.sampling import ahead
from oodbench.util.hashing import digest

_LARGEST_RESIDENT = 2**28  # bytes
_ROWS_PER_PASS = {"cpu": 8, "cuda": 128}
_MOST_PARTS = 256
_FILE = "features.bin"

_in_memory: WeakValueDictionary[str, Array] = WeakValueDictionary()
"""By key, so that every seed and held-out domain uses one copy."""


def frozen_features(
    inputs: Inputs, backbone: Callable[[], nn.Module], key: str, width: int
) -> Inputs:
    """Return each row's [width] features, in fp32 and without augmentation.

    Nothing is computed until rows are read. `backbone` makes the module that maps a batch to
    [rows, width], always with the same random state. `key` must cover its weights.
    """
    return _Features(inputs, backbone, key, width)


def fixed_backbone(backbone: Callable[[], nn.Module]) -> nn.Module:
    """Return the module behind the features. Even random weights are the same at every call."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return backbone().eval()


class _Features(Inputs):
    """Features in memory or, if they are many, on disk."""

    def __init__(
        self, inputs: Inputs, backbone: Callable[[], nn.Module], key: str, width: int
    ) -> None:
        self._inputs, self._backbone, self._width = inputs, backbone, width
        self._fingerprint = digest(inputs.fingerprint, key)
        self.slow = 4 * len(inputs) * width > _LARGEST_RESIDENT

    def __len__(self) -> int:
        return len(self._inputs)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    @property
    def row_size(self) -> float:
        return self._width

    def row_keys(self, index: NDArray) -> NDArray[np.uint64]:
        return self._inputs.row_keys(index)

    def stand_in(self) -> Inputs:
        noise = torch.rand(self._width, generator=torch.Generator().manual_seed(0))
        return Array(noise.expand(len(self), -1), self._fingerprint)

    def compute_on(self, device: torch.device) -> None:
        if device != vars(self).get("_device"):
            self._device = device
            for other_devices in ("_key", "_resident"):
                vars(self).pop(other_devices, None)

    def preload(self) -> None:
        if len(self):
            self.load(np.arange(1), None)

    def load(self, index: NDArray, rng: np.random.Generator | None) -> Tensor:
        return torch.from_numpy(self._read(index)) if self.slow else self._resident.load(index, rng)

    def finish(self, loaded: Tensor, device: torch.device) -> Tensor:
        return send(loaded, device) if self.slow else self._resident.finish(loaded, device)

    @cached_property
    def _device(self) -> torch.device:
        """Outside a trial, which says where it runs."""
        return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

    @cached_property
    def _resident(self) -> Array:
        if (values := _in_memory.get(self._key)) is None:
            values = Array(self._read(np.arange(len(self))), self._fingerprint)
        return _in_memory.setdefault(self._key, values)

    @cached_property
    def _key(self) -> str:
        """Their last bits depend on what computed them."""
        gpu = self._device.type == "cuda"
        kind = torch.cuda.get_device_name() if gpu else torch.backends.cpu.get_cpu_capability()
        code = [code_stamp(self._backbone), code_stamp(type(self._inputs)), torch.__version__]
        return f"features-{digest(self._fingerprint, gpu, kind, 'fp32', code)}"

    def _read(self, index: NDArray) -> NDArray:
        def read(folder: Path) -> NDArray:
            return np.memmap(folder / _FILE, np.float32, "r", shape=(len(self), self._width))[index]

        if not is_cached(self._key, self._assemble):
            self._compute_unclaimed_parts()
        return read_cached(self._key, self._assemble, read)

    def _compute_unclaimed_parts(self) -> None:
        """Every worker that needs the features takes a share, and an interruption loses little."""
        with progress(None, "Computing features", " rows", len(self)) as bar:
            for key, build, index in self._parts():
                if is_cached(self._key, self._assemble):
                    break
                fill_unless_busy(key, build)
                bar.update(len(index))
        torch.cuda.empty_cache()

    def _assemble(self, folder: Path) -> None:
        parts = list(self._parts())
        with (folder / _FILE).open("wb") as file:
            for key, build, index in parts:
                features = read_cached(key, build, lambda part: np.fromfile(part / _FILE, "f4"))
                for row, values in zip(index, features.reshape(-1, self._width), strict=True):
                    file.seek(row * values.nbytes)
                    file.write(values.data)
        for key, build, _ in parts:
            discard(key, build)

    def _parts(self) -> Iterator[tuple[str, Callable[[Path], None], NDArray]]:
        """Yield each part's key, what builds it, and its rows."""
        device = self._device
        net = cache(lambda: fixed_backbone(self._backbone).to(device))
        order = self._inputs.order(np.arange(len(self)))
        least = 16 * _ROWS_PER_PASS[device.type]
        size = least * math.ceil(len(order) / least / _MOST_PARTS)
        for start in range(0, len(order), size):
            index = order[start : start + size]
            build = partial(_compute, self._inputs, index, net, device)
            yield f"{self._key}-from-{start}", build, index


@torch.no_grad()
def _compute(
    inputs: Inputs, index: NDArray, net: Callable[[], nn.Module], device: torch.device, folder: Path
) -> None:
    size = _ROWS_PER_PASS[device.type]
    chunks = np.split(index, range(size, len(index), size))
    with _exact_fp32(device), (folder / _FILE).open("wb") as file:
        for loaded in ahead(lambda chunk: inputs.load(chunk, None), chunks):
            file.write(net()(inputs.finish(loaded, device)).float().cpu().numpy().tobytes())


@contextmanager
def _exact_fp32(device: torch.device) -> Iterator[None]:
    """Whatever precision the trial that first needs the features trains in."""
    settings = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision
