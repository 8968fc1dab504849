"""The colour scale, the colormap and the opacity of a heatmap."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil, inf
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image, ImageColor
from torch import Tensor

from deepshap.core.errors import DeepShapError, format_option

if TYPE_CHECKING:
    from matplotlib.colors import Colormap

RED, BLUE = "#e0301e", "#1769d1"
TEXT_COLOUR, MUTED_COLOUR = "#1c1f24", "#646b75"

LEVEL_COUNT = 255  # odd, so that zero has its own level; level 255 is transparent
# Both halves darken towards their ends, so that magnitude is legible without colour vision.
_DEFAULT_COLOURS = ("#1247c4", "#2b8cf0", "#7cc8ff", "#ffb066", "#fb5a2d", "#cf0a2c")
_DEFAULT_STOPS = (-1, -0.55, -1e-9, 1e-9, 0.55, 1)
_DEFAULT_ALPHA, _MATPLOTLIB_ALPHA = 0.92, 0.6
_CLIPPED_FRACTION = 0.005  # of the strongest heatmap's values, which may exceed the scale
LEGEND_GREY = 235


@dataclass(frozen=True)
class HeatmapStyle:
    """How values are converted to colours.

    Attributes:
        vmax: The colours span −vmax to +vmax, in the legend's unit. With None, each figure's scale
            is computed from its values.
        cmap: A Matplotlib colormap or its name. The default is blue and red, transparent at zero.
        alpha: A factor from 0 to 1 on the colormap's own opacity. It defaults to 0.92 for the
            default colormap, and to 0.6 for a Matplotlib one.

    Raises:
        DeepShapError: If a value is out of range or `cmap` is unknown.
    """

    vmax: float | None = None
    cmap: "str | Colormap | None" = None
    alpha: float | None = None

    def __post_init__(self) -> None:
        for name in ("vmax", "alpha"):  # such as the result of Tensor.max()
            if getattr(value := getattr(self, name), "shape", None) == ():
                object.__setattr__(self, name, value.item())
        if self.vmax is not None and not (isinstance(self.vmax, Real) and 0 < self.vmax < inf):
            raise DeepShapError(f"{format_option('vmax', self.vmax)} is not a positive number.")
        if self.alpha is not None and not (isinstance(self.alpha, Real) and 0 <= self.alpha <= 1):
            raise DeepShapError(
                f"{format_option('alpha', self.alpha)} is not a number from 0 to 1."
            )
        if self.cmap is not None:
            _load_colormap(self.cmap)

    def get_sign_colour(self, value: float) -> str:
        """Return the colour of text or a bar for `value`, which must not contradict `cmap`."""
        if self.cmap is not None:
            return MUTED_COLOUR
        return RED if value > 0 else BLUE

    @cached_property
    def _rgba(self) -> np.ndarray:
        values = np.linspace(-1, 1, LEVEL_COUNT)
        if self.cmap is None:
            stops = np.array([ImageColor.getrgb(colour) for colour in _DEFAULT_COLOURS]) / 255
            channels = [np.interp(values, _DEFAULT_STOPS, channel) for channel in stops.T]
            rgba = np.stack([*channels, np.sin(np.abs(values) * np.pi / 2) ** 1.15], 1)
        else:
            rgba = _load_colormap(self.cmap)((values + 1) / 2)
        default_alpha = _DEFAULT_ALPHA if self.cmap is None else _MATPLOTLIB_ALPHA
        return rgba * (1, 1, 1, default_alpha if self.alpha is None else self.alpha)

    def blend_heatmap(self, grey: np.ndarray, values: np.ndarray, limit: float) -> Image.Image:
        """Draw `values` over the uint8 image `grey` on a scale of ±`limit`. NaN is transparent."""
        levels = ((values / (limit or 1)).clip(-1, 1) + 1) * (LEVEL_COUNT // 2) + 0.5
        indices = np.fmin(levels, LEVEL_COUNT).astype(np.uint16) << 8 | grey
        packed = _create_blend_table(self._rgba.tobytes(), self.cmap is None).take(indices)
        return Image.frombytes("RGB", packed.shape[::-1], packed.tobytes(), "raw", "RGBX")


DEFAULT_STYLE = HeatmapStyle()


def compute_colour_limit(maps: list[Tensor]) -> float:
    """Return the default `vmax` of `maps`, which is 0 only if all of their values are."""
    magnitudes = [np.abs(heatmap.float().numpy(force=True)).ravel() for heatmap in maps]
    ranks = [ceil((1 - _CLIPPED_FRACTION) * (len(array) - 1)) for array in magnitudes]
    limit = max(np.partition(array, k)[k] for array, k in zip(magnitudes, ranks, strict=True))
    return float(limit or max(array.max() for array in magnitudes))


def apply_colormap(
    values: Tensor | np.ndarray, limit: float | None = None, style: HeatmapStyle = DEFAULT_STYLE
) -> Image.Image:
    """Draw a heatmap over plain grey.

    Args:
        values: The heatmap, of shape (H, W).
        limit: The value at the ends of the scale; by default `style.vmax`, or the heatmap's own.
        style: The colormap and the opacity.
    """
    values = torch.as_tensor(values, device="cpu").detach().float()
    limit = limit or style.vmax or compute_colour_limit([values])
    return style.blend_heatmap(np.full(values.shape, LEGEND_GREY, np.uint8), values.numpy(), limit)


def _load_colormap(cmap: "str | Colormap") -> "Colormap":
    import matplotlib  # slow to import

    try:
        return matplotlib.colormaps.get_cmap(cmap)
    except (KeyError, TypeError, ValueError):
        raise DeepShapError(
            f"{format_option('cmap', cmap)} is not a Matplotlib colormap. Use a name such as "
            "coolwarm or viridis."
        ) from None


@lru_cache(maxsize=8)
def _create_blend_table(rgba_bytes: bytes, is_shaded: bool) -> np.ndarray:
    """Return the packed RGB of every level over every grey, so that blending is one lookup."""
    rgba = np.pad(np.frombuffer(rgba_bytes).reshape(-1, 4), ((0, 1), (0, 0)))[:, None]
    colour, opacity = rgba[..., :3], rgba[..., 3:]
    grey = np.linspace(0, 1, 256)[:, None]
    background = 0.30 + 0.68 * grey  # lightened, so that the colours stand out
    if is_shaded:  # keeps the image's detail visible under nearly opaque colours
        colour = np.clip(colour * (0.55 + 0.55 * grey) + 0.12 * grey**2 * (1 - colour), 0, 1)
    blended = 255 * (background + opacity * (colour - background))
    return (blended.round().astype("<u4") @ np.array([1, 1 << 8, 1 << 16], "<u4")).ravel()
