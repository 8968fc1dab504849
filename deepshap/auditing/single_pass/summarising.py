"""Everything that later stages need from a batch, computed while its tensors are in memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepshap.auditing.config import ExplanationOptions
from deepshap.auditing.data.annotations import select_mask
from deepshap.auditing.model_context import ModelContext
from deepshap.auditing.results.heatmap_summaries import (
    compress_heatmaps,
    downsample_maps,
    format_targets,
    summarise_attributions,
)
from deepshap.auditing.results.predictions import get_model_outputs
from deepshap.auditing.results.records import HEATMAP_SIZE, ImageRecord
from deepshap.auditing.shortcuts import describe_batch
from deepshap.auditing.single_pass.loading import ImageBatch, InputDetails
from deepshap.core.explanation import Explanation
from deepshap.core.explanation.thumbnail import FULL_IMAGE_BOX, to_relative_box
from deepshap.heatmaps.comparison import Comparison
from deepshap.heatmaps.heatmap import compute_correlation
from deepshap.heatmaps.spatial_attribution import SpatialAttribution, get_spatial_attribution
from deepshap.metrics import faithfulness
from deepshap.metrics.localisation import measure_localisation
from deepshap.plot.page.captions import format_legend_unit


def summarise_batch(
    batch: ImageBatch,
    records: Sequence[ImageRecord],
    explanations: Sequence[Explanation],
    contexts: Sequence[ModelContext],
    options: ExplanationOptions,
) -> list[ImageRecord]:
    """Return `records`, which hold predictions, completed from each model's explanation."""
    summaries_per_model, limits_per_model, maps_per_model = [], [], []
    for model, (explanation, context) in enumerate(zip(explanations, contexts, strict=True)):
        attribution = get_spatial_attribution(explanation, context.device)
        crops = [image.inputs[model].crop for image in batch.images]
        summaries, limits = summarise_attributions(attribution, options.view, crops)
        descriptors = _describe_for_search(batch, model, attribution, context)
        areas = (
            faithfulness(context.classifier, explanation).area.tolist()
            if options.evaluate
            else None
        )
        coverages = [
            select_mask(
                image.inputs[model].coverages,
                [target, *(record.predictions[model].true_classes or ())],
            )
            for image, record, target in zip(
                batch.images, records, explanation.targets[:, 0].tolist(), strict=True
            )
        ]
        mask_fields = _measure_masks(attribution, coverages)
        summaries_per_model.append(
            [
                replace(
                    summary,
                    descriptor=descriptors[row],
                    faithfulness=areas[row] if areas else [],
                    **mask_fields[row],
                )
                for row, summary in enumerate(summaries)
            ]
        )
        limits_per_model.append(limits)
        maps_per_model.append(attribution.smoothed)
    targets, unit = format_targets(explanations[0]), format_legend_unit(explanations[0])
    records = [
        replace(
            record,
            attributions=[summaries[row] for summaries in summaries_per_model],
            thumbnails=[details.thumbnail_path for details in image.inputs],
            targets=targets[row],
            limit=max(limits[row] for limits in limits_per_model),
            unit=unit,
        )
        for row, (record, image) in enumerate(zip(records, batch.images, strict=True))
    ]
    if len(explanations) > 1:
        return _add_differences(batch, records, Comparison(*explanations), maps_per_model)
    return records


def _measure_masks(
    attribution: SpatialAttribution, coverages: Sequence[np.ndarray | None]
) -> list[dict[str, Any]]:
    """Return the mask fields of each image's `AttributionSummary`."""
    if all(coverage is None for coverage in coverages):
        return [{} for _ in coverages]
    empty = np.zeros(attribution.maps.shape[2:], np.uint8)
    stacked = np.stack([empty if coverage is None else coverage for coverage in coverages])
    result = measure_localisation(attribution, torch.from_numpy(stacked) / 255)
    measures = zip(
        result.inside[:, 0].tolist(),
        result.area.tolist(),
        result.pointing[:, 0].tolist(),
        strict=True,
    )
    return [
        {"inside": inside, "area": area, "pointing": pointing} if area else {}
        for inside, area, pointing in measures
    ]


def _describe_for_search(
    batch: ImageBatch, model: int, attribution: SpatialAttribution, context: ModelContext
) -> list[bytes]:
    explanation = attribution.explanation
    inputs = [image.inputs[model] for image in batch.images]
    source_tiles = None
    if context.has_source_images:
        blank = np.zeros((3, 64, 64), np.uint8)
        tiles = [
            blank if details.source_tile is None else details.source_tile for details in inputs
        ]
        source_tiles = torch.from_numpy(np.stack(tiles))
    coverages = (details.coverages.get(None) for details in inputs)
    return describe_batch(
        batch.tensors[model].to(context.device),
        downsample_maps(attribution.smoothed[:, :1], HEATMAP_SIZE)[:, 0],
        get_model_outputs(explanation),
        explanation.output_spec,
        context.normalisation,
        input_axes=context.reader.axes,
        targets=explanation.targets[:, 0],
        source_tiles=source_tiles,
        object_masks=[
            torch.from_numpy(coverage > 127) if coverage is not None and coverage.any() else None
            for coverage in coverages
        ],
        crop_boxes=[details.crop for details in inputs],
    )


def _add_differences(
    batch: ImageBatch,
    records: Sequence[ImageRecord],
    comparison: Comparison,
    maps: Sequence[Tensor],
) -> list[ImageRecord]:
    """Add the comparison of two models, whose smoothed heatmaps are `maps`, to `records`."""
    if all(_is_same_view(*image.inputs) for image in batch.images):
        # Aligning the heatmaps would resample each one on the CPU.
        first, second = (model_maps.cpu() for model_maps in maps)
        difference, agreement = first - second, compute_correlation(first[:, :1], second[:, :1])
        crops = overlaps = [image.inputs[0].crop or FULL_IMAGE_BOX for image in batch.images]
    else:
        difference, agreement = comparison.difference, comparison.agreement
        thumbnails = [comparison.get_thumbnails(row) for row in range(len(records))]
        crops = [thumbnail.crop for thumbnail, _, _ in thumbnails]
        overlaps = [overlap.crop for _, _, overlap in thumbnails]
    differences, limits = compress_heatmaps(difference, overlaps)
    agreements = agreement[:, 0].tolist()
    return [
        replace(
            record,
            limit=max(record.limit, limits[row]),
            agreement=agreements[row],
            differences=differences[row],
            difference_box=to_relative_box(overlaps[row], crops[row]),
        )
        for row, record in enumerate(records)
    ]


def _is_same_view(first: InputDetails, second: InputDetails) -> bool:
    """Return whether two models' inputs show the same part of an image on the same grid."""
    is_same_crop = first.crop is not None and first.crop == second.crop
    is_same_shape = first.spatial_shape == second.spatial_shape
    return first.digest == second.digest or (is_same_crop and is_same_shape)
