"""Normalisation by a sample's own statistics, variances and vector norms."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.deep.rules.hook import Rule, get_tiny, midpoint, reduce_over_axes, rule
from deepshap.deep.rules.patterns import divide_by_scale

aten = torch.ops.aten


def subtract_mean(x: Tensor) -> Tensor:
    """Centre `x` along its last axis."""
    return x - x.mean(-1, keepdim=True)


def record_y_and_sigma(out: Tensor, x: Tensor, *, eps: float) -> list[Tensor]:
    """Return a layer norm's output and standard deviation."""
    return [out, torch.native_layer_norm(x, x.shape[-1:], None, None, eps)[2].reciprocal()]


@rule("norm", record=record_y_and_sigma)
def layer_norm(grad: Tensor, x: list[Tensor], ref: list[Tensor]) -> Tensor:
    """y = c/σ over the last axis, where c is x centred.

    From c = y·σ follows Δy = (Δc − ȳ·Δσ)/σ̄, and from σ² = mean c² + eps, Δσ = mean(c̄·Δc)/σ̄.
    As c̄ is centred already, only `grad` is left to centre.
    """
    y, sigma = map(midpoint, x, ref)
    c = midpoint(x[0] * x[1], ref[0] * ref[1])
    return (subtract_mean(grad) - c * ((grad * y).mean(-1, keepdim=True) / sigma)) * (1 / sigma)


@rule("norm", record=lambda out, x, sigma: [out, sigma])
def divide_by_norm(grad: Tensor, x: list[Tensor], ref: list[Tensor]) -> list[Tensor]:
    """y = x/σ for a σ that the model computes itself, by the same Δy = (Δx − ȳ·Δσ)/σ̄."""
    y, sigma = map(midpoint, x, ref)
    direct = grad / sigma
    return [direct, -y * direct]


@rule("vector norm", record=lambda out, x: [x, out])
def vector_norm(grad: Tensor, x: list[Tensor], ref: list[Tensor]) -> Tensor:
    """The Euclidean norm over the last axis: Δ‖x‖ = Δ‖x‖²/(‖x‖ + ‖ref‖)."""
    return (x[0] + ref[0]) * (grad / (x[1] + ref[1]).clamp_min(get_tiny(grad)))


RULES: dict[Any, Rule] = {
    aten.native_layer_norm: layer_norm,
    divide_by_scale: divide_by_norm,
    aten.linalg_vector_norm: vector_norm,
}


def _apply_affine(
    y: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0
) -> Tensor:
    per_channel = (..., *[None] * trailing)
    y = y if weight is None else y * weight[per_channel]
    return y if bias is None else y + bias[per_channel]


def _standardise_rows(rows: Tensor, eps: float) -> Tensor:
    return F.layer_norm(rows, rows.shape[-1:], eps=eps)


def _rewrite_layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    if weight is None and bias is None and len(shape) == 1:
        return NotImplemented
    return _apply_affine(_standardise_rows(x.flatten(-len(shape)), eps).view(x.shape), weight, bias)


def _rewrite_rms_norm(x: Tensor, shape: list[int], weight: Any, eps: float | None) -> Tensor:
    mean_square = x.pow(2).mean(list(range(-len(shape), 0)), keepdim=True)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _apply_affine(x * (mean_square + eps).rsqrt(), weight, None)


def _rewrite_group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Tensor:
    *_, groups, eps = sizes
    y = _standardise_rows(x.reshape(len(x), groups, -1), eps).reshape(x.shape)
    return _apply_affine(y, weight, bias, x.ndim - 2)


def _rewrite_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, _: float, eps: float
) -> Tensor:
    if training:  # torch dispatches instance norm as batch norm in training mode
        channels = x.transpose(0, 1)
        y = _standardise_rows(channels.flatten(1), eps).reshape(channels.shape).transpose(0, 1)
        return _apply_affine(y, weight, bias, x.ndim - 2)
    scale = (var.to(torch.promote_types(var.dtype, torch.float32)) + eps).rsqrt()
    scale = _apply_affine(scale, weight, None)
    return _apply_affine(x, scale, _apply_affine(-mean, scale, bias), x.ndim - 2)


def _rewrite_var_mean(
    x: Tensor, dim: list[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    degrees_of_freedom = x.numel() // mean.numel() - (1 if correction is None else correction)
    return (x - mean).pow(2).sum(dim, keepdim) / degrees_of_freedom, x.mean(dim, keepdim)


def _rewrite_std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    var, mean = _rewrite_var_mean(*args, **kwargs)
    return var.sqrt(), mean


def _rewrite_vector_norm(
    x: Tensor, order: float = 2, dim: list[int] | None = None, keepdim: bool = False, **_: Any
) -> Any:
    def compute_row_norms(rows: Tensor) -> Tensor:
        if order == 2:
            return torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        if abs(order) == torch.inf:
            return rows.abs().amax(-1) if order > 0 else rows.abs().amin(-1)
        return rows.abs().pow(order).sum(-1).pow(1 / order) if order else rows.sign().abs().sum(-1)

    if (order, dim, keepdim) == (2, [-1], True):
        return NotImplemented
    return reduce_over_axes(compute_row_norms, x, dim, keepdim)


def _rewrite_power(x: Any, exponent: Any) -> Any:
    if not isinstance(exponent, float) or abs(exponent) != 0.5:
        return NotImplemented
    return x.sqrt() if exponent > 0 else x.rsqrt()


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.rsqrt: lambda x: x.sqrt().reciprocal(),  # the form that `patterns` recognises
    aten.pow: _rewrite_power,
    aten.native_layer_norm: _rewrite_layer_norm,
    aten._fused_rms_norm: _rewrite_rms_norm,
    aten.native_group_norm: _rewrite_group_norm,
    **dict.fromkeys(
        [aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm], _rewrite_batch_norm
    ),
    aten._native_batch_norm_legit_no_training: lambda x, w, b, mean, var, _, eps: (
        _rewrite_batch_norm(x, w, b, mean, var, False, 0, eps)
    ),
    aten.var_mean: _rewrite_var_mean,
    aten.std_mean: _rewrite_std_mean,
    aten.var: lambda *args, **kwargs: _rewrite_var_mean(*args, **kwargs)[0],
    aten.std: lambda *args, **kwargs: _rewrite_std_mean(*args, **kwargs)[0],
    aten.linalg_vector_norm: _rewrite_vector_norm,
    aten.norm: lambda x, p=2, *args: torch.linalg.vector_norm(x, 2 if p is None else p, *args),
}
