"""Where a tensor lives. Its storage carries a mark, which views share and `.data =` replaces."""

import torch
from torch import Tensor
from torch._C import _functorch

CUDA = torch.device("cuda", 0)


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def place_of(storage):
    """Return "device", "pinned" or "pageable"."""
    return getattr(storage, "simulated_place", "pageable")


def place(tensor):
    return place_of(_storage(tensor))


def on_device(tensor):
    return place(tensor) == "device"


def put(tensor, where):
    if (storage := _storage(tensor)) is not None:
        storage.simulated_place = where
    return tensor


def tensors(values):
    """Yield the tensors among an operator's arguments or results."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors(value)


def names_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")
