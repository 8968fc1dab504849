"""The scale and channel order of a model's input, and the conversion back to pixels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Normalisation:
    """The map (pixel − mean) / std, per channel, from RGB pixels in [0, 1] to a model's scale.

    It unpacks as `mean, std`. Both are in the order of the model's channels.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False  # the model takes blue first, as OpenCV reads it

    def __iter__(self) -> Iterator[tuple[float, ...]]:
        return iter((self.mean, self.std))

    @classmethod
    def from_bounds(cls, black: float, white: float) -> "Normalisation":
        """Return the normalisation that maps pixel 0 to `black` and pixel 1 to `white`."""
        span = white - black or 1.0
        return cls((-black / span,), (1 / span,))

    @classmethod
    def from_range(cls, image: Tensor) -> "Normalisation":
        """Return the normalisation under which `image`'s minimum is black and its maximum white."""
        # torch cannot compare unsigned 16-bit integers, and not every GPU has float64.
        return cls.from_bounds(*map(float, image.cpu().double().aminmax()))

    def is_equivalent(self, other: "Normalisation") -> bool:
        """Return whether `other` is equal up to rounding and broadcasting over the channels."""
        first, second = np.array([*self]), np.array([*other])
        can_broadcast = 1 in (first.shape[1], second.shape[1]) or first.shape == second.shape
        return can_broadcast and self.bgr == other.bgr and np.allclose(first, second, atol=1e-4)

    def normalise_pixels(self, pixels: Tensor) -> Tensor:
        """Convert pixels (N, C, ...) to the model's inputs."""
        mean, std = self._get_statistics(pixels)
        return (self._reorder_channels(pixels) - mean).div_(std)

    def restore_pixels(self, batch: Tensor) -> Tensor:
        """Convert the model's inputs (N, C, ...) to RGB pixels."""
        mean, std = self._get_statistics(batch)
        return self._reorder_channels((batch * std).add_(mean))

    def _reorder_channels(self, batch: Tensor) -> Tensor:
        return batch.flip(1) if self.bgr else batch

    def _get_statistics(self, batch: Tensor) -> Tensor:
        dtype = torch.promote_types(batch.dtype, torch.float32)
        statistics = torch.tensor([*self], dtype=dtype, device=batch.device)
        return statistics.view(2, -1, *[1] * (batch.ndim - 2))


def to_pixels(batch: Tensor, normalisation: Normalisation | None) -> Tensor:
    """Convert inputs (N, C, ...) to [0, 1]. Without `normalisation`, each uses its own range."""
    images = batch.float()
    if normalisation is not None:
        return normalisation.restore_pixels(images).clamp_(0, 1)
    axes = tuple(range(1, images.ndim))
    low, high = images.amin(axes, keepdim=True), images.amax(axes, keepdim=True)
    return ((images - low) / (high - low)).nan_to_num(0.5)
