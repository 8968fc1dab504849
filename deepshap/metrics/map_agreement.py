"""The correlation of two sets of heatmaps."""

from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.heatmaps.heatmap import compute_correlation
from deepshap.heatmaps.smoothing import SMOOTHING_WIDTH, smooth_heatmaps
from deepshap.metrics.input_maps import (
    resize_maps,
    resolve_input_axes,
    to_input_maps,
    to_single_tensor,
)


def agreement(
    first: Explanation | Tensor, second: Explanation | Tensor, *, smoothing: float = SMOOTHING_WIDTH
) -> Tensor:
    """Correlate two sets of smoothed heatmaps.

    Args:
        first: An Explanation, or plain heatmaps (N, H, W) or (N, C, H, W).
        second: The same for the same crop of the same images, at any resolution.
        smoothing: σ as a fraction of the side.

    Returns:
        Pearson's correlation (N, T), from −1 to 1. It is 0 where a heatmap is constant.

    Raises:
        DeepShapError: If the numbers of inputs or targets differ.
    """
    first_maps, second_maps = (_to_smoothed_maps(maps, smoothing) for maps in (first, second))
    if first_maps.ndim == second_maps.ndim == 4:
        second_maps = resize_maps(second_maps, first_maps.shape[2:])
    if first_maps.shape != second_maps.shape:
        raise DeepShapError(
            f"heatmaps of shapes {tuple(first_maps.shape)} and {tuple(second_maps.shape)} cannot "
            "be compared. Explain the same inputs, and the same number of targets."
        )
    return compute_correlation(first_maps, second_maps)


def _to_smoothed_maps(heatmaps: Explanation | Tensor, smoothing: float) -> Tensor:
    if isinstance(heatmaps, Explanation):
        batch = to_single_tensor(heatmaps.inputs)
        axes = resolve_input_axes(batch, heatmaps.named_axes)
    else:
        batch = to_single_tensor(heatmaps, "heatmaps")
        axes = {3: "HW", 4: "CHW"}.get(batch.ndim, "F" * (batch.ndim - 1))
    maps, patch_size = to_input_maps(heatmaps, batch, axes)
    return smooth_heatmaps(maps, axes, smoothing, patch_size)
