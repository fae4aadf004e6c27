"""The device that a trial runs on, and its precision."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from oodbench.cluster.pool import fixed_threads
from oodbench.util.errors import UserError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # options of glibc's mallopt


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def choose(
        cls, precision: str, needs_closure: bool = False, cpu: bool = False, heavy: bool = False
    ) -> "Hardware":
        """On a CPU, only a `heavy` step saves more in bf16 than casting its weights costs."""
        device = torch.device("cuda", 0) if not cpu and torch.cuda.is_available() else CPU.device
        check_precision(precision, needs_closure)
        if precision != "auto":
            return cls(device, precision)
        low = ["bf16", *["fp16"] * (not needs_closure)] if heavy or device.type == "cuda" else []
        return next(one for name in [*low, "fp32"] if (one := cls(device, name)).is_native)

    @property
    def is_native(self) -> bool:
        """Whether the device computes in this precision. Emulating it can take 300 times longer."""
        if self.precision != "bf16":
            return self.precision == "fp32" or self.is_gpu
        if self.is_gpu:
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.cpu._is_avx512_bf16_supported()

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name(self.device)
        return f"cpu ({torch.get_num_threads()} threads)".replace("(1 threads", "(1 thread")

    def activate(self) -> None:
        """Make the process compute in this precision. By default cuDNN rounds fp32 to TF32."""
        if self.is_gpu:
            torch.backends.cudnn.allow_tf32 = self.precision != "fp32"
            torch.backends.cuda.matmul.allow_tf32 = False

    def own_randomness(self) -> AbstractContextManager[None]:
        """Return a block whose draws leave torch's random state as it was."""
        return torch.random.fork_rng([self.device] if self.is_gpu else [])

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.is_gpu:
            torch.cuda.manual_seed(seed)

    def random_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if self.is_gpu else [])]

    def set_random_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])
        if self.is_gpu:
            torch.cuda.set_rng_state(state[1])

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, _DTYPES[self.precision], enabled)


CPU = Hardware(torch.device("cpu"), "fp32")


def check_precision(precision: str, needs_closure: bool) -> None:
    if precision == "fp16" and needs_closure:
        raise UserError(
            "This optimizer takes several gradients a step, which fp16's loss scaling "
            'cannot follow. Set train.precision to "bf16" or "fp32".'
        )


def tune_process() -> None:
    """Set up a process for training."""
    # A forked worker got its share of the cores only after its libraries had loaded.
    if (threads := fixed_threads(os.environ)) and threads != torch.get_num_threads():
        threadpool_limits(threads)
        torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    _keep_freed_memory()


@cache
def _keep_freed_memory() -> None:
    """By default glibc maps each large tensor afresh, which costs a page fault every 4 kB.

    Raising its threshold for that would not do: before 2.35 it refuses one over 32 MB.
    """
    if platform.libc_ver()[0] == "glibc" and (libc := ctypes.CDLL(None)).mallopt(_MMAP_MAX, 0):
        libc.mallopt(_TRIM_THRESHOLD, 2**30)
