"""The device's state and faults, and the parts of torch that are replaced while it exists."""

import math
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from device.simulated.functions import Functions
from device.simulated.memory import CUDA, on_device, place, place_of, tensors
from device.simulated.operators import Counts, Operators
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns

NAME = "Simulated device"
_MEMORY = 80 * 2**30
_MACHINERY = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class _Call(threading.local):
    """The function of torch that this thread is in."""

    on_device = False
    destination = None
    """ "device" or "host", if the function puts its result there whatever its arguments."""


class SimulatedDevice:
    """A context manager. Its attributes may be changed while it is in use."""

    def __init__(self, *, bf16=True, largest=math.inf, fails_after=math.inf, distort=None):
        self.bf16 = bf16
        self.largest = largest
        """A tensor of more bytes runs the device out of memory."""
        self.fails_after = fails_after
        """After so many operators, every use of the device raises `fault`."""
        self.fault = "uncorrectable ECC error encountered"
        self.distort = distort
        """A function of an operator and its result, which returns the result to use."""
        self.counts = Counts()
        self.waited_at = Counter()
        """How often each line of code made the host wait."""
        self.call = _Call()
        self._generator = torch.Generator()

    def __enter__(self):
        with ExitStack() as stack:
            _forget_answers()
            stack.callback(_forget_answers)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for owner, replacements in self._replacements():
                stack.enter_context(mock.patch.multiple(owner, **replacements))
            # `checkpoint` would compare devices, and its first look is from where ours is unseen.
            checks = {"default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}}
            stack.enter_context(mock.patch.dict(_allowed_determinism_checks_to_fns, checks))
            stack.enter_context(Functions(self))
            stack.enter_context(Operators(self))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def launch(self):
        self._raise_if_failed()
        self.counts.operators += 1

    def allocate(self, size):
        if size > self.largest:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")

    def upload(self, tensor, blocking):
        self.counts.uploads += 1
        self.counts.pageable += place(tensor) != "pinned"
        if blocking:
            self.wait("an upload without non_blocking")

    def download(self, blocking):
        if blocking:
            self.wait("a copy to the host")

    def wait(self, cause):
        self._raise_if_failed()
        self.counts.waits += 1
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith(_MACHINERY):
            frame = frame.f_back
        self.waited_at[f"{frame.f_code.co_filename}:{frame.f_lineno}: {cause}"] += 1

    @contextmanager
    def calling(self, on_device, destination=None):
        call = self.call
        before = call.on_device, call.destination
        call.on_device, call.destination = on_device, destination
        try:
            yield
        finally:
            call.on_device, call.destination = before

    @contextmanager
    def own_generator(self):
        """Draw from the device's random state, and leave the host's alone."""
        host = torch.default_generator.get_state()
        torch.default_generator.set_state(self._generator.get_state())
        try:
            yield
        finally:
            self._generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(host)

    def _raise_if_failed(self):
        if self.counts.operators >= self.fails_after:
            raise torch.AcceleratorError(f"CUDA error: {self.fault}")

    def _replacements(self):
        yield torch.cuda, self._cuda()
        yield torch.accelerator, {"current_stream": torch.cuda.current_stream}
        yield torch._C, {"_group_tensors_by_device_and_dtype": _grouping()}
        yield torch.serialization, {"_package_registry": self._locations()}
        yield from _autocast_on_the_cpu()
        # Modes belong to a thread, and torch turns this one off inside `backward`.
        backward, submit = torch.autograd._engine_run_backward, ThreadPoolExecutor.submit

        def within(function, *args, **kwargs):
            with Functions(self):
                return function(*args, **kwargs)

        yield torch.autograd, {"_engine_run_backward": lambda *a, **k: within(backward, *a, **k)}
        yield ThreadPoolExecutor, {"submit": lambda pool, *a, **k: submit(pool, within, *a, **k)}

    def _cuda(self):
        major = 9 if self.bf16 else 7
        properties = SimpleNamespace(name=NAME, major=major, minor=0, total_memory=_MEMORY)
        answers = {
            "is_available": True,
            "is_initialized": True,
            "is_bf16_supported": self.bf16,
            "is_current_stream_capturing": False,
            "current_stream": SimpleNamespace(is_capturing=lambda: False),
            "get_arch_list": ["sm_70", "sm_90"],
            "device_count": 1,
            "current_device": 0,
            "get_device_name": NAME,
            "get_device_capability": (major, 0),
            "get_device_properties": properties,
            "mem_get_info": (_MEMORY, _MEMORY),
            **dict.fromkeys(("memory_allocated", "max_memory_allocated", "max_memory_reserved"), 0),
            **dict.fromkeys(("init", "set_device", "empty_cache", "reset_peak_memory_stats")),
        }
        return {name: lambda *_, _is=answer, **__: _is for name, answer in answers.items()} | {
            "synchronize": lambda device=None: self.wait("synchronize"),
            "manual_seed": self._generator.manual_seed,
            "manual_seed_all": self._generator.manual_seed,
            "get_rng_state": lambda device=None: self._generator.get_state(),
            "set_rng_state": lambda state, device=None: self._set_random_state(state),
        }

    def _set_random_state(self, state):
        if on_device(state):
            raise TypeError("RNG state must be a torch.ByteTensor")
        self._generator.set_state(state)

    def _locations(self):
        """`torch.save` notes where each storage was, and `torch.load` puts it back there."""

        def tag(storage):
            if place_of(storage) != "device":
                return None
            self.download(blocking=True)
            return "cuda:0"

        def restore(storage, location):
            if not location.startswith("cuda"):
                return None
            storage.simulated_place = "device"
            return storage

        return [(0, tag, restore), *torch.serialization._package_registry]


def _forget_answers():
    """transformers asks only once whether there is a GPU."""
    if queries := sys.modules.get("transformers.utils.import_utils"):
        for name, query in vars(queries).items():
            if "cuda" in name and hasattr(query, "cache_clear"):
                query.cache_clear()


def _grouping():
    group = torch._C._group_tensors_by_device_and_dtype

    def grouped(lists, with_indices=False):
        return {
            (CUDA if on_device(next(tensors(parts[0]))) else device, dtype): parts
            for (device, dtype), parts in group(lists, with_indices).items()
        }

    return grouped


def _autocast_on_the_cpu():
    def for_cpu(function):
        return lambda device_type="cuda": function("cpu" if device_type == "cuda" else device_type)

    start = torch.autocast.__init__

    def __init__(self, device_type, *args, **kwargs):  # noqa: N807
        start(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    queries = ("is_autocast_enabled", "get_autocast_dtype")
    yield torch.autocast, {"__init__": __init__}
    yield torch, {name: for_cpu(getattr(torch, name)) for name in queries}
