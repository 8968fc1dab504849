"""Reduction of a batch of explanations to scalars and compact heatmaps, on the model's device."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, prod

import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.auditing.results.records import (
    HEATMAP_SIZE,
    MAX_LEVEL,
    AttributionSummary,
    CompactHeatmap,
)
from deepshap.auditing.results.redaction import strip_absolute_paths
from deepshap.core.explanation import Explanation
from deepshap.core.explanation.thumbnail import FULL_IMAGE_BOX, Box
from deepshap.heatmaps.heatmap import heatmap
from deepshap.heatmaps.spatial_attribution import SpatialAttribution
from deepshap.plot.page.captions import MAX_TARGETS

_BORDER_GRID_SIZE = 32
_BORDER_WIDTH = _BORDER_GRID_SIZE // 8
_LIMIT_RANK = ceil(0.995 * HEATMAP_SIZE**2)  # 0.5% of a heatmap may exceed the colour limit


def summarise_attributions(
    attribution: SpatialAttribution, view: str, crops: Sequence[Box | None]
) -> tuple[list[AttributionSummary], list[float]]:
    """Return each image's summary, without masks or descriptors, and its colour limit.

    Args:
        attribution: One model's heatmaps of a batch.
        view: The view in which the compact heatmaps are stored.
        crops: The part of each image that the model saw.
    """
    explanation = attribution.explanation
    if view == "regions":
        maps = heatmap(explanation, view)
    else:
        maps = attribution.smoothed if view == "smooth" else attribution.maps
    heatmaps, limits = compress_heatmaps(maps, crops)
    # Each property below sums the values again, which costs nothing once they are their totals.
    totals = replace(explanation, values=explanation.totals[..., None])
    columns = {
        "residual": totals.residual.abs().amax(1),
        "output": explanation.outputs[:, 0],
        "base": explanation.base_values[:, 0],
        "net": totals.totals[:, 0],
        "net_negative": totals.net_negative[:, 0],
        "border": _compute_border_shares(attribution.smoothed[:, 0]),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    summaries = [
        AttributionSummary(
            method=explanation.method,
            fallback=explanation.fallback and strip_absolute_paths(explanation.fallback),
            heatmaps=image_heatmaps,
            **dict(zip(columns, row, strict=True)),
        )
        for row, image_heatmaps in zip(rows, heatmaps, strict=True)
    ]
    return summaries, limits


def compress_heatmaps(
    maps: Tensor, crops: Sequence[Box | None]
) -> tuple[list[list[CompactHeatmap]], list[float]]:
    """Convert `maps` (N, T, *spatial) to compact heatmaps in score per 1% of the image.

    Returns:
        For each image, one heatmap per target up to `MAX_TARGETS`, and their colour limit.
    """
    boxes = (crop or FULL_IMAGE_BOX for crop in crops)
    percentages = maps.new_tensor([100 * (x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in boxes])
    densities = downsample_maps(maps[:, :MAX_TARGETS], HEATMAP_SIZE).flatten(2)
    densities = densities * (prod(maps.shape[2:]) / percentages[:, None, None])
    magnitudes = densities.abs()
    peaks = magnitudes.amax(2)
    limits = magnitudes.topk(HEATMAP_SIZE**2 - _LIMIT_RANK + 1, sorted=False).values.amin(2).amax(1)
    limits = limits.where(limits > 0, peaks.amax(1))
    levels = _quantise_maps(densities).to(torch.int8).cpu().numpy()
    heatmaps = [
        [CompactHeatmap(row.tobytes(), peak) for row, peak in zip(*image, strict=True)]
        for image in zip(levels, peaks.tolist(), strict=True)
    ]
    return heatmaps, limits.tolist()


def downsample_maps(maps: Tensor, size: int) -> Tensor:
    """Average `maps` (N, T, ..., H, W) over slices or frames, and pool them to `size` squared."""
    return F.adaptive_avg_pool2d(maps.flatten(2, -3).mean(2) if maps.ndim > 4 else maps, size)


def format_targets(explanation: Explanation) -> list[list[list[str]]]:
    """Return, per image and per compact heatmap, the target's name and that of its contrast."""
    if explanation.classes == 1 and explanation.returns == "values" and not explanation.labels:
        return [[["output"]]] * len(explanation)
    classes = [part for part in (explanation.targets, explanation.against) if part is not None]
    return [
        [list(map(explanation.get_label, indices)) for indices in image]
        for image in torch.stack(classes, dim=2)[:, :MAX_TARGETS].tolist()
    ]


def _compute_border_shares(maps: Tensor) -> Tensor:
    """Return the share of each map's positive values within an eighth of its side from the edge."""
    cells = downsample_maps(maps[:, None], _BORDER_GRID_SIZE).flatten(1)
    evidence = _quantise_maps(cells).clamp_min(0).view(-1, _BORDER_GRID_SIZE, _BORDER_GRID_SIZE)
    interior = evidence[:, _BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH]
    return (1 - interior.sum((1, 2)) / evidence.sum((1, 2))).nan_to_num(0)


def _quantise_maps(values: Tensor) -> Tensor:
    """Scale each row of `values` to its own peak, and round to levels."""
    return (values / values.abs().amax(-1, keepdim=True) * MAX_LEVEL).nan_to_num(0).round()
