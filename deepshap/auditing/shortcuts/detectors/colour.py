"""Classes that differ in white balance or in saturation."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from torch import Tensor

from deepshap.auditing.shortcuts.candidates import ClassDifference
from deepshap.auditing.shortcuts.detectors.probes import LossyProbe, ReversibleProbe

_HUES = ("redder", "yellower", "greener", "more cyan", "bluer", "more magenta")


@dataclass(frozen=True, eq=False)
class CastProbe(ReversibleProbe):
    """Scales each channel's contrast by the first three gains, and its mean by the last three."""

    type_name = statistic_name = "cast"
    kind = "colour"

    @staticmethod
    def adjust_image(image: Tensor, log_gains: Tensor) -> Tensor:
        if len(image) != 3:
            return image
        contrast_gain, mean_gain = log_gains.exp().view(2, 3, 1, 1)
        mean = image.mean((1, 2), keepdim=True)
        return (image - mean) * contrast_gain + mean * mean_gain

    @staticmethod
    def describe_difference(difference: ClassDifference) -> tuple[str, str]:
        red, green, blue = difference.shift.reshape(2, 3).sum(0)
        angle = np.arctan2(3**0.5 * (green - blue), 2 * red - green - blue)
        hue = _HUES[round(angle * 3 / np.pi) % 6]
        return f"{hue} images", f"are {hue} than the others"

    @staticmethod
    def measure_anomaly(difference: ClassDifference) -> float:
        return float(np.abs(difference.member_median[:3]).sum())


@dataclass(frozen=True, eq=False)
class SaturationProbe(LossyProbe):
    """Removes the fraction `amount` of each pixel's colour."""

    type_name = "saturation"
    kind = "colour"
    statistic_name = "greyness"
    amounts = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 1.0)
    change_text = "reducing saturation by {:.0%}"
    descriptions = (
        ("greyer images", "are greyer than the others"),
        ("more colourful images", "are more colourful than the others"),
    )
    has_control = True

    @staticmethod
    def degrade_image(image: Tensor, amount: float, rng: Generator) -> Tensor:
        return image.lerp(image.mean(0), amount)
