"""Figures of explanations, and the arrays that they show.

`deepshap.heatmaps` converts values to heatmaps. `page` selects the panels and captions and
computes their layout, and `render` draws the page with Pillow or Matplotlib. Matplotlib is slow to
import, so only `render.matplotlib` and `charts` import it, and this module imports neither.
"""

from deepshap.heatmaps.aggregation import shares
from deepshap.heatmaps.heatmap import heatmap
from deepshap.heatmaps.regions import by_region, region_table
from deepshap.plot.colormap import HeatmapStyle, apply_colormap
from deepshap.plot.overlay_image import overlay
from deepshap.plot.render.pillow import Sheet, sheet

__all__ = [
    "HeatmapStyle",
    "Sheet",
    "apply_colormap",
    "by_region",
    "heatmap",
    "overlay",
    "region_table",
    "shares",
    "sheet",
]
