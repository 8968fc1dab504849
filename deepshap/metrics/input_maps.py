"""Conversion of an explanation or a plain array to one heatmap per input and target."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deepshap.core.axes import infer_axes, move_channels_first
from deepshap.core.batch import as_batch
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.heatmaps.spatial_attribution import get_spatial_attribution


def resolve_input_axes(batch: Tensor, named_axes: str | None) -> str:
    """Return the inputs' axes. Two unnamed axes may be tokens and features, so are not spatial."""
    return "FF" if batch.ndim == 3 and not named_axes else infer_axes(batch.shape[1:], named_axes)


def to_input_maps(
    heatmaps: Explanation | Tensor, batch: Tensor, axes: str
) -> tuple[Tensor, int | None]:
    """Return unsmoothed maps (N, T, *positions) over `batch`, and the patch size for smoothing.

    An image's values are summed over channels and resized to the input.

    Raises:
        DeepShapError: If `heatmaps` does not match the shape of `batch`.
    """
    if isinstance(heatmaps, Explanation) and "H" in axes:
        attribution = get_spatial_attribution(heatmaps)
        return attribution.maps, attribution.patch_size
    if isinstance(heatmaps, Explanation):
        maps = to_single_tensor(heatmaps.values, "heatmaps")
    else:
        maps = to_single_tensor(heatmaps, "heatmaps")[:, None]
    maps = maps.to("cpu", torch.promote_types(maps.dtype, torch.float32))
    size = move_channels_first(batch, axes).shape[2:] if "H" in axes else batch.shape[1:]
    if "C" in axes and maps.ndim == len(axes) + 2:
        maps = move_channels_first(maps, axes).sum(2)
    if "H" in axes and len(size) == 2 and maps.ndim == 4:
        maps = resize_maps(maps, size)
    if len(maps) != len(batch) or maps.shape[2:] != size:
        raise DeepShapError(
            f"{len(maps)} heatmaps of shape {tuple(maps.shape[2:])} do not match inputs of "
            f"shape {tuple(batch.shape)}. Pass one map per input, over the input's positions."
        )
    return maps, None


def to_single_tensor(data: Any, name: str = "inputs") -> Tensor:
    """Convert `data` to one tensor, and refuse the several arguments of a multi-input model."""
    tensors = as_batch(data, name)
    if len(tensors) > 1:
        raise DeepShapError(
            f"{name} has {len(tensors)} arguments, but a metric scores one. Pass "
            "explanation.argument(0), with a model function that supplies the other arguments."
        )
    return tensors[0]


def resize_maps(maps: Tensor, size: torch.Size) -> Tensor:
    """Resize `maps` (N, T, H, W) bilinearly to `size`."""
    if maps.shape[2:] == size:
        return maps
    return functional.interpolate(maps, size, mode="bilinear", antialias=True)
