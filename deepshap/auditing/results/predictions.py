"""Predictions from a model's outputs, according to what the outputs mean."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from deepshap.auditing.data.ground_truth import GroundTruth, format_class_names
from deepshap.auditing.results.records import Prediction
from deepshap.core.explanation import Explanation
from deepshap.core.outputs import OutputSpec

_SUM_TOLERANCE = 1e-2


def get_model_outputs(explanation: Explanation) -> Tensor:
    """Return the outputs as the model returned them: one column for a binary classifier."""
    outputs = explanation.class_outputs
    assert outputs is not None
    return outputs[:, -1:] if explanation.output_spec.binary else outputs


def create_predictions(
    outputs: Tensor,
    spec: OutputSpec,
    labels: Sequence[str] | None,
    ground_truths: Sequence[GroundTruth | None],
) -> list[Prediction]:
    """Return a prediction per row of `outputs`, compared with the ground truth where it exists."""
    predictions = []
    readings = spec.compute_display_values(outputs.double()).numpy()
    for row, ground_truth in zip(readings, ground_truths, strict=True):
        prediction = _create_prediction(row, spec, labels or ())
        is_regression = not spec.has_probabilities and len(row) == 1
        if ground_truth is not None and not is_regression:
            prediction = _add_ground_truth(prediction, ground_truth)
        predictions.append(prediction)
    return predictions


def _create_prediction(readings: np.ndarray, spec: OutputSpec, labels: Sequence[str]) -> Prediction:
    top_class, highest = int(readings.argmax()), float(readings.max())
    is_single = len(readings) == 1
    if not spec.has_probabilities:
        name = "output" if is_single and not labels else format_class_names([top_class], labels)
        classes = [] if is_single else [top_class]
        return Prediction(classes, name, None, highest, spec.format_display_value(highest))
    if is_single and highest < 0.5:
        name = f"not {format_class_names([0], labels)}"
        return Prediction([], name, 1 - highest, None, spec.format_display_value(1 - highest))
    is_distribution = spec.returns == "probabilities" and abs(readings.sum() - 1) < _SUM_TOLERANCE
    is_exclusive = spec.returns == "logits" or is_distribution
    classes = [top_class] if is_exclusive else np.flatnonzero(readings >= 0.5).tolist()
    reading = (
        spec.format_display_value(highest)
        if len(classes) == 1
        else f"top {spec.format_display_value(highest)}"
    )
    return Prediction(classes, format_class_names(classes, labels), highest, None, reading)


def _add_ground_truth(prediction: Prediction, ground_truth: GroundTruth) -> Prediction:
    expected, actual = set(ground_truth.classes), set(prediction.classes)
    # A directory names one class of an image and says nothing about the others.
    is_correct = expected == actual if ground_truth.complete else expected <= actual
    return replace(
        prediction, true_classes=sorted(expected), true_class=ground_truth.label, correct=is_correct
    )
