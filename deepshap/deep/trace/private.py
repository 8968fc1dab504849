"""Wrappers of the private torch names that the engine uses, to be checked on a torch upgrade."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from deepshap.runtime.torchscript import OperatorMode as OperatorMode

Operator = Any  # an overload such as aten.add.Tensor, or an overload packet such as aten.add
disable_dispatch = _disable_current_modes  # a context in which no OperatorMode receives calls


@cache
def get_parameters(op: Operator) -> dict[str, Any]:
    """Return the operator's parameter names, in order, with their defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


@cache
def get_mutated_parameters(op: Operator) -> tuple[str, ...]:
    """Return the names of the parameters that the operator overwrites."""
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


@cache
def get_decomposition(op: Operator) -> Callable[..., Any] | None:
    """Return the operator's definition if torch composes it of other operators, or else None."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has_kernel = torch._C._dispatch_has_kernel(op.name())
    if has_kernel and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return partial(op._op_dk, key)
    return None


def reaches_dispatcher(op_packet: Operator) -> bool:
    """Return whether a rule can apply: some overload is neither in-place nor decomposed."""
    overloads = (getattr(op_packet, name) for name in op_packet.overloads())
    functional_ops = [
        op
        for op in overloads
        if torch._C._dispatch_has_kernel(op.name()) and not get_mutated_parameters(op)
    ]
    return any(get_decomposition(op) is None for op in functional_ops)


def is_onednn_supported(weight: Tensor) -> bool:
    """Return whether oneDNN has kernels for the device and dtype of `weight`."""
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


def create_onednn_convolution(
    weight: Tensor,
    bias: Tensor | None,
    geometry: Sequence[Any],
    output_padding: Sequence[int] | None,
    input_shape: Sequence[int],
) -> Callable[[Tensor], Tensor]:
    """Return a 2-d convolution whose weight is prepacked for inputs of `input_shape`.

    `geometry` is padding, stride, dilation and groups. An `output_padding` makes it transposed.
    """
    ops: Any = torch.ops.mkldnn
    pack, convolve = ops._reorder_convolution_weight, ops._convolution_pointwise.default
    if output_padding is not None:
        pack, convolve = (
            ops._reorder_convolution_transpose_weight,
            ops._convolution_transpose_pointwise,
        )
        geometry = geometry[0], output_padding, *geometry[1:]
    packed = pack(weight, *geometry, input_shape)
    return lambda x: convolve(x, packed, bias, *geometry, "none", [], "")


def concatenate_flattened(tensors: Sequence[Tensor]) -> Tensor:
    """Flatten and concatenate tensors of one dtype and device, without a Python loop."""
    return torch._utils._flatten_dense_tensors(tensors)


def compile_with_inductor(function: Callable[..., Any], arguments: list[Tensor]) -> Any:
    """Trace and compile `function`. `torch.compile` itself is disabled while a model is called."""
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    return _inductor.compile(make_fx(function)(*arguments), [*arguments])
