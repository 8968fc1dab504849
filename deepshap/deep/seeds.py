"""Where a backward pass starts: the multipliers from the explained score to the model's outputs."""

import torch
from torch import Tensor

from deepshap.core.targets import TargetSpec
from deepshap.deep.rules.softmax import apply_softmax_rule, compute_log_mean, compute_softmax_terms


def compute_seed_multipliers(spec: TargetSpec, x: Tensor, ref: Tensor) -> Tensor:
    """Return multipliers (T, n, k, 1, outputs) for outputs `x` and `ref` that broadcast."""
    grad = _seed_classes(spec.targets, spec, x, ref)
    if spec.against is not None:
        grad = grad - _seed_classes(spec.against, spec, x, ref)
    return grad.expand(-1, -1, ref.shape[2], -1, -1)


def _seed_classes(classes: Tensor, spec: TargetSpec, x: Tensor, ref: Tensor) -> Tensor:
    output_spec, classes = spec.output_spec, classes.T[..., None, None, None].to(x.device)
    is_target = classes == torch.arange(x.shape[-1], device=x.device)
    # A binary classifier's first class falls as its single output rises.
    grad = (2 * classes - 1 if output_spec.binary else is_target).to(x.dtype)
    if spec.score == "logit" or output_spec.returns in ("probabilities", "values"):
        return grad
    if spec.score == "centred_logit":
        return grad - 1 / x.shape[-1]
    if not output_spec.has_softmax(x):
        return grad * _compute_sigmoid_secant(x, ref) if spec.score == "probability" else grad
    if spec.score == "probability":
        return apply_softmax_rule(
            grad, compute_log_mean(compute_softmax_terms(x, -1), compute_softmax_terms(ref, -1)), -1
        )
    # The log-odds are the class's logit minus the logsumexp of the other logits.
    weights = compute_log_mean(
        *(compute_softmax_terms(z.where(~is_target, -torch.inf), -1) for z in (x, ref))
    )
    return grad - weights / weights.sum(-1, keepdim=True)


def _compute_sigmoid_secant(x: Tensor, ref: Tensor) -> Tensor:
    """Δσ/Δz, as the softmax rule of a logit that competes with a constant zero."""
    weights = compute_log_mean(
        *(compute_softmax_terms(torch.stack([z, torch.zeros_like(z)], -1), -1) for z in (x, ref))
    )
    return weights.prod(-1) / weights.sum(-1).clamp_min(torch.finfo(x.dtype).tiny)
