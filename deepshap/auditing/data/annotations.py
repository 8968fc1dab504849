"""Where the objects are in an image, and their rasterisation into masks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from string import digits
from typing import Protocol, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps

from deepshap.core.errors import DeepShapError
from deepshap.heatmaps.mask_decoding import decode_mask
from deepshap.io.text_files import report_parse_errors
from deepshap.models.labels import find_class

Size = tuple[int, int]  # width, height
Masks = Mapping[int | None, np.ndarray]  # (height, width) by class index; None: all objects
MaskT = TypeVar("MaskT")

AnnotatedObject = tuple[str, np.ndarray]  # class name ("" if unknown), bool (height, width)

_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other EXIF orientation is its own inverse
# Among ImageNet's many labels, other words resemble one by chance, as "bowl" does "bow".
_MAX_SPELL_CHECKED_LABEL_COUNT = 200
_MIN_TYPO_SIMILARITY = 0.85  # that of "cats" and "cat", but not of "house" and "horse"


class Annotation(Protocol):
    """The objects of one image. It is small and picklable, and reads its file on demand."""

    @property
    def path(self) -> Path:
        """The file that holds the annotation."""

    def render_objects(self, size: Size) -> Iterable[AnnotatedObject]:
        """Yield the objects of an upright image of this `size`."""


@dataclass(frozen=True)
class MaskImage:
    """An image file that marks the objects, without their classes."""

    path: Path

    def render_objects(self, size: Size) -> Iterable[AnnotatedObject]:
        """Yield the marked pixels as one object."""
        with Image.open(self.path) as image:
            mask = decode_mask(image, self.path)
        validate_size(self.path, mask.shape[::-1], size)
        yield "", mask


def render_masks(
    annotation: Annotation, size: Size, labels: tuple[str, ...] | None = None, orientation: int = 1
) -> Masks:
    """Rasterise `annotation` into one mask for all objects, and one per class that has objects.

    Args:
        annotation: The objects, in the coordinates of the upright image.
        size: The width and height of the image as it was decoded.
        labels: The model's class names, which are matched to the objects' class names.
        orientation: The EXIF orientation that was not applied when the image was decoded.

    Raises:
        DeepShapError: If the annotation is malformed, describes an image of another size, or has
            objects of several classes of which one is a misspelt label.
    """
    width, height = size[::-1] if orientation in (5, 6, 7, 8) else size
    masks: dict[int | None, np.ndarray] = {None: np.zeros((height, width), bool)}
    classes: dict[str, int | None] = {}
    with report_parse_errors(annotation.path, "an annotation"):
        for class_name, mask in annotation.render_objects((width, height)):
            classes[class_name] = find_class(class_name, labels) if class_name else None
            for key in {None, classes[class_name]}:
                masks[key] = masks[key] | mask if key in masks else mask
    # If all objects have one name, they all count, however that name is spelled.
    if labels and len(classes) > 1 and len(labels) <= _MAX_SPELL_CHECKED_LABEL_COUNT:
        for class_name in (name for name, index in classes.items() if index is None):
            _refuse_misspelt_label(class_name, labels, annotation.path)
    if orientation == 1:
        return masks
    return {key: _undo_orientation(mask, orientation) for key, mask in masks.items()}


def _refuse_misspelt_label(class_name: str, labels: Sequence[str], path: Path) -> None:
    """Raise a `DeepShapError` if `class_name` differs from a label by a letter or their order."""
    name = class_name.casefold()
    for label in labels:
        is_numbered_sibling = name.rstrip(digits) == label.casefold().rstrip(digits)
        is_similar = get_close_matches(name, [label.casefold()], 1, _MIN_TYPO_SIMILARITY)
        if (is_similar or sorted(name) == sorted(label.casefold())) and not is_numbered_sibling:
            raise DeepShapError(
                f"an object in {path} is named {class_name!r}, which is not a label but resembles "
                f"{label!r}. Correct it or, if it is another class, give it a more distinct name."
            )


def _undo_orientation(mask: np.ndarray, orientation: int) -> np.ndarray:
    """Turn a mask of the upright image into one of the image as it is stored."""
    image = Image.fromarray(mask)
    image.getexif()[ExifTags.Base.Orientation] = _INVERSE_ORIENTATIONS.get(orientation, orientation)
    return np.array(ImageOps.exif_transpose(image))


def select_mask(masks: Mapping[int | None, MaskT], classes: Sequence[int]) -> MaskT | None:
    """Return the mask on which a heatmap is measured, or None if the image has none for it.

    All objects count only if none is named like a class of the model. A wrong prediction therefore
    never gains the objects of unrelated classes.

    Args:
        masks: The result of `render_masks`, or its values after any conversion.
        classes: The explained class, then the true classes. The first that has objects counts.
    """
    if len(masks) == 1:
        return masks[None]
    return next((masks[index] for index in classes if index in masks), None)


def validate_size(path: Path, annotated_size: Sequence[int], image_size: Size) -> None:
    """Raise a `DeepShapError` unless the annotation in `path` has the size of the image."""
    if tuple(annotated_size) != image_size:
        raise DeepShapError(
            f"the mask in {path} is {annotated_size[0]} × {annotated_size[1]}, but the upright "
            f"image is {image_size[0]} × {image_size[1]}. Give masks in the image's coordinates."
        )


def compute_box_corners(box: Sequence[float], rotation: float = 0) -> np.ndarray:
    """Return the (4, 2) corners of (x, y, width, height), rotated clockwise by degrees."""
    x, y, width, height = map(float, box)
    half_extent = np.array([width, height]) / 2
    offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * half_extent
    cos, sin = np.cos(np.radians(rotation)), np.sin(np.radians(rotation))
    return offsets @ np.array([[cos, sin], [-sin, cos]]) + (x, y) + half_extent


def rasterise_polygon(points: np.ndarray, size: Size) -> np.ndarray:
    """Return the pixels whose centres lie inside the polygon (N, 2), by the even-odd rule.

    Raises:
        ValueError: If the coordinates are evidently not pixels of an image of this `size`.
    """
    width, height = size
    if not np.abs(points).max() <= 2 * max(size):
        raise ValueError(f"an object reaches far outside the image's {width} × {height} pixels")
    start, end = points, np.roll(points, -1, axis=0)
    # An edge toggles every pixel right of where it crosses a row's centre line.
    first_row, stop_row = np.sort(np.floor(np.stack([start[:, 1], end[:, 1]]) + 0.5), axis=0)
    first_row, stop_row = (row.clip(0, height).astype(int) for row in (first_row, stop_row))
    row_counts = stop_row - first_row
    edges = np.repeat(np.arange(len(points)), row_counts)
    rows = np.arange(len(edges)) - (row_counts.cumsum() - stop_row)[edges]
    (x0, y0), (x1, y1) = start[edges].T, end[edges].T
    columns = np.floor(x0 + (rows + 0.5 - y0) / (y1 - y0) * (x1 - x0) + 0.5).clip(0, width)
    toggles = np.zeros((height, width + 1), bool)
    np.logical_xor.at(toggles, (rows, columns.astype(int)), True)
    return np.logical_xor.accumulate(toggles, axis=1)[:, :width]


def decode_run_lengths(counts: str | Sequence[int], size: Size) -> np.ndarray:
    """Decode COCO's run lengths, which alternate background and object in column-major order."""
    runs = _decompress_run_lengths(counts) if isinstance(counts, str) else counts
    if sum(runs) != size[0] * size[1]:
        raise ValueError("a run-length mask does not cover its image")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size).T.copy()


def _decompress_run_lengths(text: str) -> list[int]:
    """Each character holds five signed bits. From the fourth on, runs[i] adds to runs[i - 2]."""
    runs: list[int] = []
    value = shift = 0
    for code in (byte - 48 for byte in text.encode()):
        value, shift = value | (code & 0x1F) << shift, shift + 5
        if not code & 0x20:
            value -= (1 << shift) * bool(code & 0x10)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
