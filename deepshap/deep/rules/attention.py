"""Attention is softmax(Q·Kᵀ)·V: two matrix products, and the softmax rule between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepshap.deep.rules.hook import Hook, Rule, midpoint
from deepshap.deep.rules.linear import Linear
from deepshap.deep.trace.graph import Call
from deepshap.deep.trace.private import Operator, get_parameters

aten = torch.ops.aten


class MatrixProduct(Hook):
    """Δ(A·B) = ΔA·B̄ + Ā·ΔB, which is the exact Shapley split."""

    name, copies, supports_mixed_precision = "product", 1, True

    def forward(self, *operands: Tensor) -> Tensor:
        return torch.matmul(*operands)

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        return [operand.contiguous() for operand in operands]  # avoids one copy per pair

    def backward(self, grad: Tensor, x: Any, ref: Any) -> list[Tensor]:
        a, b = (midpoint(p.to(grad.dtype), q.to(grad.dtype)) for p, q in zip(x, ref, strict=True))
        return [grad @ b.mT, a.mT @ grad]


class ConstantMatrixProduct(Linear):
    """A matrix product in which only one factor varies."""

    def forward(self, *operands: Tensor) -> Tensor:
        return torch.matmul(*self.call.bind_operands(operands).values())

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        a, b = self.call.args.values()
        return grad @ b.mT if self.call.varies("self") else a.mT @ grad


def select_matmul_hook(call: Call) -> Hook:
    """Return the product rule if both factors vary, and otherwise the linear one."""
    return MatrixProduct(call) if len(call.operands) == 2 else ConstantMatrixProduct(call)


RULES: dict[Any, Rule] = {aten.mm: select_matmul_hook, aten.bmm: select_matmul_hook}


def _compute_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    if (group_size := q.shape[-3] // k.shape[-3]) > 1:  # grouped queries
        k, v = k.repeat_interleave(group_size, -3), v.repeat_interleave(group_size, -3)
    scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT
    if mask is None:
        return scores.softmax(-1) @ v
    masked = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return aten._safe_softmax(masked, -1) @ v  # zero for a fully masked query


def _rewrite_fused_attention(
    op: Operator, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> Any:
    arguments = dict(zip(list(get_parameters(op.default))[3:], args, strict=False)) | kwargs
    if arguments.get("dropout_p"):
        return NotImplemented
    mask = arguments.get("attn_mask", arguments.get("attn_bias"))
    if arguments.get("is_causal"):
        mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
    return _compute_attention(q, k, v, mask, arguments.get("scale"))


_FUSED_OPERATORS = (
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_fused_attention_overrideable,
    aten._scaled_dot_product_attention_math_for_mps,
)
REWRITES: dict[Any, Callable[..., Any]] = {
    op: partial(_rewrite_fused_attention, op) for op in _FUSED_OPERATORS
}
