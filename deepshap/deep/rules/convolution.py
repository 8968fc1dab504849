"""Convolutions are linear, so multipliers pass down through the transposed convolution."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.deep.rules.hook import Hook, Rule, apply_to_samples
from deepshap.deep.rules.linear import Linear
from deepshap.deep.rules.products import Quadratic
from deepshap.deep.trace.graph import Call

aten = torch.ops.aten


class Convolution(Linear):
    """A convolution with constant weights."""

    def forward(self, *operands: Tensor) -> Tensor:
        return apply_to_samples(self.call.run, operands[0])

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        return apply_to_samples(self._convolve_transposed, grad)

    def _convolve_transposed(self, grad: Tensor) -> Tensor:
        source, weight, _, *geometry = self.call.args.values()
        dummy_input = grad.new_empty(1).expand(len(grad), *source.shape[1:])
        output_mask = [True, False, False]
        return aten.convolution_backward(grad, dummy_input, weight, None, *geometry, output_mask)[0]


def select_convolution_hook(call: Call) -> Hook:
    """Return the product rule if the weight or bias varies, and otherwise the linear one."""
    return Quadratic(call) if call.varies("weight") or call.varies("bias") else Convolution(call)


RULES: dict[Any, Rule] = {aten.convolution: select_convolution_hook}


def _rewrite_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Any:
    if x.ndim == 3:  # a signal is an image of one row
        geometry = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *output_padding]
        return aten.convolution(x[:, :, None], weight[:, :, None], bias, *geometry, groups)[:, :, 0]
    if weight.shape[2:] == (1, 1) and max(stride) > 1 and not any(padding) and not transposed:
        return F.conv2d(x[:, :, :: stride[0], :: stride[-1]], weight, bias, groups=groups)
    return NotImplemented


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.convolution: _rewrite_convolution,
    aten._convolution: lambda *args: aten.convolution(*args[:9]),  # from torch.jit.trace
}
