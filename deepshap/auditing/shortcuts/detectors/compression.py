"""Classes that differ in JPEG quality."""

import io
from dataclasses import dataclass

import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor

from deepshap.auditing.shortcuts.detectors.probes import LossyProbe
from deepshap.auditing.shortcuts.image_tensors import convert_from_pil, convert_to_pil


@dataclass(frozen=True, eq=False)
class CompressionProbe(LossyProbe):
    """Encodes the source image as a JPEG file of quality `amount`, and decodes it."""

    type_name = kind = "compression"
    statistic_name = "blockiness"
    precedes_transform = True
    amounts = (85, 70, 55, 40, 30, 25, 20, 15, 10, 5)
    change_text = "compressing to JPEG quality {:g}"
    descriptions = (
        ("JPEG compression", "are more strongly compressed than the others"),
        ("less JPEG compression", "are less strongly compressed than the others"),
    )

    @staticmethod
    def degrade_image(image: Tensor, amount: float, rng: Generator) -> Tensor:
        if len(image) not in (1, 3):
            bands = image.split(1)
            return torch.cat([CompressionProbe.degrade_image(x, amount, rng) for x in bands])
        file = io.BytesIO()
        convert_to_pil(image).save(file, "jpeg", quality=round(amount))
        return convert_from_pil(Image.open(file))
