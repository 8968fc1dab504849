"""Classes that differ in sensor noise."""

from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor

from deepshap.auditing.shortcuts.detectors.probes import LossyProbe


@dataclass(frozen=True, eq=False)
class NoiseProbe(LossyProbe):
    """Adds Gaussian noise with the standard deviation `amount` to the source image."""

    type_name = kind = statistic_name = "noise"
    precedes_transform = True
    amounts = (0.003, 0.006, 0.01, 0.015, 0.022, 0.03, 0.04, 0.055, 0.075, 0.1, 0.14, 0.2)
    change_text = "adding {:.1%} noise"
    descriptions = (
        ("noise", "are noisier than the others"),
        ("less noise", "are less noisy than the others"),
    )

    @staticmethod
    def degrade_image(image: Tensor, amount: float, rng: Generator) -> Tensor:
        generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
        return image.add(torch.randn(image.shape, generator=generator), alpha=amount)
