"""The small copy of an image that heatmaps are drawn on, and the model's crop of it."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

Box = tuple[float, float, float, float]  # left, top, right, bottom, as fractions of an image
FULL_IMAGE_BOX: Box = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """A small upright copy of an input's original image.

    Attributes:
        pixels: (height, width, 3) uint8.
        crop: The model's input within `pixels`. It exceeds 0 to 1 where the image was padded.
        name: The file's name.
        frame: The part of the original that `pixels` show, or None if that is unknown.
        size: The upright original's width and height.
    """

    pixels: Tensor
    crop: Box
    name: str = ""
    frame: Box | None = FULL_IMAGE_BOX
    size: tuple[int, int] | None = None

    @property
    def crop_in_original(self) -> Box | None:
        """The model's input within the original, unless preprocessing did more than crop it."""
        return self.frame and to_relative_box(
            self.crop, to_relative_box(FULL_IMAGE_BOX, self.frame)
        )


def to_relative_box(box: Box, outer: Box) -> Box:
    """Return `box` as fractions of `outer`. Both are fractions of the same image."""
    start, end = np.reshape(outer, (2, 2))
    return tuple(((np.reshape(box, (2, 2)) - start) / (end - start)).ravel().tolist())
