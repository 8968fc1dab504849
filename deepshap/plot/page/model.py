"""The content of a figure: its panels, its colour scale and its captions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from deepshap.plot.colormap import HeatmapStyle, compute_colour_limit
from deepshap.plot.page.panels import BarPanel, Heading, ImagePanel


class Row(NamedTuple):
    """Panels that belong together, after the plain image or below a heading for frames."""

    header: ImagePanel | Heading | None
    panels: Sequence[ImagePanel | BarPanel]


@dataclass(frozen=True, eq=False)
class Page:
    """Rows of panels on one colour scale, whose legend is in `unit`."""

    rows: list[Row]
    style: HeatmapStyle
    unit: str
    captions: list[str]
    warnings: list[str]  # shown even in a compact layout, unlike `captions`

    @cached_property
    def heatmap_panels(self) -> list[ImagePanel]:
        """The panels that show a heatmap, in reading order."""
        return [panel for row in self.rows for panel in row.panels if isinstance(panel, ImagePanel)]

    @cached_property
    def limit(self) -> float:
        """The value at the ends of the colour scale."""
        maps = [panel.heatmap for panel in self.heatmap_panels if panel.heatmap is not None]
        return self.style.vmax or compute_colour_limit(maps)
