"""A second device without hardware. It computes on the CPU, by a GPU's rules.

As on CUDA, tensors of two devices do not mix, but for a single number or an index from the CPU,
and NumPy cannot read its tensors. As on MPS, float64 can be banned. It shows nothing of
CUDA's own operators, of TF32, or of speed and memory.
"""

from collections import Counter
from functools import partial

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten

NAME = "simulated"
ALLOWS_FLOAT64 = True
counts = Counter()  # "synchronisations": how often the CPU had to wait for the device

_COPIES = {aten._copy_from, aten._copy_from_and_resize}
_ACROSS_DEVICES = {aten.copy_, aten._has_compatible_shallow_copy_type, aten.is_same_size}
_NO_CPU_SCALARS = {aten.cat, aten.stack, aten.equal}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READ_BACK = {aten._local_scalar_dense, aten.equal, aten.nonzero}
_FACTORIES = "empty empty_strided empty_permuted arange linspace eye zeros ones full scalar_tensor"
_RANDOM_FACTORIES = "rand randn randperm"


def _compute_lstm_cell(driven, recurrent, cell, *biases):
    write, keep, candidate, read = sum(filter(torch.is_tensor, biases), driven + recurrent).chunk(
        4, 1
    )
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell, torch.zeros_like(driven)


def _compute_gru_cell(driven, recurrent, hidden, bias=None, hidden_bias=None):
    if bias is not None:
        driven, recurrent = driven + bias, recurrent + hidden_bias
    reset, keep, _ = (driven + recurrent).sigmoid().chunk(3, 1)
    candidate = (driven.chunk(3, 1)[2] + reset * recurrent.chunk(3, 1)[2]).tanh()
    return candidate.lerp(hidden, keep), hidden.repeat(1, 5)


# torch calls these on any device but the CPU, which has no kernels for them.
_FUSED = {
    aten._thnn_fused_lstm_cell: _compute_lstm_cell,
    aten._thnn_fused_gru_cell: _compute_gru_cell,
}


class DeviceTensor(Tensor):
    """Says that it is on the device, and holds its data in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        if cpu_tensor.dtype == torch.float64 and not ALLOWS_FLOAT64:
            raise TypeError(f"the {NAME} device has no float64")
        self = Tensor._make_wrapper_subclass(
            cls,
            cpu_tensor.shape,
            strides=cpu_tensor.stride(),
            storage_offset=cpu_tensor.storage_offset(),
            dtype=cpu_tensor.dtype,
            device=f"{NAME}:0",
        )
        self.cpu_tensor = cpu_tensor
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run_operator(op, *args, **(kwargs or {}))

    def untyped_storage(self):
        return self.cpu_tensor.untyped_storage()

    def data_ptr(self):
        return self.cpu_tensor.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if has_torch_function((self,)):  # as torch's own method does, let any mode have its say
            return handle_torch_function(Tensor.numpy, (self,), self, force=force)
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.cpu().numpy(force=True)

    def __repr__(self):
        return f"DeviceTensor({self.cpu_tensor})"


def _run_operator(op, *args, **kwargs):
    family = op.overloadpacket
    if family in _COPIES:
        return _run_operator(aten.copy_.default, args[1], args[0])
    if family is aten.to:  # within a mode it arrives whole
        return op.decompose(*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    from_device = to_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    if from_device and not _may_mix(op, args, [tensor for tensor in tensors if tensor.is_cpu]):
        raise RuntimeError(f"{op} expected all tensors on one device, but actual {NAME} and cpu")
    plain_args, plain_kwargs = tree_map_only(DeviceTensor, lambda t: t.cpu_tensor, (args, kwargs))
    if kwargs.get("device") is not None:
        to_device, plain_kwargs["device"] = kwargs["device"].type == NAME, torch.device("cpu")
    elif family is aten.copy_:
        to_device = not args[0].is_cpu
    if to_device and kwargs.get("generator") is not None:
        raise RuntimeError(f"expected a generator on the {NAME} device, but actual one on the cpu")
    counts["synchronisations"] += from_device and (family in _READ_BACK or not to_device)

    written = {id(getattr(t, "cpu_tensor", t)): t for t in tensors} if op._schema.is_mutable else {}

    def wrap_result(result):
        if id(result) in written:
            return written[id(result)]
        return DeviceTensor(result) if to_device else result

    results = tree_map_only(
        Tensor, wrap_result, _FUSED.get(family, op)(*plain_args, **plain_kwargs)
    )
    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, results)
    return results


def _may_mix(op, args, on_cpu):
    family = op.overloadpacket
    if not on_cpu or family in _ACROSS_DEVICES:
        return True
    if family in _INDEXING:
        value = args[0] if family is aten.index else args[2]
        return not args[0].is_cpu and (not value.is_cpu or value.numel() == 1)
    writes_to_cpu = op._schema.is_mutable and any(args[0] is tensor for tensor in on_cpu)
    return all(t.ndim == 0 for t in on_cpu) and not (family in _NO_CPU_SCALARS or writes_to_cpu)


class _Backend(_DummyBackendModule):
    """Its random numbers are the CPU's, so it has no state of its own."""

    def get_rng_state(self, *_):
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_rng_state(self, *_):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16]


_library = torch.library.Library("aten", "IMPL")


def register_device():
    """Add the device to torch. That cannot be undone, so it takes a process of its own."""
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)  # the device has no thread for backward
    factories = [getattr(aten, name) for name in f"{_FACTORIES} {_RANDOM_FACTORIES}".split()]
    for family in (*factories, *_COPIES):
        for op in (getattr(family, name) for name in family.overloads()):
            parameters = {argument.name for argument in op._schema.arguments}
            if not parameters & {"out", "names"} and ("device" in parameters or family in _COPIES):
                _library.impl(op, partial(_run_operator, op), "PrivateUse1")
