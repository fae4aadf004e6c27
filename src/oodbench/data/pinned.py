"""Host memory that a GPU reads while the host goes on."""

import torch
from torch import Tensor


def host_tensor(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return an unfilled tensor, which is pinned if this process trains on a GPU."""
    return torch.empty_strided(shape, strides, dtype=dtype, pin_memory=torch.cuda.is_initialized())
