"""The last layer's input features for each image and its counterfactuals."""

import zlib
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepshap.auditing.data.annotations import Annotation
from deepshap.auditing.data.ground_truth import GroundTruth
from deepshap.auditing.data.samples import DataSource, Sample
from deepshap.auditing.model_context import ModelContext
from deepshap.auditing.progress import create_progress_bar, logger
from deepshap.auditing.shortcuts import Intervention
from deepshap.auditing.shortcuts.image_tensors import convert_from_pil, convert_to_pil, resize_image
from deepshap.auditing.single_pass.loading import (
    BatchDataset,
    ImageBatch,
    LoadedImage,
    choose_worker_count,
    load_batches,
)
from deepshap.core.axes import move_channels_first, restore_channel_axis
from deepshap.core.errors import DeepShapError
from deepshap.core.normalisation import Normalisation
from deepshap.runtime.runner import ModelRunner

_MAX_IMAGES_PER_BATCH = 64  # small enough to divide a few hundred images among the workers


class Features(NamedTuple):
    """The readable images, and their features.

    Attributes:
        samples: The N images.
        ground_truths: Their true classes, where known.
        values: (N, views, features). View 0 is the unchanged image. Each intervention has two more:
            with its shortcut removed, then with it added.
    """

    samples: list[Sample]
    ground_truths: list[GroundTruth | None]
    values: Tensor


@dataclass(frozen=True)
class _CounterfactualDataset(BatchDataset):
    """Its batches hold one tensor per view of `Features`, all computed in the workers."""

    interventions: Sequence[Intervention]
    normalisation: Normalisation
    has_source_images: bool
    seed: int

    def _load_image(self, sample: Sample) -> tuple[LoadedImage, list[Tensor]]:
        image, (tensor,) = super()._load_image(sample)
        reader, views = self.readers[0], [tensor]
        rng = np.random.default_rng([self.seed, zlib.crc32(ascii(sample.name).encode())])
        coverage = image.inputs[0].coverages.get(None)
        background = None
        if coverage is not None and coverage.any():
            background = torch.from_numpy(coverage < 128).float()
        for intervention in self.interventions:
            mask = background if intervention.mask_field == "background_mask" else None
            is_source = intervention.precedes_transform and self.has_source_images
            if is_source:
                pixels = convert_from_pil(reader.read_source_image(self.source.load(sample)))
            else:
                values = move_channels_first(tensor[None].float(), reader.axes)
                pixels = self.normalisation.restore_pixels(values)[0]
            for change in (intervention.remove, intervention.apply):
                changed = change(pixels, rng, mask)
                if changed is pixels:
                    views.append(tensor)
                elif is_source:
                    views.append(reader.transform_image(convert_to_pil(changed)))
                else:
                    views.append(self._convert_to_input(changed, pixels.shape[1:], tensor.dtype))
        return image, views

    def _convert_to_input(self, pixels: Tensor, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        values = self.normalisation.normalise_pixels(resize_image(pixels, size)[None])
        if not dtype.is_floating_point:
            values = values.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        return restore_channel_axis(values, self.readers[0].axes)[0].to(dtype)


@dataclass(frozen=True)
class ViewLoader:
    """Loads images and changes them in DataLoader workers.

    Attributes:
        context: The model's preprocessing and classes.
        source: The images.
        annotations: Their object masks, by name.
        interventions: The shortcuts.
        seed: With an image's name, it determines the random choices for that image.
        worker_count: The user's `num_workers`.
        batch_size: The user's limit on the rows per call of the model.
    """

    context: ModelContext
    source: DataSource
    annotations: Mapping[str, Annotation]
    interventions: Sequence[Intervention]
    seed: int = 0
    worker_count: int | None = None
    batch_size: int | None = None

    def load_views(
        self, samples: Sequence[Sample], images_per_batch: int, description: str
    ) -> Generator[ImageBatch, None, None]:
        """Yield batches with one tensor per view, under a progress bar titled `description`."""
        context, source = self.context, replace(self.source, samples=list(samples))
        dataset = _CounterfactualDataset(
            source,
            self.annotations,
            readers=[context.reader],
            labels=[context.classifier.labels],
            batch_size=images_per_batch,
            out=None,
            thumbnail_size=16 if self.annotations else None,  # masks need only the crop's position
            needs_file_digests=False,
            interventions=self.interventions,
            normalisation=context.normalisation,
            has_source_images=context.has_source_images,
            seed=self.seed,
        )
        batch_bytes = images_per_batch * (1 + 2 * len(self.interventions)) * context.example.nbytes
        worker_count = choose_worker_count(source, self.worker_count, context.device, batch_bytes)
        with (
            closing(load_batches(dataset, worker_count)) as batches,
            create_progress_bar(description, len(samples), shown=True) as progress,
        ):
            for batch in batches:
                yield batch
                progress.update(len(batch.images))


def compute_features(
    runner: ModelRunner, loader: ViewLoader, samples: Sequence[Sample]
) -> Features:
    """Run `runner` on all views of `samples`. An image that fails is logged and left out.

    Raises:
        DeepShapError: If the model fails, or no image can be read and changed.
    """
    context = loader.context
    batch_size = min(runner.get_rows_per_call((context.example,)), _MAX_IMAGES_PER_BATCH)
    images, failed_images, parts = [], [], []
    with closing(loader.load_views(samples, batch_size, "computing features")) as batches:
        for batch in batches:
            if batch.tensors:
                images += batch.images
                parts.append(_run_distinct_views(runner, batch.tensors, context.device))
            else:
                failed_images += batch.images
    if not images:
        raise DeepShapError(f"{failed_images[0].sample.name}: {failed_images[0].error}")
    for image in failed_images:
        logger.warning(f"Skipped {image.sample.name}: {image.error}")
    return Features(
        [image.sample for image in images],
        [context.ground_truth.resolve_sample(image.sample, image.target) for image in images],
        runner.fetch_scores(torch.cat(parts)),
    )


def stack_views(views: list[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the inputs (N, views, ...), and whether each is view 0 or differs from it."""
    inputs = torch.stack([view.to(device) for view in views], 1)
    is_distinct = (inputs != inputs[:, :1]).flatten(2).any(2)
    is_distinct[:, 0] = True
    return inputs, is_distinct


def _run_distinct_views(runner: ModelRunner, views: list[Tensor], device: torch.device) -> Tensor:
    """Return (N, views, features), without running the model on a view that equals view 0."""
    inputs, is_distinct = stack_views(views, device)
    with runner.preserve_state():
        features = runner.launch_batches((inputs[is_distinct],))
    rows = is_distinct.flatten().cumsum(0).view_as(is_distinct) - 1
    return features[rows.where(is_distinct, rows[:, :1])]
