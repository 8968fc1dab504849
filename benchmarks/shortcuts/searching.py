"""The steps of an audit that lead to findings, split so that the heatmaps can be cached."""

from collections.abc import Callable, Sequence

import torch
from PIL import Image
from torch import Tensor, nn

import deepshap
from deepshap.auditing import shortcuts
from deepshap.auditing.shortcuts.image_tensors import convert_from_pil, resize_batch
from deepshap.core.outputs import OutputSpec
from deepshap.heatmaps.heatmap import heatmap

_BATCH_SIZE = 16


def create_pipeline(
    model: nn.Module, transform: Callable[[Image.Image], Tensor], labels: Sequence[str] | None
) -> deepshap.Pipeline:
    """Create the pipeline that an audit with default settings explains with."""
    return deepshap.Pipeline(model, preprocess=transform, labels=labels, returns="logits")


def explain_images(pipeline: deepshap.Pipeline, images: Sequence[Image.Image]) -> list[Tensor]:
    """Return the images' heatmaps (N, 56, 56) and the model's outputs."""
    batches = (images[start : start + _BATCH_SIZE] for start in range(0, len(images), _BATCH_SIZE))
    results = [(resize_batch(heatmap(e), 56), e.class_outputs) for e in map(pipeline, batches)]
    return [torch.cat(tensors).cpu() for tensors in zip(*results, strict=True)]


def prepare_search(
    pipeline: deepshap.Pipeline,
    transform: Callable[[Image.Image], Tensor],
    images: Sequence[Image.Image],
    true_classes: Sequence[int | None],
    explained: list[Tensor],
    object_mask: Image.Image | None = None,
) -> shortcuts.AuditedModel:
    """Describe the images, given the result of `explain_images`. Their names are their indices."""
    spec, normalisation = OutputSpec("logits"), pipeline.classifier.preprocessing.normalisation
    descriptors = []
    for start in range(0, len(images), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        batch = images[rows]
        descriptors += shortcuts.describe_batch(
            torch.stack(list(map(transform, batch))),
            explained[0][rows, 0],
            explained[1][rows],
            spec,
            normalisation,
            source_tiles=torch.stack(list(map(shortcuts.crop_source_tile, batch))),
            object_masks=object_mask and [convert_from_pil(object_mask)[0]] * len(batch),
        )
    return shortcuts.AuditedModel(
        pipeline.classifier,
        spec,
        normalisation,
        list(map(str, range(len(images)))),
        descriptors,
        true_classes,
        lambda index: transform(images[index]),
        images.__getitem__,
        transform,
    )
