"""Sums of attributions per frame, band or model argument."""

from typing import Literal, get_args

import torch
from torch import Tensor

from deepshap.core.axes import move_channels_first
from deepshap.core.errors import DeepShapError, check_choice
from deepshap.core.explanation import Explanation
from deepshap.core.explanation.fields import as_tuple
from deepshap.heatmaps.spatial_attribution import get_spatial_attribution

Grouping = Literal["frame", "band", "argument"]


def shares(explanation: Explanation, by: Grouping) -> Tensor:
    """Sum the values per frame, band or model argument.

    Args:
        explanation: The explanation.
        by: "frame" (for a volume, each slice), "band" (each channel) or "argument".

    Returns:
        A tensor of shape (N, T, group count), in the unit of the explained score.

    Raises:
        DeepShapError: If the values cannot be grouped as `by` specifies.
    """
    check_choice("by", by, get_args(Grouping))
    if by == "frame":
        attribution = get_spatial_attribution(explanation)
        if attribution.maps.ndim < 5:
            raise DeepShapError('the input has no frames. If it has, name them: .with_axes("THW").')
        return attribution.maps.sum((2, 3) if attribution.axes.endswith("D") else (3, 4))
    if explanation.at_layer:
        raise DeepShapError(f"a layer's values cannot be grouped by {by}. Omit layer=.")
    if by == "argument":
        shape = explanation.targets.shape
        sums = [
            values.reshape(*shape, -1).float().sum(-1) for values in as_tuple(explanation.values)
        ]
        return torch.stack(sums, -1)
    if not has_band_values(explanation):
        raise DeepShapError(
            'this method masks all bands of a region together. Use method="deep" for their shares.'
        )
    attribution = get_spatial_attribution(explanation)
    values = as_tuple(attribution.explanation.values)[0]
    return move_channels_first(values, attribution.axes).float().flatten(3).sum(3)


def has_band_values(explanation: Explanation) -> bool:
    """Return whether each band has its own values. Masking methods, which have a fill, do not."""
    return not explanation.at_layer and (
        "fill" not in explanation.settings or explanation.method == "stepped"
    )
