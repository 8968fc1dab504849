"""Replacement values for the pixels that a metric removes."""

from math import prod
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from deepshap.core.axes import move_channels_first, restore_channel_axis
from deepshap.core.batch import as_batch
from deepshap.core.errors import DeepShapError, check_choice
from deepshap.core.filters import apply_gaussian_blur

Fill = Literal["surroundings", "blur", "grey"] | float | Tensor
_BLUR_WIDTH = 0.05  # σ as a fraction of the side
_INPAINTING_WIDTHS = (0.2, 0.05, 0.0125)
_MIN_INPAINTING_WEIGHT = 1e-2  # below this weight of kept pixels, the next wider blur dominates


def create_fill(batch: Tensor, fill: Fill, axes: str, removed: Tensor | None = None) -> Tensor:
    """Return the replacement for every element of `batch`, on its device.

    Args:
        batch: The preprocessed inputs.
        fill: "blur", "grey" (each image's mean), "surroundings", a number or a tensor.
        axes: The axes of one input, such as "CHW".
        removed: A boolean mask (N, *spatial) of the removed pixels. "surroundings" requires it.

    Raises:
        DeepShapError: If `fill` is unknown or does not match `batch`.
    """
    if isinstance(fill, Real) or hasattr(fill, "__array__"):
        (values,) = as_batch(torch.atleast_1d(torch.as_tensor(fill)), "the values of fill")
        try:
            return values.to(batch).expand_as(batch)
        except RuntimeError:
            raise DeepShapError(
                f"fill has shape {tuple(values.shape)}, but the inputs {tuple(batch.shape)}. "
                "Pass a number, one sample, or one per input."
            ) from None
    check_choice("fill", fill, ["surroundings"] * (removed is not None) + ["blur", "grey"])
    if "H" not in axes:
        raise DeepShapError(
            f"fill={fill!r} is for images, but an input has shape {tuple(batch.shape[1:])}. "
            "Pass fill= a number or a tensor, such as the mean of the references."
        )
    images = move_channels_first(batch, axes).to(torch.promote_types(batch.dtype, torch.float32))
    if fill == "grey":
        images = images.mean(tuple(range(1, images.ndim)), keepdim=True).expand_as(images)
    elif fill == "blur" or removed is None:
        images = _blur_spatial_axes(images, axes, _BLUR_WIDTH)
    else:
        images = _inpaint_images(images, axes, (~removed[:, None]).to(images))
    return restore_channel_axis(images, axes).to(batch.dtype)


def _blur_spatial_axes(images: Tensor, axes: str, width: float) -> Tensor:
    sides = images.shape[2 + ("T" in axes) :]
    return apply_gaussian_blur(images, [width * prod(sides) ** (1 / len(sides))] * len(sides))


def _inpaint_images(images: Tensor, axes: str, keep_mask: Tensor) -> Tensor:
    """Return a weighted mean of the nearest kept pixels, so that no removed pixel contributes."""
    spatial_axes, masked = tuple(range(2, images.ndim)), images * keep_mask
    result = masked.sum(spatial_axes, True) / keep_mask.sum(spatial_axes, True).clamp_min(1)
    for width in _INPAINTING_WIDTHS:
        total, weight = (_blur_spatial_axes(tensor, axes, width) for tensor in (masked, keep_mask))
        result = (total + _MIN_INPAINTING_WEIGHT * result) / (weight + _MIN_INPAINTING_WEIGHT)
    return result
