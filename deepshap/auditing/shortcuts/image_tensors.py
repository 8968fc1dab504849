"""Operations on images as float tensors (..., C, H, W) with values from 0 (black) to 1 (white)."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from deepshap.core.explanation.thumbnail import Box


@dataclass(frozen=True)
class PatchStack:
    """Images with opacity, held as one JPEG file so that findings.json stays small.

    The file has a row of cells per image: the channels in groups of three, then the opacity.
    """

    jpeg: str  # in base64
    count: int
    channel_count: int

    @classmethod
    def from_layers(cls, layers: Tensor) -> "PatchStack":
        """Compress uint8 (count, C + 1, H, W): premultiplied colour, then opacity."""
        count, channel_count = len(layers), layers.shape[1] - 1
        padding = [channel_count - 1] * (-channel_count % 3)
        planes = layers[:, [*range(channel_count), *padding, *[channel_count] * 3]]
        cells = planes.unflatten(1, (-1, 3)).permute(0, 3, 1, 4, 2)
        file, levels = io.BytesIO(), cells.flatten(0, 1).flatten(1, 2).numpy()
        Image.fromarray(levels).save(file, "jpeg", quality=85, subsampling=0, optimize=True)
        return cls(base64.b64encode(file.getvalue()).decode(), count, channel_count)

    @property
    def layers(self) -> Tensor:
        """The argument of `from_layers`, but for compression."""
        return _decode_layers(self)


@lru_cache(maxsize=8)  # not per instance, since a search may hold hundreds
def _decode_layers(stack: PatchStack) -> Tensor:
    image = Image.open(io.BytesIO(base64.b64decode(stack.jpeg)), formats=["jpeg"])
    cells = torch.from_numpy(np.array(image)).unflatten(1, ((stack.channel_count + 5) // 3, -1))
    planes = cells.unflatten(0, (stack.count, -1)).permute(0, 2, 4, 1, 3)
    opacity = planes[:, -1, :1].contiguous()
    opacity *= opacity > 16  # ringing around the patch
    colour = planes.flatten(1, 2)[:, : stack.channel_count]
    return torch.cat([colour.minimum(opacity), opacity], 1)


def resize_image(image: Tensor, size: Sequence[int]) -> Tensor:
    """Resize an image (C, H, W) to `size` (height, width)."""
    if tuple(image.shape[1:]) == tuple(size):
        return image
    return F.interpolate(image[None], tuple(size), mode="bilinear", antialias=True)[0]


def resize_batch(images: Tensor, side: int) -> Tensor:
    """Resize images (N, C, H, W) to a square, several times faster than with antialiasing."""
    factors = [max(length // side, 1) for length in images.shape[2:]]
    if max(factors) > 1:
        images = F.avg_pool2d(images, factors)
    return F.interpolate(images, (side, side), mode="bilinear")


def match_channels(image: Tensor, channel_count: int) -> Tensor:
    """Return `image` with `channel_count` channels: unchanged, or its channel mean repeated."""
    if image.shape[-3] == channel_count:
        return image
    return image.mean(-3, keepdim=True).expand(*image.shape[:-3], channel_count, -1, -1)


def quantise_image(image: Tensor) -> Tensor:
    """Convert pixels from 0 to 1 to uint8, on the CPU."""
    levels = (image * 255).round_().clamp_(0, 255).cpu()
    return torch.from_numpy(levels.numpy().astype(np.uint8))  # several times faster than torch


def convert_to_pil(image: Tensor) -> Image.Image:
    """Convert an image (C, H, W) to mode "L" if it has one channel, and else to "RGB"."""
    levels = quantise_image(image if len(image) == 1 else match_channels(image, 3)).numpy()
    return Image.merge("L" if len(levels) == 1 else "RGB", list(map(Image.fromarray, levels)))


def convert_from_pil(image: Image.Image) -> Tensor:
    """Convert a Pillow image to (1, H, W) if its mode is "L", and else to (3, H, W)."""
    image = image if image.mode in ("L", "RGB") else image.convert("RGB")
    planes = [np.frombuffer(image.tobytes("raw", band), np.uint8) for band in image.getbands()]
    levels = np.stack(planes, dtype=np.float32).reshape(-1, image.height, image.width)
    return torch.from_numpy(levels).div_(255)


def inpaint_image(image: Tensor, mask: Tensor) -> Tensor:
    """Replace the pixels where `mask` (H, W) is 1 by interpolating the others, coarse to fine."""
    is_known = (mask <= 0).float()[None]
    pyramid = [torch.cat([image * is_known, is_known])[None]]
    while max(pyramid[-1].shape[2:]) > 1:
        pyramid.append(F.avg_pool2d(pyramid[-1], 2, ceil_mode=True))
    result = pyramid[-1][:, :-1] / pyramid[-1][:, -1:].clamp(min=1e-6)
    for level in reversed(pyramid[:-1]):
        coarse = F.interpolate(result, level.shape[2:], mode="bilinear")
        result = level[:, :-1] + (1 - level[:, -1:]) * coarse
    return image.lerp(result[0], mask.float())


def dilate_mask(mask: Tensor, radius: int) -> Tensor:
    """Grow a mask (..., H, W) by `radius` pixels in each direction."""
    width = 2 * radius + 1
    padded = F.pad(mask.float(), (radius,) * 4)
    return padded.unfold(-1, width, 1).amax(-1).unfold(-2, width, 1).amax(-1)


def create_box_mask(box: Box, size: Sequence[int]) -> Tensor:
    """Create a mask (H, W) that is 1 inside `box`, given in fractions of the image."""
    left, top, right, bottom = (np.clip(box, 0, 1) * np.tile(size[::-1], 2)).round().astype(int)
    mask = torch.zeros(tuple(size))
    mask[top:bottom, left:right] = 1
    return mask


def compute_bounding_box(mask: Tensor) -> Box:
    """Compute the box around the positive pixels of `mask` (H, W), in fractions of the image."""
    rows, columns = np.nonzero(mask.numpy() > 0)
    if not len(rows):
        return 0, 0, 1, 1
    corners = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    left, top, right, bottom = np.divide(corners, np.tile(mask.shape[::-1], 2)).tolist()
    return left, top, right, bottom


def shift_by_half(image: Tensor) -> Tensor:
    """Shift an image cyclically by half its size, which moves any small region off itself."""
    return image.roll((image.shape[-2] // 2, image.shape[-1] // 2), (-2, -1))
