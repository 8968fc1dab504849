"""The interface of preprocessing: from a file to a model input and a thumbnail."""

import os
from abc import ABC, abstractmethod
from copy import copy
from math import ceil, floor
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepshap.core.explanation.thumbnail import Box, Thumbnail, to_relative_box
from deepshap.core.normalisation import Normalisation
from deepshap.io.decoded_image import DecodedImage
from deepshap.io.image import ImageSource, decode_image
from deepshap.io.read_options import ReadOptions

THUMBNAIL_SIZE = 400
# The context that a thumbnail shows on each side of the crop, as a fraction of the crop. Without
# this limit, the crop of a panorama would be too small to see.
_THUMBNAIL_MARGIN = 0.75


class PreprocessedImage(NamedTuple):
    """One model input, without a batch axis, and the thumbnail to draw its heatmap on."""

    input: Tensor
    thumbnail: Thumbnail


class Preprocessing(ABC):
    """All steps between a file and a model.

    It holds no model, so it can be passed to DataLoader workers. It can be pickled if the user's
    transform can.

    Attributes:
        input_shape: The shape of one model input.
        axes: The names of the axes of `input_shape`: "CHW", "HWC" or "CDHW".
        normalisation: The map from pixels to model inputs, if it is known.
        read_options: How files are decoded.
    """

    input_shape: tuple[int, ...]
    axes: str = "CHW"
    normalisation: Normalisation | None
    read_options: ReadOptions = ReadOptions()

    @property
    def channel_count(self) -> int:
        """The number of channels of a model input."""
        return self.input_shape[self.axes.index("C")]

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """`input_shape` without its channel axis."""
        return self.input_shape[:-1] if self.axes.endswith("C") else self.input_shape[1:]

    @abstractmethod
    def read(self, source: ImageSource, thumbnail_size: int = THUMBNAIL_SIZE) -> PreprocessedImage:
        """Decode and preprocess `source`, and create its thumbnail.

        Args:
            source: A path, a Pillow image, a uint8 array (H, W, C) or a `DecodedImage`.
            thumbnail_size: The maximum length of the thumbnail's sides, in pixels.

        Raises:
            DeepShapError: If `source` cannot be decoded, or the user's transform fails on it.
        """

    @abstractmethod
    def read_input(self, source: ImageSource) -> Tensor:
        """Return `read(source).input`, without the cost of the thumbnail."""

    def describe(self) -> str:
        """Return the read options and the steps in one line."""
        return ", ".join([*self.read_options.format_phrases(), *self._describe_steps()])

    def with_read_options(self, read_options: ReadOptions) -> Self:
        """Return a copy that decodes files with `read_options`."""
        result = copy(self)
        object.__setattr__(result, "read_options", read_options)
        return result

    @abstractmethod
    def _describe_steps(self) -> list[str]: ...


class ImagePreprocessing(Preprocessing):
    """The preprocessing of a 2-d model."""

    def decode_source(self, source: ImageSource) -> DecodedImage:
        """Decode `source` with the read options. `read` and `read_input` accept the result."""
        return decode_image(source, self.read_options, self.channel_count)

    @abstractmethod
    def locate_crop(self, size: tuple[int, int]) -> Box | None:
        """Return where the model input lies in an image of `size` (width, height), if known.

        The box is in fractions of the image, and extends beyond 0 and 1 where the image is padded.
        """


def describe_normalisation(normalisation: Normalisation | None) -> str:
    """Return the channel order, mean and standard deviation in one phrase."""
    if normalisation is None:
        return "normalisation unknown"
    rows = (row[:1] if len(row) > 3 and len(set(row)) == 1 else row for row in normalisation)
    mean, std = (" ".join(f"{value:.6g}" for value in row) for row in rows)
    return f"{'BGR, ' * normalisation.bgr}mean {mean}, std {std}"


def create_test_image(size: tuple[int, int]) -> DecodedImage:
    """Return a fixed, colourful, asymmetric image, which every flip or hue shift changes."""
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8))
    return DecodedImage((coarse.resize(size),))


def get_file_name(source: ImageSource) -> str:
    """Return the last component of a path, or "" for an image in memory."""
    return Path(source).name if isinstance(source, str | os.PathLike) else ""


def create_thumbnail(
    image: DecodedImage, crop: Box, name: str, options: ReadOptions, max_size: int
) -> Thumbnail:
    """Return a small copy of the part of `image` around `crop`.

    Args:
        image: The image to draw heatmaps on.
        crop: Where the model input lies in `image`, in fractions of it.
        name: The name of the file.
        options: The read options, whose `bands` are displayed.
        max_size: The maximum length of the thumbnail's sides, in pixels.
    """
    start, end = np.reshape(crop, (2, 2)) * image.size
    margin = _THUMBNAIL_MARGIN * (end - start)
    left, top = (max(0, floor(edge)) for edge in start - margin)
    right, bottom = (ceil(edge) for edge in np.minimum(end + margin, image.size))
    extent = np.array([right - left, bottom - top])
    width, height = (extent * min(1, max_size / extent.max())).round().clip(1).astype(int)
    preview = image.create_preview((width, height), (left, top, right, bottom))
    pixels = torch.from_numpy(np.array(preview.to_rgb(options)))
    frame = tuple(np.divide((left, top, right, bottom), image.size * 2).tolist())
    return Thumbnail(pixels, to_relative_box(crop, frame), name, frame, image.size)
