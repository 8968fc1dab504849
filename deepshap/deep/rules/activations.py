"""Elementwise functions, by DeepLIFT's Rescale rule: the multiplier is Δy/Δx."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.deep.rules.hook import Hook, Rule, get_epsilon, get_tiny, midpoint, rule
from deepshap.deep.rules.linear import Cast
from deepshap.deep.rules.patterns import run_activation
from deepshap.deep.trace.graph import Call

aten = torch.ops.aten

Function = Callable[[Tensor], Tensor]


@rule("rescale")
def relu(grad: Tensor, x: Tensor, ref: Tensor) -> Tensor:
    """Written without x − ref, so that it stays exact as the two meet."""
    return grad * ((x.relu() + ref.relu()) / (x.abs() + ref.abs()).clamp_min(get_tiny(x)))


@rule("rescale")
def hardtanh(grad: Tensor, x: Tensor, ref: Tensor, *, min_val: float, max_val: float) -> Tensor:
    return grad * compute_clamp_secant(x, ref, min_val, max_val)


@rule("rescale")
def hardswish(grad: Tensor, x: Tensor, ref: Tensor) -> Tensor:
    """The product rule for x·(clamp(x, −3, 3) + 3)/6."""
    gate = midpoint(x.clamp(-3, 3), ref.clamp(-3, 3)) + 3
    return grad * (gate + midpoint(x, ref) * compute_clamp_secant(x, ref, -3, 3)) * (1 / 6)


def compute_clamp_secant(x: Tensor, ref: Tensor, low: float, high: float) -> Tensor:
    """Return a clamp's Δy/Δx: the fraction of the interval [ref, x] that lies within the bounds."""
    dy, slope = x.clamp(low, high) - ref.clamp(low, high), ((x > low) & (x < high)).to(x.dtype)
    return (dy.abs() + slope * get_tiny(x)) / ((x - ref).abs() + get_tiny(x))


@rule("rescale")
def gelu(grad: Tensor, x: Tensor, ref: Tensor, *, approximate: str) -> Tensor:
    return grad * compute_smooth_secant(partial(F.gelu, approximate=approximate), x, ref)


def create_smooth_rule(function: Function) -> Rule:
    """Return the Rescale rule for a `function` that `compute_smooth_secant` applies to."""
    return rule("rescale")(lambda grad, x, ref: grad * compute_smooth_secant(function, x, ref))


def compute_smooth_secant(function: Function, x: Tensor, ref: Tensor) -> Tensor:
    """Return Δy/Δx of a smooth function whose curvature is of order one.

    Where Δy would be mostly rounding error, the two points are moved apart. At a distance of ε^⅓,
    curvature changes the slope no more than rounding does.
    """
    x, ref = clamp_to_finite(x), clamp_to_finite(ref)
    min_distance = get_epsilon(x) ** (1 / 3) + get_epsilon(x) ** (1 / 2) * x.abs()
    margin = torch.where((x - ref).abs() < min_distance, min_distance, 0)
    x, ref = x + margin, ref - margin
    return (function(x) - function(ref)) / (x - ref)


def clamp_to_finite(x: Tensor) -> Tensor:
    """Clamp `x` so that its differences can be squared, even where it is masked with −inf."""
    limit = torch.finfo(x.dtype).max ** 0.5 / 4
    return x.clamp(-limit, limit)


def compute_tangent(out: Tensor, x: Tensor, *, operator: Function) -> list[Tensor]:
    """Return the argument, value and derivative of `operator` at `x`, in at least float32."""
    with torch.enable_grad():
        point = _to_finite_float(x).expand_as(out).requires_grad_()
        y = operator(point if x.is_floating_point() else x).to(point.dtype)
    if not y.requires_grad:  # a step function
        return [point.detach(), y, torch.zeros_like(y)]
    (slope,) = torch.autograd.grad(y, point, torch.ones_like(y))
    return [point.detach(), y.detach(), slope.nan_to_num(0, 0, 0)]


def _to_finite_float(x: Tensor) -> Tensor:
    return clamp_to_finite(x.to(torch.promote_types(x.dtype, torch.float32)))


def compute_secant(x_tangent: list[Tensor], ref_tangent: list[Tensor]) -> Tensor:
    """Return Δy/Δx, blended into the derivative where Δy is mostly rounding error."""
    (x, y, slope), (ref, ref_y, _) = x_tangent, ref_tangent
    # Rounding y shifts the secant as much as rounding an x of size y / slope would.
    size = x.abs() + torch.where(slope == 0, 0, (y / slope).abs().clamp_max(1))
    squared_noise, dx = size * size * get_epsilon(x) + get_tiny(x), x - ref
    return (slope * squared_noise + (y - ref_y) * dx) / (squared_noise + dx * dx)


@rule("rescale", record=compute_tangent, copies=3)
def rescale(grad: Tensor, x: list[Tensor], ref: list[Tensor]) -> Tensor:
    """Applies to any function, including those with kinks, discontinuities or poles."""
    return grad * compute_secant(x, ref)


@rule("rescale")
def square(grad: Tensor, x: Tensor, ref: Tensor) -> Tensor:
    return grad * (x + ref)


@rule("rescale", record=lambda out, x: out)
def reciprocal(grad: Tensor, y: Tensor, ref_y: Tensor) -> Tensor:
    return -y * ref_y * grad


class TwoPlayerShapley(Hook):
    """The exact Shapley values of any elementwise function of two varying operands."""

    name, copies = "two-player Shapley", 1

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        return [
            (_to_finite_float(t) if t.is_floating_point() else t).expand_as(out) for t in operands
        ]

    def backward(self, grad: Tensor, x: Any, ref: Any) -> list[Tensor]:
        def compute_slope(player: int, other: Tensor) -> Tensor:
            def call_operator(operand: Tensor) -> Tensor:
                return self.call.run(*((operand, other) if player == 0 else (other, operand)))

            endpoints = torch.broadcast_tensors(x[player], ref[player])
            return compute_secant(
                *(compute_tangent(point, point, operator=call_operator) for point in endpoints)
            )

        means = [midpoint(compute_slope(i, x[1 - i]), compute_slope(i, ref[1 - i])) for i in (0, 1)]
        return [grad * mean.to(grad.dtype) for mean in means]


def select_pointwise_hook(call: Call) -> Hook:
    """Return the general hook for a real elementwise function of one or two operands."""
    if any(value.dtype.is_complex for value in (call.out, *call.operands)):
        return Hook(call)
    rules: dict[int, Rule] = {1: rescale, 2: TwoPlayerShapley}
    return rules.get(len(call.operands), Hook)(call)


def select_power_hook(call: Call) -> Hook:
    """Return the hook for `pow`, which has a simpler formula for squares."""
    is_square = isinstance(call["exponent"], int | float) and call["exponent"] == 2
    return square(call) if is_square else select_pointwise_hook(call)


def select_cast_hook(call: Call) -> Hook:
    """Return the hook for a dtype or device conversion, which is linear unless it rounds."""
    source, target = call["self"].dtype, call.out.dtype
    if source.is_complex or target.is_complex:
        return select_pointwise_hook(call)
    is_exact = target.is_floating_point or not (source.is_floating_point or target == torch.bool)
    return Cast(call) if is_exact else select_pointwise_hook(call)


RULES: dict[Any, Rule] = {
    aten.relu: relu,
    aten.hardtanh: hardtanh,
    aten.hardswish: hardswish,
    aten.gelu: gelu,
    aten.silu: create_smooth_rule(F.silu),
    aten.sigmoid: create_smooth_rule(torch.sigmoid),
    aten.pow: select_power_hook,
    aten.reciprocal: reciprocal,
    aten._to_copy: select_cast_hook,
    run_activation: rescale,
}


def _rewrite_rrelu(
    x: Tensor, _: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Any:
    return NotImplemented if training else F.leaky_relu(x, (lower + upper) / 2)


REWRITES: dict[Any, Callable[..., Any]] = {
    aten._prelu_kernel: lambda x, slope: torch.where(x > 0, x, x * slope),
    aten.rrelu_with_noise: _rewrite_rrelu,
    aten.floor_divide: lambda a, b: torch.div(a, b, rounding_mode="floor"),
}
