"""What the page needs to draw heatmaps: the palette, encoded heatmaps and each class's mean."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from deepshap.auditing.results.records import MAX_LEVEL, CompactHeatmap, ImageRecord
from deepshap.auditing.results.result import AuditResult
from deepshap.plot.colormap import HeatmapStyle, apply_colormap, compute_colour_limit

_MEAN_HEATMAP_SIZE = 28
_LEGEND_STOP_COUNT = 33


def fit_palette(result: AuditResult) -> dict[str, Any]:
    """Fit `offset + (1 - offset) * gain * grey` to each level of deepshap.plot's palette.

    A canvas can compute that form without reading the thumbnail's pixels, which browsers forbid
    for file:// URLs.
    """
    style = HeatmapStyle(cmap=result.cmap, alpha=result.alpha)
    levels, greys = np.meshgrid(
        np.arange(-MAX_LEVEL, MAX_LEVEL + 1), np.arange(256, dtype=np.uint8)
    )
    colours = np.asarray(style.blend_heatmap(greys, levels, MAX_LEVEL)).reshape(256, -1)
    slopes, offsets = np.polyfit(np.linspace(0, 1, 256), colours / 255, deg=1)
    gains = slopes / np.maximum(1 - offsets, 1 / 255)
    layers = (255 * np.clip([gains, offsets], 0, 1)).round().astype(int).reshape(2, -1, 3).tolist()
    legend = apply_colormap(torch.linspace(-1, 1, _LEGEND_STOP_COUNT)[None], 1, style)
    legend_colours = [f"#{colour}" for colour in legend.tobytes().hex(" ", 3).split()]
    return {"gains": layers[0], "offsets": layers[1], "legend": legend_colours}


def encode_heatmap(heatmap: CompactHeatmap) -> dict[str, Any]:
    """Return `heatmap` as `drawHeatmap` in heatmap_canvas.js takes it."""
    return {"levels": base64.b64encode(heatmap.levels).decode(), "peak": heatmap.peak}


def encode_record_heatmaps(record: ImageRecord) -> list[list[dict[str, Any]]]:
    """Return, for each target, the heatmap of each model and then the difference of two."""
    per_target = zip(*(attribution.heatmaps for attribution in record.attributions), strict=True)
    encoded = [list(map(encode_heatmap, heatmaps)) for heatmaps in per_target]
    for heatmaps, difference in zip(encoded, record.differences, strict=False):
        heatmaps.append(encode_heatmap(difference) | {"box": record.difference_box})
    return encoded


def compute_mean_heatmaps(result: AuditResult) -> Iterator[dict[str, Any]]:
    """Yield each explained class's mean heatmaps, the largest class first. Models share a scale."""
    records_by_label = defaultdict(list)
    for record in result.explained:
        records_by_label[str(record.explained)].append(record)
    for label in sorted(records_by_label, key=lambda key: (-len(records_by_label[key]), key)):
        records = records_by_label[label]
        means = [_average_heatmaps(records, index) for index in range(len(result.models))]
        limit = result.vmax or compute_colour_limit(list(map(torch.tensor, means)))
        heatmaps = [encode_heatmap(_quantise_heatmap(mean)) for mean in means]
        yield {"label": label, "count": len(records), "heatmaps": heatmaps, "limit": limit}


def _average_heatmaps(records: list[ImageRecord], model_index: int) -> np.ndarray:
    heatmaps = (record.attributions[model_index].heatmaps[0] for record in records)
    total = np.nan_to_num(sum(heatmap.to_array() for heatmap in heatmaps))  # JSON has no NaN
    size = (_MEAN_HEATMAP_SIZE, _MEAN_HEATMAP_SIZE)
    return np.asarray(Image.fromarray(total / len(records)).resize(size, Image.Resampling.BOX))


def _quantise_heatmap(values: np.ndarray) -> CompactHeatmap:
    peak = float(np.abs(values).max())
    levels = np.rint(values / (peak or 1) * MAX_LEVEL).astype(np.int8)
    return CompactHeatmap(levels.tobytes(), peak)
