"""The device that a trial runs on, and its precision."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from threadpoolctl import threadpool_limits

from oodbench.cluster.pool import fixed_threads
from oodbench.util.errors import UserError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, precision: str, needs_closure: bool = False) -> "Hardware":
        device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        if precision == "fp16" and needs_closure:
            raise UserError(
                "This optimizer takes several gradients a step, which fp16's loss scaling "
                'cannot follow. Set train.precision to "bf16" or "fp32".'
            )
        if precision == "auto":
            precision = "fp32"
            if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
                precision = "bf16"
            elif device.type == "cuda" and not needs_closure:
                precision = "fp16"
        return cls(device, precision)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name(self.device)
        return f"cpu ({torch.get_num_threads()} threads)".replace("(1 threads", "(1 thread")

    def own_randomness(self) -> AbstractContextManager[None]:
        """Return a block whose draws leave torch's random state as it was."""
        return torch.random.fork_rng([self.device] if self.is_gpu else [])

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, _DTYPES[self.precision], enabled)


def tune_process() -> None:
    """Set up a process for training."""
    # A forked worker got its share of the cores only after its libraries had loaded.
    if (threads := fixed_threads(os.environ)) and threads != torch.get_num_threads():
        threadpool_limits(threads)
        torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor is mapped afresh, and pays a page fault every 4 kB.
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)
