"""Checks that need no peer: overlays to inspect, and agreement under random weights."""

import copy
from pathlib import Path

import torch

import deepshap
from deepshap import metrics, plot
from deepshap.plot.render.pillow import tile_images


def save_overlays(benchmark):
    """Save the default heatmaps on their images as out/MODEL.png."""
    explanations = benchmark.explain_images(benchmark.images, benchmark.targets)
    path = Path("out", f"{benchmark.name}.png")
    path.parent.mkdir(exist_ok=True)
    tile_images([plot.overlay(explanation) for explanation in explanations]).save(path)
    yield "Deep SHAP", path


def shuffle_weights(model, images):
    """Return a copy with weights permuted within each layer, and BatchNorm fitted to `images`."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        order = torch.randperm(weight.numel(), generator=generator)
        weight.copy_(weight.flatten()[order].view_as(weight))
    torch.optim.swa_utils.update_bn([images], model)
    return model


def compare_with_random_weights(benchmark):
    """Yield the correlation of each heatmap with that of the same class under shuffled weights."""
    images = benchmark.images
    trained = benchmark.explain_images(images, benchmark.targets)
    random_model = shuffle_weights(benchmark.model, images)
    shuffled = deepshap.explain(random_model, images, targets=trained.targets, score=trained.score)
    values = metrics.agreement(trained, shuffled)
    yield "Correlation", f"{values.mean():+.2f} ({values.min():+.2f} to {values.max():+.2f})"
