"""Projection of an inner layer's values onto the input: feature maps and transformer tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MAX_DISTORTION = 1.5  # rounding a feature map's sides changes its aspect ratio up to this factor
_MAX_PREFIX_TOKENS = 9  # a class token and register tokens, which precede the patch tokens


def project_layer_values(
    values: Tensor, size: Sequence[int], patch_size: int | None
) -> Tensor | None:
    """Resample values (N, T, *layer shape) to (N, T, *size); return None if they have no grid."""
    if values.ndim == len(size) + 3:
        maps = _sum_feature_channels(values, size)
    else:
        maps = _sum_patch_tokens(values, size, patch_size)
    return None if maps is None else _resample_maps(maps, size)


def _sum_feature_channels(values: Tensor, size: Sequence[int]) -> Tensor | None:
    """Sum over the first or last axis, whichever leaves a grid with the input's aspect ratio."""

    def measure_distortion(maps: Tensor) -> float:
        scales = [side / cell_count for side, cell_count in zip(size, maps.shape[2:], strict=True)]
        return max(scales) / min(scales)

    maps = min((values.float().sum(axis) for axis in (2, -1)), key=measure_distortion)
    return maps if measure_distortion(maps) < _MAX_DISTORTION else None


def _sum_patch_tokens(values: Tensor, size: Sequence[int], patch_size: int | None) -> Tensor | None:
    """Sum values (N, T, tokens, features) per patch token, dropping the prefix tokens."""
    if values.ndim != 4 or len(size) != 2:
        return None
    (height, width), token_count = size, values.shape[2]
    # Later stages of a hierarchical transformer have larger patches than its first.
    divisors = [side for side in range(1, min(size) // 2 + 1) if not height % side + width % side]
    for side in filter(None, [patch_size, *divisors]):
        grid = (height // side, width // side)
        prefix_count = token_count - grid[0] * grid[1]
        if 0 <= prefix_count <= min(_MAX_PREFIX_TOKENS, token_count // 2):
            return values[:, :, prefix_count:].float().sum(-1).unflatten(2, grid)
    return None


def _resample_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resample (N, T, *spatial) to `size`, dividing each cell's value by area of overlap."""
    for axis, side in enumerate(size, start=2):
        cell_count = maps.shape[axis]
        edges = np.arange(side + 1) * cell_count / side
        overlaps = torch.from_numpy(np.diff((edges - np.arange(cell_count)[:, None]).clip(0, 1)))
        maps = (maps.movedim(axis, -1) @ overlaps.to(maps)).movedim(-1, axis)
    return maps
