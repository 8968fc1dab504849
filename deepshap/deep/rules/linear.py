"""Linear operators pass multipliers through their transpose, and need no record.

`Linear` computes any transpose by autograd. The common ones are written out, which is faster.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from deepshap.deep.rules.hook import LEADING_AXIS_COUNT, Hook, Rule, SliceGrad, vmap_pairs
from deepshap.deep.trace.graph import Call

aten = torch.ops.aten


class Linear(Hook):
    """Any linear operator. Autograd supplies its transpose."""

    name, supports_mixed_precision = "linear", True
    _transpose: Callable[[Tensor], Any] | None = None

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor | SliceGrad | list[Tensor]:
        if self._transpose is None:
            self._transpose = self._build_transpose(grad.dtype)
        return vmap_pairs(self._transpose, grad)

    def _build_transpose(self, dtype: torch.dtype) -> Callable[[Tensor], Any]:
        with torch.enable_grad():
            zeros = [
                torch.zeros(value.shape, dtype=dtype, device=value.device, requires_grad=True)
                for value in self.call.operands
            ]
            out = self.call.run(*zeros)
        return lambda grad: torch.autograd.grad(out, zeros, grad, retain_graph=True)


def transform_weights(layer: Hook, transform: Callable[[Tensor], Tensor]) -> Hook:
    """Return a copy of a dense or convolution hook with `transform` applied to weight and bias."""
    args = layer.call.args
    transformed = {
        name: transform(args[name]) for name in ("weight", "bias") if args[name] is not None
    }
    return type(layer)(replace(layer.call, args=args | transformed))


def create_linear_rule(*names: str) -> Rule:
    """Return the rule for an operator that is linear if only the arguments in `names` vary."""

    def select_hook(call: Call) -> Hook:
        is_nonlinear = any(call.varies(name) for name in call.args if name not in names)
        return Hook(call) if is_nonlinear or "reduce" in call.args else Linear(call)

    return select_hook


class Reshape(Linear):
    """Any operator that keeps the elements in their order."""

    def forward(self, *operands: Tensor) -> Tensor:
        return operands[0].reshape(*operands[0].shape[:LEADING_AXIS_COUNT], *self.call.out.shape)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        return grad.reshape(*grad.shape[:LEADING_AXIS_COUNT], *self.call.operands[0].shape)


def select_view_hook(call: Call) -> Hook:
    """Return the hook for `view`. `view(dtype)` reinterprets the bits, so it has no rule."""
    return Hook(call) if "dtype" in call.args else Reshape(call)


class Permute(Linear):
    """A permutation of the axes, whose transpose is the inverse permutation."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._order = [
            *range(LEADING_AXIS_COUNT),
            *(LEADING_AXIS_COUNT + dim % len(call["dims"]) for dim in call["dims"]),
        ]
        self._inverse = sorted(range(len(self._order)), key=self._order.__getitem__)

    def forward(self, *operands: Tensor) -> Tensor:
        return operands[0].permute(self._order)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        return grad.permute(self._inverse)


class Expand(Linear):
    """Broadcasting. The accumulator sums multipliers over axes of size 1."""

    def forward(self, *operands: Tensor) -> Tensor:
        x, shape = operands[0], self.call.out.shape
        new_axes = [None] * (LEADING_AXIS_COUNT + len(shape) - x.ndim)
        return x[:, :, :, *new_axes].expand(*x.shape[:LEADING_AXIS_COUNT], *shape)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        new_axes = len(self.call.out.shape) - len(self.call.operands[0].shape)
        return (
            grad.sum(list(range(LEADING_AXIS_COUNT, LEADING_AXIS_COUNT + new_axes)))
            if new_axes
            else grad
        )


class Slice(Linear):
    """`slice` and `select` along one axis."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        index = call.args.get("index")
        if index is None:
            index = slice(call["start"], call["end"], call["step"])
        self._index = (..., index, *[slice(None)] * (-1 - self.get_negative_axis(call["dim"])))

    def forward(self, *operands: Tensor) -> Tensor:
        return operands[0][self._index]

    def backward(self, grad: Tensor, x: Any, ref: Any) -> SliceGrad:
        return SliceGrad(self._index, grad)


class IndexSelect(Linear):
    """`index_select` with a constant vector of indices."""

    def backward(self, grad: Tensor, x: Any, ref: Any) -> SliceGrad:
        trailing = [slice(None)] * (-1 - self.get_negative_axis(self.call["dim"]))
        return SliceGrad((..., self.call["index"], *trailing), grad)


def select_index_select_hook(call: Call) -> Hook:
    """Return the hook for `index_select`."""
    is_vector_index = not call.varies("index") and call["index"].ndim == 1 and call["self"].shape
    return IndexSelect(call) if is_vector_index else create_linear_rule("self")(call)


class Concatenate(Linear):
    """`cat`, whose transpose is a split."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._axis = self.get_negative_axis(call["dim"])
        # torch accepts an empty vector among tensors of any rank.
        self._parts = [part for part in call["tensors"] if part.shape.numel()]

    def forward(self, *operands: Tensor) -> Tensor:
        lead = operands[0].shape[:LEADING_AXIS_COUNT]
        parts = [
            part.expand(*lead, *part.shape[-len(self.call.out.shape) :])
            for part in self.call.bind_operands(operands)["tensors"]
            if part.numel()
        ]
        if len(self.call.out.shape) == 4 and self._axis != -4:  # preserves channels-last layout
            joined = torch.cat([part.flatten(0, LEADING_AXIS_COUNT) for part in parts], self._axis)
            return joined.unflatten(0, (*lead, -1))
        return torch.cat(parts, self._axis)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> list[Tensor]:
        pieces = grad.split([part.shape[self._axis] for part in self._parts], self._axis)
        pairs = zip(pieces, self._parts, strict=True)
        return [piece for piece, part in pairs if not isinstance(part, Tensor)]


class Add(Linear):
    """self + alpha·other."""

    def backward(self, grad: Tensor, x: Any, ref: Any) -> list[Tensor]:
        factors = {"self": 1, "other": self.call["alpha"]}
        varying = [factor for name, factor in factors.items() if self.call.varies(name)]
        return [grad if factor == 1 else grad * factor for factor in varying]


class Sum(Linear):
    """Sums and means."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        shape = call["self"].shape
        self._axes = [
            self.get_negative_axis(dim) for dim in call.args.get("dim") or range(len(shape))
        ]
        self._keepdim_shape = [1 if a in self._axes else shape[a] for a in range(-len(shape), 0)]
        self._count = shape.numel() // call.out.shape.numel() if call.op_packet is aten.mean else 1

    def forward(self, *operands: Tensor) -> Tensor:
        x = operands[0]
        total = x.sum(self._axes, dtype=self.call.args.get("dtype"))
        total = total.reshape(*x.shape[:LEADING_AXIS_COUNT], *self.call.out.shape)
        return total if self._count == 1 else total.div_(self._count)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        lead = grad.shape[:LEADING_AXIS_COUNT]
        scaled = grad.reshape(*lead, *self._keepdim_shape) / self._count
        return scaled.expand(*lead, *self.call["self"].shape)


def select_sum_hook(call: Call) -> Hook:
    """Return the hook for a sum or mean, which on a scalar is a reshape."""
    return Sum(call) if call["self"].shape else Reshape(call)


class Cast(Linear):
    """A conversion of dtype or device that does not round to integers."""

    def forward(self, *operands: Tensor) -> Tensor:
        return operands[0].to(self.call.out.device, self.call["dtype"])

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        return grad.to(self.call.operands[0].device)


_LINEAR_IN_SELF = """
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d constant_pad_nd
    reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im unfold
    roll flip rot90 repeat diagonal diag_embed tril triu trace cumsum
    index _unsafe_index gather take index_fill
""".split()  # noqa: SIM905

RULES: dict[Any, Rule] = {
    **{getattr(aten, name): create_linear_rule("self") for name in _LINEAR_IN_SELF},
    **dict.fromkeys(
        [aten.index_copy, aten.index_add, aten.index_put, aten.scatter, aten.scatter_add],
        create_linear_rule("self", "source", "values", "src"),
    ),
    **dict.fromkeys([aten.slice_scatter, aten.select_scatter], Linear),
    **dict.fromkeys([aten.grid_sampler_2d, aten.grid_sampler_3d], create_linear_rule("input")),
    **dict.fromkeys(
        [aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.clone], Reshape
    ),
    aten.view: select_view_hook,
    aten.permute: Permute,
    aten.expand: Expand,
    aten.slice: Slice,
    aten.select: Slice,
    aten.index_select: select_index_select_hook,
    aten.cat: Concatenate,
    aten.add: Add,
    aten.sum: select_sum_hook,
    aten.mean: select_sum_hook,
}


def _rewrite_transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _rewrite_split(x: Tensor, sizes: int | list[int], dim: int = 0) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    starts = accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


def _rewrite_subtraction(a: Any, b: Any, alpha: float = 1) -> Tensor:
    return torch.add(a, b, alpha=-alpha) if isinstance(a, Tensor) else b * -alpha + a


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.t: _rewrite_transpose,
    aten.transpose: _rewrite_transpose,
    **dict.fromkeys([aten.split, aten.unsafe_split], _rewrite_split),
    **dict.fromkeys([aten.split_with_sizes, aten.unsafe_split_with_sizes], _rewrite_split),
    aten.unbind: lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    aten.stack: lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    aten.sub: _rewrite_subtraction,
    aten.rsub: lambda a, b, alpha=1: _rewrite_subtraction(b, a, alpha),
    aten.neg: lambda x: x * -1,
    aten.copy: lambda x, source, *_: source.to(x.device, x.dtype).expand_as(x).clone(),
    aten.fill: lambda x, value: torch.zeros_like(x) + value,
    aten.zero: torch.zeros_like,
    aten.cudnn_grid_sampler: lambda x, grid: torch.grid_sampler_2d(x, grid, 0, 0, True),
    aten.native_dropout: lambda x, p, train: NotImplemented if train else x,
}
