"""Smoothing of heatmaps that preserves their sums."""

from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor
from torch.nn import functional

from deepshap.core.errors import DeepShapError
from deepshap.core.filters import apply_gaussian_blur, blur_images

SMOOTHING_WIDTH = 0.03  # σ as a fraction of the heatmap's side
# The narrowest Gaussian keeps detail. In the widest, noise cancels and weak evidence accumulates.
_SCALES = (1 / 9, 1 / 3, 1, 3)


def smooth_heatmaps(
    maps: Tensor,
    axes: str = "HW",
    width: float = SMOOTHING_WIDTH,
    patch_size: int | None = None,
    scales: Sequence[float] = _SCALES,
) -> Tensor:
    """Blur signed heatmaps with a mixture of Gaussians, preserving each heatmap's sum.

    Args:
        maps: Heatmaps of shape (..., *spatial), on any device.
        axes: The input's axes. Frames are smoothed separately, and non-images not at all.
        width: σ as a fraction of the side. With 0, `maps` is returned unchanged.
        patch_size: A vision transformer's patch size in pixels. Each patch is averaged first.
        scales: Each Gaussian's σ as a multiple of `width`, which is also its weight. A volume is
            blurred with a single Gaussian.

    Raises:
        DeepShapError: If `width` is not a number from 0 to 1.
    """
    if not (isinstance(width, Real) and 0 <= width <= 1):
        raise DeepShapError(f"smoothing is {width!r}. Use a fraction of the side, from 0 to 1.")
    if not width or "H" not in axes:
        return maps
    if "D" in axes:
        return apply_gaussian_blur(maps, [max(width * side, 0.5) for side in maps.shape[-3:]])
    return blur_images(_average_patches(maps, patch_size) if patch_size else maps, width, scales)


def _average_patches(maps: Tensor, patch_size: int) -> Tensor:
    """Replace each patch by its mean, since a vision transformer's values cancel within it."""
    height, width = maps.shape[-2:]
    flat = maps.reshape(-1, 1, height, width).to(torch.promote_types(maps.dtype, torch.float32))
    means = functional.avg_pool2d(flat, patch_size, ceil_mode=True)
    upsampled = means.repeat_interleave(patch_size, 2).repeat_interleave(patch_size, 3)
    return upsampled[..., :height, :width].reshape(maps.shape)
