"""A heatmap on its image without captions, for a user's own pages and logs."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.core.explanation.thumbnail import Box, Thumbnail
from deepshap.heatmaps.spatial_attribution import get_spatial_attribution
from deepshap.io.image import decode_image
from deepshap.plot.colormap import HeatmapStyle
from deepshap.plot.page.builder import build_page
from deepshap.plot.render.pillow import tile_images
from deepshap.runtime.device import use_cpu_by_default

if TYPE_CHECKING:
    from matplotlib.colors import Colormap

_ASPECT_TOLERANCE = 0.02


@use_cpu_by_default()
def overlay(
    explanation: Explanation,
    image: Any = None,
    *,
    view: str | None = None,
    vmax: float | None = None,
    cmap: "str | Colormap | None" = None,
    alpha: float | None = None,
) -> Image.Image:
    """Draw the first heatmap over its image, without captions or a legend.

    Args:
        explanation: The explanation. Select another heatmap with `explanation[input, target]`.
        image: The original image or a resized copy, as a path, a Pillow image or a uint8 array
            (H, W, C). By default the explanation's thumbnail is used.
        view: "smooth", "raw" or "regions".
        vmax: The value at the ends of the colour scale, in the unit of `sheet`'s legend.
        cmap: A Matplotlib colormap or its name.
        alpha: The heatmap's opacity, from 0 to 1.

    Returns:
        An RGB image of the size of `image`. Frames are tiled, and a volume gives the slice
        through its largest value.

    Raises:
        DeepShapError: If the heatmap's position in `image` is unknown, or an option is invalid.
    """
    style = HeatmapStyle(vmax, cmap, alpha)
    attribution = get_spatial_attribution(explanation[0, 0])
    page = build_page(attribution.explanation, view, style)
    panel = page.heatmap_panels[0]
    if image is not None:
        if "T" in attribution.axes or "D" in attribution.axes:
            raise DeepShapError("frames and volumes are drawn on the model's input. Omit image=.")
        original = decode_image(image).to_rgb()
        crop = _locate_input(original, panel.thumbnail)
        panel = replace(panel, thumbnail=Thumbnail(torch.from_numpy(np.array(original)), crop))
    if "T" in attribution.axes:
        return tile_images([frame.render_image(style, page.limit) for frame in page.heatmap_panels])
    return replace(panel, side=None).render_image(style, page.limit)


def _locate_input(image: Image.Image, thumbnail: Thumbnail) -> Box:
    """Return the model's input as fractions of `image`, the original of `thumbnail`."""
    name, crop = thumbnail.name or "the explained image", thumbnail.crop_in_original
    if crop is None:
        raise DeepShapError(
            f"preprocessing did more than crop, pad and resize {name}, so the heatmap's position "
            "in the original is unknown. Omit image=."
        )
    width, height = thumbnail.size or image.size
    distortion = abs(image.width * height / (image.height * width) - 1)
    if distortion > _ASPECT_TOLERANCE + 1 / min(image.size):  # sides are rounded to a pixel
        raise DeepShapError(
            f"image is {image.width}×{image.height}, but {name} is {width}×{height}. Pass that "
            "image, or a resized copy of it."
        )
    return crop
