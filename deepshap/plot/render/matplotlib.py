"""Rendering with Matplotlib."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.text import Text

from deepshap.core.errors import DeepShapError, check_choice
from deepshap.core.explanation import Explanation
from deepshap.heatmaps.comparison import Comparison
from deepshap.heatmaps.heatmap import VIEWS
from deepshap.heatmaps.regions import by_region
from deepshap.heatmaps.spatial_attribution import find_spatial_attribution
from deepshap.plot.charts.features import plot_bars, plot_waterfall
from deepshap.plot.colormap import DEFAULT_STYLE, HeatmapStyle
from deepshap.plot.page.builder import build_page
from deepshap.plot.page.comparison import build_comparison_page
from deepshap.plot.page.layout import lay_out_page
from deepshap.plot.page.model import Page
from deepshap.plot.render.canvas import NotebookFigure, get_literal_style, get_root_figure
from deepshap.plot.render.text import FONT_FAMILY
from deepshap.runtime.device import use_cpu_by_default

_DPI = 100
_ZOOM = 2  # keeps outlines sharp in print
_CHARTS = {"bar": plot_bars, "waterfall": plot_waterfall}


@use_cpu_by_default()
def draw_explanation(
    explanation: Explanation,
    view: str | None,
    style: HeatmapStyle,
    *,
    ax: Axes | None = None,
    at: Sequence[int] | None = None,
    bands: Sequence[int] | None = None,
) -> Figure:
    """Draw heatmaps or a chart. `Explanation.plot` documents the parameters."""
    check_choice("view", view, (None, *VIEWS, *_CHARTS))
    has_heatmap = find_spatial_attribution(explanation[0, 0]) is not None
    if view in VIEWS or (view is None and has_heatmap):
        return _draw_page(build_page(explanation, view, style, at, bands), ax)
    if style != DEFAULT_STYLE:
        raise DeepShapError(
            f"vmax=, cmap= and alpha= apply to heatmaps, but the view is {view or 'bar'!r}. "
            "Omit them."
        )
    if has_heatmap:  # regions differ between images, so they cannot be averaged
        explanation = by_region(explanation[0])
    return _CHARTS[view or "bar"](explanation, ax)


@use_cpu_by_default()
def draw_comparison(
    comparison: Comparison, view: str | None, style: HeatmapStyle, ax: Axes | None
) -> Figure:
    """Draw both models' heatmaps. `Comparison.plot` documents the parameters."""
    return _draw_page(build_comparison_page(comparison, view, style), ax)


def _draw_page(page: Page, ax: Axes | None) -> Figure:
    """Draw `page` on one Axes, whose data coordinates are the layout's pixels."""
    layout = lay_out_page(page, zoom=_ZOOM, compact=ax is not None)
    if ax is None:
        size = (layout.width / _DPI, layout.height / _DPI)
        # "none" overrides a layout engine from rcParams; the type stubs omit it.
        figure = NotebookFigure(size, dpi=_DPI, layout="none")  # type: ignore[arg-type]
        ax = figure.add_axes((0, 0, 1, 1))
    root = get_root_figure(ax)
    ax.add_patch(Rectangle((0, 0), layout.width, layout.height, color="white", zorder=-1))
    for left, top, image in layout.images:
        extent = (left, left + image.width / _ZOOM, top + image.height / _ZOOM, top)
        ax.imshow(image, extent=extent, origin="upper", interpolation="antialiased")
    for x, y, content, height, colour, bold, align in layout.texts:
        properties = get_literal_style(content, FONT_FAMILY, bold)
        properties |= {"color": colour, "weight": "bold" if bold else "normal", "ha": align}
        ax.add_artist(_ScaledText(x, y, content, height, **properties))
    ax.set(xlim=(0, layout.width), ylim=(layout.height, 0), aspect="equal")
    ax.set_axis_off()
    return root


class _ScaledText(Text):
    """Text whose height is in data units, so that it scales with the images around it."""

    def __init__(self, x: float, y: float, content: str, height: int, **properties: Any) -> None:
        super().__init__(x, y, content, in_layout=False, **properties)
        self._height = height

    def draw(self, renderer: Any) -> None:
        (_, top), (_, bottom) = self.get_transform().transform([(0, 0), (0, self._height)])
        self.set_fontsize(abs(top - bottom) / renderer.points_to_pixels(1))
        super().draw(renderer)
