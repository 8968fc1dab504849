"""deepshap's own tensors start on the CPU, regardless of `torch.set_default_device`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from deepshap.runtime.process_state import defer_interrupts

_user_default: ContextVar[torch.device | None] = ContextVar("default device", default=None)


@contextmanager
def use_cpu_by_default() -> Iterator[None]:
    """Make the CPU torch's default device. Works as a decorator too."""
    if (default_device := torch.get_default_device()).type == "cpu":
        yield
        return
    with defer_interrupts(), torch.device("cpu"):
        token = _user_default.set(default_device)
        try:
            yield
        finally:
            _user_default.reset(token)


def use_user_default_device() -> AbstractContextManager[Any]:
    """Return a context that undoes `use_cpu_by_default`, for running the user's code."""
    return _user_default.get() or nullcontext()
