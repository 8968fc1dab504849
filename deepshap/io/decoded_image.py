"""An image in memory, at its full bit depth and with any number of bands."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepshap.core.explanation.thumbnail import Box
from deepshap.io.read_options import ReadOptions

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # Pillow's, for mode "L"
_MAX_SAMPLES_PER_PIXEL = 3  # along each axis, in `create_preview`
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class DecodedImage:
    """An upright, opaque image.

    Args:
        layers: One 8-bit Pillow image in mode "RGB" or "L", or one float image per channel, with
            black at 0 and white at 1. Pillow has no colour mode of more than 8 bits, but resamples
            float images with the same filters.
        is_windowed: Whether the value range was chosen for display, so that 8 bits suffice.
    """

    layers: tuple[Image.Image, ...]
    is_windowed: bool = False

    @classmethod
    def from_array(cls, pixels: np.ndarray, is_windowed: bool = False) -> "DecodedImage":
        """Create a float image from `pixels` of shape (channels, height, width)."""
        layers = (Image.fromarray(layer.astype(np.float32, copy=False)) for layer in pixels)
        return cls(tuple(layers), is_windowed)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height."""
        return self.layers[0].size

    @property
    def is_float(self) -> bool:
        """Whether the layers are floats rather than 8-bit integers."""
        return self.layers[0].mode == "F"

    @property
    def channel_count(self) -> int:
        """The number of channels."""
        return len(self.layers) * len(self.layers[0].getbands())

    @property
    def is_multispectral(self) -> bool:
        """Whether the image is neither grey nor RGB."""
        return self.channel_count not in (1, 3)

    def map_layers(self, function: Callable[[Image.Image], Image.Image]) -> "DecodedImage":
        """Apply `function` to each layer."""
        return replace(self, layers=tuple(map(function, self.layers)))

    def apply_orientation(self, orientation: int | None) -> "DecodedImage":
        """Rotate or flip the image as an EXIF or TIFF `orientation` prescribes."""
        method = _TRANSPOSE_BY_ORIENTATION.get(orientation or 1)
        return self if method is None else self.map_layers(lambda layer: layer.transpose(method))

    def to_channel_count(self, channel_count: int) -> "DecodedImage":
        """Return this image if it has `channel_count` channels, and otherwise its grey version."""
        if self.channel_count in (channel_count, 1):
            return self
        if not self.is_float:
            return self.map_layers(lambda layer: layer.convert("L"))
        return DecodedImage.from_array(convert_to_grey(self.to_tensor().numpy()), self.is_windowed)

    def to_tensor(self, channel_count: int | None = None) -> Tensor:
        """Return float32 pixels (C, H, W). A grey image is repeated `channel_count` times."""
        if not self.is_float:
            pixels = np.atleast_3d(np.asarray(self.layers[0])).transpose(2, 0, 1)
            pixels = pixels.astype(np.float32, order="C") / np.float32(255)
        elif self.is_multispectral:  # measurements may exceed the white value
            pixels = np.array(self.layers)
        else:
            pixels = np.array(self.layers).clip(0, 1)  # bicubic filters overshoot
        return torch.from_numpy(pixels).expand(channel_count or -1, -1, -1).contiguous()

    def to_rgb(self, options: ReadOptions | None = None) -> Image.Image:
        """Return a new 8-bit RGB image. Of a multispectral image, it shows `options.bands`."""
        if not self.is_float:
            return self.layers[0].convert("RGB")
        image = self._stretch_bands(options or ReadOptions()) if self.is_multispectral else self
        bands = [
            layer.point(lambda value: value * 255 + 0.5).convert("L") for layer in image.layers
        ]
        return Image.merge("RGB", bands * (3 // len(bands)))

    def create_preview(self, size: tuple[int, int], box: Box) -> "DecodedImage":
        """Resize the part within `box`, in pixels, to `size`, at a cost that depends on `size`."""
        ratio = min((box[2] - box[0]) / size[0], (box[3] - box[1]) / size[1])
        sample_count = min(int(ratio), _MAX_SAMPLES_PER_PIXEL)
        if sample_count < 2:
            return self.map_layers(lambda layer: layer.resize(size, Image.Resampling.BILINEAR, box))
        grid = (size[0] * sample_count, size[1] * sample_count)
        return self.map_layers(
            lambda layer: layer.resize(grid, Image.Resampling.NEAREST, box).reduce(sample_count)
        )

    def _stretch_bands(self, options: ReadOptions) -> "DecodedImage":
        """Stretch the display bands, or the mean of all bands, between two percentiles."""
        pixels = self.to_tensor().numpy()
        if options.bands:
            pixels = pixels[options.get_display_bands(len(pixels))]
        else:
            pixels = pixels.mean(0, keepdims=True)
        # A no-data value is an extreme, and may cover far more than 1% of the image.
        interior = pixels[(pixels > pixels.min()) & (pixels < pixels.max())]
        low, high = np.percentile(interior, (1, 99)) if interior.size else (0, 0)
        if low == high:
            low, high = pixels.min(), pixels.max()
        return DecodedImage.from_array((pixels - low) / (high - low) if high > low else pixels)


def convert_to_grey(pixels: np.ndarray) -> np.ndarray:
    """Return (1, H, W): the luma of RGB `pixels` (3, H, W), or the mean of any other bands."""
    return (np.tensordot(_LUMA_WEIGHTS, pixels, 1) if len(pixels) == 3 else pixels.mean(0))[None]


def blend_on_white(
    pixels: np.ndarray, alpha: np.ndarray, is_premultiplied: bool = False
) -> np.ndarray:
    """Composite `pixels` (C, H, W) with opacity `alpha` (H, W) over a white background."""
    return (pixels if is_premultiplied else pixels * alpha) + (1 - alpha)
