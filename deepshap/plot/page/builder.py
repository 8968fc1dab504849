"""The page of an explanation: every argument of the model, on one colour scale."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deepshap.core.errors import DeepShapError, check_choice
from deepshap.core.explanation import Explanation
from deepshap.core.explanation.fields import as_tuple
from deepshap.core.formatting import format_number
from deepshap.heatmaps.aggregation import has_band_values, shares
from deepshap.heatmaps.background import get_thumbnail, select_bands, to_thumbnail
from deepshap.heatmaps.heatmap import VIEWS
from deepshap.heatmaps.regions import by_region
from deepshap.heatmaps.spatial_attribution import get_spatial_attribution, has_pixel_values
from deepshap.plot.charts.ranking import rank_features
from deepshap.plot.colormap import HeatmapStyle
from deepshap.plot.page import captions
from deepshap.plot.page.heatmap_panels import (
    MAX_FRAMES,
    create_heatmap_panel,
    split_frames,
    split_volume,
)
from deepshap.plot.page.model import Page, Row
from deepshap.plot.page.panels import BarPanel, Heading, ImagePanel

_MAX_BANDS = 16  # per bar chart
_MIN_REPORTED_SHARE = 0.005


def build_page(
    explanation: Explanation,
    view: str | None,
    style: HeatmapStyle,
    voxel: Sequence[int] | None = None,
    bands: Sequence[int] | None = None,
) -> Page:
    """Select the panels and captions of `explanation`. `voxel` is `Explanation.plot`'s `at`."""
    shown = explanation[: captions.MAX_INPUTS, : captions.MAX_TARGETS]
    view = view or ("smooth" if has_pixel_values(shown) else "regions")
    check_choice("view", view, VIEWS)
    attribution = get_spatial_attribution(shown[0, 0])
    if voxel is not None and "D" not in attribution.axes:
        raise DeepShapError(
            f"at= is for a volume, but the input's axes are {attribution.axes}. Omit it."
        )
    rows: list[Row] = []
    for index, sample in enumerate(shown):
        image_rows = [
            row
            for argument in sample.image_arguments
            for row in _build_image_rows(sample, argument, index, view, voxel, bands)
        ]
        rows += _append_bar_panels(image_rows, _build_bar_panels(sample))
    warnings = captions.list_warnings(shown) + captions.list_omissions(explanation)
    if "T" in attribution.axes and (frame_count := attribution.maps.shape[2]) > MAX_FRAMES:
        warnings.append(f"Showing the {MAX_FRAMES} strongest of {frame_count} frames.")
    warnings += _list_layer_warnings(shown)
    unit = captions.format_legend_unit(shown, view)
    return Page(rows, style, unit, [captions.format_provenance(shown)], warnings)


def _build_image_rows(
    sample: Explanation,
    argument: int,
    index: int,
    view: str,
    voxel: Sequence[int] | None,
    bands: Sequence[int] | None,
) -> list[Row]:
    """Return the rows of one image `argument` of `sample`, which is input number `index`."""
    image = sample.argument(argument)
    image = by_region(image) if view == "regions" else image
    name, axes = captions.format_input_name(image, index), image.input_axes
    if len(sample.image_arguments) > 1 and not (image.photos and image.photos[0].name):
        name += f", argument {argument}"
    header = Heading(name, note=captions.format_prediction(sample))
    pixels = select_bands(image, bands) if "T" in axes or "D" in axes else None
    thumbnail = get_thumbnail(image, bands) if pixels is None else to_thumbnail(pixels[:, 0])
    panels = [
        create_heatmap_panel(image[0, t], _create_heading(sample[0, t], argument), thumbnail, view)
        for t in range(sample.targets.shape[1])
    ]
    if pixels is None:
        return [Row(ImagePanel(header, thumbnail), panels)]
    if "D" in axes:
        volumes = [split_volume(panel, pixels, axes, voxel) for panel in panels]
        return [Row(ImagePanel(header, slices[0].thumbnail), slices) for slices in volumes]
    rows = []
    for panel, sums in zip(panels, shares(image, "frame")[0], strict=True):
        note = " · ".join(filter(None, [panel.heading.note, name, header.note]))
        rows.append(Row(replace(panel.heading, note=note), split_frames(panel, pixels, sums)))
    return rows


def _create_heading(explanation: Explanation, argument: int) -> Heading:
    """Return a heatmap's heading, with the share of `argument` if the model has several."""
    heading = captions.create_heading(explanation)
    if explanation.at_layer or len(as_tuple(explanation.inputs)) == 1:
        return heading
    sums = shares(explanation, "argument")[0, 0]
    value = float(sums[argument])
    share = captions.format_share(value, float(sums.abs().sum()))
    note = f"{format_number(value, signed=True)} ({share}) here · {heading.note}"
    return replace(heading, note=note)


def _build_bar_panels(sample: Explanation) -> list[BarPanel]:
    """Return bar charts of what heatmaps cannot show: non-image arguments, and single bands."""
    targets = [sample[0, t] for t in range(sample.targets.shape[1])]
    panels: list[BarPanel] = []
    if not sample.at_layer and len(sample.image_arguments) < len(as_tuple(sample.inputs)):
        panels += map(_build_feature_panel, targets)
    image = sample.argument(sample.image_arguments[0])
    axes = image.input_axes
    channel_count = as_tuple(image.inputs)[0].shape[1 + axes.index("C")] if "C" in axes else 1
    if channel_count not in (1, 3) and has_band_values(sample):
        panels += map(_build_band_panel, targets)
    return panels


def _build_feature_panel(explanation: Explanation) -> BarPanel:
    """Return a bar for each image's total and for the features of the other arguments."""
    images = explanation.image_arguments
    inputs, values = (
        tuple(tensor for index, tensor in enumerate(as_tuple(field)) if index not in images)
        for field in (explanation.inputs, explanation.values)
    )
    ungrouped = replace(explanation, segments=None, segment_values=None, std_errors=None)
    ranking = rank_features(replace(ungrouped, inputs=inputs, values=values, axes=None))
    names = [f"image {index}" if len(images) > 1 else "the image" for index in images]
    totals = shares(explanation, "argument")[0, 0, images].numpy()
    note = f"effect on the {captions.format_score_name(explanation)}"
    heading = Heading(captions.format_target(explanation), "by input", note)
    return BarPanel(heading, names + ranking.names, np.append(totals, ranking.values))


def _build_band_panel(explanation: Explanation) -> BarPanel:
    sums = shares(explanation, "band")[0, 0].numpy()
    bands = np.sort(np.argsort(-np.abs(sums), kind="stable")[:_MAX_BANDS])
    total = np.abs(sums).sum()
    names = [f"band {band} ({captions.format_share(sums[band], total)})" for band in bands]
    note = f"effect on the {captions.format_score_name(explanation)}"
    if len(sums) > len(bands):
        note += f" · the {len(bands)} strongest of {len(sums)}"
    heading = Heading(captions.format_target(explanation), "by band", note)
    return BarPanel(heading, names, sums[bands])


def _append_bar_panels(rows: list[Row], bar_panels: list[BarPanel]) -> list[Row]:
    """Put a single bar chart beside a single heatmap, and other bar charts in a new row."""
    header, panels = rows[0]
    if len(rows) == len(bar_panels) == len(panels) == 1 and isinstance(header, ImagePanel):
        return [Row(header, [*panels, *bar_panels])]
    return [*rows, Row(None, bar_panels)] if bar_panels else rows


def _list_layer_warnings(explanation: Explanation) -> list[str]:
    """Return a warning about a layer's values that have no position, such as a class token's."""
    if not explanation.at_layer:
        return []
    drawn = get_spatial_attribution(explanation).maps.flatten(2).double()
    omitted = (explanation.totals - drawn.sum(2)).abs()
    share = float((omitted / (omitted + drawn.abs().sum(2))).nan_to_num().max())
    location = "other layers" if len(as_tuple(explanation.values)) > 1 else "the class token"
    prefix = "Up to " if omitted.numel() > 1 else ""
    warning = f"{prefix}{share:.0%} of the evidence lies in {location}, not drawn."
    if share > 0.5:
        warning += " An earlier layer shows more."
    return [warning] if share > _MIN_REPORTED_SHARE else []
