"""Conversion of whatever a Dataset yields into a `LoadedSample`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from deepshap.auditing.data.columns import ColumnSelection, parse_target
from deepshap.auditing.data.samples import LoadedSample
from deepshap.core.errors import DeepShapError, format_exception, format_option


@dataclass(frozen=True)
class ItemParser:
    """Splits items into image, target and other columns.

    Attributes:
        selection: The keys to use if an item is a mapping.
        collate: The user's collate function, which may preprocess the items.
        is_batched: Whether an item, after `collate`, is a batch of one.
        has_class_lists: Whether a target is a list of class indices.
        category_names: For each column that holds category indices, the categories' names.
    """

    selection: ColumnSelection
    collate: Callable[[Any], Any] | None = None
    is_batched: bool = False
    has_class_lists: bool = False
    category_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def parse_item(self, item: Any) -> tuple[LoadedSample, ColumnSelection]:
        """Return the content of `item`, and the selection as the item spells its keys.

        Raises:
            DeepShapError: If the item holds no image or lacks a selected key.
        """
        with report_dataset_errors():
            fields = item
            if self.collate is not None:
                fields = self.collate(item)
            if self.is_batched:
                fields = _take_first_row(fields)
        selection, columns = self.selection, {}
        if isinstance(fields, Mapping):
            # A collate function usually keeps only the keys that the model needs.
            source = item[0] if self.collate and isinstance(item, list) else {}
            fields = {**source, **fields} if isinstance(source, Mapping) else fields
            fields = {str(key): value for key, value in fields.items()}
            selection = selection.resolve_columns(list(fields), "the data set's items")
            image, target = fields[selection.image_column], fields.get(selection.label_column)
            columns = selection.format_other_columns(fields)
            for column, names in self.category_names.items():
                if (cell := columns.get(column, "")).isdecimal() and int(cell) < len(names):
                    columns[column] = names[int(cell)]
        elif selection != ColumnSelection():
            raise DeepShapError(
                f"{format_option('image_column')}, {format_option('label_column')} and "
                f"{format_option('group_by')} name keys, but the data set yields a "
                f"{type(fields).__name__}. Make each item a dict."
            )
        else:
            image, target = (
                [*fields, None][:2] if isinstance(fields, list | tuple) else (fields, None)
            )
        target = parse_target(target, self.has_class_lists)
        if isinstance(image, Image.Image):
            with report_dataset_errors():
                image, orientation = copy_pixels(image)
            return LoadedSample(image, target, columns, None, orientation), selection
        return LoadedSample(_convert_image(image), target, columns), selection


def _take_first_row(batch: Any) -> Any:
    def take_first(column: Any) -> Any:
        return column[0] if isinstance(column, list | tuple) or np.ndim(column) else column

    if isinstance(batch, Mapping):
        return {key: take_first(column) for key, column in batch.items()}
    return list(map(take_first, batch)) if isinstance(batch, list | tuple) else batch[0]


def _convert_image(image: Any) -> Path | Tensor:
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, np.ndarray) and image.dtype.kind in "biuf":
        return torch.from_numpy(image.copy())
    if isinstance(image, Tensor):  # the copy detaches a view from its data set's storage
        return image.detach().as_subclass(Tensor).to("cpu", copy=True)
    raise DeepShapError(
        f"an item's image is a {type(image).__name__}. Make each item a tensor, a PIL image "
        'or a path: alone, as (image, class), or in a dict under "image" and "label".'
    )


def copy_pixels(image: Image.Image) -> tuple[Image.Image, int]:
    """Return a copy of `image` without the metadata that transforms ignore, and its orientation."""
    copy = image.copy()
    copy.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return copy, image.getexif().get(ExifTags.Base.Orientation, 1)


@contextmanager
def report_dataset_errors() -> Iterator[None]:
    """Convert an exception in the user's data code into a `DeepShapError`."""
    try:
        yield
    except Exception as error:
        raise DeepShapError(
            f"the Dataset failed ({format_exception(error)}). Check that item."
        ) from error


class TransformRecorder:
    """Records the argument and the result of a Dataset's `transform` while an item is loaded.

    This gives the untransformed image exactly as the Dataset decodes it, without a second decoding.
    """

    def __init__(self, transform: Callable[..., Any]) -> None:
        self._transform = transform
        self.original: Image.Image | None = None
        self.orientation = 1
        self._argument_type: type | None = None  # None for a keyword, as albumentations takes it
        self._result: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        argument = args[0] if args else kwargs.get("image")
        self._argument_type = type(argument) if args else None
        image = _convert_to_pil(argument)
        self.original, self.orientation = copy_pixels(image) if image else (None, 1)
        result = self._transform(*args, **kwargs)
        output = result.get("image") if isinstance(result, Mapping) else result
        # The Dataset may still change the tensor in place.
        self._result = output.clone() if isinstance(output, Tensor) else None
        return result

    def has_produced(self, image: Any) -> bool:
        """Return whether `image` equals the result of the last call."""
        is_comparable = isinstance(image, Tensor) and self._result is not None
        return is_comparable and torch.equal(self._result.cpu(), image)

    def create_pil_transform(self) -> Callable[..., Any]:
        """Return the transform, adapted to RGB PIL images if the last call had another argument."""
        original, argument_type = self.original, self._argument_type
        if original is None or argument_type is None:
            return self._transform
        if original.mode == "RGB" and issubclass(argument_type, Image.Image):
            return self._transform
        return PilTransform(self._transform, original.mode, argument_type)


def _convert_to_pil(image: Any) -> Image.Image | None:
    """Return a PIL image, an 8-bit (H, W[, 3]) array or an 8-bit (C, H, W) tensor as PIL image."""
    if isinstance(image, Tensor) and image.dtype == torch.uint8 and image.ndim == 3:
        image = image.movedim(0, -1).squeeze(-1).numpy(force=True)
    is_8_bit = isinstance(image, np.ndarray) and image.dtype == np.uint8
    if is_8_bit and image.ndim >= 2 and image.shape[2:] in ((), (3,)):
        return Image.fromarray(image)
    return image if isinstance(image, Image.Image) else None


@dataclass(frozen=True)
class PilTransform:
    """Calls a transform with a PIL image converted to the mode and type that its Dataset uses."""

    transform: Callable[[Any], Any]
    mode: str
    argument_type: type

    def __call__(self, image: Image.Image) -> Any:
        image = image.convert(self.mode)
        if issubclass(self.argument_type, Tensor):
            return self.transform(torch.from_numpy(np.atleast_3d(np.array(image))).movedim(-1, 0))
        return self.transform(np.array(image) if self.argument_type is np.ndarray else image)
