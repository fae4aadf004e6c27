"""What each operator would do on a CUDA device: refuse, upload, make the host wait, or fail."""

from dataclasses import astuple, dataclass

import torch
from device.simulated.memory import on_device, place, put, tensors
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_CHECKED_ON_THE_HOST = {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_COPYING = {aten.copy_, aten._foreach_copy_}
_HOST_SCALARS_LAST = {aten._foreach_addcdiv_.Tensor, aten._foreach_addcmul_.Tensor}
_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}


@dataclass
class Counts:
    operators: int = 0
    """That launch a kernel, which views and allocations do not."""
    uploads: int = 0
    pageable: int = 0
    """Of the uploads, those from memory that is not pinned."""
    waits: int = 0

    def __sub__(self, other):
        return Counts(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Operators(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard against it is slow

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op, args, kwargs):
        call = self.device.call
        if call.destination:
            if call.destination != "device":
                return op(*args, **kwargs)
            return self._run(op, args, kwargs)
        given = list(tensors((*args, *kwargs.values())))
        hosted = [tensor for tensor in given if not on_device(tensor)]
        # What torch's own code makes from nothing belongs where that code's arguments are.
        if len(hosted) == len(given) and (given or not call.on_device):
            return op(*args, **kwargs)
        if op.overloadpacket in _COPYING:
            return self._copy(op, args, kwargs)
        if op.overloadpacket in _INDEXING:
            self._index(op, args)
        else:
            if hosted:
                _refuse_mixed(op, args, hosted)
            if _waits(op, kwargs):
                self.device.wait(op)
        return self._run(op, args, kwargs)

    def _run(self, op, args, kwargs):
        device = self.device
        if not (op.is_view or op.overloadpacket in _NO_KERNEL):
            device.launch()
        if torch.Tag.nondeterministic_seeded in op.tags:
            if kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            with device.own_generator():
                result = op(*args, **kwargs)
        else:
            result = op(*args, **kwargs)
        if device.distort:
            result = device.distort(op, result)
        for tensor in tensors([result]):
            if not on_device(tensor):
                device.allocate(tensor.nbytes)
                put(tensor, "device")
        return result

    def _copy(self, op, args, kwargs):
        blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
        for target, source in zip(tensors(args[:1]), tensors(args[1:2]), strict=True):
            if not on_device(target):
                self.device.download(blocking or place(target) != "pinned")
            elif not on_device(source):
                self.device.upload(source, blocking)
        self.device.launch()
        return op(*args, **kwargs)

    def _index(self, op, args):
        indexed, indices, values = args[0], list(tensors(args[1])), list(tensors(args[2:]))
        if not on_device(indexed):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        hosted = [value for value in values if not on_device(value)]
        _refuse_mixed(op, args, hosted)
        masks = [index for index in indices if index.dtype == torch.bool and on_device(index)]
        if hosted and len(masks) == len(indices) == 1:
            return  # CUDA makes this a masked_fill
        for tensor in [*hosted, *(index for index in indices if not on_device(index))]:
            self.device.upload(tensor, blocking=True)
        if masks:
            self.device.wait("a boolean mask")


def _refuse_mixed(op, args, hosted):
    """A single number on the host may be read, but not written to or joined to others."""
    strict = op._schema.is_mutable or op.overloadpacket in (aten.stack, aten.cat)
    first = list(tensors(args[:1])) if strict else []
    for tensor in hosted:
        if op in _HOST_SCALARS_LAST and tensor is args[-1]:
            continue
        if tensor.ndim or any(tensor is other for other in first):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and cpu! ({op}, with a tensor of shape {list(tensor.shape)} on the cpu)"
            )


def _waits(op, kwargs):
    if kwargs.get("output_size") is not None:
        return False
    return op.overloadpacket in _CHECKED_ON_THE_HOST or not _WAITING_TAGS.isdisjoint(op.tags)
