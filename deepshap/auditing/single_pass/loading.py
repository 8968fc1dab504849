"""The first stage of a run: DataLoader workers turn samples into batches of model inputs."""

import multiprocessing
import os
import pickle
import shutil
import sys
from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from deepshap.auditing.data.annotations import Annotation, render_masks
from deepshap.auditing.data.samples import DataSource, LoadedSample, Sample
from deepshap.auditing.results.digests import (
    compute_digest,
    compute_file_digest,
    compute_tensor_digest,
)
from deepshap.auditing.results.thumbnails import get_thumbnail_path, save_thumbnail
from deepshap.auditing.shortcuts import crop_source_tile
from deepshap.auditing.single_pass.input_reader import InputReader, ModelInput
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation.thumbnail import Box, Thumbnail
from deepshap.heatmaps.masks import compute_coverage
from deepshap.models.sources.user_code import can_send_to_spawned_process

_MIN_IMAGES_PER_WORKER = 32  # starting a worker costs about as much as reading 10 images
_MAX_WORKER_COUNT = 16
_BATCHES_PER_WORKER = 4  # two are prefetched, one is being built, and one is a margin
_CORES_PER_WORKER_ON_CPU = 4  # a model on the CPU needs most of the cores itself


class InputDetails(NamedTuple):
    """What the later stages need to know about one model's input, apart from its tensor."""

    digest: str
    thumbnail_path: str
    spatial_shape: tuple[int, ...]
    crop: Box | None
    thumbnail: Thumbnail | None  # only if values are saved, masks measured or models compared
    source_tile: np.ndarray | None
    # The part of each input pixel that the objects cover, from 0 to 255, as in `render_masks`.
    coverages: Mapping[int | None, np.ndarray] = {}
    coverages_digest: str = ""


@dataclass
class LoadedImage:
    """One image after loading. If `error` is set, only `sample` and `columns` are valid."""

    sample: Sample
    columns: Mapping[str, str]
    target: Any = None
    inputs: list[InputDetails] = field(default_factory=list)  # per model
    file_digest: str = ""
    error: str | None = None
    mask_error: str | None = None


@dataclass(frozen=True)
class ImageBatch:
    """Images whose inputs have one shape. A batch of failed images has no tensors."""

    images: list[LoadedImage]
    tensors: list[Tensor]  # per model

    def select_rows(self, rows: Sequence[int]) -> "ImageBatch":
        """Return the batch of the images with the indices `rows`, which are in ascending order."""
        if len(rows) == len(self.images):
            return self
        images = [self.images[row] for row in rows]
        return ImageBatch(images, [tensor[list(rows)] for tensor in self.tensors])

    def __reduce__(self) -> tuple[Any, ...]:
        # Between processes, every tensor costs a file descriptor unless it is pickled as bytes.
        return _unpickle_batch, (pickle.dumps(self.images), self.tensors)


def _unpickle_batch(images: bytes, tensors: list[Tensor]) -> ImageBatch:
    return ImageBatch(pickle.loads(images), tensors)


@dataclass(frozen=True)
class BatchDataset(Dataset):
    """Item `i` holds the samples from `i * batch_size` on, in one `ImageBatch` per input shape."""

    source: DataSource
    annotations: Mapping[str, Annotation]  # by sample name
    readers: Sequence[InputReader]  # per model
    labels: Sequence[tuple[str, ...] | None]  # per model
    batch_size: int
    out: Path | None
    thumbnail_size: int | None
    needs_file_digests: bool

    def __len__(self) -> int:
        return -(-len(self.source.samples) // self.batch_size)

    def __getitem__(self, index: int) -> list[ImageBatch] | OSError:
        entries_by_shape = defaultdict(list)
        for sample in self.source.samples[index * self.batch_size : (index + 1) * self.batch_size]:
            try:
                image, tensors = self._load_image(sample)
            except DeepShapError as error:
                image, tensors = LoadedImage(sample, sample.columns, error=str(error)), []
            except OSError as error:  # from writing a thumbnail; DataLoader would drop its errno
                return error
            entries_by_shape[tuple((x.shape, x.dtype) for x in tensors)].append((image, tensors))
        batches = []
        for entries in entries_by_shape.values():
            images, tensors_per_image = zip(*entries, strict=True)
            per_model = zip(*tensors_per_image, strict=True)
            batches.append(ImageBatch(list(images), list(map(torch.stack, per_model))))
        return batches

    def _load_image(self, sample: Sample) -> tuple[LoadedImage, list[Tensor]]:
        loaded = self.source.load(sample)
        inputs = self._read_inputs(loaded)
        details = list(map(self._describe_input, inputs, self.readers))
        image = LoadedImage(sample, loaded.columns, loaded.target, details)
        if self.needs_file_digests and sample.path and sample.path.is_file():
            image.file_digest = compute_file_digest(sample.path)
        if annotation := self.annotations.get(sample.name):
            try:
                image.inputs = [
                    _add_coverages(model_details, annotation, labels, loaded.orientation)
                    for model_details, labels in zip(details, self.labels, strict=True)
                ]
            except DeepShapError as error:
                image.mask_error = str(error)
        return image, [model_input.tensor for model_input in inputs]

    def _read_inputs(self, loaded: LoadedSample) -> list[ModelInput]:
        first = self.readers[0].read(loaded, self.thumbnail_size)
        return [
            first if reader == self.readers[0] else reader.read(loaded, self.thumbnail_size)
            for reader in self.readers
        ]

    def _describe_input(self, model_input: ModelInput, reader: InputReader) -> InputDetails:
        tensor = model_input.tensor
        if tensor.ndim != len(reader.axes):
            raise DeepShapError(
                f"the input has shape {tuple(tensor.shape)}, but the axes of the first input are "
                f"{reader.axes}. Give all inputs the same axes."
            )
        digest = compute_digest(compute_tensor_digest(tensor), reader.normalisation, reader.axes)
        thumbnail_path = get_thumbnail_path(digest)
        if self.out is not None:
            save_thumbnail(self.out / thumbnail_path, tensor, reader.axes, reader.normalisation)
        source_image = model_input.get_source_image()
        sizes = zip(reader.axes, tensor.shape, strict=True)
        return InputDetails(
            digest,
            thumbnail_path,
            spatial_shape=tuple(size for axis, size in sizes if axis != "C"),
            crop=model_input.crop,
            thumbnail=model_input.thumbnail,
            source_tile=None if source_image is None else crop_source_tile(source_image).numpy(),
        )


def _add_coverages(
    details: InputDetails, annotation: Annotation, labels: tuple[str, ...] | None, orientation: int
) -> InputDetails:
    """Return `details` with the objects of `annotation` projected on the model's input."""
    thumbnail, shape = details.thumbnail, details.spatial_shape
    size = thumbnail.size if thumbnail and thumbnail.size else (shape[-1], shape[-2])
    masks = render_masks(annotation, size, labels, orientation)
    projected = compute_coverage(
        list(masks.values()), None, [thumbnail] * len(masks), len(masks), shape
    )
    levels = projected.mul(255).round().to(torch.uint8)
    return details._replace(
        coverages=dict(zip(masks, levels.numpy(), strict=True)),
        coverages_digest=compute_digest(
            sorted(zip(map(str, masks), map(compute_tensor_digest, levels), strict=True))
        ),
    )


def load_batches(dataset: BatchDataset, worker_count: int) -> Generator[ImageBatch, None, None]:
    """Yield the batches of `dataset` in order, while `worker_count` processes load the next ones.

    Raises:
        OSError: If a thumbnail cannot be written.
    """
    options = dict(dataset.source.loader_options) if worker_count else {}
    if worker_count and not options.get("multiprocessing_context") and sys.platform == "linux":
        options["multiprocessing_context"] = "fork"  # a user's transform need not be picklable
    context = options.get("multiprocessing_context")
    start_method = context if isinstance(context, str | None) else context.get_start_method()
    # The source may hold a whole data set, which is too large to pickle as a test.
    fields = [value for value in vars(dataset).values() if value is not dataset.source]
    if worker_count and start_method != "fork" and not can_send_to_spawned_process(fields):
        options, worker_count = {}, 0
    options["num_workers"] = worker_count
    loader = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_return_unchanged,
        generator=torch.Generator().manual_seed(0),
        **options,
    )
    for batches in loader:
        if isinstance(batches, OSError):
            raise batches
        yield from batches


def choose_worker_count(
    source: DataSource, requested: int | None, device: torch.device, batch_bytes: int
) -> int:
    """Return `requested`, or the `num_workers` of the user's DataLoader, or a default.

    The default is 0 unless the samples are files and workers can be forked: a Dataset that holds
    an open file handle, for example, would return corrupt items in forked processes.
    """
    if requested is None:
        requested = source.loader_options.get("num_workers")
    if requested is not None:
        return requested
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if not can_fork or not all(sample.path for sample in source.samples):
        return 0
    rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    core_count = len(os.sched_getaffinity(0)) // rank_count
    available_count = core_count - 1
    if device.type == "cpu":
        available_count = min(available_count, max(1, core_count // _CORES_PER_WORKER_ON_CPU))
    needed_count = len(source.samples) // _MIN_IMAGES_PER_WORKER
    # Batches travel through shared memory, of which a container may have only 64 MB.
    shared_bytes = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    fitting_count = shared_bytes // rank_count // (_BATCHES_PER_WORKER * batch_bytes)
    return max(0, min(available_count, needed_count, fitting_count, _MAX_WORKER_COUNT))


def _return_unchanged(item: Any) -> Any:
    return item
