"""The attributions of one image argument, summed over channels."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from deepshap.core.axes import move_channels_first
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.core.explanation.fields import as_tuple
from deepshap.core.explanation.thumbnail import Box
from deepshap.heatmaps.layer_projection import project_layer_values
from deepshap.heatmaps.smoothing import smooth_heatmaps


@dataclass(frozen=True, eq=False)
class SpatialAttribution:
    """The heatmaps of one model argument that is an image, a volume or a sequence of frames.

    Attributes:
        explanation: The explanation of this argument alone.
        axes: The argument's axes, such as "CHW".
        maps: The values summed over channels, of shape (N, T, *spatial).
    """

    explanation: Explanation
    axes: str
    maps: Tensor

    @property
    def patch_size(self) -> int | None:
        """The side of the patches within which a vision transformer's values cancel, or None."""
        return self.explanation.patch_size if has_pixel_values(self.explanation) else None

    @cached_property
    def smoothed(self) -> Tensor:
        """`maps` after the default smoothing, on the same device."""
        return smooth_heatmaps(self.maps, self.axes, patch_size=self.patch_size)


def find_spatial_attribution(
    explanation: Explanation, device: torch.device | str | None = None
) -> SpatialAttribution | None:
    """Like `get_spatial_attribution`, but return None if the values have no spatial layout."""
    arguments = explanation.image_arguments
    # With several images, it is unknown which of them an inner layer received.
    if not arguments or (explanation.at_layer and len(arguments) > 1):
        return None
    explanation = explanation.argument(arguments[0])
    axes, values = explanation.input_axes, as_tuple(explanation.values)
    if explanation.at_layer:
        size = move_channels_first(as_tuple(explanation.inputs)[0], axes).shape[2:]
        projected = (project_layer_values(layer, size, explanation.patch_size) for layer in values)
        maps = next((layer_maps for layer_maps in projected if layer_maps is not None), None)
    else:
        maps = move_channels_first(values[0], axes).float().sum(2)
    return None if maps is None else SpatialAttribution(explanation, axes, maps.to(device))


def get_spatial_attribution(
    explanation: Explanation, device: torch.device | str | None = None
) -> SpatialAttribution:
    """Return the heatmaps of the model's first image argument.

    Args:
        explanation: An explanation of any number of inputs and targets.
        device: The device to copy the heatmaps to. By default they stay on the CPU.

    Raises:
        DeepShapError: If the values have no spatial layout.
    """
    if (attribution := find_spatial_attribution(explanation, device)) is None:
        raise DeepShapError(
            'these values have no spatial layout, so there is no heatmap. Use the view "bar" or '
            '"waterfall".'
        )
    return attribution


def has_pixel_values(explanation: Explanation) -> bool:
    """Return whether each pixel has its own value, rather than an equal share of its region's."""
    return explanation.segments is None or explanation.method == "stepped"


def to_density(heatmap: Tensor, crop: Box) -> Tensor:
    """Convert one heatmap that covers `crop` from score per cell to score per 1% of the image.

    That is the legend's unit, which does not depend on the resolution.
    """
    left, top, right, bottom = crop
    return heatmap * (heatmap.numel() / ((right - left) * (bottom - top) * 100))
