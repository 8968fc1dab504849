"""A fast PNG encoder. Pillow spends most of its time trying five filters per row."""

import struct
import zlib

import imagecodecs
import numpy as np
from PIL import Image

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGB, _UP_FILTER = 2, 2


def encode_png(image: Image.Image) -> bytes:
    """Encode an RGB `image` as a PNG file whose Software field is "deepshap"."""
    pixels = np.asarray(image).reshape(image.height, -1)
    rows = np.full((image.height, 1 + pixels.shape[1]), _UP_FILTER, np.uint8)
    rows[0, 1:] = pixels[0]
    np.subtract(pixels[1:], pixels[:-1], out=rows[1:, 1:])
    chunks = [
        b"IHDR" + struct.pack(">2I5B", *image.size, 8, _RGB, 0, 0, 0),
        b"tEXtSoftware\0deepshap",
        b"IDAT" + imagecodecs.deflate_encode(rows.tobytes(), level=1),
        b"IEND",
    ]
    return _SIGNATURE + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
