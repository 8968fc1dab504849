"""The model's stage of a run: each batch is checked against the cache, or explained."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepshap.auditing.config import AuditConfig
from deepshap.auditing.data.ground_truth import GroundTruth, GroundTruthError
from deepshap.auditing.model_context import ModelContext
from deepshap.auditing.results.digests import compute_output_signatures
from deepshap.auditing.results.predictions import create_predictions, get_model_outputs
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.single_pass.cache import RecordCache, is_reproduced
from deepshap.auditing.single_pass.loading import ImageBatch, LoadedImage
from deepshap.auditing.single_pass.summarising import summarise_batch
from deepshap.auditing.single_pass.target_selection import TargetSelection, select_targets
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.core.outputs import OutputSpec
from deepshap.models.labels import translate_class_indices
from deepshap.pipeline.methods import METHODS
from deepshap.pipeline.pipeline import Pipeline
from deepshap.preprocessing.base import PreprocessedImage

# Images per batch. A GPU needs more to be kept busy, and larger inputs get smaller batches.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 64
_ELEMENTS_PER_IMAGE = 3 * 256 * 256

Outputs = list[tuple[Tensor, OutputSpec]]  # per model


class ImageResult(NamedTuple):
    """The result for one image of a batch."""

    image: LoadedImage
    record: ImageRecord
    is_new: bool = False  # it was explained in this run
    explanations: Sequence[Explanation] = ()  # per model, if they are to be saved
    model_error: DeepShapError | None = None


class BatchExplainer:
    """Turns batches of inputs into records, under one model or two.

    Attributes:
        batch_size: The number of images that a batch should have.
    """

    def __init__(
        self, contexts: Sequence[ModelContext], config: AuditConfig, cache: RecordCache
    ) -> None:
        self._contexts, self._config, self._cache = contexts, config, cache
        self._options = options = config.explanation
        # The search needs the heatmaps of all images, whichever are shown.
        self._skips_correct_images = config.mistakes and config.search is None
        explains_both_predictions = (
            len(contexts) > 1 and options.targets is None and options.against is None
        )
        self._has_image_targets = options.against_true or explains_both_predictions
        self.batch_size = _choose_batch_size(contexts, config)

    def process_batch(self, batch: ImageBatch) -> Iterator[list[ImageResult]]:
        """Yield the results of `batch`, in several parts if an image fails or needs a fallback.

        Raises:
            GroundTruthError: If an image's target does not fit the model's outputs.
        """
        try:
            results = self._process_together(batch)
        except GroundTruthError:
            raise
        except DeepShapError as error:
            if len(batch.images) > 1:
                for row in range(len(batch.images)):
                    yield from self.process_batch(batch.select_rows([row]))
                return
            (image,) = batch.images
            record = ImageRecord(image.sample.name, error=str(error))
            results = [ImageResult(image, record, model_error=error)]
        yield results

    def _process_together(self, batch: ImageBatch) -> list[ImageResult]:
        images = batch.images
        if not batch.tensors:
            return [ImageResult(i, ImageRecord(i.sample.name, error=i.error)) for i in images]
        ground_truths = self._resolve_ground_truths(batch)
        keys = list(map(self._cache.compute_key, images, ground_truths[0]))
        candidates = list(map(self._cache.find_candidate, images, keys))
        # One call has one method, so only a batch of one may fall back to another.
        pipelines = [context.pipeline for context in self._contexts]
        if len(images) > 1:
            pipelines = [pipeline.without_fallback() for pipeline in pipelines]

        results: dict[int, ImageResult] = {}
        outputs: Outputs = []
        if any(candidates) or self._skips_correct_images or self._has_image_targets:
            outputs = list(map(Pipeline.predict, pipelines, batch.tensors))
            for row, record in enumerate(self._create_records(batch, outputs)):
                if self._skips_correct_images and not record.is_mistake:
                    results[row] = ImageResult(images[row], record)
                elif (candidate := candidates[row]) and is_reproduced(candidate, record):
                    reused = replace(
                        candidate, predictions=record.predictions, mask_error=record.mask_error
                    )
                    if not self._needs_files(reused) or self._cache.has_valid_files(
                        images[row], reused
                    ):
                        results[row] = ImageResult(images[row], reused)

        pending_rows = [row for row in range(len(images)) if row not in results]
        for rows, targets in self._group_by_targets(pending_rows, outputs, ground_truths[0]):
            group = batch.select_rows(rows)
            explanations = self._explain_batch(pipelines, group, targets)
            group_outputs = [(get_model_outputs(e), e.output_spec) for e in explanations]
            records = self._create_records(group, group_outputs)
            records = summarise_batch(group, records, explanations, self._contexts, self._options)
            for index, (row, record) in enumerate(zip(rows, records, strict=True)):
                saved = [e[index] for e in explanations] if self._needs_files(record) else []
                results[row] = ImageResult(
                    images[row], replace(record, cache_key=keys[row]), True, saved
                )
        return [results[row] for row in range(len(images))]

    def _needs_files(self, record: ImageRecord) -> bool:
        return self._config.save_values and (record.is_mistake or not self._config.mistakes)

    def _resolve_ground_truths(self, batch: ImageBatch) -> list[list[GroundTruth | None]]:
        return [
            [
                context.ground_truth.resolve_sample(image.sample, image.target)
                for image in batch.images
            ]
            for context in self._contexts
        ]

    def _create_records(self, batch: ImageBatch, outputs: Outputs) -> list[ImageRecord]:
        """Return records that hold only what the outputs determine."""
        predictions = [
            create_predictions(*model_outputs, context.classifier.labels, ground_truths)
            for model_outputs, context, ground_truths in zip(
                outputs, self._contexts, self._resolve_ground_truths(batch), strict=True
            )
        ]
        signatures = [compute_output_signatures(scores) for scores, _ in outputs]
        return [
            ImageRecord(
                image.sample.name,
                predictions=[model_predictions[row] for model_predictions in predictions],
                mask_error=image.mask_error,
                output_signatures=[model_signatures[row] for model_signatures in signatures],
            )
            for row, image in enumerate(batch.images)
        ]

    def _group_by_targets(
        self, rows: list[int], outputs: Outputs, ground_truths: Sequence[GroundTruth | None]
    ) -> Iterator[tuple[list[int], dict[str, Any]]]:
        """Yield the rows that one call can explain, with that call's choice of targets."""
        options = self._options
        if rows and not self._has_image_targets:
            yield rows, {name: getattr(options, name) for name in ("targets", "top_k", "against")}
            return
        labels = [context.classifier.labels for context in self._contexts]
        selections_by_count: dict[int, dict[int, TargetSelection]] = defaultdict(dict)
        for row in rows:
            scores = [spec.expand_binary(model_outputs[row]) for model_outputs, spec in outputs]
            selection = select_targets(options, scores, labels, ground_truths[row])
            selections_by_count[len(selection.targets)][row] = selection
        for selections in selections_by_count.values():
            targets, against = map(torch.tensor, zip(*selections.values(), strict=True))
            yield (
                list(selections),
                {"targets": targets, "against": against if against.numel() else None},
            )

    def _explain_batch(
        self, pipelines: Sequence[Pipeline], batch: ImageBatch, targets: dict[str, Any]
    ) -> list[Explanation]:
        """Explain `targets` under the first model, and the same classes under a second."""
        first = pipelines[0](_get_inputs(batch, 0), **targets, score=self._options.score)
        if len(pipelines) == 1:
            return [first]
        labels = [pipeline.classifier.labels for pipeline in pipelines]
        targets = {
            name: translate_class_indices(classes, *labels)
            for name, classes in (("targets", first.targets), ("against", first.against))
            if classes is not None
        }
        return [first, pipelines[1](_get_inputs(batch, 1), **targets, score=self._options.score)]


def _get_inputs(batch: ImageBatch, model: int) -> Tensor | list[PreprocessedImage]:
    """Return one model's inputs, with their thumbnails if all have one."""
    thumbnails = [image.inputs[model].thumbnail for image in batch.images]
    if not all(thumbnails):
        return batch.tensors[model]
    return list(map(PreprocessedImage, batch.tensors[model], thumbnails))  # type: ignore[arg-type]


def _choose_batch_size(contexts: Sequence[ModelContext], config: AuditConfig) -> int:
    method = METHODS.get(config.pipeline_options.get("method", "auto"))
    is_black_box = any(context.classifier.is_black_box for context in contexts)
    if is_black_box or (method is not None and method.needs_masker):
        return 1  # these methods batch their coalitions, and take seconds per image
    max_size = _CPU_BATCH_SIZE if contexts[0].device.type == "cpu" else _GPU_BATCH_SIZE
    element_count = max(context.example.numel() for context in contexts)
    return max(1, min(max_size, max_size * _ELEMENTS_PER_IMAGE // element_count))
