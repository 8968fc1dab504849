"""The reader of JPEG, PNG and the other formats that Pillow opens."""

import struct
import threading
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from deepshap.io.checks import MAX_PIXELS, check_size
from deepshap.io.decoded_image import DecodedImage, blend_on_white
from deepshap.io.formats import read_header
from deepshap.io.read_options import ReadOptions

_PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
_MAX_UINT16 = 2**16 - 1

# Pillow's own limit is a global, and lower than phones' sensors. `_open_image` raises it briefly.
_pixel_limit_lock = threading.Lock()
warnings.filterwarnings("ignore", f".* limit of {MAX_PIXELS} ", Image.DecompressionBombWarning)


def read_image(path: Path, options: ReadOptions, channel_count: int) -> DecodedImage:
    """Decode the first frame of the file at `path` for a model with `channel_count` channels."""
    with path.open("rb") as file:
        image = _open_image(file)
        if (samples := _read_high_depth_samples(image, path)) is None:
            return convert_pillow_image(image, options, channel_count)
        decoded = _convert_samples(*samples, options, channel_count)
        return decoded.apply_orientation(_get_orientation(image))


def convert_pillow_image(
    image: Image.Image, options: ReadOptions, channel_count: int
) -> DecodedImage:
    """Make `image` upright and opaque for a model with `channel_count` channels."""
    check_size(*image.size)
    image.load()  # this rotates a TIFF and removes its orientation tag, so it comes first
    orientation = _get_orientation(image)
    if image.mode[0] in "IF" or len(image.getbands()) == channel_count not in (1, 3):
        decoded = _convert_samples(np.asarray(image), None, options, channel_count)
        return decoded.apply_orientation(orientation)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "L"):
        image = image.convert("RGB")
    return DecodedImage((image,)).apply_orientation(orientation)


def _open_image(file: BinaryIO) -> Image.Image:
    with _pixel_limit_lock:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            image = Image.open(file, formats=_PILLOW_FORMATS)
            check_size(*image.size)
            if image.format == "TIFF":  # the only decoder that checks the limit again
                image.load()
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit
    return image


def _read_high_depth_samples(image: Any, path: Path) -> tuple[np.ndarray, int | None] | None:
    """Return the stored values and the stated white of a file that Pillow would rescale."""
    if image.format == "PNG" and ";16" in image.tile[0].args:
        import imagecodecs

        return imagecodecs.png_decode(path.read_bytes()), None
    if image.format == "JPEG2000":
        import imagecodecs

        # The bit depth, less one, is byte 42 of the codestream.
        depth_field = read_header(path).partition(b"\xff\x4f\xff\x51")[2][38:39]
        if depth_field and (bits := ord(depth_field) % 128 + 1) > 8:
            return imagecodecs.jpeg2k_decode(path.read_bytes()), 2**bits - 1 if bits < 16 else None
    if image.format == "PPM" and image.mode == "I" and image.tile[0].codec_name != "raw":
        white = image.tile[0].args[-1]
        values = (np.asarray(image) * (white / _MAX_UINT16)).round().astype(np.uint16)
        return values, white if white < _MAX_UINT16 else None
    return None


def _convert_samples(
    values: np.ndarray, file_white: int | None, options: ReadOptions, channel_count: int
) -> DecodedImage:
    """Scale `values` (H, W, C). For a grey or RGB model, a second or fourth channel is alpha."""
    values, is_windowed = np.atleast_3d(values).transpose(2, 0, 1), options.window is not None
    if channel_count not in (1, 3):
        return DecodedImage.from_array(options.scale_values(values, file_white), is_windowed)
    pixels = options.scale_values(values[: 1 if len(values) < 3 else 3], file_white).clip(0, 1)
    if len(values) in (2, 4):
        pixels = blend_on_white(pixels, values[-1] / (file_white or _MAX_UINT16))
    return DecodedImage.from_array(pixels, is_windowed)


def _get_orientation(image: Image.Image) -> int | None:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers also ignore corrupt EXIF data
        return None
