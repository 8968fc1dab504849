"""An audit's images as one model sees them: reloaded on demand, changed, and scored."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, islice
from math import exp, hypot, sqrt
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepshap.auditing.shortcuts.descriptors import (
    Descriptors,
    create_image_batch,
    crop_source_tile,
    pack_descriptors,
)
from deepshap.auditing.shortcuts.image_tensors import convert_from_pil, convert_to_pil, resize_image
from deepshap.auditing.shortcuts.interventions import Action, Intervention
from deepshap.auditing.shortcuts.prefetching import map_ahead
from deepshap.core.axes import move_channels_first, restore_channel_axis
from deepshap.core.normalisation import Normalisation
from deepshap.core.outputs import OutputSpec
from deepshap.metrics.model_runner import create_runner
from deepshap.models.classifier import Classifier
from deepshap.runtime.batch_dependence import isolate_dependent_rows

NO_CLASS = -1  # an unknown true class, or the prediction of a model that denies every class
MIN_IMAGE_COUNT = 4  # the smallest group that is compared or tested

_CACHE_SIZE = 3 * 2**26  # bytes of inputs, and again of source images
_LARGE_IMAGE_COUNT = 10_000  # beyond it, the records need the memory, and reloads matter little
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 4, 64  # a CPU is fastest within its cache
_GAP_SAMPLE_SIZE = 32

Result = TypeVar("Result")


@dataclass(frozen=True)
class AuditedModel:
    """One model and its images. Index i refers to the image `names[i]`.

    Attributes:
        classifier: The model with its labels.
        output_spec: The meaning of its outputs.
        normalisation: The map from pixels to its inputs.
        names: The names of the images.
        descriptors: Their results of `describe_batch`.
        true_classes: Their true classes, or None where there is not exactly one.
        load_input: Returns an image's model input, without a batch axis.
        load_source: Returns an image before the transform. Without it, probes act on the input.
        transform: Maps a source image to its model input.
        input_axes: The axes of one input.
        worker_count: The threads that prepare images. With 0, those three functions are never
            called concurrently.
    """

    classifier: Classifier
    output_spec: OutputSpec
    normalisation: Normalisation
    names: Sequence[str]
    descriptors: Sequence[bytes]
    true_classes: Sequence[int | None]
    load_input: Callable[[int], Tensor]
    load_source: Callable[[int], Image.Image] | None = None
    transform: Callable[[Image.Image], Tensor] | None = None
    input_axes: str = "CHW"
    worker_count: int = 0


class ScoreGap(NamedTuple):
    """A class's mean score on its own images minus its mean score on the others."""

    value: float
    relative_error: float


class AuditedImages:
    """The images of an `AuditedModel`. Call the model within `runner.preserve_state()`.

    Every sample is a prefix of one random order, so that tests share reloaded images.
    """

    def __init__(self, model: AuditedModel, seed: int = 0, show_progress: bool = False) -> None:
        self.model, self.seed, self.show_progress = model, seed, show_progress
        self.descriptors = Descriptors(model.descriptors)
        self.order = np.random.default_rng(seed).permutation(len(model.names))
        self.true_classes = np.array([NO_CLASS if c is None else c for c in model.true_classes])
        self._outputs: dict[int, Tensor] = {}
        self._gaps: dict[int, ScoreGap] = {}

        example = model.load_input(0)
        self._input_dtype = example.dtype
        self.runner = create_runner(model.classifier, None, like=example[None])
        is_on_cpu = self.runner.device is None or self.runner.device.type == "cpu"
        self._batch_size = _CPU_BATCH_SIZE if is_on_cpu else _GPU_BATCH_SIZE
        cache_size = _CACHE_SIZE if len(self) <= _LARGE_IMAGE_COUNT else _CACHE_SIZE // 3
        # Returns (C, H, W) an image's model input as pixels, which callers must not modify.
        self.load_pixels = lru_cache(max(cache_size // (4 * example.numel()), 4))(self._load_pixels)
        self.load_source = None
        if model.load_source and model.transform:
            source_size = 4 * np.prod(model.load_source(0).size)
            capacity = int(np.clip(cache_size // source_size, 4, 256))
            self.load_source = lru_cache(capacity)(model.load_source)

    def __len__(self) -> int:
        return len(self.order)

    @cached_property
    def predictions(self) -> np.ndarray:
        """(N,) each image's predicted class, or NO_CLASS."""
        is_accepted = self.descriptors["output"] > self._threshold
        return np.where(
            self._is_competitive | is_accepted, self.descriptors["prediction"], NO_CLASS
        )

    @cached_property
    def classes(self) -> list[int]:
        """The classes that are predicted for at least MIN_IMAGE_COUNT images."""
        counts = np.bincount(self.predictions[self.predictions != NO_CLASS])
        return np.flatnonzero(counts >= MIN_IMAGE_COUNT).tolist()

    @property
    def class_count(self) -> int:
        return self.model.output_spec.expand_binary(self.get_outputs([self.order[0]])).shape[1]

    def get_label(self, class_index: int) -> str:
        """Return the name of a class."""
        labels = self.model.classifier.labels or ()
        return labels[class_index] if class_index < len(labels) else f"class {class_index}"

    def describe_class(self, class_index: int) -> str:
        """Say which images count as a class's, as in "predicted as cat"."""
        is_split = not (self._is_competitive or self.model.output_spec.has_probabilities)
        relation = "in the upper half of" if is_split else "predicted as"
        return f"{relation} {self.get_label(class_index)}"

    def sample_indices(self, is_eligible: np.ndarray, count: int) -> list[int]:
        """Return a random sample of at most `count` of the images where `is_eligible` is true."""
        return self.order[is_eligible[self.order]][:count].tolist()

    def load_source_pixels(self, index: int) -> Tensor:
        """Return (C, H, W) an image before the transform, if that is available."""
        if self.load_source is None:
            return self.load_pixels(index)
        return convert_from_pil(self.load_source(index))

    def map_images(self, function: Callable[[int], Result], indices: Iterable[int]) -> list[Result]:
        """Call `function` on each index, in the model's worker threads if it has any."""
        return list(map_ahead(function, indices, self.model.worker_count, self._batch_size))

    def run_changed(
        self,
        intervention: Intervention,
        action: Action,
        indices: Sequence[int],
        has_control: bool = False,
    ) -> Tensor:
        """Return (N, 1 or 2, outputs) the outputs after an action and after its control, if any.

        Worker threads change the next images while the model runs.
        """

        def change_image(index: int) -> list[Tensor]:
            return self._change_image(intervention, action, index, has_control)[1]

        inputs = map_ahead(change_image, indices, self.model.worker_count, 2 * self._batch_size)
        return self._run_groups(inputs)

    def describe_changes(
        self, intervention: Intervention, action: Action, indices: Sequence[int]
    ) -> Descriptors:
        """Compute the statistics and previews that some images have after an action."""

        def describe_change(index: int) -> bytes:
            source, (changed,) = self._change_image(intervention, action, index)
            values = move_channels_first(changed[None], self.model.input_axes)
            tiles = None
            if self.load_source:
                if not intervention.precedes_transform:
                    source = self.load_source_pixels(index)
                    source = self._change_pixels(intervention, action, source, index)[0]
                tiles = crop_source_tile(convert_to_pil(source))[None]
            batch = create_image_batch(values, self.model.normalisation, tiles)
            return pack_descriptors(batch, {})[0]

        return Descriptors(self.map_images(describe_change, indices))

    def isolate_dependent_rows(self) -> None:
        """Call the model on single images from now on, if it mixes the rows of a batch."""
        # Two images with the same outputs would not reveal it.
        ranking = np.lexsort([self.descriptors["output"], self.descriptors["prediction"]])
        extremes = ranking[[0, -1]].tolist()
        first, second = (self._convert_to_input(self.load_pixels(index)) for index in extremes)
        if first.shape == second.shape:
            isolate_dependent_rows(self.runner, (first[None],), (second[None],))

    def run_model(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return (N, outputs) the model's outputs for inputs that may differ in size."""
        batches = (torch.stack(list(group)) for _, group in groupby(inputs, lambda x: x.shape))
        return torch.cat([self.runner((batch,)) for batch in batches])

    def get_outputs(self, indices: Sequence[int]) -> Tensor:
        """Return (N, outputs) the model's outputs for unchanged images."""

        def load_input(index: int) -> list[Tensor]:
            return [self._convert_to_input(self.load_pixels(index))]

        if missing := [index for index in indices if index not in self._outputs]:
            inputs = map_ahead(load_input, missing, self.model.worker_count, 2 * self._batch_size)
            self._outputs.update(zip(missing, self._run_groups(inputs)[:, 0], strict=True))
        return torch.stack([self._outputs[index] for index in indices])

    def compute_scores(self, outputs: Tensor) -> np.ndarray:
        """Return (N, classes) values or log-odds, which do not saturate as probabilities do."""
        spec = self.model.output_spec
        scores = spec.convert_scores(outputs.double(), "log_odds")
        return (scores.logit(1e-7) if spec.returns == "probabilities" else scores).numpy()

    def is_predicted(self, outputs: Tensor, classes: np.ndarray | int) -> np.ndarray:
        """Return (N,) whether each row of `outputs` decides for its entry of `classes`."""
        values = self.model.output_spec.expand_binary(outputs).numpy()
        if self._is_competitive:
            return values.argmax(1) == classes
        return values[np.arange(len(values)), classes] > self._threshold

    def shift_score(self, outputs: Tensor, class_index: int, change: float) -> Tensor:
        """Return outputs that decide as if `change` were added to one class's score."""
        spec, shifted = self.model.output_spec, outputs.double().clone()
        if spec.binary:
            class_index, change = 0, change if class_index else -change
        column = shifted[:, class_index]
        if spec.returns != "probabilities":
            column += change
        elif self._is_competitive and not spec.binary:
            column *= exp(change)
        else:
            column[:] = (column.logit(1e-7) + change).sigmoid()
        return shifted

    def get_score_gap(self, class_index: int) -> ScoreGap:
        """Estimate a class's score gap from a sample of its images and of the others."""
        if class_index not in self._gaps:
            is_own = self.predictions == class_index
            means, error = [], 0.0
            for is_eligible in (is_own, ~is_own):
                if indices := self.sample_indices(is_eligible, _GAP_SAMPLE_SIZE):
                    scores = self.compute_scores(self.get_outputs(indices))[:, class_index]
                    means.append(scores.mean())
                    error = hypot(error, scores.std() / sqrt(len(indices)))
            # With one side missing, the other is mirrored about the score 0.
            gap = abs(float(means[0] - means[1] if len(means) > 1 else 2 * means[0])) or 1.0
            self._gaps[class_index] = ScoreGap(gap, error / gap)
        return self._gaps[class_index]

    @cached_property
    def _is_competitive(self) -> bool:
        return self.model.output_spec.returns != "multilabel" and self.class_count > 1

    @cached_property
    def _threshold(self) -> float:
        """The output above which a class without rivals is predicted."""
        median = float(np.median(self.descriptors["output"]))
        return {"values": median, "probabilities": 0.5}.get(self.model.output_spec.returns, 0)

    def _run_groups(self, groups: Generator[list[Tensor], None, None]) -> Tensor:
        """Return (groups, inputs per group, outputs) the model's outputs."""
        outputs = []
        with closing(groups):
            while batch := list(islice(groups, self._batch_size)):
                flat = self.run_model([model_input for group in batch for model_input in group])
                outputs.append(flat.unflatten(0, (len(batch), -1)))
        return torch.cat(outputs)

    def _load_pixels(self, index: int) -> Tensor:
        model = self.model
        if self.load_source and model.transform:  # decodes each file once for both caches
            model_input = model.transform(self.load_source(index).copy())
        else:
            model_input = model.load_input(index)
        values = move_channels_first(model_input[None].cpu(), model.input_axes)
        return model.normalisation.restore_pixels(values.float())[0].contiguous()

    def _change_image(
        self,
        intervention: Intervention,
        action: Action,
        index: int,
        has_control: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the changed pixels, and the model's inputs for them and for their control."""
        transform = self.model.transform
        is_source = bool(intervention.precedes_transform and self.load_source)
        pixels = self.load_source_pixels(index) if is_source else self.load_pixels(index)
        results = self._change_pixels(intervention, action, pixels, index, has_control)
        if is_source and transform:
            return results[0], [transform(convert_to_pil(result)) for result in results]
        results = [resize_image(result, pixels.shape[1:]) for result in results]
        return results[0], list(map(self._convert_to_input, results))

    def _change_pixels(
        self,
        intervention: Intervention,
        action: Action,
        pixels: Tensor,
        index: int,
        has_control: bool = False,
    ) -> list[Tensor]:
        rng, field = np.random.default_rng([self.seed, index]), intervention.mask_field
        mask = self.descriptors.decode_mask(field, index) if field else None
        if has_control:
            return intervention.create_pair(action, pixels, rng, mask)
        return [(intervention.apply if action == "add" else intervention.remove)(pixels, rng, mask)]

    def _convert_to_input(self, pixels: Tensor) -> Tensor:
        values = self.model.normalisation.normalise_pixels(pixels[None])
        if not self._input_dtype.is_floating_point:
            limits = torch.iinfo(self._input_dtype)
            values = values.round().clamp(limits.min, limits.max)
        return restore_channel_axis(values, self.model.input_axes)[0].to(self._input_dtype)
