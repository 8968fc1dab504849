"""Classes that differ in brightness or in contrast."""

from dataclasses import dataclass

from torch import Tensor

from deepshap.auditing.shortcuts.candidates import ClassDifference
from deepshap.auditing.shortcuts.detectors.probes import ReversibleProbe

# The statistics of typical photographs.
_TYPICAL_BRIGHTNESS = -0.8
_TYPICAL_CONTRAST = -0.8


@dataclass(frozen=True, eq=False)
class BrightnessProbe(ReversibleProbe):
    """Scales all pixels."""

    type_name = kind = statistic_name = "brightness"

    @staticmethod
    def adjust_image(image: Tensor, log_gains: Tensor) -> Tensor:
        return image * log_gains.exp()

    @staticmethod
    def describe_difference(difference: ClassDifference) -> tuple[str, str]:
        adjective = "brighter" if difference.shift[0] > 0 else "darker"
        return f"{adjective} images", f"are {adjective} than the others"

    @staticmethod
    def measure_anomaly(difference: ClassDifference) -> float:
        return abs(difference.member_median[0] - _TYPICAL_BRIGHTNESS)


@dataclass(frozen=True, eq=False)
class ContrastProbe(ReversibleProbe):
    """Scales each pixel's distance from the image's mean."""

    type_name = kind = statistic_name = "contrast"

    @staticmethod
    def adjust_image(image: Tensor, log_gains: Tensor) -> Tensor:
        return image.mean().lerp(image, log_gains.mean().exp())

    @staticmethod
    def describe_difference(difference: ClassDifference) -> tuple[str, str]:
        adjective = "higher" if difference.shift.mean() > 0 else "lower"
        return f"{adjective} contrast", f"have {adjective} contrast than the others"

    @staticmethod
    def measure_anomaly(difference: ClassDifference) -> float:
        return abs(difference.member_median[0] - _TYPICAL_CONTRAST)
