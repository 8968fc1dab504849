"""Classes that differ in their frequency spectrum, whatever process caused that."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from deepshap.auditing.shortcuts.audited_images import AuditedImages
from deepshap.auditing.shortcuts.candidates import (
    Candidate,
    ClassDifference,
    Proposal,
    SelectedByStatistic,
    find_class_differences,
    propose_differences,
)
from deepshap.auditing.shortcuts.descriptors import crop_tiles
from deepshap.auditing.shortcuts.detectors.probes import ReversibleProbe
from deepshap.auditing.shortcuts.image_statistics import SPECTRUM_SHAPE
from deepshap.auditing.shortcuts.image_tensors import quantise_image
from deepshap.auditing.shortcuts.interventions import Action, ActionText, clamp_like

_MAX_LOG_GAIN = 3
_MIN_RESIDUAL_LOG_GAIN = 0.5  # below it, a difference may come from the scenes
_RESIDUAL_COUNT = 8


@dataclass(frozen=True, eq=False)
class SpectrumProbe(ReversibleProbe):
    """Filters the source image, so that each frequency has the amplitude that the class has."""

    type_name = kind = statistic_name = "spectrum"
    precedes_transform = True
    specificity = "generic"

    @staticmethod
    def estimate_log_gains(difference: ClassDifference) -> np.ndarray:
        # Relative to the lowest frequencies, whose amplitude is the image's contrast.
        return (difference.shift - difference.shift[0]).clip(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)

    @staticmethod
    def adjust_image(image: Tensor, log_gains: Tensor) -> Tensor:
        grey = image.mean(0)
        spectrum = torch.fft.rfft2(grey)
        gains = _interpolate_bins(log_gains, spectrum.shape)
        return image + torch.fft.irfft2(spectrum * gains.expm1(), grey.shape)

    @staticmethod
    def describe_difference(difference: ClassDifference) -> tuple[str, str]:
        log_gains = SpectrumProbe.estimate_log_gains(difference)
        strongest = int(np.abs(log_gains).argmax())
        row, column = divmod(strongest, SPECTRUM_SHAPE[1])
        period = SPECTRUM_SHAPE[0] / max(np.hypot(min(row, SPECTRUM_SHAPE[0] - row), column), 1)
        texture = f"{'more' if log_gains[strongest] > 0 else 'less'} fine texture"
        detail = f"most at a period of {period:.2g} pixels"
        return texture, f"have {texture} than the others ({detail})"

    @staticmethod
    def measure_anomaly(difference: ClassDifference) -> float:
        return float(SpectrumProbe.estimate_log_gains(difference).max())


@dataclass(frozen=True, eq=False)
class Residual(SelectedByStatistic):
    """Adds a member's content at the frequencies where its class has more, repeated as a tile.

    It transfers additive patterns such as scan lines, which filtering cannot create.
    """

    tiles: Tensor  # (count, 64, 64) uint8, in which 128 is no change
    control_tiles: Tensor  # the same frequencies of other classes' images

    type_name = "residual"
    precedes_transform = True

    @property
    def actions(self) -> dict[Action, ActionText]:
        return {"add": ActionText("transferring it", "transferring another class's")}

    def apply(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        return self._add_tile(image, self.tiles, rng)

    def create_pair(
        self, action: Action, image: Tensor, rng: Generator, mask: Tensor | None
    ) -> list[Tensor]:
        return [self._add_tile(image, tiles, rng) for tiles in (self.tiles, self.control_tiles)]

    @staticmethod
    def _add_tile(image: Tensor, tiles: Tensor, rng: Generator) -> Tensor:
        tile = (tiles[rng.integers(len(tiles))].float() - 128) / 255
        height, width = image.shape[1:]
        residual = tile.repeat(ceil(height / len(tile)), ceil(width / len(tile)))
        return clamp_like(image + residual[:height, :width], image)


def propose_residuals(images: AuditedImages) -> Iterator[Proposal]:
    """Propose a candidate for each class that has clearly more of a few frequencies."""

    def create_candidates(difference: ClassDifference) -> list[Candidate]:
        # Only peaks: a broad excess is the scenes' own detail, which any model responds to.
        bins = SpectrumProbe.estimate_log_gains(difference).reshape(SPECTRUM_SHAPE)
        cyclic_bins = np.pad(bins, ((2, 2), (0, 0)), "wrap")
        baseline = scipy.ndimage.median_filter(cyclic_bins, 5, mode="nearest")[2:-2]
        log_gains = torch.from_numpy(bins - baseline.clip(0)).flatten()
        if log_gains.max() < _MIN_RESIDUAL_LOG_GAIN:
            return []
        # Wiener's filter: the fraction of each bin's power that the other classes lack.
        fractions = -(-2 * log_gains).expm1() * (log_gains >= _MIN_RESIDUAL_LOG_GAIN)

        def extract_residuals(is_donor: np.ndarray) -> Tensor:
            donors = images.sample_indices(is_donor, _RESIDUAL_COUNT)
            tiles = images.map_images(lambda i: crop_tiles(images.load_source_pixels(i)), donors)
            spectra = torch.fft.rfft2(torch.stack(tiles).mean(1))
            weights = (2 * _interpolate_bins(fractions, spectra.shape[1:])).clamp(
                max=fractions.max()
            )
            return quantise_image(torch.fft.irfft2(spectra * weights) + 128 / 255)

        residuals = extract_residuals(difference.is_member), extract_residuals(difference.is_other)
        texts = SpectrumProbe.describe_difference(difference)
        residual = Residual(*difference.selector, *residuals)
        return [difference.create_candidate("spectrum", residual, *texts, "generic")]

    differences = find_class_differences(images, "spectrum")
    return propose_differences(
        "spectrum", differences, create_candidates, SpectrumProbe.measure_anomaly
    )


def _interpolate_bins(values: Tensor, shape: torch.Size) -> Tensor:
    """Interpolate one value per bin of the statistic to a spectrum of `shape`."""
    bins = values.view(SPECTRUM_SHAPE)
    cyclic_bins = torch.cat([bins, bins[:1]])[None, None]
    size = (shape[0] + 1, shape[1])
    return F.interpolate(cyclic_bins, size, mode="bilinear", align_corners=True)[0, 0, :-1]
