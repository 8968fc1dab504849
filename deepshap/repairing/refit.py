"""Fitting a last layer whose logits are the same with and without a shortcut."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01)  # descending, since each fit starts from the last
_INVARIANCE_WEIGHT = 0.03
_FOLD_COUNT = 4
_MIN_IMAGES_PER_CLASS = 8
_MAX_ITERATION_COUNT = 30


class Refit(NamedTuple):
    """A layer's new parameters, and the penalty that validation chose."""

    weight: Tensor
    bias: Tensor | None
    penalty: float


class _Problem(NamedTuple):
    """Several fits at once: one without each fold, and a last one on all images."""

    features: Tensor  # (N, views, features) standardised, with a constant if there is a bias
    logits: Tensor  # (N, views, outputs) of the original layer
    targets: Tensor  # (N, outputs)
    is_fitted: Tensor  # (fits, N)
    is_exclusive: bool

    def compute_logits(self, scales: Tensor, changes: Tensor) -> Tensor:
        """Return (fits, N, views, outputs) given a scale and a change per fit and output."""
        added = torch.einsum("nvd,fod->fnvo", self.features, changes)
        return scales[:, None, None] * self.logits + added

    def compute_losses(self, logits: Tensor) -> Tensor:
        """Return (..., N) the mean cross-entropy over each image's views."""
        return compute_cross_entropy(logits, self.targets[:, None], self.is_exclusive).mean(-1)


def compute_probabilities(logits: Tensor, is_exclusive: bool) -> Tensor:
    """Apply a softmax to the last axis if `is_exclusive`, and otherwise a sigmoid."""
    return logits.softmax(-1) if is_exclusive else logits.sigmoid()


def compute_cross_entropy(logits: Tensor, targets: Tensor, is_exclusive: bool) -> Tensor:
    """Compute the loss of `logits` (..., outputs) against the probabilities `targets`."""
    if is_exclusive:
        return -(targets * logits.log_softmax(-1)).sum(-1)
    return (F.softplus(logits) - targets * logits).sum(-1)


def find_rare_outputs(targets: Tensor) -> Tensor:
    """Return (outputs,) whether `targets` has too few images with or without that class."""
    return torch.minimum(targets.sum(0), (1 - targets).sum(0)) < _MIN_IMAGES_PER_CLASS


def refit_layer(
    features: Tensor,
    targets: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    is_exclusive: bool,
    reference_view: int,
) -> Refit:
    """Refit a linear layer, with the penalty that has the lowest cross-validation loss.

    Args:
        features: (N, views, features) as in `Features.values`. The fit runs on their device.
        targets: (N, outputs) the probabilities that every view of an image should get.
        weight: (outputs, features) of the original layer.
        bias: (outputs,) or None if the layer has none.
        is_exclusive: Whether a softmax follows the layer, and not a sigmoid.
        reference_view: The view on which the original layer is most often right.
    """
    centre = features.mean((0, 1)) * (bias is not None)  # only a bias can absorb a shift
    deviation = features.flatten(0, 1).std(0).mean().clamp(min=1e-12)
    constant = torch.full_like(features[..., :1], float(bias is not None))
    folds = torch.arange(len(features), device=features.device) % _FOLD_COUNT
    problem = _Problem(
        torch.cat([(features - centre) / deviation, constant], -1),
        F.linear(features, weight.to(features), bias if bias is None else bias.to(features)),
        targets.to(features),
        folds != torch.arange(_FOLD_COUNT + 1, device=features.device)[:, None],
        is_exclusive,
    )
    # Training on the classes would make the layer forget one that the images hardly show.
    has_rare_class = find_rare_outputs(targets).any()
    path = list(_fit_logits(problem, reference_view) if has_rare_class else _fit_classes(problem))
    images = torch.arange(len(features), device=features.device)
    losses = [problem.compute_losses(problem.compute_logits(*fit)[folds, images]) for fit in path]
    index = int(torch.stack(losses).mean(1).argmin())
    scale, change = path[index][0][-1].cpu(), path[index][1][-1]
    weight_change = change[:, :-1] / deviation
    bias_change = change[:, -1] - weight_change @ centre
    new_bias = None if bias is None else scale * bias + bias_change.cpu()
    return Refit(scale[:, None] * weight + weight_change.cpu(), new_bias, _PENALTIES[index])


def _fit_classes(problem: _Problem) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield for each penalty the scales and changes that classify all views best.

    The original layer is scaled freely, because a few hundred counterfactuals do not span all the
    directions in which it responds to the shortcut, so that a change alone could not cancel it.
    """
    fit_count, output_count = len(problem.is_fitted), problem.targets.shape[1]
    scales = problem.features.new_zeros(fit_count, output_count)
    changes = problem.features.new_zeros(fit_count, output_count, problem.features.shape[-1])
    for penalty in _PENALTIES:
        scales, changes = _minimise_loss(problem, penalty, scales, changes)
        yield scales, changes


def _minimise_loss(
    problem: _Problem, penalty: float, scales: Tensor, changes: Tensor
) -> tuple[Tensor, Tensor]:
    scales, changes = scales.clone().requires_grad_(), changes.clone().requires_grad_()
    image_weights = problem.is_fitted / problem.is_fitted.sum(1, keepdim=True)

    def compute_loss() -> Tensor:
        optimiser.zero_grad()
        logits = problem.compute_logits(scales, changes)
        scores = logits - logits.mean(-1, keepdim=True) if problem.is_exclusive else logits
        # Blur cannot be undone, so its class has no view without it. The variance carries over
        # to that class what the other classes' views show.
        variances = (scores - scores.mean(2, keepdim=True)).square().sum(-1).mean(-1)
        losses = problem.compute_losses(logits) + _INVARIANCE_WEIGHT * variances
        loss = (image_weights * losses).sum() + penalty * changes[..., :-1].square().sum()
        loss.backward()
        return loss

    optimiser = torch.optim.LBFGS(
        [scales, changes],
        max_iter=_MAX_ITERATION_COUNT,
        history_size=10,
        line_search_fn="strong_wolfe",
    )
    optimiser.step(compute_loss)
    return scales.detach(), changes.detach()


def _fit_logits(problem: _Problem, reference_view: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield for each penalty a ridge regression that gives all views the reference's logits.

    It equals one linear correction of the features, which all classes share.
    """
    residuals = problem.logits[:, reference_view, None] - problem.logits
    decompositions = []
    for is_fitted in problem.is_fitted:
        rows = problem.features[is_fitted].flatten(0, 1)
        eigenvalues, basis = torch.linalg.eigh(rows.T @ rows / len(rows))
        projected = residuals[is_fitted].flatten(0, 1).T @ rows @ basis / len(rows)
        decompositions.append((projected, eigenvalues.clamp(min=0), basis))
    for penalty in _PENALTIES:
        changes = [
            p / (eigenvalues + penalty) @ basis.T for p, eigenvalues, basis in decompositions
        ]
        yield residuals.new_ones(len(changes), residuals.shape[-1]), torch.stack(changes)
