"""Rendering with Pillow, which is many times faster than Matplotlib."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw

from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.core.explanation.archive import FilePath, atomic_write
from deepshap.heatmaps.comparison import Comparison
from deepshap.plot.colormap import HeatmapStyle
from deepshap.plot.page.builder import build_page
from deepshap.plot.page.comparison import build_comparison_page
from deepshap.plot.page.layout import lay_out_page
from deepshap.plot.page.model import Page
from deepshap.plot.render.png import encode_png
from deepshap.runtime.device import use_cpu_by_default

if TYPE_CHECKING:
    from matplotlib.colors import Colormap

_TILE_GAP = 4
_LOSSY_QUALITY = 95  # Pillow's default of 75 blurs the captions


class Sheet:
    """A figure as a Pillow image.

    Attributes:
        image: The RGB image.
        limit: The value at the ends of the colour scale. Pass it as `vmax=` to reuse the scale.
        unit: The unit of `limit`.
        page: The panels and captions that `image` shows.
    """

    def __init__(self, page: Page) -> None:
        layout = lay_out_page(page)
        self.limit, self.unit, self.page = page.limit, page.unit, page
        self.image = Image.new("RGB", (layout.width, layout.height), "white")
        for x, y, image in layout.images:
            self.image.paste(image, (x, y))
        canvas = ImageDraw.Draw(self.image)
        for text in layout.texts:
            text.draw_glyphs(canvas)

    def to_png(self) -> bytes:
        """Encode the image as a PNG file."""
        return encode_png(self.image)

    def save(self, path: FilePath) -> None:
        """Write the image atomically.

        Args:
            path: The file, whose suffix selects the format: ".png", ".jpg", ".webp", ".tif", ".pdf"
                or any other that Pillow writes. Without a suffix, the format is PNG.

        Raises:
            DeepShapError: If the suffix names no such format, or the file cannot be written.
        """
        with atomic_write(path) as file:
            suffix = Path(path).suffix.lower() or ".png"
            if suffix == ".png":
                file.write(self.to_png())
            elif (image_format := Image.registered_extensions().get(suffix)) in Image.SAVE:
                self.image.save(file, image_format, quality=_LOSSY_QUALITY)
            else:
                raise DeepShapError(
                    f"cannot write {path}: Pillow has no format {suffix!r}. Use .png, .jpg, .webp, "
                    ".tif or .pdf, or explanation.plot().savefig(path) for .svg."
                )


@use_cpu_by_default()
def sheet(
    explanation: Explanation | Comparison,
    view: str | None = None,
    *,
    bands: Sequence[int] | None = None,
    vmax: float | None = None,
    cmap: "str | Colormap | None" = None,
    alpha: float | None = None,
) -> Sheet:
    """Draw the figure of `explanation.plot(view)` with Pillow, which suits thousands of images.

    Args:
        explanation: An Explanation, or the result of `compare`.
        view: "smooth", "raw" or "regions".
        bands: The three channels to show as red, green and blue, or the one to show as grey.
        vmax: The value at the ends of the colour scale, in the legend's unit.
        cmap: A Matplotlib colormap or its name.
        alpha: The heatmaps' opacity, from 0 to 1.

    Returns:
        A `Sheet`, which has `image` and `save(path)`.

    Raises:
        DeepShapError: If the values have no spatial layout, or an option is invalid.
    """
    style = HeatmapStyle(vmax, cmap, alpha)
    if isinstance(explanation, Comparison):
        return Sheet(build_comparison_page(explanation, view, style))
    return Sheet(build_page(explanation, view, style, bands=bands))


def tile_images(images: Sequence[Image.Image]) -> Image.Image:
    """Arrange `images` row by row in a grid that is about square."""
    column_count = ceil(len(images) ** 0.5)
    row_count = ceil(len(images) / column_count)
    width = max(image.width for image in images) + _TILE_GAP
    height = max(image.height for image in images) + _TILE_GAP
    size = (column_count * width - _TILE_GAP, row_count * height - _TILE_GAP)
    grid = Image.new("RGB", size, "white")
    for index, image in enumerate(images):
        grid.paste(image, (index % column_count * width, index // column_count * height))
    return grid
