"""The share of a heatmap's positive evidence that lies within a mask."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepshap.core.explanation import Explanation
from deepshap.heatmaps.masks import compute_coverage
from deepshap.heatmaps.smoothing import SMOOTHING_WIDTH, smooth_heatmaps
from deepshap.heatmaps.spatial_attribution import SpatialAttribution, get_spatial_attribution


@dataclass(frozen=True, eq=False)
class Localisation:
    """How well heatmaps match masks. A heatmap that ignores its mask has `inside` near `area`.

    Attributes:
        inside: (N, T) the share of the positive evidence inside the mask, or 0 if there is none.
        area: (N,) the mask's share of the model's input.
        pointing: (N, T) the pointing game: whether the strongest evidence lies inside the mask.
    """

    inside: Tensor
    area: Tensor
    pointing: Tensor


def localisation(
    explanation: Explanation,
    masks: Any = None,
    *,
    boxes: Any = None,
    smoothing: float = SMOOTHING_WIDTH,
) -> Localisation:
    """Measure how much of each heatmap's positive evidence lies within a mask or boxes.

    The values inside and outside the mask are blurred separately, so that noise cancels but no
    evidence crosses the mask's edge.

    Args:
        explanation: An explanation of images.
        masks: A file, Pillow image or array of the size of the upright original image, or of the
            model's input. A list gives each input its own.
        boxes: (left, top, right, bottom) in the original image's pixels. A list gives each input
            its own box or list of boxes.
        smoothing: σ as a fraction of the side. With 0, every positive pixel counts unchanged.

    Returns:
        A `Localisation`, with `inside`, `area` and `pointing`.

    Raises:
        DeepShapError: Unless exactly one of `masks` and `boxes` is given and matches the inputs.
    """
    attribution = get_spatial_attribution(explanation)
    thumbnails, size = attribution.explanation.photos, attribution.maps.shape[2:]
    coverage = compute_coverage(masks, boxes, thumbnails, len(explanation), size)
    return measure_localisation(attribution, coverage, smoothing)


def measure_localisation(
    attribution: SpatialAttribution, coverage: Tensor, smoothing: float = SMOOTHING_WIDTH
) -> Localisation:
    """Compute `localisation` for `coverage` (N, *spatial) on the device of `attribution`."""
    maps = attribution.maps
    weights = coverage.to(maps.device)[:, None]
    separated = maps * torch.stack([weights, 1 - weights])
    smoothed = smooth_heatmaps(separated, attribution.axes, smoothing, attribution.patch_size, (1,))
    evidence = smoothed.flatten(3).clamp_min(0)
    (inside, outside), peaks = torch.stack([evidence.sum(3), evidence.amax(3)]).cpu()
    share = (inside / (inside + outside)).nan_to_num(0)
    return Localisation(share, coverage.flatten(1).mean(1).cpu(), peaks[0] > peaks[1])
