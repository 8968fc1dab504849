"""The change in a model's output when a region of the image is removed."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from deepshap.core.axes import Axes, infer_axes, move_channels_first, restore_channel_axis
from deepshap.core.batch import as_batch
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.core.formatting import format_number
from deepshap.core.outputs import OutputSpec, Score, resolve_outputs
from deepshap.core.targets import resolve_targets
from deepshap.heatmaps.masks import Thumbnails, compute_coverage
from deepshap.metrics.fills import Fill, create_fill
from deepshap.metrics.model_runner import create_runner
from deepshap.models.inputs import read_inputs
from deepshap.models.labels import resolve_class_indices
from deepshap.models.loader import resolve_classifier
from deepshap.runtime.batch_dependence import compute_independent_scores
from deepshap.runtime.device import use_cpu_by_default


@dataclass(frozen=True, eq=False, repr=False)
class WhatIf:
    """The model's outputs before and after a region was removed.

    Attributes:
        targets: (N, T) the class indices.
        before: (N, T) each target's score on the unchanged image.
        after: (N, T) its score without the region.
        readings_before: (N, classes) the probabilities, or the values of a model that has none.
        readings_after: (N, classes) the same without the region.
        inputs: The model's inputs without the region.
        output_spec: The meaning of the model's outputs.
    """

    targets: Tensor
    before: Tensor
    after: Tensor
    readings_before: Tensor
    readings_after: Tensor
    inputs: Tensor
    output_spec: OutputSpec

    @property
    def change(self) -> Tensor:
        """(N, T) `after` minus `before`, which is negative where the region raised the score."""
        return self.after - self.before

    def __repr__(self) -> str:
        target = int(self.targets[0, 0])
        scores = " → ".join(format_number(float(s[0, 0])) for s in (self.before, self.after))
        readings = " → ".join(
            self.output_spec.format_display_value(float(reading[0, target]))
            for reading in (self.readings_before, self.readings_after)
        )
        suffix = " | ..." if self.before.numel() > 1 else ""
        return f"<WhatIf class {target}: {scores} ({readings}){suffix}>"


@use_cpu_by_default()
def what_if(
    model: Any,
    images: Any,
    masks: Any = None,
    *,
    boxes: Any = None,
    fill: Fill = "surroundings",
    targets: Any = None,
    score: Score | None = None,
    axes: Axes = None,
    **settings: Any,
) -> WhatIf:
    """Remove a mask or boxes from each image, and score the image before and after.

    Args:
        model: A module, a function, a model name or the result of `load_model`.
        images: An Explanation, whose targets and score are kept, or anything that `explain` takes.
        masks: The region to remove, as in `localisation`.
        boxes: The boxes to remove, as in `localisation`.
        fill: The replacement: "surroundings", "blur", "grey" (the image's mean), a number, or a
            tensor on the inputs' scale.
        targets: The classes to score. By default it is each image's top class.
        score: As in `explain`, with the same default: the centred logit for a softmax classifier.
        axes: The axes of one input, such as "TCHW", if its shape is ambiguous.
        **settings: `preprocess`, `labels`, `returns` and `output`, as in `explain`.

    Returns:
        A `WhatIf`, with `before`, `after` and `change`.

    Raises:
        DeepShapError: If the inputs are not images, or the region does not match them.
    """
    classifier = resolve_classifier(model, **settings)
    thumbnails: Thumbnails
    argument, against, output_spec = 0, None, None
    if isinstance(images, Explanation):
        if targets is not None or "returns" in settings:
            raise DeepShapError("an Explanation holds targets= and returns=. Omit them.")
        explanation = images.with_axes(axes)
        argument = next(iter(explanation.image_arguments), 0)
        data, named_axes = explanation.inputs, explanation.axes
        thumbnails, output_spec = explanation.argument(argument).photos, explanation.output_spec
        targets, against = explanation.targets, explanation.against
        if score is None and explanation.score != "value":
            score = explanation.score  # type: ignore[assignment]
    else:
        inputs = read_inputs(images, classifier, axes, references=None)
        data, named_axes = inputs.data, inputs.axes
        thumbnails = [sample.thumbnail for sample in inputs.samples[0]]
    batch = as_batch(data, "images")
    argument_axes = infer_axes(
        batch[argument].shape[1:], named_axes[argument] if named_axes else None
    )
    occluded = _remove_region(batch[argument], argument_axes, masks, boxes, thumbnails, fill)

    runner = create_runner(classifier, None, like=data)
    with runner.preserve_state():
        outputs = (
            compute_independent_scores(runner, batch),
            runner((*batch[:argument], occluded, *batch[argument + 1 :])),
        )
    labels = classifier.labels
    output_spec = output_spec or resolve_outputs(
        classifier.returns, outputs[0], lambda: outputs[1], score, len(labels or ())
    )
    score = output_spec.resolve_score(score, outputs[0])
    output_spec.get_unit(score)  # refuses a score that these outputs do not have
    targets = resolve_class_indices(targets, labels)
    spec = resolve_targets(outputs[0], targets, 1, against, score, output_spec)
    before, after = (spec.compute_mean_scores(scores[:, None]) for scores in outputs)
    readings_before, readings_after = map(output_spec.compute_display_values, outputs)
    return WhatIf(
        spec.targets, before, after, readings_before, readings_after, occluded.cpu(), output_spec
    )


def _remove_region(
    images: Tensor, axes: str, masks: Any, boxes: Any, thumbnails: Thumbnails, fill: Fill
) -> Tensor:
    if "H" not in axes:
        raise DeepShapError(
            f"the inputs have shape {tuple(images.shape)}, so they have no regions to remove. "
            "Pass images, or a batch (N, C, H, W)."
        )
    size = move_channels_first(images, axes).shape[2:]
    removed = (compute_coverage(masks, boxes, thumbnails, len(images), size) > 0).to(images.device)
    replacement = create_fill(images, fill, axes, removed)
    return replacement.where(restore_channel_axis(removed[:, None], axes), images)
