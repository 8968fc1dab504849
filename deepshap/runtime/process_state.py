"""State that all threads share: overrides, locks, signal handlers and random generators."""

import os
import random
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

Undo = Callable[[], object]

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]
_UNINTERRUPTIBLE_FUNCTIONS = {"__enter__", "__exit__", "guard_modules"}
# The threads of notebooks, progress bars and test runners draw no random numbers.
_SERVICE_PACKAGES = {"ipykernel", "IPython", "tqdm", "zmq", "execnet"}

_original_handlers: dict[int, Any] = {}
_pending_handlers: list[Callable[[], object]] = []
_overrides: dict[Hashable, tuple[list[int], Undo]] = {}  # the threads that hold each, and its undo
_object_locks: WeakValueDictionary[int, Any] = WeakValueDictionary()
_registry_lock = threading.RLock()


def acquire_override(key: Hashable, apply: Callable[[], Undo]) -> None:
    """Call `apply` unless another holder of `key` has. It returns the function that undoes it."""
    with _registry_lock:
        if key not in _overrides:
            _overrides[key] = [], apply()
        _overrides[key][0].append(threading.get_ident())


def release_override(key: Hashable, thread_id: int | None = None) -> None:
    """Release one thread's hold on `key`, and undo the override if it was the last."""
    with _registry_lock:
        thread_ids, undo = _overrides[key]
        thread_ids.remove(thread_id or threading.get_ident())
        if not thread_ids:
            del _overrides[key]
            undo()


@contextmanager
def share_override(
    key: Hashable, create_context: Callable[[], AbstractContextManager[Any]]
) -> Iterator[None]:
    """Keep a process-wide context entered until no thread that passed `key` needs it."""

    def apply() -> Undo:
        stack = ExitStack()
        stack.enter_context(create_context())
        return stack.close

    with defer_interrupts():
        acquire_override(key, apply)
        try:
            yield
        finally:
            release_override(key)


@contextmanager
def lock_object(target: object) -> Iterator[None]:
    """Hold a re-entrant lock that belongs to `target`, without storing anything on it."""
    with defer_interrupts():
        with _registry_lock:
            lock = _object_locks.setdefault(id(target), threading.RLock())
        while not lock.acquire(timeout=0.1):
            deliver_interrupts()
        try:
            yield
        finally:
            lock.release()


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Delay a signal that arrives while a context manager enters or exits, so that it completes."""
    if not _is_main_thread() or _original_handlers:  # only the main thread runs handlers
        yield
        return
    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                _original_handlers[number] = handler
                signal.signal(number, partial(_handle_signal, handler))
        yield
    finally:
        handlers = _original_handlers.copy()
        _original_handlers.clear()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        deliver_interrupts()


def deliver_interrupts() -> None:
    """Run the handler of a signal that `defer_interrupts` delayed, if there is one."""
    if _pending_handlers and _is_main_thread():
        handler = _pending_handlers[0]
        _pending_handlers.clear()
        handler()


@contextmanager
def ignore_warnings(message: str = "", module: str = "") -> Iterator[None]:
    """Add a warning filter. `catch_warnings` would also revert other threads' changes."""
    warnings.filterwarnings("ignore", message, module=module)
    warning_filter = warnings.filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):  # other code has replaced the filters meanwhile
            warnings.filters.remove(warning_filter)  # type: ignore[attr-defined]


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators, from which a user's model or transform may draw.

    A generator does not record who drew from it. If another thread has run meanwhile, the state is
    left as it is, because rewinding it would repeat that thread's numbers.
    """
    frames_before = _get_other_thread_frames()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    cpu_state = torch.get_rng_state()
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        frames = _get_other_thread_frames()
        are_waiting = all(_get_package(frame) == "threading" for frame in frames.values())
        if frames == frames_before and are_waiting:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.set_rng_state(cpu_state)
            torch.cuda.set_rng_state_all(cuda_states)


def _handle_signal(handler: Any, number: int, frame: FrameType | None) -> None:
    _pending_handlers.append(partial(handler, number, frame))
    function_names = (caller.f_code.co_name for caller, _ in traceback.walk_stack(frame))
    if _UNINTERRUPTIBLE_FUNCTIONS.isdisjoint(function_names):
        deliver_interrupts()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _get_other_thread_frames() -> dict[int, FrameType]:
    """Return the current frame of each other thread that may run the user's code."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {
        thread_id: frame
        for thread_id, frame in frames.items()
        if thread_id == threading.main_thread().ident or not _is_service_thread(frame)
    }


def _is_service_thread(frame: FrameType) -> bool:
    packages = [_get_package(caller) for caller, _ in traceback.walk_stack(frame)]
    entry_package = next((name for name in reversed(packages) if name != "threading"), "")
    return entry_package in _SERVICE_PACKAGES


def _get_package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _reset_after_fork() -> None:
    """Release what other threads held, because the child has only the thread that forked."""
    _object_locks.clear()
    for key, (thread_ids, _) in reversed(list(_overrides.items())):
        for thread_id in list(thread_ids):
            if thread_id != threading.get_ident():
                release_override(key, thread_id)
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_registry_lock.acquire,
        after_in_parent=_registry_lock.release,
        after_in_child=_reset_after_fork,
    )
