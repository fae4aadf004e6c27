"""What Python sees of the device: `.device`, `.to`, and the `device` that a function takes."""

import torch
from device.simulated.memory import CUDA, names_cuda, on_device, place, put, tensors
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ANSWERS = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
_SAME_ANYWHERE = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "grad", "is_sparse")),
    *(Tensor.size, Tensor.dim, Tensor.__len__, Tensor.__hash__, Tensor.requires_grad.__get__),
    *(torch.device, torch._C._nn._parse_to),
}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Functions(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in _SAME_ANYWHERE:
            return function(*args, **kwargs)
        if function in _ANSWERS:
            return _ANSWERS[function] if on_device(args[0]) else function(*args)
        if function in (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as):
            return self._to(function, *args, **kwargs)
        if function is Tensor.is_pinned:
            return place(args[0]) == "pinned"
        if function is Tensor.pin_memory:
            return args[0] if place(args[0]) == "pinned" else put(args[0].clone(), "pinned")
        if kwargs.pop("pin_memory", False):
            return put(function(*args, **kwargs), "pinned")
        there = any(map(on_device, tensors((*args, *kwargs.values()))))
        if function is Tensor.new_tensor and there:
            kwargs.setdefault("device", CUDA)
        if kwargs.get("device") is not None:
            return self._create(function, args, kwargs)
        if not there:
            with self.device.calling(on_device=False):
                return function(*args, **kwargs)
        return self._on_device(function, args, kwargs)

    def _on_device(self, function, args, kwargs):
        if function in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu().")
        if function in (Tensor.numpy, Tensor.tolist):
            self.device.download(blocking=True)
        if function == Tensor.grad.__set__ and len(set(map(on_device, tensors(args)))) > 1:
            raise RuntimeError("attempting to assign a gradient to a tensor on another device")
        # The CPU's one_hot reads its input to check the range, which CUDA's leaves to the kernel.
        sized = function is torch.nn.functional.one_hot and len(args) + len(kwargs) == 2
        destination = "device" if sized or function is Tensor.__deepcopy__ else None
        with self.device.calling(on_device=True, destination=destination):
            return function(*args, **kwargs)

    def _create(self, function, args, kwargs):
        there = names_cuda(kwargs["device"])
        if function in _FROM_DATA and (there or str(kwargs["device"]) == "cpu"):
            with self.device.calling(on_device=False):
                made = function(*args, **kwargs | {"device": None})
            moved = self._to(Tensor.to, made.detach() if made.is_leaf else made, kwargs["device"])
            return moved.requires_grad_() if made.requires_grad else moved
        with self.device.calling(there, destination="device" if there else "host"):
            return function(*args, **kwargs | ({"device": "cpu"} if there else {}))

    def _to(self, function, tensor, *args, copy=False, **kwargs):
        if function is Tensor.cuda:
            args, kwargs = (CUDA,), {"non_blocking": kwargs.get("non_blocking", False)}
        elif function is Tensor.cpu:
            args = ("cpu",)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and on_device(args[0]):
            device = CUDA
        was_there = on_device(tensor)
        there = was_there if device is None else names_cuda(device)
        if there and not was_there:
            self.device.upload(tensor, blocking=not non_blocking)
        elif was_there and not there:
            self.device.download(blocking=not non_blocking)
        options = {"dtype": dtype, "copy": copy or there != was_there, "memory_format": layout}
        with self.device.calling(there, destination="device" if there else "host"):
            return tensor.to(None if there else device, **options)
