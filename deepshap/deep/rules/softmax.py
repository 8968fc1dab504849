"""Softmax and logsumexp, through the logarithmic mean L of the two probabilities.

L = Δp/Δlog p, so Δp = L·(Δz − Δlogsumexp). The Δp sum to zero, so Δlogsumexp = ΣL·Δz / ΣL.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deepshap.deep.rules.hook import (
    Rule,
    apply_along_last_axis,
    get_epsilon,
    get_tiny,
    midpoint,
    reduce_over_axes,
    rule,
)

aten = torch.ops.aten


def compute_softmax_terms(z: Tensor, axis: int = -1) -> list[Tensor]:
    """Return the probabilities of the logits `z`, and their logarithms."""
    log_p = _compute_log_probabilities(z, axis)
    return [log_p.exp(), log_p]


def _compute_log_probabilities(z: Tensor, axis: int = -1) -> Tensor:
    """Return log-softmax, which is finite even for a logit that is masked with −inf."""
    floor = torch.finfo(z.dtype).min / 4
    return z.log_softmax(axis).nan_to_num_(nan=floor, neginf=floor)


def compute_log_mean(x: Sequence[Tensor], ref: Sequence[Tensor]) -> Tensor:
    """Return Δp/t with t = Δlog p, or for small t the Taylor series of p̄·tanh(t/2)/(t/2)."""
    (p, log_p), (q, log_q) = x, ref
    t = log_p - log_q
    square = t * t
    series = midpoint(p, q) * (1 + square * (square * (1 / 120) - 1 / 12))
    return torch.where(square < get_epsilon(t) ** (2 / 7), series, (p - q) / t)


def apply_softmax_rule(grad: Tensor, weights: Tensor, axis: int = -1) -> Tensor:
    """Return the logits' multipliers L·(grad − ΣL·grad/ΣL), where `weights` is L."""
    total = weights.sum(axis, keepdim=True).clamp_min(get_tiny(grad))
    return weights * (grad - (weights * grad).sum(axis, keepdim=True) / total)


@rule("softmax", record=lambda out, z: [out, _compute_log_probabilities(z)], copies=2)
def softmax(grad: Tensor, x: list[Tensor], ref: list[Tensor]) -> Tensor:
    return apply_softmax_rule(grad, compute_log_mean(x, ref))


@rule("logsumexp", record=lambda out, z: compute_softmax_terms(z), copies=2)
def logsumexp(grad: Tensor, x: list[Tensor], ref: list[Tensor]) -> Tensor:
    weights = compute_log_mean(x, ref)
    return weights * (grad / weights.sum(-1, keepdim=True).clamp_min(get_tiny(grad)))


RULES: dict[Any, Rule] = {  # over the last axis
    aten._softmax: softmax,
    aten._safe_softmax: softmax,
    aten.logsumexp: logsumexp,
}


def _create_last_axis_rewrite(op: Callable[..., Tensor]) -> Callable[..., Any]:
    def rewrite_softmax(z: Tensor, dim: int, *options: Any) -> Any:
        return (
            NotImplemented
            if dim == -1
            else apply_along_last_axis(lambda t: op(t, -1, *options), z, dim)
        )

    return rewrite_softmax


def _rewrite_logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Any:
    if (list(dim), keepdim) == ([-1], True):
        return NotImplemented
    return reduce_over_axes(lambda rows: rows.logsumexp(-1, keepdim=True), x, dim, keepdim)


REWRITES: dict[Any, Callable[..., Any]] = {
    **{op: _create_last_axis_rewrite(op) for op in (aten._softmax, aten._safe_softmax)},
    aten.logsumexp: _rewrite_logsumexp,
    aten._log_softmax: lambda z, dim, _: z - z.logsumexp(dim, keepdim=True),
}
