"""Alignment of two models' heatmaps on the part of an image that both models receive."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.core.explanation.thumbnail import Box, Thumbnail, to_relative_box


def align_thumbnails(first: Thumbnail, second: Thumbnail) -> list[Thumbnail]:
    """Return three thumbnails of one image: with the first crop, the second and their intersection.

    Raises:
        DeepShapError: If a crop is unknown, or the crops do not overlap.
    """
    thumbnails = [first, second]
    if first.frame and second.frame:
        # The thumbnail of a panorama shows only a part of it, so the larger part is used.
        frames = [first.frame, second.frame]
        larger = int(np.argmax([(x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in frames]))
        thumbnails = [
            replace(
                thumbnails[larger],
                crop=to_relative_box(thumbnail.crop, to_relative_box(frames[larger], frame)),
            )
            for thumbnail, frame in zip(thumbnails, frames, strict=True)
        ]
    elif not torch.equal(first.pixels, second.pixels):
        raise DeepShapError(
            "preprocessing does more than crop, pad and resize, so the two heatmaps cannot be "
            "aligned. Use the same transform for both models."
        )
    crops = np.array([thumbnail.crop for thumbnail in thumbnails])
    overlap: Box = (*crops[:, :2].max(0).tolist(), *crops[:, 2:].min(0).tolist())
    if overlap[0] >= overlap[2] or overlap[1] >= overlap[3]:
        raise DeepShapError(
            "the models receive different parts of the image. Use crops that overlap."
        )
    return [*thumbnails, replace(thumbnails[0], crop=overlap)]


def crop_to_overlap(maps: Sequence[Tensor], thumbnails: Sequence[Thumbnail]) -> list[Tensor]:
    """Crop two models' heatmaps (T, H, W) to their overlap, at the first model's resolution.

    `thumbnails` is the result of `align_thumbnails`. The sum within the overlap is preserved.
    """
    height, width = maps[0].shape[1:]
    cropped = []
    for model_maps, thumbnail in zip(maps, thumbnails[:2], strict=True):
        left, top, right, bottom = box = to_relative_box(thumbnails[2].crop, thumbnail.crop)
        resized = [
            resize_crop(heatmap, box, (width, height), Image.Resampling.BILINEAR)
            for heatmap in model_maps
        ]
        area_ratio = (right - left) * (bottom - top) * model_maps[0].numel() / (height * width)
        cropped.append(torch.from_numpy(np.stack(resized)) * area_ratio)
    return cropped


def resize_crop(
    heatmap: Tensor, box: Box, size: tuple[int, int], resample: Image.Resampling
) -> np.ndarray:
    """Resample the part of `heatmap` (H, W) within `box` to `size`, which is (width, height)."""
    image = Image.fromarray(heatmap.float().numpy())
    bounds = tuple((np.clip(box, 0, 1) * (image.size * 2)).tolist())
    return np.array(image.resize(size, resample, bounds))
