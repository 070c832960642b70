"""A simulated accelerator, so that a machine without one still finds tensors on the wrong device.

Its tensors live in host memory and are computed by the CPU's kernels, so a job gives the CPU's numbers. It refuses what
CUDA refuses, an operation on tensors of two devices, and what Apple's MPS lacks: float64, `eigh` and `put`.

It has no convolutions and no grouped products for experts. `install` cannot be undone.
Call it in a process of its own, as `tests.processes.run_with_second_device` does.
"""

import ctypes
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from modules.backbone.placement import Placement

NAME = "sim"
calls = Counter()  # of each operation on the device

aten = torch.ops.aten
_MISSING_ON_MPS = (aten._linalg_eigh, aten.put, aten.put_)
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)  # their indices may stay on the host
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_DEVICE_OFFSET = 8  # in a DLTensor, the device's type follows the data pointer
_DLPACK_EXTENSION_DEVICE = 12  # which torch reads as its PrivateUse1 backend
_libraries = []  # torch drops a library's kernels once it is collected


def install():
    """Register the device with torch, as `sim`."""
    _setup_privateuseone_for_python_backend(NAME)
    torch.sim.get_rng_state = lambda *_: torch.get_rng_state()
    torch.sim.set_rng_state = lambda *_: None
    torch.sim.get_amp_supported_dtype = lambda: [torch.bfloat16]
    torch.accelerator.empty_cache = lambda: None  # the device has no allocator
    torch.__future__.set_swap_module_params_on_conversion(True)  # keeps tied weights tied in `to`, as CUDA does

    host_deepcopy = torch.Tensor.__deepcopy__  # it would ask that allocator for storage
    torch.Tensor.__deepcopy__ = lambda x, memo: x.detach().clone() if x.is_sim else host_deepcopy(x, memo)

    fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(_dispatch, "PrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # autocast casts nothing here
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    kernels.impl("resize_", _resize, "PrivateUse1")
    _libraries.extend([fallback, kernels])


@contextmanager
def as_default_device():
    """Meanwhile trainers on one device, and commands without a trainer, run on it."""
    always = property(lambda _: torch.device(NAME, 0), lambda *_: None)
    with ExitStack() as stack:
        stack.enter_context(patch.object(SingleDeviceStrategy, "root_device", always))
        stack.enter_context(patch.object(Placement, "torch_device", always))
        stack.enter_context(patch.object(CPUAccelerator, "setup_device"))
        yield


def _dispatch(operation, *args, **kwargs):
    """Run the CPU's kernel on host views of the arguments."""
    calls[operation.name()] += 1
    if operation.is_view or operation.overloadpacket in (aten.set_, aten._reshape_alias):
        return operation.redispatch(_CPU_KERNELS, *args, **kwargs)  # no data is read
    _refuse_what_accelerators_do(operation, args, kwargs)
    if operation.overloadpacket in _INDEXING:
        calls["by a mask"] += any(index is not None and index.dtype == torch.bool for index in args[1])
    originals = {}  # by the id of the host view, which is kept alive beside it

    def unwrap(value):
        view = _on_host(value)
        originals[id(view)] = (value, view)
        return view

    def wrap(result):
        if not isinstance(result, torch.Tensor):
            return result
        if result.dtype == torch.float64:
            raise TypeError(f"MPS has no float64, which {operation} gives.")
        if id(result) not in originals:
            return _on_device(result)
        original, _ = originals[id(result)]  # the operation was in place, or had an `out` that it may have resized
        return original if original.shape == result.shape else _point_at(original, result)

    return tree_map(wrap, operation(*tree_map(unwrap, args), **tree_map(unwrap, kwargs)))


def _refuse_what_accelerators_do(operation, args, kwargs):
    if operation.overloadpacket in _MISSING_ON_MPS:
        raise NotImplementedError(f"MPS has no {operation}.")
    if operation.overloadpacket in _INDEXING:
        if args[0].is_cpu:
            raise RuntimeError(f"{operation} has indices on {NAME} for a tensor on the host.")
        args = (args[0], *args[2:])
    for value in tree_leaves((args, kwargs)):
        host_tensor = isinstance(value, torch.Tensor) and value.is_cpu and value.dim() > 0  # a scalar may mix
        if host_tensor or isinstance(value, torch.Generator):
            raise RuntimeError(f"{operation} has arguments on two devices, {NAME} and the host.")


def count_waits():
    """How often the host has waited for a value from the device, or for the size of a result."""
    return sum(calls[name] for name in ("to host", "aten::_local_scalar_dense", "aten::nonzero", "by a mask"))


def _copy(source, target, non_blocking=False):
    calls["to host"] += target.is_cpu
    _on_host(target).copy_(_on_host(source))
    return target


def _resize(tensor, shape, memory_format=None):
    return tensor if tensor.shape == tuple(shape) else _point_at(tensor, torch.empty(shape, dtype=tensor.dtype))


def _point_at(tensor, host_tensor):
    return aten.set_.source_Tensor.redispatch(_CPU_KERNELS, tensor, _on_device(host_tensor))


def _on_device(tensor):
    """A host tensor's memory as a tensor of the device, by changing the device in its DLPack description."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + _DLPACK_DEVICE_OFFSET).value = _DLPACK_EXTENSION_DEVICE
    return torch._C._from_dlpack(capsule)


def _on_host(value):
    """A host view of a tensor of the device. Other values stay as they are."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or not value.is_sim:
        return value
    if value.numel() == 0:  # a kernel may resize an empty `out`, which borrowed memory does not allow
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(borrowed, value.storage_offset(), value.shape, value.stride())
