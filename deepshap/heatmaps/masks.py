"""Projection of masks, boxes and label maps from an original image onto the model's input."""

import os
from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepshap.core.errors import DeepShapError, format_exception
from deepshap.core.explanation.thumbnail import FULL_IMAGE_BOX, Box, Thumbnail, to_relative_box
from deepshap.heatmaps.mask_decoding import decode_mask, decode_mask_array

Thumbnails = Sequence[Thumbnail | None] | None


def compute_coverage(
    masks: Any, boxes: Any, thumbnails: Thumbnails, input_count: int, size: Sequence[int]
) -> Tensor:
    """Compute the fraction of each input pixel that `masks` or `boxes` cover.

    Args:
        masks: A file, a Pillow image or an array, of the size of the upright original image or of
            the model's input; or a list with one per input.
        boxes: (left, top, right, bottom) in the original image's pixels, or in the input's if
            there is no thumbnail; or a list with one box, or one list of boxes, per input.
        thumbnails: Each input's thumbnail, which locates the input in the original image.
        input_count: The number of inputs.
        size: The spatial shape of the model's input.

    Returns:
        A float tensor of shape (input_count, *size), from 0 to 1.

    Raises:
        DeepShapError: Unless exactly one of `masks` and `boxes` is given and matches the inputs.
    """
    if (masks is None) == (boxes is None):
        raise DeepShapError("the region must be given once. Pass either masks= or boxes=.")
    size, thumbnails = tuple(size), thumbnails or [None] * input_count
    if boxes is not None:
        pairs = zip(_split_boxes(boxes, input_count), thumbnails, strict=True)
        coverage = [np.broadcast_to(_rasterise_boxes(*pair, size[-2:]), size) for pair in pairs]
    else:
        is_list = isinstance(masks, list | tuple)
        masks = list(map(_load_mask, masks)) if is_list else _load_mask(masks)
        pairs = zip(_split_arrays(masks, "masks", input_count, len(size)), thumbnails, strict=True)
        coverage = [_resample_mask(*pair, size) for pair in pairs]
    return torch.from_numpy(np.stack(coverage).astype(np.float32))


def has_label_map(segments: Any) -> bool:
    """Return whether `segments` holds label maps, rather than a count or a grid."""
    items = segments if isinstance(segments, list | tuple) else [segments]
    return any(isinstance(item, Image.Image) or getattr(item, "ndim", 0) > 1 for item in items)


def project_segments(
    segments: Any, thumbnails: Thumbnails, input_count: int, size: Sequence[int]
) -> Any:
    """Resample label maps to a tensor (input_count, *size). Return a count or a grid unchanged."""
    if not has_label_map(segments):
        return segments
    label_maps = _split_arrays(segments, "segments", input_count, len(size))
    pairs = zip(label_maps, thumbnails or [None] * input_count, strict=True)
    return torch.from_numpy(np.stack([_resample_labels(*pair, tuple(size)) for pair in pairs]))


def _load_mask(mask: Any) -> Any:
    """Decode a mask file or image to a boolean array. Return anything else unchanged."""
    if isinstance(mask, Image.Image):
        return decode_mask(mask, "a mask")
    if not isinstance(mask, str | os.PathLike):
        return mask
    try:
        with Image.open(mask) as image:
            return decode_mask(image, mask)
    except (OSError, Image.DecompressionBombError) as error:
        raise DeepShapError(
            f"cannot read the mask {mask} ({format_exception(error)}). Pass an image file or an "
            "array."
        ) from None


def _split_arrays(argument: Any, name: str, input_count: int, ndim: int) -> list[np.ndarray]:
    """Return one array of `ndim` axes per input, from one array, a batch or a list."""
    is_list = isinstance(argument, list | tuple)
    arrays = [_to_array(item, name) for item in (argument if is_list else [argument])]
    if not is_list and arrays[0].ndim > ndim:
        arrays = list(arrays[0])
    if len(arrays) not in (1, input_count):
        raise DeepShapError(
            f"there are {len(arrays)} {name} for {input_count} inputs. Pass one for all inputs, or "
            "one per input, without a channel axis."
        )
    # torchvision gives a mask a channel axis.
    arrays = [array[0] if array.shape[:-ndim] == (1,) else array for array in arrays]
    return arrays * (input_count // len(arrays))


def _to_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, Image.Image) and len(value.getbands()) > 1:  # each colour is a label
        black = Image.new("RGBA", value.size, "black")
        opaque = Image.alpha_composite(black, value.convert("RGBA"))
        return np.asarray(opaque)[..., :3] @ np.array([1 << 16, 1 << 8, 1])
    if isinstance(value, Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise DeepShapError(
            f"{name} holds {' '.join(repr(value).split()):.60}. Pass an array of finite numbers, "
            "or a Pillow image."
        )
    return array


def _find_crop(array: np.ndarray, thumbnail: Thumbnail | None, size: tuple[int, ...]) -> Box | None:
    """Return the part of `array` that the model received, or None if it has the input's `size`."""
    original_shape = thumbnail.size[::-1] if thumbnail and thumbnail.size and len(size) == 2 else ()
    is_original = len(original_shape) > 0 and array.shape == original_shape
    if thumbnail and is_original and (thumbnail.frame or array.shape != size):
        return _get_input_box(thumbnail)
    if array.shape == size:
        return None
    expected = f"the model's input has {size}"
    if thumbnail and original_shape and thumbnail.frame:
        expected = f"{thumbnail.name or 'the image'} has {original_shape} and {expected}"
    raise DeepShapError(
        f"a mask or label map has shape {array.shape}, but {expected}. Give it the same height and "
        "width."
    )


def _get_input_box(thumbnail: Thumbnail) -> Box:
    """Return the model's input as fractions of the original image."""
    if (crop := thumbnail.crop_in_original) is None or thumbnail.size is None:
        raise DeepShapError(
            f"the position of the model's input in {thumbnail.name or 'the image'} is unknown, as "
            "when preprocessing does more than crop, pad and resize. Pass a mask of the input's "
            "size."
        )
    return crop


def _resample_mask(
    mask: np.ndarray, thumbnail: Thumbnail | None, size: tuple[int, ...]
) -> np.ndarray:
    inside = decode_mask_array(mask, "a mask")
    if (crop := _find_crop(mask, thumbnail, size)) is None:
        return inside
    image = Image.fromarray(inside.astype(np.uint8) * np.uint8(255))
    corners = np.multiply(crop, image.size * 2).reshape(2, 2)
    start, end = np.floor(corners[0]).astype(int), np.ceil(corners[1]).astype(int)
    padded = image.crop((*start.tolist(), *end.tolist()))  # padding lies outside the mask
    box = tuple((corners - start).ravel().tolist())
    return np.asarray(padded.resize((size[1], size[0]), Image.Resampling.BOX, box)) / 255


def _resample_labels(
    labels: np.ndarray, thumbnail: Thumbnail | None, size: tuple[int, ...]
) -> np.ndarray:
    if (crop := _find_crop(labels, thumbnail, size)) is None:
        return labels
    left, top, right, bottom = crop
    for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
        centres = start + (np.arange(size[axis]) + 0.5) / size[axis] * (end - start)
        nearest = np.floor(centres * labels.shape[axis]).astype(int)
        labels = labels.take(nearest, axis, mode="clip")  # padding takes the label at the edge
    return labels


def _split_boxes(boxes: Any, input_count: int) -> list[np.ndarray]:
    """Return each input's boxes as an array (K, 4)."""
    is_list = isinstance(boxes, list | tuple) and not all(isinstance(n, Number) for n in boxes)
    if is_list:
        entries = [_to_array(entry, "boxes") for entry in boxes]
    else:
        array = _to_array(boxes, "boxes")
        entries = [array] * input_count if array.ndim < 2 else list(array)
    if all(entry.size == 0 or entry.shape[-1:] == (4,) for entry in entries):
        entries = [entry.reshape(-1, 4) for entry in entries]
        entries = [np.concatenate(entries)] if input_count == 1 and entries else entries
        has_area = all((entry[:, :2] < entry[:, 2:]).all() for entry in entries)
        if len(entries) == input_count and has_area:
            return entries
    raise DeepShapError(
        f"boxes is {' '.join(repr(boxes).split()):.60}. Pass (left, top, right, bottom) in pixels, "
        f"once or for each of the {input_count} inputs, with left < right and top < bottom."
    )


def _rasterise_boxes(
    boxes: np.ndarray, thumbnail: Thumbnail | None, size: tuple[int, ...]
) -> np.ndarray:
    height, width = size
    crop = _get_input_box(thumbnail) if thumbnail else FULL_IMAGE_BOX
    image_size = (thumbnail and thumbnail.size) or (width, height)
    coverage = np.zeros(size)
    for box in boxes:
        is_normalised = box.max() <= 1 and (box % 1).any()
        if is_normalised or (box[:2] >= image_size).any() or (box[2:] <= 0).any():
            raise DeepShapError(
                f"the box {box.tolist()} is smaller than a pixel or outside the image, whose width "
                f"and height are {image_size}. Pass (left, top, right, bottom) in its pixels."
            )
        left, top, right, bottom = to_relative_box(tuple(box / np.tile(image_size, 2)), crop)
        rows = np.diff(np.arange(height + 1.0).clip(top * height, bottom * height))
        columns = np.diff(np.arange(width + 1.0).clip(left * width, right * width))
        coverage = np.maximum(coverage, np.outer(rows, columns))
    return coverage
