"""TorchScript on a GPU, made to run operator by operator and in full precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode


class OperatorMode(TorchDispatchMode):
    """While entered, receives every operator call of this thread in `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes a second

    # torch's own pair saves and restores process-wide flags, which two threads would mix up.
    def __enter__(self) -> "OperatorMode":
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()


class _NoTF32Mode(OperatorMode):
    """`torch.jit.trace` writes TF32 into every convolution, where no setting can reach it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._convolution.default:
            args = *args[:-1], False
        return op(*args, **(kwargs or {}))


@contextmanager
def use_unfused_torchscript(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Disable fusion and TF32 in the scripted or traced parts of a `model` on a CUDA `device`."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(disable_fusion())
            if any(isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
                stack.enter_context(_NoTF32Mode())
        yield


@contextmanager
def disable_fusion() -> Iterator[None]:
    """Prevent TorchScript's permanent fusion of operators, which hides them from every mode.

    TorchScript keeps one execution plan per autocast state. CPU autocast to float32 has no effect
    on a GPU, so it selects a separate plan and leaves the user's fused one intact.
    """
    enabled, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    try:
        torch.set_autocast_dtype("cpu", torch.float32)
        torch.set_autocast_enabled("cpu", True)
        with torch.jit.optimized_execution(False):
            yield
    finally:
        torch.set_autocast_enabled("cpu", enabled)
        torch.set_autocast_dtype("cpu", dtype)
