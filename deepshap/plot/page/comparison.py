"""The page of a comparison: both models' heatmaps and their difference, on one colour scale."""

from dataclasses import replace

import torch

from deepshap.core.explanation import Explanation
from deepshap.core.explanation.fields import as_tuple
from deepshap.core.explanation.thumbnail import FULL_IMAGE_BOX
from deepshap.core.formatting import format_number
from deepshap.heatmaps.alignment import crop_to_overlap
from deepshap.heatmaps.comparison import Comparison
from deepshap.heatmaps.heatmap import heatmap
from deepshap.heatmaps.regions import by_region, get_regions
from deepshap.heatmaps.spatial_attribution import to_density
from deepshap.plot.colormap import HeatmapStyle
from deepshap.plot.page import captions
from deepshap.plot.page.model import Page, Row
from deepshap.plot.page.panels import Heading, ImagePanel


def build_comparison_page(comparison: Comparison, view: str | None, style: HeatmapStyle) -> Page:
    """Select the panels and captions of `comparison`, with one row per input and target."""
    shown = comparison[: captions.MAX_INPUTS, : captions.MAX_TARGETS]
    rows = [
        row
        for index, sample in enumerate(shown)
        for row in _build_rows(sample, index, view or "smooth")
    ]
    provenance, warnings = [], []
    for letter, explanation in {"A": shown.first, "B": shown.second}.items():
        provenance.append(f"{letter}: {captions.format_provenance(explanation)}")
        warnings += [f"{letter}: {warning}" for warning in captions.list_warnings(explanation)]
    warnings += captions.list_omissions(comparison.first)
    if len(as_tuple(shown.first.inputs)) > 1:
        warnings.append("Showing the models' first image only.")
    unit = captions.format_legend_unit(shown.first)
    if shown.first.score != shown.second.score:
        unit = unit.removeprefix("centred ")
    return Page(rows, style, unit, provenance, warnings)


def _build_rows(sample: Comparison, index: int, view: str) -> list[Row]:
    """Return a row per target of input `index`: the image, both heatmaps and their difference."""
    agreement, thumbnails = sample.agreement[0], sample.get_thumbnails(0)
    models = [sample.first, sample.second]
    models = list(map(by_region, models)) if view == "regions" else models
    batches = sample.smoothed_maps if view == "smooth" else [heatmap(m, view) for m in models]
    maps = [batch[0] for batch in batches]
    difference = torch.sub(*crop_to_overlap(maps, thumbnails))
    names, rows = _format_model_names(*models), []
    for t in range(len(difference)):
        pair = [model[0, t] for model in models]
        has_same_target = _has_same_target(*pair)
        panels = [
            ImagePanel(
                _create_heading(explanation, letter, name, has_same_target),
                thumbnail,
                to_density(model_maps[t], thumbnail.crop),
                is_pixelated=view != "smooth",
                segments=get_regions(explanation)[0][0] if view == "regions" else None,
            )
            for letter, explanation, name, thumbnail, model_maps in zip(
                "AB", pair, names, thumbnails, maps, strict=False
            )
        ]
        heading = Heading(
            "A − B",
            f"agreement {format_number(float(agreement[t]), digits=2)}",
            "positive where A is higher than B",
            "" if has_same_target else "different classes",
        )
        density = to_density(difference[t], thumbnails[2].crop)
        panels.append(ImagePanel(heading, thumbnails[2], density, is_pixelated=view != "smooth"))
        title = captions.format_target(pair[0]) if has_same_target else "each model's own class"
        header = Heading(title, note=captions.format_input_name(sample.first, index))
        rows.append(Row(ImagePanel(header, replace(thumbnails[0], crop=FULL_IMAGE_BOX)), panels))
    return rows


def _create_heading(
    explanation: Explanation, letter: str, model_name: str, has_same_target: bool
) -> Heading:
    heading = captions.create_heading(explanation)
    if has_same_target:
        prediction = captions.format_prediction(explanation)
        return replace(heading, title=f"{letter}: {model_name}", note=prediction)
    return replace(heading, title=f"{letter}: {heading.title}", note=model_name)


def _has_same_target(first: Explanation, second: Explanation) -> bool:
    """Compare by class name where both have labels, since models may order classes differently."""
    if first.labels and second.labels:
        return captions.format_target(first).casefold() == captions.format_target(second).casefold()
    contrasts = [None if model.against is None else int(model.against) for model in (first, second)]
    return int(first.targets) == int(second.targets) and contrasts[0] == contrasts[1]


def _format_model_names(*explanations: Explanation) -> list[str]:
    """Return both models' names, or only the file names of two checkpoints of one architecture."""
    names = [explanation.settings.get("model", "model") for explanation in explanations]
    architectures, _, files = zip(*(name.rpartition(" (") for name in names), strict=True)
    if architectures[0] and architectures[0] == architectures[1]:
        return [file.removesuffix(")") for file in files]
    return names
