"""Explaining why two images are similar."""

from dataclasses import replace
from typing import Any

import torch

from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.io.image import ImageSource
from deepshap.models.classifier import Classifier
from deepshap.models.input_options import Preprocess
from deepshap.models.loader import resolve_classifier
from deepshap.pipeline.pipeline import Pipeline
from deepshap.runtime.runner import Output


def similarity(
    model: Any,
    first: ImageSource,
    second: ImageSource,
    *,
    preprocess: Preprocess = None,
    output: Output = None,
    **settings: Any,
) -> Explanation:
    """Explain the cosine similarity of two images' embeddings.

    Args:
        model: Any backbone or classifier, by name or as a module.
        first: A path, a PIL image or a uint8 array.
        second: The other image.
        preprocess: As for `Pipeline`.
        output: A key, index or function that selects the embedding from what the model returns.
        **settings: The other keywords of `Pipeline`.

    Returns:
        One row per image, explained while the other image is fixed. Its values sum to the
        similarity minus the references' mean similarity to the other image.

    Raises:
        DeepShapError: If an image is unreadable, a setting is invalid, or the model fails.
    """
    classifier = resolve_classifier(model, preprocess, output=output, similar_to=[first, second])
    return explain_pair(classifier, first, second, **settings)


def explain_pair(
    classifier: Classifier, first: ImageSource, second: ImageSource, **settings: Any
) -> Explanation:
    """Run `similarity` with a `classifier` that returns the similarities to both images."""
    if len(classifier.labels or ()) != 2:
        raise DeepShapError("similarity is between two images. Pass two files, not directories.")
    other_image = torch.tensor([[1], [0]])
    explanation = Pipeline(classifier, **settings)([first, second], targets=other_image)
    return replace(  # drops each image's similarity to itself
        explanation,
        targets=torch.zeros_like(explanation.targets),
        labels={0: "similarity"},
        class_outputs=explanation.outputs,
        class_probabilities=explanation.probabilities,
    )
