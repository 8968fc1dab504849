"""Runs a rule's formula as one CPU loop, in place of one pass over memory for each of its steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepshap.deep.optimise.symbols import Script, trace_formula
from deepshap.deep.rules.hook import LEADING_AXIS_COUNT, Formula, Hook
from deepshap.deep.trace.graph import flatten_leaves

# The elements that a process computes eagerly before it loads Numba. Loading takes about as
# long as these do, and would only delay a single image.
EAGER_ELEMENT_LIMIT = 100_000_000
_MIN_COUNTED_ELEMENTS = 20_000  # of a tensor that counts towards that limit
_MAX_CACHED_LAYOUTS = 8  # per hook
_SUPPORTED_DTYPES = torch.float32, torch.bfloat16

Kernel = Callable[[list[Tensor]], list[Tensor]]


class FusedFormula(Hook):
    """Computes what `eager` does, by a Numba loop once the process has done enough work."""

    element_count = 0  # so far, in this process
    supports_mixed_precision = True

    def __init__(self, eager: Formula) -> None:
        super().__init__(eager.call)
        self.name, self.copies, self.eager = eager.name, eager.copies, eager
        self._kernels: dict[Any, Kernel] = {}

    def forward(self, *operands: Tensor) -> Tensor:
        return self.eager.forward(*operands)

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        return self.eager.record(out, *operands)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Any:
        tensors, size = flatten_leaves([grad, x, ref]), grad.numel()
        is_supported = all(t.is_cpu and t.dtype in _SUPPORTED_DTYPES for t in tensors)
        if is_supported and size >= _MIN_COUNTED_ELEMENTS:
            FusedFormula.element_count += size
        if not is_supported or FusedFormula.element_count < EAGER_ELEMENT_LIMIT or size == 1:
            return self.eager.backward(grad, x, ref)
        layout = tuple((t.shape, t.stride(), t.dtype) for t in tensors)
        if (kernel := self._kernels.get(layout)) is None:
            kernel = _build_kernel(trace_formula(self.eager.formula, [grad, x, ref]), tensors)
            recent = list(self._kernels.items())[-_MAX_CACHED_LAYOUTS:]
            self._kernels = dict([*recent, (layout, kernel)])
        results = kernel(tensors)
        return results if len(results) > 1 else results[0]


def _build_kernel(script: Script, tensors: list[Tensor]) -> Kernel:
    """Return the kernel for these shapes and strides. Results have the largest record's layout."""
    from deepshap.deep.optimise import numba_kernels

    shape, like = torch.broadcast_tensors(*tensors)[0].shape, tensors[0]
    dtype, device, has_sums = like.dtype, like.device, script.has_sums
    record = max(tensors[1:], key=lambda t: t.shape[LEADING_AXIS_COUNT:].numel())
    by_stride = sorted(
        range(LEADING_AXIS_COUNT, len(shape) - has_sums), key=lambda axis: -record.stride()[axis]
    )
    order = [*range(LEADING_AXIS_COUNT), *by_stride, *[len(shape) - 1] * has_sums]
    inner = order[-1] if has_sums else [axis for axis in order if shape[axis] > 1][-1]
    result_shapes = [(*shape[:-1], 1) if script.steps[n].is_sum else shape for n in script.results]
    needs_copy = [t.shape[inner] > 1 and t.stride(inner) > 1 for t in tensors]

    def allocate_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_permuted(shape, order, dtype=dtype, device=device)

    def prepare_operands(tensors: list[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, needs_copy, strict=True)
        inputs = [allocate_tensor(t.shape, t.dtype).copy_(t) if copy else t for t, copy in pairs]
        return inputs + [allocate_tensor(shape, dtype) for shape in result_shapes]

    # The kernel's last axis is `inner`, along which each operand has a stride of 1 or 0.
    axes = [*(axis for axis in order if axis != inner and shape[axis] > 1), inner]
    strides = np.array([t.expand(shape).stride() for t in prepare_operands(tensors)]).T[axes]
    strides[-1] = strides[-1].clip(0, 1)
    launch = numba_kernels.build_launcher(script, [shape[axis] for axis in axes], strides)

    def run_kernel(tensors: list[Tensor]) -> list[Tensor]:
        operands = prepare_operands(tensors)
        launch(operands)
        return operands[len(tensors) :]

    return run_kernel
