"""Classes whose corners are darker or brighter, relative to the centre."""

from dataclasses import dataclass

from torch import Tensor

from deepshap.auditing.shortcuts.candidates import ClassDifference
from deepshap.auditing.shortcuts.detectors.probes import ReversibleProbe
from deepshap.auditing.shortcuts.image_statistics import compute_squared_radius


@dataclass(frozen=True, eq=False)
class VignettingProbe(ReversibleProbe):
    """Scales pixels by a gain whose logarithm grows with the squared distance from the centre."""

    type_name = kind = statistic_name = "vignetting"

    @staticmethod
    def adjust_image(image: Tensor, log_gains: Tensor) -> Tensor:
        return image * (log_gains * compute_squared_radius(image.shape[1:])).exp()

    @staticmethod
    def describe_difference(difference: ClassDifference) -> tuple[str, str]:
        adjective = "brighter" if difference.shift[0] > 0 else "darker"
        return f"{adjective} corners", f"have {adjective} corners than the others"

    @staticmethod
    def measure_anomaly(difference: ClassDifference) -> float:
        return abs(difference.member_median[0])
