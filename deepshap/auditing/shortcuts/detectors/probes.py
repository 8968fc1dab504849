"""The two forms of probe, an intervention that changes a property of the whole image."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from deepshap.auditing.shortcuts.audited_images import AuditedImages
from deepshap.auditing.shortcuts.candidates import (
    Candidate,
    ClassDifference,
    Kind,
    Proposal,
    SelectedByStatistic,
    Specificity,
    find_class_differences,
    propose_differences,
)
from deepshap.auditing.shortcuts.descriptors import PREVIEW_SIDE, crop_tiles
from deepshap.auditing.shortcuts.image_statistics import STATISTICS, ImageBatch
from deepshap.auditing.shortcuts.image_tensors import match_channels, resize_batch
from deepshap.auditing.shortcuts.interventions import Action, ActionText, clamp_like

_CALIBRATION_IMAGE_COUNT = 12
_OPPOSITE = "the opposite change"


@dataclass(frozen=True, eq=False)
class ReversibleProbe(SelectedByStatistic):
    """A probe whose parameters are logarithms of gains, so that negating them undoes it."""

    log_gains: list[float]

    kind: ClassVar[Kind]
    statistic_name: ClassVar[str]
    specificity: ClassVar[Specificity] = "named"

    @staticmethod
    @abstractmethod
    def adjust_image(image: Tensor, log_gains: Tensor) -> Tensor:
        """Apply the gains to `image`."""

    @staticmethod
    @abstractmethod
    def describe_difference(difference: ClassDifference) -> tuple[str, str]:
        """Return the candidate's title and predicate."""

    @staticmethod
    @abstractmethod
    def measure_anomaly(difference: ClassDifference) -> float:
        """Measure how far the class is from ordinary images."""

    @staticmethod
    def estimate_log_gains(difference: ClassDifference) -> np.ndarray:
        """Estimate the gains that turn the other classes' images into members."""
        return difference.shift

    @classmethod
    def propose_candidates(cls, images: AuditedImages) -> Iterator[Proposal]:
        """Propose a candidate for each class that differs in the probe's statistic."""

        def create_candidates(difference: ClassDifference) -> list[Candidate]:
            probe = cls(*difference.selector, cls.estimate_log_gains(difference).tolist())
            texts = cls.describe_difference(difference)
            return [difference.create_candidate(cls.kind, probe, *texts, cls.specificity)]

        differences = find_class_differences(images, cls.statistic_name)
        return propose_differences(cls.kind, differences, create_candidates, cls.measure_anomaly)

    @property
    def actions(self) -> dict[Action, ActionText]:
        return {
            "remove": ActionText("undoing it", _OPPOSITE),
            "add": ActionText("applying it", _OPPOSITE),
        }

    def apply(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        return clamp_like(self.adjust_image(image, torch.tensor(self.log_gains)), image)

    def remove(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        return clamp_like(self.adjust_image(image, -torch.tensor(self.log_gains)), image)


@dataclass(frozen=True, eq=False)
class LossyProbe(SelectedByStatistic):
    """A probe that destroys information, so that only the cleaner side can be changed.

    Its statistic increases with the degradation.
    """

    amount: float
    is_class_cleaner: bool  # whether degrading an image removes the shortcut instead of adding it

    kind: ClassVar[Kind]
    statistic_name: ClassVar[str]
    amounts: ClassVar[Sequence[float]]  # those that calibration tries, the mildest first
    change_text: ClassVar[str]
    # The title and the predicate of a class that is more degraded, then of one that is cleaner.
    descriptions: ClassVar[tuple[tuple[str, str], tuple[str, str]]]
    # The opposite of noise is noise too, so such a degradation has no control.
    has_control: ClassVar[bool] = False

    @staticmethod
    @abstractmethod
    def degrade_image(image: Tensor, amount: float, rng: Generator) -> Tensor:
        """Degrade `image` by `amount`."""

    @classmethod
    def propose_candidates(cls, images: AuditedImages) -> Iterator[Proposal]:
        """Propose a candidate for each class that differs in the probe's statistic."""

        def measure_degradation(difference: ClassDifference) -> float:
            return float(difference.advantages.sum())

        def create_candidates(difference: ClassDifference) -> list[Candidate]:
            is_cleaner = measure_degradation(difference) < 0
            probe = cls(
                *difference.selector, cls._calibrate_amount(difference, is_cleaner), is_cleaner
            )
            return [difference.create_candidate(cls.kind, probe, *cls.descriptions[is_cleaner])]

        differences = find_class_differences(images, cls.statistic_name)
        return propose_differences(cls.kind, differences, create_candidates, measure_degradation)

    @classmethod
    def _calibrate_amount(cls, difference: ClassDifference, is_class_cleaner: bool) -> float:
        """Find the amount that shifts the cleaner side's statistic as far as the sides differ."""
        images, rng = difference.images, np.random.default_rng(0)
        is_clean = difference.is_member if is_class_cleaner else difference.is_other

        def load_view(index: int) -> Tensor:
            if cls.precedes_transform:
                return crop_tiles(images.load_source_pixels(index))
            return images.load_pixels(index)

        def measure_views(views: list[Tensor]) -> np.ndarray:
            if not cls.precedes_transform:
                views = [resize_batch(view[None], PREVIEW_SIDE)[0] for view in views]
            rgb = torch.stack([match_channels(view, 3) for view in views]).clamp(0, 1)
            return STATISTICS[cls.statistic_name].measure(ImageBatch(rgb, rgb)).numpy()

        indices = images.sample_indices(is_clean, _CALIBRATION_IMAGE_COUNT)
        views = images.map_images(load_view, indices)
        target = measure_views(views) + difference.shift * (-1 if is_class_cleaner else 1)
        errors = []
        for amount in cls.amounts:
            values = measure_views([cls.degrade_image(view, amount, rng) for view in views])
            errors.append((np.median(values - target, 0) / difference.deviations).sum())
            if errors[-1] >= 0:
                break
        return cls.amounts[int(np.abs(errors).argmin())]

    @property
    def actions(self) -> dict[Action, ActionText]:
        text = ActionText(self.change_text.format(self.amount), _OPPOSITE * self.has_control)
        return {"remove" if self.is_class_cleaner else "add": text}

    def apply(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        return image if self.is_class_cleaner else self._degrade_and_clamp(image, rng)

    def remove(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        return self._degrade_and_clamp(image, rng) if self.is_class_cleaner else image

    def _degrade_and_clamp(self, image: Tensor, rng: Generator) -> Tensor:
        return clamp_like(self.degrade_image(image, self.amount, rng), image)
