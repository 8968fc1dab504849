"""Explaining two models on the same images."""

from collections.abc import Iterator
from typing import Any

from deepshap.core.errors import DeepShapError
from deepshap.core.outputs import Score
from deepshap.heatmaps.comparison import Comparison
from deepshap.models.inputs import is_preprocessed
from deepshap.models.labels import translate_class_indices
from deepshap.pipeline.pipeline import Pipeline
from deepshap.preprocessing.base import describe_normalisation


def compare(
    first: Any,
    second: Any,
    images: Any,
    *,
    targets: Any = None,
    top_k: int = 1,
    against: Any = None,
    score: Score | None = None,
    own_classes: bool = False,
    **settings: Any,
) -> Comparison:
    """Explain the same classes of the same images under two models.

    Args:
        first: A model as for `explain`, or a `Pipeline`, which has its own settings.
        second: The other model or `Pipeline`. Its classes are matched to the first's by name.
        images: As for `explain`.
        targets: As for `explain`.
        top_k: Without `targets`, the number of the first model's most probable classes.
        against: As for `explain`.
        score: As for `explain`.
        own_classes: Whether each model explains its own `top_k` classes instead.
        **settings: The keywords of `Pipeline`, for both models.

    Returns:
        Both explanations, with their agreement and difference.

    Raises:
        DeepShapError: If the classes cannot be matched, or a preprocessed batch suits one model.
    """
    if settings and (isinstance(first, Pipeline) or isinstance(second, Pipeline)):
        raise DeepShapError(f"a Pipeline has its own settings. Omit {', '.join(settings)}.")
    first, second = (
        model if isinstance(model, Pipeline) else Pipeline(model, **settings)
        for model in (first, second)
    )
    images = list(images) if isinstance(images, Iterator) else images
    if is_preprocessed(images) or is_preprocessed(settings.get("references")):
        _check_same_normalisation(first, second)
    first_result = first(images, targets=targets, top_k=top_k, against=against, score=score)
    if not own_classes:
        labels = first.classifier.labels, second.classifier.labels
        targets, top_k = translate_class_indices(first_result.targets, *labels), 1
        against = first_result.against
        against = None if against is None else translate_class_indices(against, *labels)
    second_result = second(images, targets=targets, top_k=top_k, against=against, score=score)
    has_labels = first_result.labels and second_result.labels
    if first_result.classes != second_result.classes and not has_labels:
        raise DeepShapError(
            f"one model has {first_result.classes} classes and the other {second_result.classes}, "
            "so an index may denote different classes. Give each model its labels."
        )
    return Comparison(first_result, second_result)


def _check_same_normalisation(*pipelines: Pipeline) -> None:
    preprocessings = [pipeline.classifier.preprocessing for pipeline in pipelines]
    first, second = (steps.normalisation if steps else None for steps in preprocessings)
    if first and second and not first.is_equivalent(second):
        raise DeepShapError(
            f"a preprocessed batch cannot suit both models ({describe_normalisation(first)}; "
            f"{describe_normalisation(second)}). Pass paths or PIL images."
        )
