"""The elements of a page: an image with an optional heatmap, and a small bar chart."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from deepshap.core.explanation.thumbnail import FULL_IMAGE_BOX, Thumbnail, to_relative_box
from deepshap.core.formatting import format_number
from deepshap.heatmaps.alignment import resize_crop
from deepshap.plot.colormap import MUTED_COLOUR, TEXT_COLOUR, HeatmapStyle
from deepshap.plot.render.text import NOTE_SIZE, Text, load_font, truncate_text

PixelBox = tuple[int, int, int, int]

_PANEL_SIDE = 400  # the longer side
_MIN_ASPECT_RATIO = 1 / 3  # a narrower image is stretched
_HATCH_OPACITY = 0.5
_MIN_LABELLED_SIDE = 150  # the regions' labels would cover a smaller image
_BAR_PITCH, _NAME_WIDTH, _NUMBER_WIDTH = 21, 150, 62


@dataclass(frozen=True)
class Heading:
    """The two lines of text above a panel."""

    title: str
    badge: str = ""  # follows the title
    note: str = ""  # the second line
    flag: str = ""  # highlighted before the note


@dataclass(frozen=True, eq=False)
class BarPanel:
    """A bar chart of named values, such as a table's features or an image's bands."""

    heading: Heading
    names: list[str]
    values: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        """The width and height in pixels."""
        return _PANEL_SIDE, _BAR_PITCH * len(self.names)

    def render_image(self, style: HeatmapStyle, zoom: int = 1) -> Image.Image:
        """Draw the bars, without text, at `zoom` times the panel's size."""
        image = Image.new("RGB", (self.size[0] * zoom, self.size[1] * zoom), "white")
        low, high = self.values.min(initial=0), self.values.max(initial=0)
        scale = (_PANEL_SIDE - _NAME_WIDTH - _NUMBER_WIDTH) / (high - low or 1)
        zero, *ends = (zoom * (_NAME_WIDTH + (np.append(0, self.values) - low) * scale)).tolist()
        draw, pitch = ImageDraw.Draw(image), _BAR_PITCH * zoom
        for row, end in enumerate(ends):
            box = (min(zero, end), (row + 0.15) * pitch, max(zero, end), (row + 0.8) * pitch)
            draw.rectangle(box, style.get_sign_colour(end - zero))
        draw.line((zero, 0, zero, image.height), MUTED_COLOUR, zoom)
        return image

    def lay_out_labels(self, left: int, top: int) -> list[Text]:
        """Return each bar's name and value, for a panel at (`left`, `top`)."""
        texts = []
        for row, (name, value) in enumerate(zip(self.names, self.values, strict=True)):
            baseline = top + _BAR_PITCH * row + 14
            name = truncate_text(name, _NAME_WIDTH - 12, NOTE_SIZE)
            number = format_number(value, signed=True)
            texts.append(Text(left, baseline, name, colour=TEXT_COLOUR))
            texts.append(Text(left + _PANEL_SIDE, baseline, number, align="right"))
        return texts


@dataclass(frozen=True, eq=False)
class ImagePanel:
    """An image, optionally with a heatmap over the crop that the model received."""

    heading: Heading
    thumbnail: Thumbnail
    heatmap: Tensor | None = None  # (H, W), covering the thumbnail's crop
    _: KW_ONLY
    is_pixelated: bool = False  # whether the heatmap is drawn without interpolation
    segments: Tensor | None = None  # (H, W) regions to outline
    labels: tuple[tuple[int, str], ...] = ()  # region indices, each with the value to write on it
    side: int | None = _PANEL_SIDE  # the longer side; None keeps the thumbnail's size

    @cached_property
    def size(self) -> tuple[int, int]:
        """The width and height in pixels."""
        height, width = self.thumbnail.pixels.shape[:2]
        if self.side is None:
            return width, height
        ratios = (max(side / max(width, height), _MIN_ASPECT_RATIO) for side in (width, height))
        width, height = (round(self.side * ratio) for ratio in ratios)
        return width, height

    @cached_property
    def has_margin(self) -> bool:
        """Whether preprocessing cropped away a part of the image."""
        return self._locate_crop(self.size) != (0, 0, *self.size)

    @cached_property
    def padding_share(self) -> float:
        """The fraction of the heatmap's absolute sum that lies on padding, outside the image."""
        if self.heatmap is None:
            return 0
        height, width = self.heatmap.shape
        box = np.clip(to_relative_box(FULL_IMAGE_BOX, self.thumbnail.crop), 0, 1)
        left, top, right, bottom = (box * (width, height, width, height)).round().astype(int)
        magnitudes = np.abs(self.heatmap.numpy())
        total = magnitudes.sum()
        return float((total - magnitudes[top:bottom, left:right].sum()) / (total or 1))

    def render_image(self, style: HeatmapStyle, limit: float, zoom: int = 1) -> Image.Image:
        """Draw the panel at `zoom` times its size, on a colour scale of ±`limit`."""
        size = (self.size[0] * zoom, self.size[1] * zoom)
        image = Image.fromarray(self.thumbnail.pixels.numpy())
        image = image if self.heatmap is None else image.convert("L")
        is_tiny = max(image.size) * 4 <= max(self.size)  # its pixels are shown as squares
        image = image.resize(
            size, Image.Resampling.NEAREST if is_tiny else Image.Resampling.BICUBIC
        )
        left, top, right, bottom = crop = self._locate_crop(size)
        if self.heatmap is not None:
            # BOX is like NEAREST, but averages the cells that share a pixel.
            resample = Image.Resampling.BOX if self.is_pixelated else Image.Resampling.BILINEAR
            values = np.full(size[::-1], np.nan, np.float32)
            values[top:bottom, left:right] = self._resize_to_crop(self.heatmap, crop, resample)
            image = style.blend_heatmap(np.asarray(image), values, limit)
        line_width = max(zoom, max(size) // _PANEL_SIDE)
        if self.has_margin:
            image = _hatch_cropped_margin(image, crop, line_width)
        if self.segments is not None:
            segments = self._resize_to_crop(self.segments, crop, Image.Resampling.NEAREST)
            self._outline_regions(image, segments, (left, top), line_width)
        return image

    def _locate_crop(self, size: tuple[int, int]) -> PixelBox:
        """Return the crop's box, at least one pixel large, in a panel of this `size`."""
        start, end = (np.clip(self.thumbnail.crop, 0, 1).reshape(2, 2) * size).round().astype(int)
        start = np.minimum(start, np.subtract(size, 1))
        return (*start.tolist(), *np.maximum(end, start + 1).tolist())

    def _resize_to_crop(
        self, grid: Tensor, crop: PixelBox, resample: Image.Resampling
    ) -> np.ndarray:
        """Resize the part of `grid` that does not lie on padding to the size of `crop`."""
        left, top, right, bottom = crop
        unpadded = to_relative_box(FULL_IMAGE_BOX, self.thumbnail.crop)
        return resize_crop(grid, unpadded, (right - left, bottom - top), resample)

    def _outline_regions(
        self, image: Image.Image, segments: np.ndarray, origin: tuple[int, int], zoom: int
    ) -> None:
        from scipy.ndimage import distance_transform_cdt  # slow to import

        edges = np.zeros(segments.shape, bool)
        edges[zoom:] |= segments[zoom:] != segments[:-zoom]
        edges[:, zoom:] |= segments[:, zoom:] != segments[:, :-zoom]
        draw = ImageDraw.Draw(image)
        draw.bitmap(origin, Image.fromarray(edges * np.uint8(170)), "white")
        for region, value in self.labels if max(image.size) >= _MIN_LABELLED_SIDE else ():
            distances = distance_transform_cdt(np.pad(segments == region, 1))[1:-1, 1:-1]
            if not distances.any():  # the region lies in other slices of the volume
                continue
            # The point furthest from the edge, since a concave region's centroid may lie outside.
            position = np.add(np.unravel_index(distances.argmax(), distances.shape)[::-1], origin)
            inset = np.multiply((22, 14), zoom)
            x, y = position.clip(inset, image.size - inset).tolist()
            stroke: dict[str, Any] = {"stroke_width": 2 * zoom, "stroke_fill": TEXT_COLOUR}
            draw.text((x, y - 2 * zoom), f"#{region}", "white", load_font(9 * zoom), "ms", **stroke)
            draw.text(
                (x, y + 10 * zoom), value, "white", load_font(11 * zoom, True), "ms", **stroke
            )


def _hatch_cropped_margin(image: Image.Image, crop: PixelBox, zoom: int) -> Image.Image:
    """Return `image` with diagonal hatching outside `crop`."""
    stripes = np.where(np.arange(sum(image.size)) % (8 * zoom) < zoom, 175, 255).astype(np.uint8)
    diagonals = np.lib.stride_tricks.sliding_window_view(stripes, image.width)[: image.height]
    hatched = Image.blend(image, Image.fromarray(diagonals.copy()).convert("RGB"), _HATCH_OPACITY)
    hatched.paste(image.crop(crop), crop)
    outline = (crop[0] - zoom, crop[1] - zoom, crop[2] + zoom - 1, crop[3] + zoom - 1)
    ImageDraw.Draw(hatched).rectangle(outline, outline="white", width=zoom)
    return hatched
