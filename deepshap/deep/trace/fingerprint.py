"""Detecting a changed model by observing one ordinary call.

The fingerprint lists every operator call that depends on the input, with its operands, its
settings and the contents of its constants. So it changes with the weights, however they were
written, and with the code, wherever that is. Unlike a capture, it keeps no activation.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor

from deepshap.core.batch import Batch
from deepshap.core.errors import DeepShapError
from deepshap.deep.trace import private
from deepshap.deep.trace.graph import flatten_leaves, map_leaves
from deepshap.runtime.memory import format_memory_error, get_available_memory
from deepshap.runtime.runner import ModelRunner

_SCALAR_TYPES = {int, float, bool, type(None)}
_MIN_CHECKED_ELEMENTS = 2**22  # of an activation whose memory is checked in advance
_MIN_ACTIVATION_COPIES = 4  # of its widest activation, that explaining a model needs


class Fingerprint:
    """A description of operator calls and tensor contents, which == compares."""

    def __init__(self, entries: Iterable[Any] = ()) -> None:
        self.entries = list(entries)
        # Hashing on the CPU would wait for a GPU once per tensor, so its bytes are compared there.
        self._device_tensors: dict[Any, list[Tensor]] = defaultdict(list)
        self._device_bytes: list[Tensor] = []

    @classmethod
    def from_tensors(cls, tensors: Iterable[Tensor]) -> "Fingerprint":
        """Return the fingerprint of the contents of `tensors`."""
        fingerprint = cls()
        fingerprint.entries += map(fingerprint.describe_tensor, tensors)
        return fingerprint.copy_device_tensors()

    def describe_tensor(self, tensor: Tensor) -> Any:
        """Return the layout and hash of `tensor`, or keep it for `copy_device_tensors`."""
        if tensor.layout != torch.strided or tensor.is_quantized:
            tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        layout = tensor.dtype, tensor.device, tensor.shape, tensor.stride()
        if not tensor.is_cpu:
            self._device_tensors[layout[:2]].append(tensor)
            return layout
        if tensor.dtype == torch.float32:  # NumPy's view takes a fifth as long
            return layout, xxhash.xxh3_128_intdigest(tensor.numpy(force=True).ravel("K").data)
        return layout, xxhash.xxh3_128_intdigest(_view_as_bytes(tensor).numpy().data)

    def copy_device_tensors(self) -> "Fingerprint":
        """Complete the fingerprint with one copy per device and dtype, and return it."""
        for tensors in self._device_tensors.values():
            joined = private.concatenate_flattened(tensors) if tensors[1:] else tensors[0].clone()
            self._device_bytes.append(_view_as_bytes(joined))
        self._device_tensors.clear()
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint) or self.entries != other.entries:
            return False
        return all(map(torch.equal, self._device_bytes, other._device_bytes))


def _view_as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8)


def run_with_fingerprint(runner: ModelRunner, sample: Batch) -> tuple[Tensor, Fingerprint]:
    """Return the model's scores for a one-row `sample`, and the model's fingerprint.

    Raises:
        DeepShapError: If the model fails, or an activation would exceed the available memory.
    """
    mode = _FingerprintMode(sample)
    try:
        with mode:
            scores = runner(sample)
    except DeepShapError:  # a plain call shows whether the model or the mode is at fault
        if mode.memory_error:
            raise DeepShapError(mode.memory_error) from None
        return runner(sample), Fingerprint([object()])
    return scores, mode.fingerprint.copy_device_tensors()


class _FingerprintMode(private.OperatorMode):
    """While entered, adds the calls that depend on `inputs` to its `fingerprint`."""

    def __init__(self, inputs: Batch) -> None:
        super().__init__()
        self.fingerprint = Fingerprint((x.dtype, x.device, x.shape) for x in inputs)
        # By id: each tensor that depends on the input, with its call index and output index.
        self._origins: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}
        self._register_results(inputs)
        self.memory_error: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = [*args, *kwargs.values()]
        if not self._depends_on_input(arguments):
            return op(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and args[0].numel() > _MIN_CHECKED_ELEMENTS:
            self.memory_error = self.memory_error or _predict_memory_error(op, args, kwargs)
        if self.memory_error:  # also in the runner's second attempt, with two rows
            raise DeepShapError(self.memory_error)
        self.fingerprint.entries.append((op, self._describe_argument(arguments), *kwargs))
        result = op(*args, **kwargs)
        self._register_results([result] if isinstance(result, Tensor) else flatten_leaves(result))
        return result

    def _describe_argument(self, argument: Any) -> Any:
        if type(argument) is list:
            describe = self._describe_argument
            return [item if type(item) in _SCALAR_TYPES else describe(item) for item in argument]
        if isinstance(argument, Tensor):
            return self._get_origin(argument) or self.fingerprint.describe_tensor(argument)
        return object() if isinstance(argument, torch.ScriptObject) else argument  # it is opaque

    def _depends_on_input(self, arguments: list[Any]) -> bool:
        return any(
            self._depends_on_input(item) if type(item) is list else self._get_origin(item)
            for item in arguments
        )

    def _get_origin(self, tensor: Any) -> tuple[int, ...] | None:
        entry = self._origins.get(id(tensor))
        return entry[1:] if entry and entry[0]() is tensor else None

    def _register_results(self, results: Iterable[Any]) -> None:
        call_index = len(self.fingerprint.entries)
        for output_index, result in enumerate(results):
            if isinstance(result, Tensor):
                self._origins[id(result)] = weakref.ref(result), call_index, output_index


def _predict_memory_error(op: private.Operator, args: Any, kwargs: Any) -> str | None:
    """Checked before the call, since the system kills a process that runs out of memory."""
    try:
        meta_args = map_leaves(lambda t: t.to("meta") if isinstance(t, Tensor) else t, args)
        result_bytes = 0 if op.is_view else flatten_leaves(op(*meta_args, **kwargs))[0].nbytes
    except (RuntimeError, AttributeError):  # the result's size depends on the data, or it has none
        return None
    required, available = (
        _MIN_ACTIVATION_COPIES * result_bytes,
        get_available_memory(args[0].device),
    )
    return format_memory_error(required, available) if required > available else None
