"""The image on which a heatmap is drawn."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.core.explanation.thumbnail import FULL_IMAGE_BOX, Thumbnail
from deepshap.core.normalisation import to_pixels


def get_thumbnail(explanation: Explanation, bands: Sequence[int] | None = None) -> Thumbnail:
    """Return the first input's stored thumbnail, or else create one from the model's input."""
    if explanation.photos and bands is None:
        return explanation.photos[0]
    return to_thumbnail(select_bands(explanation, bands))


def select_bands(explanation: Explanation, bands: Sequence[int] | None) -> Tensor:
    """Return the first input (C, *spatial) in [0, 1]: all of its channels, or `bands`."""
    pixels = explanation.compute_pixels()[0]
    if bands is None:
        return pixels
    indices = np.atleast_1d(bands)
    if indices.shape not in ((1,), (3,)) or not is_valid_index(indices, len(pixels)):
        raise DeepShapError(
            f"bands is {bands!r:.60}, but the input has {len(pixels)} channels. Pass one index, or "
            f"three to show as red, green and blue, from 0 to {len(pixels) - 1}."
        )
    return to_pixels(pixels[indices.tolist()], None)


def to_thumbnail(pixels: Tensor) -> Thumbnail:
    """Convert `pixels` (C, H, W) in [0, 1] to a thumbnail, in grey unless C is 3."""
    rgb = pixels if len(pixels) == 3 else pixels.mean(0).expand(3, -1, -1)
    return Thumbnail((rgb * 255).round().byte().permute(1, 2, 0).contiguous(), FULL_IMAGE_BOX)


def is_valid_index(index: object, size: int | torch.Size) -> bool:
    """Return whether `index` holds integers that are at least 0 and less than `size`."""
    array = np.asarray(index)
    return array.dtype.kind == "i" and bool(((array >= 0) & (array < size)).all())
