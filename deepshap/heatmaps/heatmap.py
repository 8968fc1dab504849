"""An explanation's heatmaps in each view, and the correlation of heatmaps."""

import torch
from torch import Tensor

from deepshap.core.errors import check_choice
from deepshap.core.explanation import Explanation
from deepshap.heatmaps.regions import by_region, get_regions
from deepshap.heatmaps.spatial_attribution import get_spatial_attribution

VIEWS = ("smooth", "raw", "regions")


def heatmap(explanation: Explanation, view: str = "smooth") -> Tensor:
    """Sum the values over channels, at the size of the model's input.

    Args:
        explanation: The explanation. If the model takes several images, the first is used;
            `explanation.argument(1)` selects the second.
        view: "smooth", "raw" or "regions". In every view a heatmap has the sum of its values.

    Returns:
        A tensor of shape (N, T, *spatial).

    Raises:
        DeepShapError: If `view` is unknown or the values have no spatial layout.
    """
    check_choice("view", view, VIEWS)
    if view == "regions":
        return torch.stack(
            [
                (values / segments.flatten().bincount())[:, segments]
                for segments, values in get_regions(by_region(explanation))
            ]
        )
    attribution = get_spatial_attribution(explanation)
    return attribution.maps if view == "raw" else attribution.smoothed


def compute_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return Pearson's correlation (N, T) of heatmaps (N, T, ...), or 0 where one is constant."""
    return (_standardise_maps(first) * _standardise_maps(second)).sum(-1).clamp(-1, 1).float()


def _standardise_maps(maps: Tensor) -> Tensor:
    """Return each heatmap as a centred unit vector, or zeros if it is constant up to rounding."""
    flat = maps.flatten(2).double()
    centred = flat - flat.mean(-1, keepdim=True)
    norm = centred.norm(dim=-1, keepdim=True)
    return (centred / norm).where(norm > 1e-5 * flat.norm(dim=-1, keepdim=True), 0)
