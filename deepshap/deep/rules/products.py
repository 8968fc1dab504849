"""Products of two varying operands: gates, quotients, selections.

For a product, the gradient at the midpoint of input and reference is the exact Shapley split.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepshap.deep.rules.hook import Hook, Rule, midpoint, rule, vmap_pairs
from deepshap.deep.rules.linear import Linear
from deepshap.deep.trace.graph import Call

aten = torch.ops.aten


@rule("product")
def product(grad: Tensor, x: list[Tensor], ref: list[Tensor]) -> list[Tensor]:
    a, b = map(midpoint, x, ref)
    return [grad * b, grad * a]


class Quadratic(Hook):
    """Any operator of degree two, by autograd."""

    name, copies = "product", 1

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        float_dtype = out.dtype if out.is_floating_point() else torch.float32
        return [t if t.is_floating_point() else t.to(float_dtype) for t in operands]

    def backward(self, grad: Tensor, x: Any, ref: Any) -> list[Tensor]:
        def pull_back(grad: Tensor, *operands: Tensor) -> Any:
            return torch.func.vjp(self.call.run, *operands)[1](grad)

        return vmap_pairs(pull_back, grad, *map(midpoint, x, ref))


class Scale(Linear):
    """Multiplication by a constant, which is its own transpose."""

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        return self.call.run(grad)


def select_multiplication_hook(call: Call) -> Hook:
    """Return the product rule if both factors vary, and otherwise the linear one."""
    return product(call) if len(call.operands) == 2 else Scale(call)


def select_trilinear_hook(call: Call) -> Hook:
    """Return the product rule unless all three factors vary, for which there is none."""
    return Quadratic(call) if len(call.operands) < 3 else Hook(call)


class ConstantWhere(Linear):
    """`where` on a constant condition."""

    def backward(self, grad: Tensor, x: Any, ref: Any) -> list[Tensor]:
        masks = {"self": self.call["condition"], "other": ~self.call["condition"]}
        return [grad * mask for name, mask in masks.items() if self.call.varies(name)]


class VaryingWhere(Quadratic):
    """`where` on a varying condition c, as the products c·a + (1 − c)·b."""

    def backward(self, grad: Tensor, x: Any, ref: Any) -> list[Tensor]:
        midpoints = (mean.to(grad.dtype) for mean in map(midpoint, x, ref))
        c, a, b = self.call.bind_operands(midpoints).values()
        slopes = {"condition": a - b, "self": c, "other": 1 - c}
        return [grad * slope for name, slope in slopes.items() if self.call.varies(name)]


def select_where_hook(call: Call) -> Hook:
    """Return the hook for `where`, which is linear if its condition is constant."""
    return VaryingWhere(call) if call.varies("condition") else ConstantWhere(call)


RULES: dict[Any, Rule] = {
    aten.mul: select_multiplication_hook,
    aten._trilinear: select_trilinear_hook,
    aten.linalg_cross: Quadratic,
    aten.where: select_where_hook,
}


def _rewrite_division(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        return NotImplemented
    if isinstance(b, Tensor):  # half precision overflows on the reciprocal of a small number
        return b.to(torch.promote_types(b.dtype, torch.float32)).reciprocal() * a
    return a * (1 / b)


def _rewrite_addmm(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    return torch.add(product, c, alpha=beta) if beta else product


def _rewrite_masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, torch.as_tensor(value, dtype=x.dtype, device=x.device), x)


def _rewrite_index_put(
    x: Tensor, indices: list[Any], value: Tensor, accumulate: bool = False
) -> Any:
    mask = indices[0]
    is_mask_assignment = len(indices) == 1 and mask.dtype == torch.bool and value.numel() == 1
    if accumulate or not is_mask_assignment:
        return NotImplemented
    mask = mask.to(x.device)[(..., *[None] * (x.ndim - mask.ndim))]  # an index may be on the CPU
    return _rewrite_masked_fill(x, mask, value.reshape(()))


def _rewrite_glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.div: _rewrite_division,
    **dict.fromkeys([aten.addmm, aten.baddbmm, aten.addmv], _rewrite_addmm),
    aten.mv: lambda matrix, vector: (matrix @ vector[:, None])[:, 0],
    aten.dot: lambda a, b: (a * b).sum(),
    aten.addcmul: lambda c, a, b, value=1: torch.add(c, a * b, alpha=value),
    aten.addcdiv: lambda c, a, b, value=1: torch.add(c, a / b, alpha=value),
    aten.lerp: lambda start, end, weight: start + (end - start) * weight,
    aten.masked_fill: _rewrite_masked_fill,
    aten.index_put: _rewrite_index_put,
    aten.glu: _rewrite_glu,
}
