"""A formula's script as a Numba loop over rows. Importing this takes most of a second."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from hashlib import sha1
from math import inf
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from numpy import float32
from torch import Tensor

from deepshap.deep.optimise.symbols import Script

_PROCESS_ID = os.getpid()  # Numba's threads do not survive a fork
_LAUNCH_LOCK = threading.Lock()  # nor, on some systems, concurrent callers
_MAX_ROW_LENGTH = 16_384  # of an elementwise formula, so that every thread gets rows


def build_launcher(
    script: Script, sizes: list[int], strides: np.ndarray
) -> Callable[[list[Tensor]], None]:
    """Return a function that runs `script` on its inputs and results.

    Args:
        script: The formula.
        sizes: The sizes of the axes to iterate over, outermost first.
        strides: (axes, operands) in elements. The last axis has strides of 1 or 0.
    """
    *outer, length = sizes
    # Without sums, a row extends over as many axes as every operand traverses contiguously.
    while outer and not script.has_sums and length * outer[-1] <= _MAX_ROW_LENGTH:
        if (strides[len(outer) - 1] != length * strides[-1]).any():
            break
        length *= outer.pop()
    offsets = np.zeros((1, strides.shape[1]), np.uint64)  # (rows, operands)
    for size, axis_strides in zip(outer, strides, strict=False):
        steps = np.outer(range(size), axis_strides).astype(np.uint64)
        offsets = (offsets[:, None] + steps).reshape(-1, strides.shape[1])
    return partial(_launch_loop, script, offsets, length, tuple(strides[-1].tolist()))


def _launch_loop(
    script: Script, offsets: np.ndarray, length: int, strides: tuple, operands: list[Tensor]
) -> None:
    thread_count = torch.get_num_threads()
    is_bfloat16 = tuple(t.dtype == torch.bfloat16 for t in operands)
    arguments = offsets, np.uint64(length), *map(_view_storage, operands)
    if thread_count == 1 or os.getpid() != _PROCESS_ID:
        _compile_loop(script, is_bfloat16, strides, parallel=False)(*arguments)
        return
    with _LAUNCH_LOCK:
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        if torch.get_num_threads() != thread_count:  # Numba offsets torch's OpenMP, and resets it
            torch.set_num_threads(thread_count)
        _compile_loop(script, is_bfloat16, strides, parallel=True)(*arguments)


def _view_storage(t: Tensor) -> np.ndarray:
    size = t.untyped_storage().nbytes() // t.element_size() - t.storage_offset()
    flat = t.detach().as_strided([size], [1])
    return (flat.view(torch.uint16) if t.dtype == torch.bfloat16 else flat).numpy()


@register_jitable(fastmath={"contract"})
def exp(x: float32) -> float32:
    """2ⁿ·eʳ by the series for a small r, since Numba does not vectorise the usual one."""
    x = min(max(x, float32(-80)), float32(80))
    n = np.floor(x * float32(1.442695041) + float32(0.5))
    r, series = x - n * float32(0.693147181), float32(1 / 5040)
    for term in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * r + float32(term)
    return series * np.int32((np.int32(n) + 127) << 23).view(float32)


@register_jitable
def from_bfloat16(bits: np.uint16) -> float32:
    return np.uint32(np.uint32(bits) << 16).view(float32)


@register_jitable
def to_bfloat16(x: float32) -> np.uint16:
    return np.uint16((float32(x).view(np.uint32) + 0x8000) >> 16)


def _generate_source(
    script: Script, is_bfloat16: Sequence[bool], strides: Sequence[int]
) -> Iterator[str]:
    """For each row: a pass for each stage of sums, and one that stores the results.

    An operand has a stride of 1 along the row, or of 0 if it is broadcast along it.
    """
    steps, results = script
    input_count = len(strides) - len(results)
    elements = [f"t{k}[offset{k}{' + i' * stride}]" for k, stride in enumerate(strides)]
    reads = [
        f"in{k} = {'from_bfloat16' * is_bfloat16[k]}({elements[k]})" for k in range(input_count)
    ]
    stores = [
        f"{elements[k]} = {'to_bfloat16' * is_bfloat16[k]}(v{n})"
        for k, n in enumerate(results, input_count)
    ]
    yield f"(offsets, length, {', '.join(f't{k}' for k in range(len(strides)))}):"
    yield "  for row in prange(len(offsets)):"
    yield from (f"    offset{k} = offsets[row, {k}]" for k in range(len(strides)))
    yield from (f"    {read}" for read, stride in zip(reads, strides, strict=False) if not stride)
    for stage in range(max(step.stage for step in steps) + 1):
        sums = {n: step for n, step in enumerate(steps) if step.is_sum and step.stage == stage + 1}
        body = [read for read, stride in zip(reads, strides, strict=False) if stride]
        for n, step in enumerate(steps):
            body += [f"v{n} = {step.expression}"] * (step.stage <= stage and not step.is_sum)
        body += [f"v{n} += {step.expression}" for n, step in sums.items()] or stores
        yield from (f"    v{n} = float32(0)" for n in sums)
        yield "    for i in range(length):"
        yield from (f"      {line}" for line in body)


@cache
def _compile_loop(
    script: Script, is_bfloat16: tuple, strides: tuple, parallel: bool
) -> Callable[..., None]:
    source = "\n".join(_generate_source(script, is_bfloat16, strides))
    # Numba's cache on disk identifies a function by its name and its file.
    name = f"loop_{sha1(f'{source}{parallel}'.encode()).hexdigest()}"
    scope: dict[str, Any] = {**globals(), "prange": numba.prange, "inf": inf}
    exec(compile(f"def {name}{source}", __file__, "exec"), scope)
    reassociation = {"reassoc"} if script.has_sums else set()
    fastmath = {"contract", *reassociation}
    loop = numba.njit(scope[name], parallel=parallel, fastmath=fastmath, error_model="numpy")
    with suppress(RuntimeError):  # there is no writable cache directory
        loop.enable_caching()
    return loop
