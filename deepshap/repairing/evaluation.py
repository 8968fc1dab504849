"""Targets for the refit, and the accuracy of a last layer against them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deepshap.auditing.data.ground_truth import GroundTruth


def encode_ground_truths(
    ground_truths: Sequence[GroundTruth | None], output_count: int, is_exclusive: bool, binary: bool
) -> Tensor:
    """Return (N, outputs) 1 for a true class, 0 for a false one, and NaN where that is unknown.

    With `binary`, the one output stands for the second of two classes.
    """
    truths = torch.full((len(ground_truths), output_count + binary), torch.nan)
    for row, truth in zip(truths, ground_truths, strict=True):
        if truth is not None and (len(truth.classes) == 1 or not is_exclusive):
            if truth.complete or is_exclusive or binary:
                row.zero_()
            row[list(truth.classes)] = 1
    return truths[:, binary:]


def decide_classes(probabilities: Tensor, is_exclusive: bool) -> Tensor:
    """Return (..., outputs) 1 for each predicted class and 0 for the others."""
    if is_exclusive:
        return torch.zeros_like(probabilities).scatter(-1, probabilities.argmax(-1, True), 1)
    return (probabilities >= 0.5).float()


def select_swapped_views(classes: Tensor, class_indices: Sequence[int | None]) -> Tensor:
    """Select for each finding the view without it for its class, and with it for the others.

    Args:
        classes: (N, classes) 1 where an image has a class.
        class_indices: Each finding's class, or None for a finding in all classes.

    Returns:
        (N, findings) indices of the views of `Features.values`.
    """
    is_own = [torch.zeros(len(classes)) if c is None else classes[:, c] for c in class_indices]
    return 2 + 2 * torch.arange(len(class_indices)) - torch.stack(is_own, 1).long()


def check_decisions(decisions: Tensor, expected: Tensor, swapped_views: Tensor) -> Tensor:
    """Return (N, 2) whether each image is correct as it is, and in all of its swapped views.

    Args:
        decisions: (N, views, outputs) from `decide_classes`.
        expected: (N, outputs) from `encode_ground_truths`.
        swapped_views: From `select_swapped_views`.
    """
    is_correct = ((decisions == expected[:, None]) | expected[:, None].isnan()).all(2)
    return torch.stack([is_correct[:, 0], is_correct.gather(1, swapped_views).all(1)], 1)


def compute_swapped_errors(
    probabilities: Tensor, expected: Tensor, swapped_views: Tensor
) -> Tensor:
    """Return (N,) the L1 distance of `probabilities` from `expected`, averaged over swapped views.

    The shapes are as in `check_decisions`.
    """
    return (probabilities - expected[:, None]).abs().nansum(2).gather(1, swapped_views).mean(1)
