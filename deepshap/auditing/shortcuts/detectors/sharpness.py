"""Classes that differ in focus, or in the resolution from which they were enlarged."""

from dataclasses import dataclass

import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from deepshap.auditing.shortcuts.detectors.probes import LossyProbe
from deepshap.auditing.shortcuts.image_tensors import resize_image
from deepshap.core.filters import blur_images


@dataclass(frozen=True, eq=False)
class BlurProbe(LossyProbe):
    """Applies a Gaussian filter whose σ is the fraction `amount` of the image's side."""

    type_name = statistic_name = "blur"
    kind = "sharpness"
    amounts = (0.003, 0.004, 0.005, 0.0065, 0.008, 0.01, 0.015, 0.022)
    change_text = "blurring"
    descriptions = (
        ("blur", "are blurrier than the others"),
        ("sharper images", "are sharper than the others"),
    )
    has_control = True

    @staticmethod
    def degrade_image(image: Tensor, amount: float, rng: Generator) -> Tensor:
        return blur_images(image, amount)


@dataclass(frozen=True, eq=False)
class ResolutionProbe(LossyProbe):
    """Shrinks the source image by the factor `amount`, and enlarges it again."""

    type_name = kind = "resolution"
    statistic_name = "upsampling"
    precedes_transform = True
    amounts = (1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 6.0, 8.0)
    change_text = "dividing the resolution by {:g}"
    descriptions = (
        ("lower resolution", "have a lower resolution than the others"),
        ("higher resolution", "have a higher resolution than the others"),
    )

    @staticmethod
    def degrade_image(image: Tensor, amount: float, rng: Generator) -> Tensor:
        size = image.shape[1:]
        small = resize_image(image, [max(round(length / amount), 1) for length in size])
        return F.interpolate(small[None], size, mode="bicubic")[0]
