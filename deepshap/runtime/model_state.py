"""The state guard: calls a user's model in eval mode, and restores everything afterwards."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deepshap.core.errors import DeepShapError
from deepshap.runtime.device import use_cpu_by_default
from deepshap.runtime.precision import use_full_precision
from deepshap.runtime.process_state import (
    Undo,
    acquire_override,
    ignore_warnings,
    lock_object,
    preserve_random_state,
    release_override,
    share_override,
)

# Functions that can write to their first argument, besides those that end in one underscore.
_WRITING_FUNCTIONS = {"__setitem__", "numpy", "__array__", "__dlpack__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
}

_active_guard: ContextVar["_ModuleGuard | None"] = ContextVar("module guard", default=None)


@contextmanager
def preserve_state(model: Any) -> Iterator[None]:
    """Run in eval mode, without gradients or reduced precision, and then restore all state.

    Threads that pass the same `model` run one at a time. A nested call is cheap, because modules
    are guarded once and restored when the outermost call ends.
    """
    with lock_object(model), ExitStack() as stack:  # the lock also defers interrupts
        stack.enter_context(use_cpu_by_default())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(share_override("precision", use_full_precision))
        stack.enter_context(share_override("module hook", _guard_called_modules))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and its import is slow
            use_eager = partial(torch.compiler.set_stance, "force_eager")
            stack.enter_context(share_override("eager", use_eager))
        stack.enter_context(preserve_random_state())
        if (guard := _active_guard.get()) is None:
            guard = _ModuleGuard()
            stack.callback(_active_guard.reset, _active_guard.set(guard))
            stack.callback(guard.restore_modules)
        if isinstance(model, nn.Module):
            guard.guard_modules(model)
        yield


def guard_weights() -> AbstractContextManager[Any]:
    """Return the context in which to run the user's code, inside `preserve_state`."""
    return _active_guard.get() or nullcontext()


class _ModuleGuard(TorchFunctionMode):
    """Undoes what a forward pass does to its modules' attributes, buffers and weights.

    Copying all weights would take longer than the pass, so this mode copies a weight just before
    it is written. Any mode also disables attention's fast path, which is one opaque operator and
    treats padding differently from the path used in training.
    """

    def __init__(self) -> None:
        super().__init__()
        self._modules: set[nn.Module] = set()
        # Each tensor with its original `data`. No mode is told when `set_` replaces that.
        self._originals: list[tuple[Tensor, Tensor]] = []
        self._unindexed: list[Tensor] = []  # moved to `_uncopied` at the first write
        self._uncopied: dict[int, list[Tensor]] = defaultdict(list)  # by storage address
        self._copies: list[tuple[list[Tensor], Tensor]] = []  # with their concatenated values

    def guard_modules(self, root: nn.Module) -> None:
        """Put `root` and its descendants in eval mode, and record their state."""
        pending: list[Any] = [root]
        observable: list[Any] = []
        unobservable: list[Any] = []  # operators can write to these without a sign
        while pending:
            if (module := pending.pop()) is None or module in self._modules:
                continue
            acquire_override(module, partial(_set_eval_mode, module))
            self._modules.add(module)
            pending += module._modules.values()
            is_scripted = isinstance(module, torch.jit.ScriptModule)
            is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
            (unobservable if is_scripted else observable).extend(module._parameters.values())
            (observable if is_batch_norm else unobservable).extend(module._buffers.values())
        self._unindexed += self._record_originals(observable)
        self._copy_tensors(self._record_originals(unobservable))

    def restore_modules(self) -> None:
        """Restore every guarded tensor and module."""
        try:
            for tensor, original in reversed(self._originals):
                if _get_memory_layout(tensor) != _get_memory_layout(original):
                    tensor.data = original
            for originals, copy in reversed(self._copies):
                _restore_values(originals, copy)
        finally:
            for module in self._modules:
                release_override(module)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place or name in _WRITING_FUNCTIONS or kwargs.get("inplace"):
            self._copy_before_write(args[0] if args else list(kwargs.values()))
        if "out" in kwargs:
            self._copy_before_write(kwargs["out"])
        if kwargs.get("training") or kwargs.get("max_norm"):  # batch norm and embeddings
            self._copy_before_write(args)
        return func(*args, **kwargs)

    def _record_originals(self, tensors: list[Any]) -> list[Tensor]:
        pairs = [(tensor, tensor.data) for tensor in filter(_is_dense, tensors)]
        self._originals += pairs
        return [original for _, original in pairs]

    def _copy_before_write(self, written: Any) -> None:
        for tensor in self._unindexed:
            self._uncopied[tensor.untyped_storage().data_ptr()].append(tensor)
        self._unindexed.clear()
        for tensor in written if isinstance(written, list | tuple) else [written]:
            if _is_dense(tensor):
                self._copy_tensors(self._uncopied.pop(tensor.untyped_storage().data_ptr(), ()))

    def _copy_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Copy tensors in groups, because each later comparison synchronises with a GPU."""
        groups = defaultdict(list)
        for tensor in tensors:
            groups[tensor.device, tensor.dtype].append(tensor)
        self._copies += [(group, _concatenate_flat(group)) for group in groups.values()]


def _get_memory_layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _restore_values(originals: list[Tensor], copy: Tensor) -> None:
    if _concatenate_flat(originals).equal(copy):
        return
    parts = copy.split([original.numel() for original in originals])
    for original, part in zip(originals, parts, strict=True):
        with torch.inference_mode(original.is_inference()):
            if not original.flatten().equal(part):
                original.copy_(part.view_as(original))


def _set_eval_mode(module: nn.Module) -> Undo:
    """Clear `module.training`, and return a function that restores all its attributes."""
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        raise DeepShapError(
            f"the model's {type(module).__name__} has no weights yet. Load them, or call it once."
        )
    attributes, was_training = vars(module), getattr(module, "training", False)
    # The nested dicts hold its parameters, buffers and children by name, and any cache.
    snapshots = [(value, value.copy()) for value in attributes.values() if type(value) is dict]
    snapshots.append((attributes, attributes.copy()))
    if was_training:  # an overridden train() may merge weights or raise, so it is not called
        module.training = False

    def undo() -> None:
        for table, snapshot in snapshots:
            table.update(snapshot)
            if len(table) > len(snapshot):
                for name in table.keys() - snapshot.keys():
                    del table[name]
        if was_training:  # a scripted module keeps the flag outside its attributes
            module.training = True

    return undo


@contextmanager
def _guard_called_modules() -> Iterator[None]:
    """Guard each module when it is called, since a plain function does not list its modules."""

    def guard_module(module: nn.Module, _: object) -> None:
        if (guard := _active_guard.get()) is not None and module not in guard._modules:
            guard.guard_modules(module)

    with (
        ignore_warnings(message=".*global hooks on modules"),
        nn.modules.module.register_module_forward_pre_hook(guard_module),
    ):
        yield


def _is_dense(tensor: Any) -> bool:
    is_strided = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    return is_strided and not (tensor.is_meta or tensor.is_quantized)


def _concatenate_flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
