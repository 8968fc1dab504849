"""Stopping the user's code before it trains, starts a process or modifies an existing file.

An assignment can call any function, so its effects are intercepted while it runs. Python reports
file and process operations as audit events. torch and safetensors write from native code, so their
entry points are wrapped to raise such events too.
"""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, wraps
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch

from deepshap.core.errors import DeepShapError
from deepshap.runtime.process_state import share_override

_SAVE_EVENT, _BACKWARD_EVENT = "deepshap.save", "deepshap.backward"
_PROCESS_EVENTS = ("os.system", "os.exec", "os.spawn", "os.posix_spawn", "subprocess.Popen")
# Which of an event's arguments are paths that it modifies.
_MODIFIED_PATHS = {
    "open": slice(1),
    "os.mkdir": slice(1),
    "os.remove": slice(1),
    "os.rename": slice(2),
    "os.rmdir": slice(1),
    "os.truncate": slice(1),
    "shutil.rmtree": slice(1),
    _SAVE_EVENT: slice(1, 2),
}
_EVENTS = {*_MODIFIED_PATHS, *_PROCESS_EVENTS, _BACKWARD_EVENT}
# These modules modify only their own caches and temporary files.
_EXEMPT_MODULES = (
    "importlib",
    "tempfile",
    "huggingface_hub",
    "multiprocessing",
    "torch.hub",
    "torch._inductor",
)


@dataclass
class _GuardState:
    allows_training: bool
    created_paths: set[Path] = field(default_factory=set)
    violation: DeepShapError | None = None


_state: ContextVar[_GuardState | None] = ContextVar("side_effect_guard", default=None)


@contextmanager
def forbid_side_effects(allows_training: bool = False) -> Iterator[None]:
    """Abort the current thread's operations that could destroy the user's work.

    Args:
        allows_training: Whether backward passes may run.

    Raises:
        DeepShapError: With the line that attempted such an operation, even if the user's code
            caught the exception.
    """
    _install_audit_hook()
    state = _GuardState(allows_training)
    token = _state.set(state)
    try:
        with share_override("audited torch functions", _audit_native_functions):
            yield
    finally:
        _state.reset(token)
        if state.violation:
            raise state.violation


def is_installed_file(filename: str) -> bool:
    """Return whether `filename` belongs to an installed package."""
    return "site-packages" in filename or "dist-packages" in filename


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_check_event)  # Python cannot remove a hook; outside the guard it does nothing


@contextmanager
def _audit_native_functions() -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, event in (
            (torch, "save", _SAVE_EVENT),
            (torch.jit, "save", _SAVE_EVENT),
            (torch.jit.RecursiveScriptModule, "save", _SAVE_EVENT),
            (safetensors.torch, "serialize_file", _SAVE_EVENT),
            (torch.autograd, "backward", _BACKWARD_EVENT),
        ):
            stack.enter_context(patch.object(owner, name, _add_event(getattr(owner, name), event)))
        yield


def _add_event(function: Callable[..., Any], event: str) -> Callable[..., Any]:
    @wraps(function)
    def call_audited(*args: Any, **kwargs: Any) -> Any:
        sys.audit(event, *args, *kwargs.values())
        return function(*args, **kwargs)

    return call_audited


def _check_event(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (state := _state.get()) is None:
        return
    if (action := _describe_forbidden_action(event, args, state)) is None:
        return
    lines: list[str] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if not lines and module.startswith(_EXEMPT_MODULES):
            return
        if lines and module.startswith("deepshap."):
            break
        if _is_user_frame(frame):
            lines.append(f"{frame.f_code.co_filename}, line {line}")
    callee = f" (in {lines[0]})" if len(lines) > 1 else ""
    state.violation = DeepShapError(
        f"{lines[-1] if lines else 'the code'} was stopped before it could {action}{callee}. "
        "Define the object so that it does not depend on that call."
    )
    raise state.violation


def _describe_forbidden_action(event: str, args: tuple[Any, ...], state: _GuardState) -> str | None:
    if event == _BACKWARD_EVENT:
        return None if state.allows_training else "train a model"
    if event in _PROCESS_EVENTS:
        return "start a process"
    if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
        return None
    for argument in args[_MODIFIED_PATHS[event]]:
        if isinstance(argument, str | bytes | os.PathLike):
            path = Path(os.fsdecode(argument)).absolute()
            if not (path.is_file() or path.is_dir()):
                state.created_paths.add(path)
            elif path not in state.created_paths and event != "os.mkdir":
                return f"modify or delete {os.fsdecode(argument)}"
    return None


def _is_user_frame(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_library = package in sys.stdlib_module_names or package == "deepshap"
    return not (is_library or is_installed_file(frame.f_code.co_filename))
