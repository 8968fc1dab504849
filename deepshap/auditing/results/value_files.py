"""The files that `deepshap explain` and save_values=True write for each image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepshap import plot
from deepshap.auditing.report.csv_export import to_csv
from deepshap.auditing.results.digests import compute_digest
from deepshap.auditing.results.records import ImageRecord
from deepshap.core.explanation import Explanation, load
from deepshap.heatmaps.comparison import Comparison
from deepshap.plot.colormap import LEGEND_GREY, LEVEL_COUNT

FIGURE_SUFFIX, REGIONS_SUFFIX = ".png", ".regions.csv"
VALUE_SUFFIXES = {1: (".npz",), 2: (".a.npz", ".b.npz")}  # by the number of models
ALL_SUFFIXES = (*VALUE_SUFFIXES[1], *VALUE_SUFFIXES[2], REGIONS_SUFFIX, FIGURE_SUFFIX)
_REGION_COLUMNS = ("model", "target", "label", "region", "value", "std_error", "area", "x", "y")


def encode_values(name: str, explanations: Sequence[Explanation]) -> dict[str, bytes]:
    """Return the content of an image's .npz files and its table of regions, by file name."""
    suffixes = VALUE_SUFFIXES[len(explanations)]
    files = {name + suffix: e.to_bytes() for suffix, e in zip(suffixes, explanations, strict=True)}
    if rows := [row for explanation in explanations for row in create_region_rows(explanation)]:
        files[name + REGIONS_SUFFIX] = to_csv(_REGION_COLUMNS, rows)
    return files


def load_values(out: Path, record: ImageRecord) -> list[Explanation]:
    """Load each model's saved explanation of the image of `record`."""
    return [load(out / (record.name + s)) for s in VALUE_SUFFIXES[len(record.attributions)]]


def draw_figure(
    explanations: Sequence[Explanation], view: str, style: plot.HeatmapStyle
) -> plot.Sheet:
    """Draw one model's explanation of an image, or the comparison of two."""
    subject = Comparison(*explanations) if len(explanations) > 1 else explanations[0]
    return plot.sheet(subject, view, vmax=style.vmax, cmap=style.cmap, alpha=style.alpha)


def compute_style_digest(style: plot.HeatmapStyle) -> str:
    """Return a digest that changes whenever `style` would draw other colours."""
    levels = np.linspace(-1, 1, LEVEL_COUNT)[None]
    legend = style.blend_heatmap(np.full(levels.shape, LEGEND_GREY, np.uint8), levels, 1)
    return compute_digest(style.vmax, legend.tobytes())


def has_value_files(out: Path, record: ImageRecord) -> bool:
    """Return whether every file of `record` exists and has the size that it was written with."""
    try:
        return all((out / name).stat().st_size == size for name, size in record.files.items())
    except OSError:
        return False


def create_region_rows(explanation: Explanation) -> list[dict[str, Any]]:
    """Return the table of regions, if any. x and y are a region's centre in the model's input."""
    if explanation.segments is None:
        return []
    model = explanation.settings["model"]
    return [
        {**row, "model": model, "y": row["centre"][-2], "x": row["centre"][-1]}
        for row in plot.region_table(explanation)
    ]
