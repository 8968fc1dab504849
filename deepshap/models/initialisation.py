"""Building a model without the cost of random initialisation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from deepshap.runtime.device import use_cpu_by_default


@contextmanager
def skip_initialisation() -> Iterator[None]:
    """Zero parameters instead of sampling them, and draw other numbers from a private generator.

    Tensors are created on the CPU. The mode applies to the current thread only.
    """
    with use_cpu_by_default(), _SkipInitialisation():
        yield


class _SkipInitialisation(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator("cpu")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, func.overloadpacket
        is_inplace = packet in (torch.ops.aten.normal_, torch.ops.aten.uniform_)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_inplace and isinstance(args[0], nn.Parameter):
            return args[0].zero_()
        if is_inplace or (is_random and "generator" in packet.overloads()):
            return packet(*args, **{**kwargs, "generator": self._generator})
        return func(*args, **kwargs)
