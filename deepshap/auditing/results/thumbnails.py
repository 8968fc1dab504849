"""JPEG thumbnails of model inputs, named by their content so that a rerun reuses them."""

import os
from pathlib import Path

from PIL import Image
from torch import Tensor

from deepshap.auditing.results.ownership import INTERNAL_DIRECTORY
from deepshap.auditing.shortcuts.image_tensors import convert_to_pil
from deepshap.core.axes import move_channels_first
from deepshap.core.normalisation import Normalisation, to_pixels

THUMBNAIL_DIRECTORY = f"{INTERNAL_DIRECTORY}/thumbnails"
_MAX_SIDE = 224
_JPEG_QUALITY = 60


def get_thumbnail_path(digest: str) -> str:
    """Return the path, relative to the output directory, of the thumbnail with this digest."""
    return f"{THUMBNAIL_DIRECTORY}/{digest[:2]}/{digest[2:20]}.jpg"


def save_thumbnail(
    path: Path, tensor: Tensor, axes: str, normalisation: Normalisation | None
) -> None:
    """Write the thumbnail of one model input to `path` atomically, unless it exists.

    The slices of a volume and the frames of a clip are averaged, as are multispectral bands.
    """
    if path.is_file() and path.stat().st_size:
        return
    pixels = to_pixels(move_channels_first(tensor[None], axes), normalisation)[0]
    if pixels.ndim > 3:
        pixels = pixels.flatten(1, -3).mean(1)
    image = convert_to_pil(pixels if len(pixels) == 3 else pixels.mean(0, keepdim=True))
    image.thumbnail((_MAX_SIDE, _MAX_SIDE), Image.Resampling.BILINEAR)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.urandom(4).hex()}")  # duplicates share `path`
    image.save(temporary_path, "JPEG", quality=_JPEG_QUALITY)
    temporary_path.replace(path)
