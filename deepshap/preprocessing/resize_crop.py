"""The standard steps of timm and torchvision: resize, centre crop and normalise."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from PIL import Image
from torch import Tensor

from deepshap.core.explanation.thumbnail import Box
from deepshap.core.normalisation import Normalisation
from deepshap.io.image import ImageSource
from deepshap.io.read_options import ReadOptions
from deepshap.preprocessing.base import (
    THUMBNAIL_SIZE,
    ImagePreprocessing,
    PreprocessedImage,
    create_thumbnail,
    describe_normalisation,
    get_file_name,
)

_MAX_RESIZED_PIXELS = 16_000_000
_MODE_DESCRIPTIONS = {"center": "scale to cover", "squash": "stretch to", "border": "scale to fit"}


@dataclass(frozen=True)
class ResizeCropNormalize(ImagePreprocessing):
    """Resize, crop the centre and normalise, with results identical to timm's and torchvision's.

    Args:
        input_shape: The shape (C, H, W) of a model input, which is also the size of the crop.
        normalisation: The mean and standard deviation, for pixels in [0, 1].
        resize: The height and width to resize to.
        mode: Whether the image covers `resize`, is stretched to it, or fits inside it.
        interpolation: The name of a Pillow resampling filter.
        read_options: How files are decoded.
    """

    input_shape: tuple[int, ...]
    normalisation: Normalisation
    resize: tuple[int, int]
    mode: Literal["center", "squash", "border"]
    interpolation: str
    read_options: ReadOptions = field(default_factory=ReadOptions)

    def read(self, source: ImageSource, thumbnail_size: int = THUMBNAIL_SIZE) -> PreprocessedImage:
        """See `Preprocessing.read`."""
        image = self.decode_source(source)
        crop, name = self.locate_crop(image.size), get_file_name(source)
        thumbnail = create_thumbnail(image, crop, name, self.read_options, thumbnail_size)
        return PreprocessedImage(self.read_input(image), thumbnail)

    def read_input(self, source: ImageSource) -> Tensor:
        """See `Preprocessing.read_input`."""
        image = self.decode_source(source)
        resized_size = self._compute_resized_size(*image.size)
        left, top, _, _ = crop = self._compute_crop(resized_size)
        # The crop without its padding, which exists where it exceeds the resized image.
        x0, y0, x1, y1 = content = tuple(np.clip(crop, 0, resized_size * 2).tolist())
        resample = Image.Resampling[self.interpolation.upper()]

        def resize_and_crop(layer: Image.Image) -> Image.Image:
            if resized_size[0] * resized_size[1] <= _MAX_RESIZED_PIXELS:
                return layer.resize(resized_size, resample).crop(content)
            # A thin strip would become huge, so only the part inside the crop is resized.
            box = tuple(np.divide(content, resized_size * 2) * (layer.size * 2))
            return layer.resize((x1 - x0, y1 - y0), resample, box)

        image = image.to_channel_count(self.channel_count).map_layers(resize_and_crop)
        pixels = image.to_tensor(self.channel_count)
        if content != crop:
            mean_colour = [round(255 * mean) / 255 for mean in self.normalisation.mean]
            fill = pixels.new_tensor(mean_colour if self.mode == "border" else [0.0])
            padded = fill.view(-1, 1, 1).expand(self.input_shape).clone()
            padded[:, y0 - top : y1 - top, x0 - left : x1 - left] = pixels
            pixels = padded
        return self.normalisation.normalise_pixels(pixels[None])[0]

    def locate_crop(self, size: tuple[int, int]) -> Box:
        """See `ImagePreprocessing.locate_crop`."""
        resized_size = self._compute_resized_size(*size)
        return tuple(np.divide(self._compute_crop(resized_size), resized_size * 2).tolist())

    def _describe_steps(self) -> list[str]:
        channel_count, height, width = self.input_shape
        resize = f"{self.resize[0]}x{self.resize[1]}"
        steps = [f"{_MODE_DESCRIPTIONS[self.mode]} {resize} ({self.interpolation})"]
        if self.mode != "squash" or self.resize != (height, width):
            steps.append(f"centre crop {height}x{width}")
        colours = {1: "grey", 3: "RGB"}.get(channel_count, f"{channel_count} bands")
        return [*steps, colours, describe_normalisation(self.normalisation)]

    def _compute_resized_size(self, width: int, height: int) -> tuple[int, int]:
        rows, columns = self.resize
        if self.mode == "squash":
            return columns, rows
        if self.mode == "center" and rows == columns:  # torchvision truncates, while timm rounds
            short_side = min(width, height)
            return rows * width // short_side, rows * height // short_side
        ratio = (min if self.mode == "center" else max)(height / rows, width / columns)
        return max(1, round(width / ratio)), max(1, round(height / ratio))

    def _compute_crop(self, resized_size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return torchvision's centre crop in pixels. It starts before 0 where it pads."""
        _, height, width = self.input_shape
        left, top = (
            round(excess / 2) if excess >= 0 else -(-excess // 2)
            for excess in (resized_size[0] - width, resized_size[1] - height)
        )
        return left, top, left + width, top + height
