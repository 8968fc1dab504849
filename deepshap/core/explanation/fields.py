"""How an explanation's fields are laid out, for indexing, saving and checking them."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from deepshap.core.axes import check_axes
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation.thumbnail import FULL_IMAGE_BOX, Thumbnail
from deepshap.core.outputs import Returns

PER_TARGET = ("values", "targets", "outputs", "base_values", "probabilities", "against")
PER_INPUT = ("inputs", "segments", "class_probabilities", "class_outputs")
PER_REGION = ("segment_values", "std_errors")
JSON_FIELDS = ("method", "score", "feature_names", "patch_size", "axes")
_OPTIONAL_FIELDS = ("against", "segments", "class_outputs")


def as_tuple(value: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Return an explanation's `values` or `inputs` as a tuple with one tensor per argument."""
    return value if isinstance(value, tuple) else (value,)


def check_fields(fields: Mapping[str, Any]) -> None:
    """Raise a ValueError unless the `fields` that were read from a file are consistent."""
    for name, is_valid in chain(_validate_arrays(fields), _validate_metadata(fields)):
        if not is_valid:
            raise ValueError(f"{name} is missing, or has the wrong shape or type")
    try:
        check_axes(fields.get("axes"), as_tuple(fields["inputs"]))
    except DeepShapError:
        raise ValueError("axes do not fit the inputs") from None


def _validate_arrays(fields: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """Yield each field's name and whether it is valid. A check relies on all earlier ones."""
    for name in PER_TARGET + PER_INPUT:
        yield name, fields[name] is not None or name in _OPTIONAL_FIELDS
    for name in ("targets", "class_probabilities"):
        yield name, fields[name].ndim == 2
    row_count, _ = shape = fields["targets"].shape
    class_count = fields["class_probabilities"].shape[1]
    for name in ("targets", "against"):
        if (indices := fields[name]) is not None:
            yield name, indices.shape == shape and _has_indices_below(indices, class_count)
    for name in ("outputs", "base_values", "probabilities"):
        yield name, _is_table(fields[name], *shape)
    for name in ("class_probabilities", "class_outputs"):
        yield name, fields[name] is None or _is_table(fields[name], row_count, class_count)
    inputs, values = as_tuple(fields["inputs"]), as_tuple(fields["values"])
    yield "inputs", all(_has_leading_shape(part, row_count) for part in inputs)
    yield "values", all(_has_leading_shape(part, *shape) for part in values)
    if "layer" not in fields["settings"]:
        yield "values", [v.shape[2:] for v in values] == [x.shape[1:] for x in inputs]
    for thumbnails in filter(None, [fields["photos"], *fields["other_photos"].values()]):
        yield "photos", len(thumbnails) == row_count and all(map(_is_valid_thumbnail, thumbnails))

    segments, sums, errors = (fields[name] for name in ("segments", *PER_REGION))
    if segments is None and sums is None and errors is None:
        return
    yield "segments", segments is not None and _has_leading_shape(segments, row_count)
    yield "segments", any(_is_label_map_shape(segments.shape[1:], x.shape[1:]) for x in inputs)
    yield "segment_values", isinstance(sums, tuple) and len(sums) == row_count
    yield "std_errors", errors is None or (isinstance(errors, tuple) and len(errors) == row_count)
    for labels, region_values, error in zip(segments, sums, errors or sums, strict=True):
        yield "segments", _has_indices_below(labels, labels.numel())
        yield "segment_values", _is_table(region_values, shape[1], int(labels.max()) + 1)
        yield "std_errors", _is_table(error, *region_values.shape)


def _validate_metadata(fields: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    texts = [fields["method"], fields.get("score", ""), *fields["labels"].values()]
    texts += [*fields.get("feature_names", ()), *fields["settings"].get("layer", ())]
    yield "a name", all(isinstance(text, str) for text in texts)
    yield "output_spec", fields["output_spec"].returns in get_args(Returns)
    patch_size = fields.get("patch_size", 1)
    yield "patch_size", isinstance(patch_size, int) and patch_size > 0
    statistics = np.array([*fields.get("normalisation", ([0], [1]))], float)
    yield "normalisation", statistics.ndim == 2 and statistics.size > 0


def _has_leading_shape(array: Tensor, *sizes: int) -> bool:
    return array.shape[: len(sizes)] == sizes and array.numel() > 0 and not array.is_complex()


def _is_table(array: Tensor, *shape: int) -> bool:
    return array.shape == shape and array.is_floating_point()


def _has_indices_below(array: Tensor, limit: int) -> bool:
    is_integer = array.dtype in (torch.int32, torch.int64) and array.numel() > 0
    return is_integer and 0 <= int(array.min()) <= int(array.max()) < limit


def _is_label_map_shape(labels: torch.Size, sample: torch.Size) -> bool:
    """Return whether `labels` is `sample` without its channel axis, or broadcasts to `sample`."""
    if any(labels == sample[:axis] + sample[axis + 1 :] for axis in range(len(sample))):
        return True
    pairs = zip(labels[::-1], sample[::-1], strict=False)
    return (len(labels) == len(sample) or len(labels) < len(sample) < 3) and all(
        label_size in (1, sample_size) for label_size, sample_size in pairs
    )


def _is_valid_thumbnail(thumbnail: Thumbnail) -> bool:
    boxes = np.array([thumbnail.crop, thumbnail.frame or FULL_IMAGE_BOX], float).reshape(2, 2, 2)
    size = np.array(thumbnail.size or (1, 1))
    return bool(
        thumbnail.pixels.shape[2:] == (3,)
        and thumbnail.pixels.dtype == torch.uint8
        and thumbnail.pixels.numel()
        and isinstance(thumbnail.name, str)
        and np.isfinite(boxes).all()
        and (boxes[:, 0] < boxes[:, 1]).all()
        and size.shape == (2,)
        and (size > 0).all()
    )
