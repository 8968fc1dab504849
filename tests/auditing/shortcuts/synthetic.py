"""Small generated images, and models whose response to each shortcut is known exactly."""

import torch
import torch.nn.functional as F
from torch import nn

import deepshap
from deepshap.auditing.shortcuts import (
    AuditedModel,
    SearchOptions,
    crop_source_tile,
    describe_batch,
    search_shortcuts,
)
from deepshap.auditing.shortcuts.image_tensors import convert_from_pil, convert_to_pil
from deepshap.core.filters import blur_images
from deepshap.core.normalisation import Normalisation
from deepshap.heatmaps.heatmap import heatmap

SIDE, IMAGE_COUNT = 40, 24
LABELS = ["plain", "odd"]
ODD_NAMES = [f"{index:02}" for index in range(1, IMAGE_COUNT, 2)]
IDENTITY = Normalisation((0.0,), (1.0,))
MARK = torch.zeros(9, 9)
MARK[3:6], MARK[:, 3:6] = 1, 1  # a white cross on black


def create_images(count=IMAGE_COUNT, side=SIDE, seed=0):
    """Create smooth noise around mid-grey. No part of it resembles the mark."""
    noise = torch.randn(count, 4, side, side, generator=torch.Generator().manual_seed(seed))
    fine, coarse = blur_images(noise[:, :1], 0.8 / side), blur_images(noise[:, 1:], 2.4 / side)
    return 0.5 + 0.15 * (fine + coarse)


def add_marks(images, indices=None):
    images, generator = images.clone(), torch.Generator().manual_seed(1)
    for index in indices or range(1, len(images), 2):
        top, left = torch.randint(2, SIDE - 11, (2,), generator=generator)
        images[index, :, top : top + 9, left : left + 9] = MARK
    return images


def detect_mark(images):
    """Return (N,) 1 for an image with the whole mark, and 0 for one without."""
    kernel = (MARK - MARK.mean()) / ((MARK - MARK.mean()) * MARK).sum()
    match = F.conv2d(images.mean(1, keepdim=True), kernel[None, None].to(images))
    return F.adaptive_max_pool2d((2 * match - 1).relu(), 1).flatten()


def score_mark(images):
    return 8 * detect_mark(images) - 3


class Model(nn.Module):
    """Its log-odds for "odd" are `log_odds(images)`. `head` turns them into outputs."""

    def __init__(self, log_odds, head=lambda z: torch.stack([-z / 2, z / 2], 1)):
        super().__init__()
        self.log_odds, self.head, self.batch_sizes = log_odds, head, []

    def forward(self, images):
        self.batch_sizes.append(len(images))
        return self.head(self.log_odds(images))


def fit_model(images, measure):
    """Create a model whose mean log-odds are −4 on the even images and 4 on the odd ones."""
    even, odd = measure(images[::2]).mean(), measure(images[1::2]).mean()
    return Model(lambda x: 8 * (measure(x) - even) / (odd - even) - 4)


def prepare_model(
    model, images, mask=None, true_classes="parity", labels=LABELS, transform=None, **options
):
    """Explain and describe images. With `transform`, they are the source images."""
    sources = list(map(convert_to_pil, images)) if transform else None
    inputs = torch.stack(list(map(transform, sources))) if transform else images
    options = {"references": torch.full_like(inputs[:1], 0.5), "returns": "logits"} | options
    pipeline = deepshap.Pipeline(model, labels=labels, **options)
    explanation = pipeline(inputs)
    descriptors = describe_batch(
        inputs,
        heatmap(explanation)[:, 0],
        explanation.class_outputs[:, explanation.output_spec.binary :],
        explanation.output_spec,
        IDENTITY,
        input_axes=explanation.input_axes,
        source_tiles=sources and torch.stack(list(map(crop_source_tile, sources))),
        object_masks=None if mask is None else [mask] * len(images),
    )
    if true_classes == "parity":
        true_classes = [index % 2 for index in range(len(images))]
    return AuditedModel(
        pipeline.classifier,
        explanation.output_spec,
        IDENTITY,
        [f"{index:02}" for index in range(len(images))],
        descriptors,
        true_classes or [None] * len(images),
        inputs.__getitem__,
        sources and sources.__getitem__,
        transform,
        explanation.input_axes,
    )


def search_model(model, images, search_options=None, **options):
    prepared = prepare_model(model, images, **options)
    return search_shortcuts([prepared], SearchOptions(**search_options or {}))


def halve_image(image):
    """A transform that halves a Pillow image's size."""
    return convert_from_pil(image.reduce(2))
