"""Generating references of a named kind, in the format that one model takes."""

from functools import lru_cache
from math import ceil, log2
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepshap.core.axes import (
    has_channels_last,
    infer_axes,
    is_image,
    move_channels_first,
    restore_channel_axis,
)
from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.normalisation import Normalisation
from deepshap.core.references import References
from deepshap.metrics.model_runner import create_runner
from deepshap.models.classifier import Classifier
from deepshap.models.inputs import ModelInputs
from deepshap.pipeline.references.neutral import ReferenceScorer, neutralise_images
from deepshap.pipeline.references.synthetic import (
    PER_INPUT_KINDS,
    draw_per_input_references,
    draw_shared_references,
)

_CACHE_SIZE = 8  # inputs of unknown normalisation fall into a few ranges


class _InputFormat(NamedTuple):
    """Converts between a model's inputs and pixels in [0, 1] with the channels first."""

    axes: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    is_array: bool  # whether a predict function gets NumPy arrays
    normalisation: Normalisation

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        """The shape of one synthetic image. All frames of a video show the same image."""
        example = torch.empty(self.shape, device="meta")
        channel_count, *sides = move_channels_first(example, self.axes).shape
        return channel_count, *(sides[1:] if "T" in self.axes else sides)

    def to_pixels(self, row: Tensor) -> Tensor:
        return self.normalisation.restore_pixels(move_channels_first(row[None].cpu(), self.axes))[0]

    def to_inputs(self, pixels: Tensor) -> Tensor:
        if "T" in self.axes and pixels.ndim == 4:
            pixels = pixels[:, :, None]
        inputs = restore_channel_axis(self.normalisation.normalise_pixels(pixels), self.axes)
        inputs = inputs.expand(-1, *self.shape)
        if not self.dtype.is_floating_point:
            max_value = 1 if self.dtype == torch.bool else torch.iinfo(self.dtype).max
            inputs = inputs.round().clamp(max=max_value)
        return inputs.to(self.device, self.dtype).contiguous()


class ReferenceGenerator:
    """Generates references, and caches those that all inputs share."""

    def __init__(self, classifier: Classifier, seed: int, batch_size: int | None) -> None:
        self._classifier, self._seed, self._batch_size = classifier, seed, batch_size
        self._get_shared = lru_cache(_CACHE_SIZE)(self._generate_shared)
        self._get_synthetic_outputs = lru_cache(_CACHE_SIZE)(self._score_synthetic_images)
        # The first neutral images and their outputs, by which a changed model is detected.
        self._probe: tuple[ReferenceScorer, Tensor, Tensor] | None = None

    @property
    def has_neutral_references(self) -> bool:
        """Whether the cache holds references that depend on the model's weights."""
        return self._probe is not None

    def generate_references(
        self, kind: str, inputs: ModelInputs, argument_index: int, neutral_count: int
    ) -> References:
        """Return references of `kind` for one argument of the model.

        Args:
            kind: One of `REFERENCE_KINDS`.
            inputs: The inputs, which determine the references' shape, scale, dtype and device.
            argument_index: The position of the argument.
            neutral_count: The number of "neutral" images. With 0, all are returned as drawn.

        Raises:
            DeepShapError: If the argument is not a batch of images.
        """
        batch = inputs.batch[argument_index]
        formats = self._get_formats(kind, inputs, argument_index)
        miss_count = self._get_shared.cache_info().misses
        sets = {key: self._get_shared(kind, key, neutral_count) for key in dict.fromkeys(formats)}
        shared, outputs = sets[formats[0]]
        if len(sets) == 1 and kind not in PER_INPUT_KINDS:
            is_new = self._get_shared.cache_info().misses > miss_count  # else the model may differ
            return References((shared,), scores=outputs if is_new else None)
        if kind == "neutral":
            group_indices = torch.tensor(list(map(list(sets).index, formats)))
            stacked = torch.stack([sets[row_format][0] for row_format in formats])
            return References(per_input=(stacked,), group_indices=group_indices)
        per_input = []
        for row, row_format in zip(batch, formats, strict=True):
            pixels = draw_per_input_references(kind, row_format.to_pixels(row), self._seed)
            references = row_format.to_inputs(pixels)
            if len(sets) > 1:
                references = torch.cat([sets[row_format][0], references])
            per_input.append(references)
        is_shared = len(sets) == 1 and len(shared) > 0
        return References((shared,) if is_shared else None, (torch.stack(per_input),))

    def get_synthetic_outputs(self, inputs: ModelInputs) -> Tensor:
        """Return the model's outputs on the "neutral" images before they are neutralised."""
        first_input = inputs._replace(batch=(inputs.batch[0][:1],))
        return self._get_synthetic_outputs(self._get_formats("neutral", first_input, 0)[0])

    def clear_if_stale(self) -> None:
        """Clear the cache if the model no longer gives the neutral images the same outputs."""
        if self._probe is None:
            return
        scorer, images, expected = self._probe
        with scorer.runner.preserve_state():
            actual = scorer(images)
        tolerance = 1e-5 + 1e-4 * float(expected.abs().max())
        if actual.shape != expected.shape or (actual - expected).abs().max() > tolerance:
            self._get_shared.cache_clear()
            self._get_synthetic_outputs.cache_clear()
            self._probe = None

    def _get_formats(self, kind: str, inputs: ModelInputs, index: int) -> list[_InputFormat]:
        """Return each row's format. Without a known normalisation, it follows the row's range."""
        batch = inputs.batch[index]
        axes = _infer_image_axes(batch, inputs.axes[index] if inputs.axes else None, kind)
        is_array = not isinstance(inputs.data, Tensor | tuple)
        layout = axes, batch.shape[1:], batch.dtype, batch.device, is_array
        if normalisation := self._classifier.get_normalisation(batch):
            return [_InputFormat(*layout, normalisation)] * len(batch)
        # torch cannot compare unsigned 16-bit integers, and not every GPU has float64.
        rows = (batch if batch.is_floating_point() else batch.cpu().double()).flatten(1)
        ranges = torch.stack([rows.amin(1), rows.amax(1)], 1).tolist()
        if kind == "neutral":
            ranges = [_round_range(*bounds) for bounds in ranges]
        return [_InputFormat(*layout, Normalisation.from_bounds(*bounds)) for bounds in ranges]

    def _generate_shared(
        self, kind: str, input_format: _InputFormat, neutral_count: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return the shared references as model inputs, and their outputs if those were needed."""
        images = draw_shared_references(kind, input_format.pixel_shape, self._seed)
        if kind != "neutral" or not neutral_count:
            return input_format.to_inputs(images), None
        if neutral_count == 1:  # it fills a black-box method's regions, where edges only add noise
            images = torch.full_like(images[:1], float(images.mean()))
        if self._classifier.returns == "values":  # no value is more neutral than another
            return input_format.to_inputs(images), None
        scorer = self._create_scorer(input_format)
        with scorer.runner.preserve_state():
            synthetic_outputs = self._get_synthetic_outputs(input_format)
            outputs = scorer(images) if neutral_count == 1 else synthetic_outputs
            images, outputs = neutralise_images(
                images, outputs, synthetic_outputs, scorer, self._seed
            )
        self._probe = self._probe or (scorer, images, outputs)
        return input_format.to_inputs(images), outputs

    def _score_synthetic_images(self, input_format: _InputFormat) -> Tensor:
        scorer = self._create_scorer(input_format)
        with scorer.runner.preserve_state():
            return scorer(draw_shared_references("neutral", input_format.pixel_shape, self._seed))

    def _create_scorer(self, input_format: _InputFormat) -> ReferenceScorer:
        classifier, like = self._classifier, (np if input_format.is_array else torch).empty(0)
        runner = create_runner(classifier, self._batch_size, like)
        label_count = len(classifier.labels or ())
        return ReferenceScorer(runner, input_format.to_inputs, classifier.returns, label_count)


def _infer_image_axes(batch: Tensor, named_axes: str | None, kind: str) -> str:
    shape = batch.shape[1:]
    if named_axes is None and len(shape) == 2 and kind != "neutral":
        return "CW"  # an explicitly named kind also applies to signals
    is_ambiguous = named_axes is None and (len(shape) < 3 or has_channels_last(shape))
    if is_ambiguous or not is_image(shape, named_axes):
        raise DeepShapError(
            f"images have shape {tuple(batch.shape)}. Pass paths, PIL images or a preprocessed "
            f"batch (N, C, H, W); for other data, set {format_option('references')} to a batch of "
            "such data."
        )
    return infer_axes(shape, named_axes)


def _round_range(low: float, high: float) -> tuple[float, float]:
    """Round a range, so that most images of a data set have the same one and share references."""
    step = 2.0 ** ceil(log2(high - low or 1)) / 4
    return round(low / step) * step, round(high / step) * step
