"""Decoding an image as a viewer shows it: upright, opaque and at its full bit depth."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.io.checks import check_channel_count, report_read_errors
from deepshap.io.decoded_image import DecodedImage
from deepshap.io.formats import detect_format
from deepshap.io.pillow import convert_pillow_image
from deepshap.io.read_options import ReadOptions
from deepshap.runtime.device import use_cpu_by_default

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | DecodedImage

_DEFAULT_OPTIONS = ReadOptions()


@use_cpu_by_default()
def load_image(
    path: ImageSource,
    *,
    white: float | None = None,
    window: Sequence[float] | Literal["minmax"] | None = None,
    bands: Sequence[int] | None = None,
    slice: int | Literal["middle"] | None = None,
) -> Tensor:
    """Read an image as upright RGB pixels, with transparent parts blended on white.

    Args:
        path: A file, a Pillow image, or a uint8 array of shape (H, W) or (H, W, C).
        white: The stored value that is white, in files of more than 8 bits.
        window: The centre and width of the grey range, or "minmax" for the image's own range.
        bands: The indices of a multispectral file's red, green and blue bands.
        slice: The index of the slice to read from a volume, or "middle".

    Returns:
        A float32 tensor of shape (3, H, W) in [0, 1]. It is not preprocessed for any model.

    Raises:
        DeepShapError: If the file cannot be read, or needs one of the options.
    """
    return decode_image(path, ReadOptions(white, window, bands, slice)).to_tensor(3)


def is_image_array(data: Any) -> bool:
    """Return whether `data` is a uint8 array or tensor of shape (H, W) or (H, W, C)."""
    if not isinstance(data, np.ndarray | Tensor) or data.dtype not in (np.uint8, torch.uint8):
        return False
    return data.ndim == 2 or (data.ndim == 3 and data.shape[-1] in (1, 3, 4))


def decode_image(
    source: ImageSource, options: ReadOptions = _DEFAULT_OPTIONS, channel_count: int = 3
) -> DecodedImage:
    """Decode `source` for a model with `channel_count` channels.

    A `DecodedImage` is returned unchanged, so that `options` are never applied twice.

    Raises:
        DeepShapError: If `source` cannot be read, or does not have the channels of the model.
    """
    if isinstance(source, DecodedImage):
        return source
    if is_image_array(source):
        pixels = np.asarray(source.cpu() if isinstance(source, Tensor) else source)
        source = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise DeepShapError(
            f"an object of type {type(source).__name__} is not an image. "
            "Pass a path, a PIL image or a uint8 array (H, W, C)."
        )
    with report_read_errors(source):
        if isinstance(source, Image.Image):
            image = convert_pillow_image(source, options, channel_count)
        else:
            path = Path(source)
            image = detect_format(path).import_reader().read_image(path, options, channel_count)
        if image.is_multispectral or channel_count not in (1, 3):
            check_channel_count(image.channel_count, channel_count)
        if image.is_multispectral and options.bands:
            options.get_display_bands(image.channel_count)  # raises if one is out of range
        if options.window == "minmax" and not image.is_float:
            pixels = options.scale_values(image.to_tensor().numpy())
            return DecodedImage.from_array(pixels, is_windowed=True)
        return image
