"""The statistics by which detectors compare classes. Each maps a batch to (N, columns).

Saved findings hold weights on these columns, so a changed definition needs a new name.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TILE_SIDE = 64
BORDER_WIDTH = 1 / 8  # as a fraction of each side
BLACK_LEVEL = 0.01  # keeps the logarithms of black images finite
SPECTRUM_SHAPE = (16, 9)  # bins of the half plane of frequencies

_GRID_SIDE = 32
_MIN_ENERGY = 1e-4


class ImageBatch:
    """Two views of N images, and the intermediate results that statistics share.

    Args:
        previews: (N, 3, 128, 128) the model's inputs as pixels.
        tiles: (N, 3, 64, 64) the centres of the source images, not resized.
    """

    def __init__(self, previews: Tensor, tiles: Tensor) -> None:
        self.previews, self.tiles = previews, tiles

    @cached_property
    def grey(self) -> Tensor:
        return self.previews.mean(1, keepdim=True)

    @cached_property
    def grey_tiles(self) -> Tensor:
        return self.tiles.mean(1, keepdim=True)

    @cached_property
    def colours(self) -> Tensor:
        return F.adaptive_avg_pool2d(self.previews, _GRID_SIDE)

    @cached_property
    def appearance(self) -> Tensor:
        """(N, 7, 32, 32) colour, texture in two directions, saturation and flatness."""
        slopes = [self.grey.diff(dim=axis).abs() for axis in (2, 3)]
        texture = torch.cat([F.adaptive_avg_pool2d(slope, _GRID_SIDE) for slope in slopes], 1)
        saturation = (self.colours - self.colours.mean(1, keepdim=True)).abs().mean(1, keepdim=True)
        flatness = (texture.sum(1, keepdim=True) < 0.004).float()
        return torch.cat([self.colours, texture, saturation, flatness], 1)

    def measure_region(self, masks: Tensor) -> Tensor:
        """Return (N, 7) the log of the mean appearance within masks (N or 1, H, W)."""
        weights = F.adaptive_avg_pool2d(masks[:, None].to(self.previews), _GRID_SIDE)
        totals = (self.appearance * weights).sum((2, 3))
        return (totals / weights.sum((2, 3)).clamp(min=1e-3) + BLACK_LEVEL).log()


def create_border_mask(size: tuple[int, ...], width: float = BORDER_WIDTH) -> Tensor:
    """Create a mask (H, W) that is 1 within `width` of an edge."""
    rows, columns = (max(round(length * width), 1) for length in size)
    mask = torch.ones(size)
    mask[rows:-rows, columns:-columns] = 0
    return mask


def compute_squared_radius(size: tuple[int, ...]) -> Tensor:
    """Compute (H, W) the squared distance from the centre, which is 1 in the corners."""
    rows, columns = (torch.linspace(-1, 1, length).square() for length in size)
    return (rows[:, None] + columns) / 2


def _measure_brightness(batch: ImageBatch) -> Tensor:
    return (batch.colours.mean((2, 3)) + BLACK_LEVEL).log().mean(1, keepdim=True)


def _measure_cast(batch: ImageBatch) -> Tensor:
    # The mean colour depends on the scene, but edges are grey on average under white light
    # (van de Weijer et al., "Edge-based color constancy", 2007).
    energy = sum(batch.colours.diff(dim=axis).square().mean((2, 3)) for axis in (2, 3))
    levels = (batch.colours.mean((2, 3)) + BLACK_LEVEL).log()
    tints = torch.stack([(energy + torch.tensor(BLACK_LEVEL**4)).log() / 2, levels], 1)
    return (tints - tints.mean(2, keepdim=True)).flatten(1)


def _measure_greyness(batch: ImageBatch) -> Tensor:
    """Measure how little the colours vary within an image. A cast does not change it."""
    balanced = batch.colours / (batch.colours.mean((2, 3), keepdim=True) + BLACK_LEVEL)
    deviation = (balanced - balanced.mean(1, keepdim=True)).abs().mean((1, 2, 3))
    return -(deviation + BLACK_LEVEL).log()[:, None]


def _measure_contrast(batch: ImageBatch) -> Tensor:
    """Measure the deviation and the range, relative to the mean, so that exposure cancels."""
    grey = batch.colours.mean(1).flatten(1)
    spreads = torch.stack([grey.std(1), grey.amax(1) - grey.amin(1)], 1)
    return ((spreads + BLACK_LEVEL) / (grey.mean(1, keepdim=True) + BLACK_LEVEL)).log()


def _measure_vignetting(batch: ImageBatch) -> Tensor:
    """Measure the slope of log brightness against the squared radius."""
    radius = compute_squared_radius((_GRID_SIDE, _GRID_SIDE)).to(batch.colours).flatten()
    radius = radius - radius.mean()
    levels = (batch.colours.mean(1).flatten(1) + BLACK_LEVEL).log()
    return (levels * radius).sum(1, keepdim=True) / radius.square().sum()


def _measure_curvature(grey: Tensor) -> Tensor:
    vertical, horizontal = (grey.diff(n=2, dim=axis).abs().mean((2, 3)) for axis in (2, 3))
    return (vertical + horizontal + _MIN_ENERGY).log()


def _measure_blur(batch: ImageBatch) -> Tensor:
    """Measure coarse detail relative to the finest, so that contrast cancels."""
    return _measure_curvature(F.avg_pool2d(batch.grey, 4)) - _measure_curvature(batch.grey)


def _measure_upsampling(batch: ImageBatch) -> Tensor:
    grey = batch.grey_tiles
    return _measure_curvature(F.avg_pool2d(grey, 3)) - _measure_curvature(grey)


def _measure_noise(batch: ImageBatch) -> Tensor:
    """Measure the detail in the flattest quarter of the tile, at the two finest scales.

    It ignores colour, since JPEG removes most of the noise in that.
    """
    columns = []
    for grey in (batch.grey_tiles, F.avg_pool2d(batch.grey_tiles, 2)):
        energies = F.avg_pool2d(grey.diff(dim=2).diff(dim=3).abs(), 5).flatten(1)
        columns.append(energies.sort(1).values[:, energies.shape[1] // 4])
    return (torch.stack(columns, 1) + 0.002).log()


def _measure_blockiness(batch: ImageBatch) -> Tensor:
    """Measure the steps at JPEG's block boundaries, relative to those within blocks."""
    grey = batch.grey_tiles[:, 0]
    steps = grey.diff(dim=1).abs().sqrt().mean(2) + grey.diff(dim=2).abs().sqrt().mean(1)
    return ((steps[:, 7::8].mean(1) + BLACK_LEVEL) / (steps.mean(1) + BLACK_LEVEL)).log()[:, None]


def _measure_spectrum(batch: ImageBatch) -> Tensor:
    """Measure the log amplitude in each frequency bin."""
    grey = batch.grey_tiles
    window = torch.hann_window(TILE_SIDE, device=grey.device)
    windowed = (grey - grey.mean((2, 3), keepdim=True)) * window[:, None] * window
    power = torch.view_as_real(torch.fft.rfft2(windowed)).square().sum(-1)
    # Padding centres bin (i, j) on the frequency (i, j) / 16 cycles per pixel.
    power = F.pad(power.roll(2, 2), (2, 1, 0, 0), mode="replicate")
    return (F.avg_pool2d(power, 4).flatten(1) + 0.01).log() / 2


def _measure_border(batch: ImageBatch) -> Tensor:
    """Measure a wide and a narrow border relative to the centre, so that exposure cancels."""
    size = (_GRID_SIDE, _GRID_SIDE)
    wide, narrow = (create_border_mask(size, BORDER_WIDTH / n)[None] for n in (1, 4))
    centre = batch.measure_region(1 - wide)
    return torch.cat([batch.measure_region(mask) - centre for mask in (wide, narrow)], 1)


class Statistic(NamedTuple):
    """A function of an `ImageBatch`, and the number of columns that it returns."""

    measure: Callable[[ImageBatch], Tensor]
    column_count: int


STATISTICS = {
    "brightness": Statistic(_measure_brightness, 1),
    "cast": Statistic(_measure_cast, 6),
    "greyness": Statistic(_measure_greyness, 1),
    "contrast": Statistic(_measure_contrast, 2),
    "vignetting": Statistic(_measure_vignetting, 1),
    "blur": Statistic(_measure_blur, 1),
    "upsampling": Statistic(_measure_upsampling, 1),
    "noise": Statistic(_measure_noise, 2),
    "blockiness": Statistic(_measure_blockiness, 1),
    "spectrum": Statistic(_measure_spectrum, SPECTRUM_SHAPE[0] * SPECTRUM_SHAPE[1]),
    "border": Statistic(_measure_border, 14),
}
