"""Sums of attributions per region."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepshap.core.explanation import Explanation
from deepshap.heatmaps.masks import project_segments
from deepshap.heatmaps.spatial_attribution import get_spatial_attribution
from deepshap.maskers.superpixel import DEFAULT_SEGMENT_COUNT, SuperpixelMasker
from deepshap.runtime.device import use_cpu_by_default


@use_cpu_by_default()
def by_region(explanation: Explanation, segments: object = None) -> Explanation:
    """Sum the values per region, whichever method computed them.

    Args:
        explanation: The explanation.
        segments: A number of superpixels, a grid's shape, a label map or mask of the size of the
            original image or the model's input, or a list with one per input. By default a
            region-based method's own regions are kept, and other methods get superpixels.

    Returns:
        The explanation with `segments` and `segment_values` set.

    Raises:
        DeepShapError: If `segments` does not match the inputs, or they are not images.
    """
    attribution = get_spatial_attribution(explanation)
    argument, size = attribution.explanation, attribution.maps.shape[2:]
    if segments is None and argument.segments is not None and argument.segments.shape[1:] == size:
        return explanation
    segments = project_segments(
        DEFAULT_SEGMENT_COUNT if segments is None else segments,
        argument.photos,
        len(argument),
        size,
    )
    masker = SuperpixelMasker(segments, axes="C" + attribution.axes.replace("C", ""))
    label_maps = torch.stack(
        [
            masker.select_input(index).regions(image)
            for index, image in enumerate(argument.compute_pixels())
        ]
    )
    sums = tuple(
        torch.stack([labels.bincount(heatmap.double()) for heatmap in maps]).float()
        for labels, maps in zip(label_maps.flatten(1), attribution.maps.flatten(2), strict=True)
    )
    return replace(explanation, segments=label_maps, segment_values=sums, std_errors=None)


def get_regions(explanation: Explanation) -> list[tuple[Tensor, Tensor]]:
    """Return each input's label map and its regions' values (T, regions)."""
    assert explanation.segments is not None and explanation.segment_values is not None
    return list(zip(explanation.segments, explanation.segment_values, strict=True))


def region_table(explanation: Explanation, segments: object = None) -> list[dict[str, Any]]:
    """List the regions of every input and target, by decreasing absolute value.

    Args:
        explanation: The explanation.
        segments: As in `by_region`.

    Returns:
        One dict per region, with the keys `input`, `target`, `label`, `region`, `value`,
        `std_error` (None if the method has none), `area` (a fraction of the model's input) and
        `centre` (row and column in the model's input).
    """
    explanation = by_region(explanation, segments)
    rows = []
    for index, (label_map, values) in enumerate(get_regions(explanation)):
        labels = label_map.numpy().ravel()
        sizes = np.bincount(labels)
        coordinates = np.indices(label_map.shape).reshape(label_map.ndim, -1)
        centres = np.stack([np.bincount(labels, axis) / sizes for axis in coordinates], 1)
        errors = explanation.std_errors[index] if explanation.std_errors else None
        for column, target in enumerate(explanation.targets[index].tolist()):
            rows += [
                {
                    "input": index,
                    "target": target,
                    "label": explanation.get_label(target),
                    "region": region,
                    "value": float(values[column, region]),
                    "std_error": None if errors is None else float(errors[column, region]),
                    "area": float(sizes[region] / labels.size),
                    "centre": tuple(round(float(position)) for position in centres[region]),
                }
                for region in values[column].abs().argsort(descending=True, stable=True).tolist()
            ]
    return rows
