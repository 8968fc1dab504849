"""Top-k pooling, and sorting, medians and k-th values, which are rewritten as top-k."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.deep.rules.activations import clamp_to_finite
from deepshap.deep.rules.hook import Hook, Rule, apply_along_last_axis

aten = torch.ops.aten


class TopK(Hook):
    """The Rescale rule on a count, level by level.

    The r-th largest element is an integral over levels t of "do r or more elements lie above t?".
    If a elements of x and b of ref lie above t, the level's multiplier is the mean of `grad` over
    the ranks between a and b. An element's is the mean over the levels that it crosses.
    """

    name, copies = "rank", 1

    def forward(self, *operands: Tensor) -> Tensor:
        return self.call.run(*operands)

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        return clamp_to_finite(operands[0].to(torch.promote_types(out.dtype, torch.float32)))

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        size = x.shape[-1]
        joined = torch.cat([t.expand(*grad.shape[:-1], size) for t in (x, ref)], -1)
        levels, order = joined.sort(dim=-1, descending=True, stable=True)
        a, b = (order < size).cumsum(-1), (order >= size).cumsum(-1)  # just below each level
        a, b = a + (a == b).long(), b - (a == b).long()  # an empty range: use the adjacent ranks
        by_rank = F.pad(grad.to(x.dtype), (1, size + 1 - grad.shape[-1]))
        by_rank[..., -1] = by_rank[..., -2]
        totals = by_rank.cumsum(-1)
        slopes = (totals.gather(-1, a) - totals.gather(-1, b)) / (a - b)

        areas = F.pad((slopes[..., :-1] * -levels.diff()).cumsum(-1), (1, 0))  # above each level
        x_ranks, ref_ranks = order.argsort(-1).chunk(2, -1)
        mean = (areas.gather(-1, ref_ranks) - areas.gather(-1, x_ranks)) / (x - ref)
        # If no other level lies between x and ref, or x = ref, one level gives the slope.
        has_single_level = ((x_ranks - ref_ranks).abs() == 1) | (x == ref)
        mean = mean.clamp(slopes.amin(-1, True), slopes.amax(-1, True))  # rounding may overshoot
        return torch.where(
            has_single_level, slopes.gather(-1, x_ranks.minimum(ref_ranks)), mean
        ).to(grad.dtype)


RULES: dict[Any, Rule] = {aten.topk: TopK}  # the largest first, along the last axis


def _select_sorted(x: Tensor, k: int, dim: int, largest: bool) -> Any:
    if not (x.is_floating_point() and x.ndim):
        return NotImplemented
    return apply_along_last_axis(
        lambda t: t.topk(k).values if largest else -(-t).topk(k).values, x, dim
    )


def _rewrite_topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> Any:
    return (
        NotImplemented
        if dim == -1 and largest and is_sorted
        else _select_sorted(x, k, dim, largest)
    )


def _rewrite_sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _select_sorted(x, x.shape[dim] if x.ndim else 0, dim, descending)


def _rewrite_kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if (smallest := _select_sorted(x, k, dim, largest=False)) is NotImplemented:
        return NotImplemented
    return smallest.narrow(dim, k - 1, 1) if keepdim else smallest.select(dim, k - 1)


def _rewrite_median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    return _rewrite_kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim)


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.topk: _rewrite_topk,
    aten.sort: _rewrite_sort,
    aten.kthvalue: _rewrite_kthvalue,
    aten.median: _rewrite_median,
}
