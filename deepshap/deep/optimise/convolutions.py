"""Fast 2-d convolutions and their transposes, on channels-last data and weights prepared once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.deep.rules.convolution import Convolution
from deepshap.deep.rules.dense import Dense
from deepshap.deep.rules.hook import apply_to_samples
from deepshap.deep.trace import private
from deepshap.deep.trace.graph import Call

_MIN_PACKED_WEIGHTS = 64 * 64  # smaller dense layers are faster as plain products
# With one row per sample, as in a classifier's head, a weight is used far less. It is packed only
# if that costs little, and a call has enough products to repay oneDNN's overhead.
_MAX_HEAD_WEIGHTS, _MIN_HEAD_PRODUCTS = 4_000_000, 10_000_000
# A CPU computes this many output channels at once, whether or not they exist.
_LANE_COUNT = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
_MAX_EAGERLY_PACKED = 100_000  # larger weights are packed on a shape's second use


class Geometry(NamedTuple):
    padding: Sequence[int] = (0, 0)
    stride: Sequence[int] = (1, 1)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1


_DENSE = Geometry()


class Kernel:
    """A convolution or, given an `output_padding`, a transposed one."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        geometry: Geometry = _DENSE,
        output_padding: Sequence[int] | None = None,
    ) -> None:
        self.weight, self.geometry = weight, geometry
        self._bias, self._output_padding = bias, output_padding
        self._prepared: dict[torch.Size, Callable[[Tensor], Tensor]] = {}
        self._recent_shapes: list[torch.Size] = []

    def __call__(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        if not x.is_cpu:
            return self._gpu_kernel(x)
        # The best layout of a weight depends on the batch size, and the wrong one is very slow.
        if x.shape not in self._prepared:
            latest = list(self._prepared.items())[-1:]
            is_first_use, self._recent_shapes = (
                x.shape not in self._recent_shapes,
                [*self._recent_shapes[-3:], x.shape],
            )
            if is_first_use and self.weight.numel() > _MAX_EAGERLY_PACKED:
                return self._bind_weight(self.weight)(x)
            self._prepared = dict([*latest, (x.shape, self._prepare_kernel(x.shape))])
        return self._prepared[x.shape](x)

    @cached_property
    def _gpu_kernel(self) -> Callable[[Tensor], Tensor]:
        """One copy of the weight serves every shape."""
        padding, stride, _, groups = self.geometry
        is_pointwise = max(groups, *stride, *self.weight.shape[2:]) == 1 and not any(padding)
        if not is_pointwise or self._output_padding is not None:
            return self._bind_weight(self.weight.contiguous(memory_format=torch.channels_last))
        matrix, bias = self.weight.flatten(1).contiguous(), self._bias  # cuBLAS fuses the bias
        return lambda x: F.linear(x.movedim(1, -1), matrix, bias).movedim(-1, 1)

    def _prepare_kernel(self, shape: torch.Size) -> Callable[[Tensor], Tensor]:
        if not private.is_onednn_supported(self.weight):
            return self._bind_weight(self.weight.contiguous(memory_format=torch.channels_last))
        geometry = self.geometry, self._output_padding
        return private.create_onednn_convolution(self.weight, self._bias, *geometry, shape)

    def _bind_weight(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        padding, stride, dilation, groups = self.geometry
        output_padding, bias = self._output_padding, self._bias
        geometry = (
            stride,
            padding,
            dilation,
            output_padding is not None,
            output_padding or (0, 0),
            groups,
        )
        return lambda x: torch.convolution(x, weight, bias, *geometry)


class PackedConvolution(Convolution):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        pairs = {name: (call[name] * 2)[:2] for name in ("padding", "stride", "dilation")}
        geometry = Geometry(groups=call["groups"], **pairs)
        self._kernel = Kernel(call["weight"], call["bias"], geometry)

    def forward(self, *operands: Tensor) -> Tensor:
        return apply_to_samples(self._kernel, operands[0])

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        return apply_to_samples(self._backward_kernel, grad)

    @cached_property
    def _backward_kernel(self) -> Callable[[Tensor], Tensor]:
        return transpose_kernel(self._kernel, self.call["input"].shape[2:])


class PackedDense(Dense):
    """As a 1×1 convolution the product runs in oneDNN, which is near the limit on every x86
    CPU. The BLAS behind `mm` reaches less than half of it on some.
    """

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._forward = self._build_product(call["weight"], call["bias"])
        self._backward = self._build_product(call["weight"].T, None)

    def forward(self, *operands: Tensor) -> Tensor:
        return apply_to_samples(self._forward, operands[0])

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        return apply_to_samples(self._backward, grad)

    def _build_product(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        kernel, rows = Kernel(weight[:, :, None, None], bias), self.call.out.shape[0]
        size = weight.numel()
        is_packable = private.is_onednn_supported(weight) and size >= _MIN_PACKED_WEIGHTS

        def multiply_rows(x: Tensor) -> Tensor:
            is_profitable = rows > 1 or (
                size <= _MAX_HEAD_WEIGHTS and len(x) * size >= _MIN_HEAD_PRODUCTS
            )
            if not (is_packable and is_profitable):
                return F.linear(x, weight, bias)
            images = x.unflatten(0, (-1, rows)) if rows > 1 else x[None]  # each one row high
            return kernel(images.mT[:, :, None])[:, :, 0].mT.flatten(0, 1)

        return multiply_rows


class SinglePixelConvolution(Convolution):
    """A 1×1 convolution of a single pixel, as in squeeze-and-excitation, is a small dense layer."""

    @staticmethod
    def is_applicable(call: Call) -> bool:
        sizes = *call["input"].shape[2:], *call["weight"].shape[2:], *call.out.shape[2:]
        return max(call["groups"], *sizes) == 1 and not any(call["padding"])

    def forward(self, *operands: Tensor) -> Tensor:
        weight, bias = self.call["weight"].flatten(1), self.call["bias"]
        return F.linear(operands[0].flatten(-3), weight, bias)[..., None, None]

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        return (grad.flatten(-3) @ self.call["weight"].flatten(1))[..., None, None]


def transpose_kernel(kernel: Kernel, size: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """Return the function from a convolution's output back to its input, whose `size` is (H, W)."""
    weight, geometry = kernel.weight, kernel.geometry
    padding, stride, dilation, groups = geometry
    if groups == 1 and max(dilation) == 1 and weight.shape[1] < 8:
        return _transpose_by_cell(kernel, size)
    spans = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    margins = [span - p for span, p in zip(spans, padding, strict=True)]
    if max(stride) == 1 and min(margins) >= 0:  # a convolution with the flipped weight
        return Kernel(transpose_weight(weight, groups), None, geometry._replace(padding=margins))
    output_padding = [(size[i] + 2 * padding[i] - spans[i] - 1) % stride[i] for i in (0, 1)]
    if groups > 1 and weight.is_cpu and weight.dtype == torch.bfloat16:  # ten times slower as it is
        precise = Kernel(weight.float(), None, geometry, output_padding)
        return lambda grad: precise(grad.float()).bfloat16()
    return Kernel(weight, None, geometry, output_padding)


def transpose_weight(weight: Tensor, groups: int) -> Tensor:
    swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return swapped.flip(2, 3) if max(weight.shape[2:]) > 1 else swapped


def _transpose_by_cell(kernel: Kernel, size: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """For a stem, whose few channels would leave lanes idle: a cell's pixels become channels.

    A cell is as many strides high and wide as needs the fewest products.
    """
    weight, ((top, left), (row_stride, column_stride), *_) = kernel.weight, kernel.geometry
    weight = F.pad(weight, (0, -weight.shape[3] % column_stride, 0, -weight.shape[2] % row_stride))
    taps = weight.unflatten(3, (-1, column_stride)).unflatten(2, (-1, row_stride))
    # The axes become (in, row in stride, column in stride, out, rows, columns).
    taps = taps.permute(1, 3, 5, 0, 2, 4).flip(4, 5)

    def count_products(steps: tuple[int, ...]) -> float:
        lanes = -(-taps.shape[:3].numel() * steps[0] * steps[1] // _LANE_COUNT)
        return lanes * prod(
            (n + step - 1) / step for n, step in zip(taps.shape[4:], steps, strict=True)
        )

    cell_rows, cell_columns = min(product(range(1, 5), repeat=2), key=count_products)
    shifted = [
        F.pad(taps, (j, cell_columns - 1 - j, i, cell_rows - 1 - i))
        for i in range(cell_rows)
        for j in range(cell_columns)
    ]
    taps = torch.stack(shifted).unflatten(0, (cell_rows, cell_columns))
    taps = taps.movedim((2, 3), (0, 2)).flatten(0, 4)  # by input channel, cell row and cell column
    top, left = top + (cell_rows - 1) * row_stride, left + (cell_columns - 1) * column_stride
    padded_taps = F.pad(taps, (0, 0, 0, 0, 0, 0, 0, -len(taps) % _LANE_COUNT))
    convolve = Kernel(
        padded_taps, None, Geometry([n - 1 for n in taps.shape[2:]], (cell_rows, cell_columns))
    )
    height, width = size

    def apply_transpose(grad: Tensor) -> Tensor:
        cell_shape = -1, cell_rows * row_stride, cell_columns * column_stride
        cells = convolve(grad)[:, : len(taps)].unflatten(1, cell_shape)
        padded = cells.permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)
        missing = top + height - padded.shape[2], left + width - padded.shape[3]
        if max(missing) > 0:  # the last pixels fall in no window
            padded = F.pad(padded, (0, max(missing[1], 0), 0, max(missing[0], 0)))
        return padded[:, :, top : top + height, left : left + width]

    return apply_transpose
