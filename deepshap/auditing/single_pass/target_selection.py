"""Targets that depend on each image's predictions or on its true class."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from deepshap.auditing.config import ExplanationOptions
from deepshap.auditing.data.ground_truth import GroundTruth
from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.targets import select_top_classes
from deepshap.models.labels import resolve_class_indices, translate_class_indices


class TargetSelection(NamedTuple):
    """The classes to explain for one image, as indices of the first model."""

    targets: list[int]
    against: list[int]  # one per target, or empty


def select_targets(
    options: ExplanationOptions,
    scores: Sequence[Tensor],
    labels: Sequence[tuple[str, ...] | None],
    ground_truth: GroundTruth | None,
) -> TargetSelection:
    """Select one image's targets. By default, a second model's prediction is a target too.

    Args:
        options: The user's choice of targets.
        scores: Each model's scores for the image, with shape (class_count,).
        labels: Each model's class names.
        ground_truth: The image's true classes under the first model.
    """
    if options.targets is None:
        targets = select_top_classes(scores[0][None], options.top_k, "top_k")[0].tolist()
        with suppress(DeepShapError):  # the first model may lack the second model's class
            second_class = scores[-1].argmax()[None]
            index = int(translate_class_indices(second_class, labels[-1], labels[0]))
            targets += [index] if index < len(scores[0]) and index not in targets else []
    elif options.targets == "all":
        targets = list(range(len(scores[0])))
    else:
        targets = np.ravel(resolve_class_indices(options.targets, labels[0])).tolist()
    if not options.against_true:
        return TargetSelection(targets, [])
    if len(scores[0]) == 1:
        raise DeepShapError(
            f"the model has one output, so {format_option('against_true', True)} has no other "
            f"class to contrast it with. Give {format_option('labels')} two names, or omit it."
        )
    # A target that is the true class is contrasted with the highest other class instead.
    top_two = scores[0].argsort(descending=True, stable=True)[:2].tolist()
    rivals = [*(ground_truth.classes if ground_truth else ()), *top_two]
    return TargetSelection(targets, [next(r for r in rivals if r != t) for t in targets])
