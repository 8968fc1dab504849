"""The panels of one heatmap: one for an image, three for a volume, one per frame for a video."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.core.explanation.thumbnail import Thumbnail
from deepshap.core.formatting import format_number
from deepshap.heatmaps.background import is_valid_index, to_thumbnail
from deepshap.heatmaps.heatmap import heatmap
from deepshap.heatmaps.regions import get_regions
from deepshap.heatmaps.spatial_attribution import to_density
from deepshap.plot.page.captions import format_share
from deepshap.plot.page.panels import Heading, ImagePanel

MAX_FRAMES = 32  # per heatmap
_FRAME_SIDE = 168
_LABELLED_REGION_COUNT = 5
_AXIS_NAMES = {"D": "depth", "H": "row", "W": "column"}


def create_heatmap_panel(
    explanation: Explanation, heading: Heading, thumbnail: Thumbnail, view: str
) -> ImagePanel:
    """Return the panel of one input and one target. A 3D one must still be split into 2D panels."""
    if view != "regions":
        density = to_density(heatmap(explanation, view)[0, 0], thumbnail.crop)
        return ImagePanel(heading, thumbnail, density, is_pixelated=view == "raw")
    ((segments, (sums,)),) = get_regions(explanation)
    largest = sums.abs().argsort(descending=True)[:_LABELLED_REGION_COUNT].tolist()
    labels = tuple(
        (region, format_number(float(sums[region]), signed=True, digits=2))
        for region in largest
        if sums[region]
    )
    return ImagePanel(
        heading, thumbnail, sums[segments], is_pixelated=True, segments=segments, labels=labels
    )


def split_volume(
    panel: ImagePanel, pixels: Tensor, axes: str, voxel: Sequence[int] | None
) -> list[ImagePanel]:
    """Return a slice along each axis through `voxel`, or through the largest absolute value."""
    assert panel.heatmap is not None
    shape = panel.heatmap.shape
    if voxel is not None and not (np.shape(voxel) == (3,) and is_valid_index(voxel, shape)):
        raise DeepShapError(
            f"at is {voxel!r:.60}, but the input has shape {tuple(shape)}. "
            "Pass the depth, row and column of a voxel in it, or omit at=."
        )
    slices = []
    for axis, index in enumerate(_find_peak(panel.heatmap) if voxel is None else voxel):
        position = f"{_AXIS_NAMES[axes.replace('C', '')[axis]]} {index}"
        note = f"{position} · {panel.heading.note}" if axis == 0 else position
        heading = replace(panel.heading, note=note)
        slices.append(replace(_select_slice(panel, pixels, axis, index), heading=heading))
    return slices


def split_frames(panel: ImagePanel, pixels: Tensor, sums: Tensor) -> list[ImagePanel]:
    """Return a panel for each of the `MAX_FRAMES` frames with the largest absolute `sums`."""
    largest = sums.abs().argsort(descending=True, stable=True)[:MAX_FRAMES]
    total, frames = float(sums.abs().sum()), []
    for index in sorted(largest.tolist()):
        value = float(sums[index])
        heading = Heading(
            f"frame {index}", format_share(value, total), format_number(value, signed=True)
        )
        frame = _select_slice(panel, pixels, 0, index)
        frames.append(replace(frame, heading=heading, side=_FRAME_SIDE))
    return frames


def _select_slice(panel: ImagePanel, pixels: Tensor, axis: int, index: int) -> ImagePanel:
    values = None if panel.heatmap is None else panel.heatmap.select(axis, index)
    segments = None if panel.segments is None else panel.segments.select(axis, index)
    thumbnail = to_thumbnail(pixels.select(axis + 1, index))
    return replace(panel, thumbnail=thumbnail, heatmap=values, segments=segments)


def _find_peak(volume: Tensor) -> list[int]:
    """Return the voxel of largest magnitude; among ties, as in a region, the most central one."""
    magnitudes = volume.abs().nan_to_num()
    peaks = (magnitudes == magnitudes.max()).nonzero().float()
    return peaks[(peaks - peaks.mean(0)).norm(dim=1).argmin()].long().tolist()
