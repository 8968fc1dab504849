"""Converting an explanation's fields to the arrays and JSON of a saved file, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepshap.core.explanation import archive
from deepshap.core.explanation.fields import (
    JSON_FIELDS,
    PER_INPUT,
    PER_REGION,
    PER_TARGET,
    check_fields,
)
from deepshap.core.explanation.thumbnail import Thumbnail
from deepshap.core.normalisation import Normalisation
from deepshap.core.outputs import OutputSpec

_ARRAY_FIELDS = PER_TARGET + PER_INPUT + PER_REGION
_THUMBNAIL_FIELDS = ("crop", "name", "frame", "size")


def encode_fields(fields: Mapping[str, Any]) -> bytes:
    """Return the contents of the .npz file that holds an explanation's `fields`."""
    tensors = {name: fields[name] for name in _ARRAY_FIELDS if fields[name] is not None}

    def add_thumbnails(name: str, thumbnails: Sequence[Thumbnail]) -> list[dict[str, Any]]:
        tensors[name] = tuple(thumbnail.pixels for thumbnail in thumbnails)
        return [{key: getattr(item, key) for key in _THUMBNAIL_FIELDS} for item in thumbnails]

    metadata = {
        **{name: fields[name] for name in JSON_FIELDS if fields[name] is not None},
        "output_spec": asdict(fields["output_spec"]),
        "settings": dict(fields["settings"]),
        "labels": dict(fields["labels"]),
        "photos": add_thumbnails("photos", fields["photos"] or ()),
        "other_photos": {
            index: add_thumbnails(f"other_photos.{index}", thumbnails)
            for index, thumbnails in fields["other_photos"].items()
        },
    }
    if normalisation := fields["normalisation"]:
        metadata |= {"normalisation": [*normalisation], "bgr": normalisation.bgr}
    arrays: dict[str, Any] = {}
    for name, value in tensors.items():
        if isinstance(value, tuple):
            arrays |= {f"{name}.{index}": to_numpy(part) for index, part in enumerate(value)}
        else:
            arrays[name] = to_numpy(value)
    return archive.encode_archive(arrays, metadata)


def read_fields(path: archive.FilePath) -> dict[str, Any]:
    """Read and validate the fields of a saved explanation."""
    arrays, metadata = archive.read_archive(path)

    def get_tensors(name: str) -> Any:
        if name in arrays:
            return torch.from_numpy(arrays[name])
        keys = takewhile(arrays.__contains__, (f"{name}.{index}" for index in count()))
        return tuple(torch.from_numpy(arrays[key]) for key in keys) or None

    def get_thumbnails(name: str, descriptions: list[dict[str, Any]]) -> tuple[Thumbnail, ...]:
        return tuple(
            Thumbnail(pixels, **_select_entries(description, _THUMBNAIL_FIELDS))
            for pixels, description in zip(get_tensors(name) or (), descriptions, strict=True)
        )

    with archive.report_corruption(path):
        entries = _select_entries(metadata, JSON_FIELDS)
        fields = {
            **{name: get_tensors(name) for name in _ARRAY_FIELDS},
            **{name: value for name, value in entries.items() if value is not None},
            "output_spec": OutputSpec(**metadata.get("output_spec", {})),
            "settings": dict(metadata["settings"]),
            "labels": {int(index): name for index, name in metadata["labels"].items()},
            "photos": get_thumbnails("photos", metadata["photos"]) or None,
            "other_photos": {
                int(index): get_thumbnails(f"other_photos.{index}", descriptions)
                for index, descriptions in metadata.get("other_photos", {}).items()
            },
        }
        if statistics := metadata.get("normalisation"):
            mean, std = _convert_lists_to_tuples(statistics)
            fields["normalisation"] = Normalisation(mean, std, metadata.get("bgr", False))
        check_fields(fields)
    is_single_logit = fields["class_probabilities"].shape[1] == 1 and fields.get("score") == "logit"
    if is_single_logit and "output_spec" not in metadata:  # nothing says that it is a logit
        fields["output_spec"] = OutputSpec("values", assumed=True)
        fields["class_outputs"] = fields["outputs"][:, :1]
    return fields


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Convert `tensor` to an array. bfloat16, which NumPy lacks, becomes float32 without loss."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _select_entries(entries: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: _convert_lists_to_tuples(entries[key]) for key in keys if key in entries}


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value
