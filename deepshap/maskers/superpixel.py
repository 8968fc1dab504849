"""Regions of an image or a volume, and the fills that replace the absent ones."""

from collections.abc import Sequence
from copy import copy
from math import ceil, prod
from numbers import Integral
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.core.axes import check_axes, infer_axes, move_channels_first, restore_channel_axis
from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.filters import apply_gaussian_blur
from deepshap.core.normalisation import Normalisation
from deepshap.maskers.base import Masker, broadcast_background, renumber_labels, to_validated_tensor

DEFAULT_SEGMENT_COUNT = 50
_RELATIVE_BLUR_SIGMA = 1 / 12  # standard deviation, as a fraction of each side
_COMPACTNESS = (0.2, 0.6, 2.0, 20.0)  # as fractions of the value range
_MAX_SLIC_PIXELS, _PIXELS_PER_REGION = 512**2, 1000  # above both, SLIC gets a smaller copy
_LAB_RANGE = 100  # SLIC converts three channels to CIELAB, and all others to [0, 1]


def segment_superpixels(image: Tensor, count: int = DEFAULT_SEGMENT_COUNT) -> Tensor:
    """Return the labels (*spatial) of about `count` SLIC regions of `image` (C, *spatial).

    The value range is arbitrary, but the channels must share it, so undo any normalisation first.
    """
    from skimage.segmentation import slic  # slow to import

    spatial = image.shape[1:]
    excess = prod(spatial) / max(_MAX_SLIC_PIXELS, _PIXELS_PER_REGION * count)
    step = ceil(excess ** (1 / len(spatial)) - 1e-9)
    pool: Any = F.adaptive_avg_pool2d if len(spatial) == 2 else F.adaptive_avg_pool3d
    downsampled = pool(image.detach().cpu().double(), [ceil(side / step) for side in spatial])
    pixels = downsampled.movedim(0, -1).numpy()
    scale = _LAB_RANGE if len(image) == 3 else 1
    # On fine texture, SLIC merges fragments into too few regions unless compactness is higher.
    for compactness in _COMPACTNESS:
        labels = slic(pixels, count, compactness * scale, start_label=0)
        if labels.max() + 1 >= 0.7 * count:
            break
    return torch.from_numpy(_upsample_labels(labels, spatial)).long()


class SuperpixelMasker(Masker):
    """Masks regions of an image, a volume or a series of frames.

    Args:
        segments: The approximate number of SLIC superpixels, the shape of a grid such as (7, 7), or
            a map of integer labels, either one for all inputs or a stack with one per input.
        fill: "blur", "mean" (the image's mean colour), a constant (one number, or one per channel),
            or a batch of preprocessed background images.
        mean: The mean of the inputs' normalisation. With `mean` and `std`, SLIC gets the true
            colours, and a constant `fill` is a colour before normalisation, so that 0 is black.
        std: The standard deviation of that normalisation.
        normalisation: A `Normalisation` that replaces `mean` and `std`.
        axes: An input's axes, such as "TCHW", if its shape is ambiguous.

    Raises:
        DeepShapError: If `segments`, `fill`, `mean` or `std` is invalid.
    """

    def __init__(
        self,
        segments: Any = DEFAULT_SEGMENT_COUNT,
        fill: Any = "blur",
        *,
        mean: Any = 0.0,
        std: Any = 1.0,
        normalisation: Normalisation | None = None,
        axes: str | None = None,
    ) -> None:
        self._segments, self.axes, self._input_index = _validate_segments(segments), axes, 0
        if isinstance(fill, str) and fill not in ("blur", "mean"):
            raise DeepShapError(
                f"{format_option('fill', fill)} is unknown. "
                'Use "blur", "mean", a constant or background images.'
            )
        self._fill = (
            fill if isinstance(fill, str) else to_validated_tensor(fill, "the fill's values")
        )
        self._normalisation = normalisation or _create_normalisation(mean, std)

    def select_input(self, index: int) -> "SuperpixelMasker":
        masker = copy(self)
        masker._input_index = index
        return masker

    def get_channel_axis(self, sample: Tensor) -> int | None:
        axes = self._infer_axes(sample)
        return axes.index("C") if "C" in axes else None

    def regions(self, sample: Tensor) -> Tensor:
        axes = self._infer_axes(sample)
        spatial = tuple(move_channels_first(sample, axes).shape[1:])
        if isinstance(self._segments, tuple):
            labels = _create_grid(self._segments, spatial)
        elif isinstance(self._segments, Tensor):
            labels = self._select_label_map(self._segments, spatial)
        else:
            pixels = self._normalisation.restore_pixels(self._to_channels_first(sample)[None])[0]
            labels = (_segment_frames if "T" in axes else segment_superpixels)(
                pixels, self._segments
            )
        return labels.unsqueeze(axis) if (axis := self.get_channel_axis(sample)) else labels

    def fills(self, sample: Tensor) -> Tensor:
        if isinstance(self._fill, Tensor) and self._fill.ndim > 1:
            return broadcast_background(self._fill, sample)
        axes, image = self._infer_axes(sample), self._to_channels_first(sample)
        per_channel = (-1, *[1] * (image.ndim - 1))
        if isinstance(self._fill, Tensor):
            _check_channels(self._fill.numel(), "fill", image)
            colour = self._fill.to(image).view(per_channel).expand_as(image)
            return broadcast_background(
                restore_channel_axis(self._normalisation.normalise_pixels(colour[None]), axes),
                sample,
            )
        if self._fill == "mean":
            fill = image.flatten(1).mean(1).view(per_channel).expand_as(image)
        else:
            sides = image.shape[1 + ("T" in axes) :]  # no frame is mixed with another
            fill = apply_gaussian_blur(image, [_RELATIVE_BLUR_SIGMA * side for side in sides])
        fill = fill if sample.is_floating_point() else fill.round()
        return restore_channel_axis(fill[None], axes).to(sample.dtype).contiguous()

    def get_settings(self) -> dict[str, Any]:
        fill: Any = self._fill
        if isinstance(fill, Tensor):
            fill = "background images" if fill.ndim > 1 else fill.tolist()
        is_label_map = isinstance(self._segments, Tensor)
        segments = "label map" if is_label_map else np.array(self._segments).tolist()
        return {"segments": segments, "fill": fill}

    def _infer_axes(self, sample: Tensor) -> str:
        (named_axes,) = check_axes(self.axes, [sample[None]]) or [None]
        if named_axes is None and sample.ndim == 2:  # whatever its aspect ratio
            return "HW"
        if "H" not in (axes := infer_axes(sample.shape, named_axes)):
            raise DeepShapError(
                f"an input has shape {tuple(sample.shape)}, which is not an image or volume. "
                "Pass a batch (N, C, H, W), or use FeatureMasker for vectors."
            )
        return axes

    def _to_channels_first(self, sample: Tensor) -> Tensor:
        """Return `sample` as (C, *spatial) in float64, which holds every pixel type exactly."""
        image = move_channels_first(sample, self._infer_axes(sample)).cpu().double()
        _check_channels(len(self._normalisation.mean), "mean or std", image)
        return image

    def _select_label_map(self, labels: Tensor, spatial: tuple[int, ...]) -> Tensor:
        if labels.shape[1:] == spatial and self._input_index < len(labels):
            return renumber_labels(labels[self._input_index])
        if labels.shape != spatial:
            raise DeepShapError(
                f"the label map has shape {tuple(labels.shape)}, but input {self._input_index} has "
                f"{spatial}. Label the image as the model sees it, without a channel axis, in "
                "one map for all inputs or one for each."
            )
        return renumber_labels(labels)


def _segment_frames(frames: Tensor, count: int) -> Tensor:
    """Return about `count` regions of `frames` (C, T, H, W), each within a single frame."""
    count_per_frame = round(count / frames.shape[1])
    labels, start = torch.zeros_like(frames[0], dtype=torch.long), 0
    for index, frame in enumerate(frames.unbind(1)):
        labels[index] = start + (
            segment_superpixels(frame, count_per_frame) if count_per_frame > 1 else 0
        )
        start = int(labels[index].max()) + 1
    return labels


def _validate_segments(segments: Any) -> int | tuple[int, ...] | Tensor:
    if isinstance(segments, Integral) and int(segments) > 0:
        return int(segments)
    if isinstance(segments, tuple | list) and all(isinstance(n, Integral) for n in segments):
        return tuple(int(cells) for cells in segments)
    if getattr(segments, "ndim", 0) > 1:
        labels = to_validated_tensor(segments, "the labels").cpu()
        if labels.long().to(labels.dtype).equal(labels):
            return labels.long()
    raise DeepShapError(
        f"{format_option('segments')} cannot be {' '.join(repr(segments).split()):.60}. Use a "
        "positive count, a grid's shape such as (7, 7), or an array of integer labels."
    )


def _create_normalisation(mean: Any, std: Any) -> Normalisation:
    means, stds = (
        to_validated_tensor(mean, "the means").flatten(),
        to_validated_tensor(std, "the stds").flatten(),
    )
    if not (stds > 0).all() or len({len(means), len(stds)} - {1}) > 1:
        raise DeepShapError(f"std is {stds.tolist()}. Use positive numbers, one or one per mean.")
    means, stds = torch.broadcast_tensors(means, stds)
    return Normalisation(tuple(means.tolist()), tuple(stds.tolist()))


def _check_channels(count: int, name: str, image: Tensor) -> None:
    if count not in (1, len(image)):
        raise DeepShapError(
            f"{name} has {count} numbers, but the image has {len(image)} channels. "
            "Give one number, or one per channel."
        )


def _create_grid(cells: tuple[int, ...], spatial: tuple[int, ...]) -> Tensor:
    if len(cells) != len(spatial) or not all(map(lambda n, side: 0 < n <= side, cells, spatial)):
        raise DeepShapError(
            f"a grid of {cells} cells does not fit an image of size {spatial}. "
            "Give one count per axis, from 1 to that side's length."
        )
    return torch.from_numpy(_upsample_labels(np.arange(prod(cells)).reshape(cells), spatial))


def _upsample_labels(labels: np.ndarray, spatial: Sequence[int]) -> np.ndarray:
    for axis, side in enumerate(spatial):
        labels = labels.take(np.arange(side) * labels.shape[axis] // side, axis)
    return labels
