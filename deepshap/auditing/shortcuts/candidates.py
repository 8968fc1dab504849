"""What detectors propose, and the comparison of classes that most of them start from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
import scipy

from deepshap.auditing.shortcuts.audited_images import MIN_IMAGE_COUNT, AuditedImages
from deepshap.auditing.shortcuts.descriptors import Descriptors
from deepshap.auditing.shortcuts.interventions import Intervention, Members, rank_positive_scores

Kind = Literal[
    "pattern",
    "colour",
    "brightness",
    "contrast",
    "vignetting",
    "sharpness",
    "resolution",
    "noise",
    "compression",
    "spectrum",
    "border",
    "background",
    "probe",
]
# How precisely a candidate names its cause. It decides which of several duplicates is reported.
Specificity = Literal["exact", "named", "generic"]

# The probability that some class differs in a statistic by chance, which only costs a test.
_FALSE_ALARM_RATE = 0.2
_MIN_AUC = 0.65  # the probability that a class's image exceeds another image in a statistic


@dataclass(frozen=True, eq=False)
class Candidate:
    """A suspected shortcut that is ready to be tested.

    Attributes:
        kind: Its category.
        images: The images of the model in whose results it was detected.
        class_index: The class that it may stand for, or None if it occurs in all classes.
        intervention: Adds and removes it.
        members: The images that have it.
        title: A noun phrase, such as "a mark (bottom right, orange)".
        predicate: What its members do, such as "are darker than the others".
        specificity: How precisely `title` names the cause.
        is_replayed: Whether it comes from saved findings.
        search_cost: Charged to the budget for each image that is searched for it.
        sample: The images that were searched for it, or None for all.
    """

    kind: Kind
    images: AuditedImages
    class_index: int | None
    intervention: Intervention
    members: Members
    title: str
    predicate: str
    specificity: Specificity = "named"
    is_replayed: bool = False
    search_cost: float = 0
    sample: Sequence[int] | None = None

    @cached_property
    def is_member(self) -> np.ndarray:
        """(N,) whether each image has the shortcut."""
        return np.isin(np.arange(len(self.images)), list(self.members))

    @cached_property
    def is_searched(self) -> np.ndarray:
        """(N,) whether `members` would list each image if it had the shortcut."""
        indices = np.arange(len(self.images))
        return np.isin(indices, indices if self.sample is None else self.sample)

    def search_all_images(self) -> "Candidate":
        """Return this candidate with its members among all images."""
        if self.sample is None:
            return self
        return replace(self, members=self.intervention.find_members(self.images), sample=None)

    @property
    def label(self) -> str | None:
        return None if self.class_index is None else self.images.get_label(self.class_index)


class Proposal(NamedTuple):
    """A deferred search for candidates, so that only those within the budget cost time."""

    kind: Kind
    create_candidates: Callable[[], Sequence[Candidate]]
    cost: int = 0  # charged to the budget for creating them
    is_requested: bool = (
        False  # by the user, so that it counts as untested if it gives no candidate
    )


@dataclass(frozen=True, eq=False)
class SelectedByStatistic(Intervention):
    """An intervention whose members lie beyond a threshold on a statistic of the descriptors."""

    statistic: str
    weights: list[float]
    threshold: float

    def compute_scores(self, descriptors: Descriptors) -> np.ndarray:
        scores = descriptors[self.statistic].astype(np.float32) @ np.array(self.weights, np.float32)
        if self.mask_field:
            scores = np.where(descriptors[self.mask_field].any(1), scores, self.threshold)
        return scores - self.threshold


@dataclass(frozen=True, eq=False)
class ClassDifference:
    """How the images predicted as a class differ from the others in one statistic."""

    images: AuditedImages
    statistic: str
    class_index: int
    is_measured: np.ndarray  # (N,) whether an image has the statistic
    advantages: np.ndarray  # per column, the AUC minus 0.5
    deviations: np.ndarray  # per column, the standard deviation over all images

    @cached_property
    def is_other(self) -> np.ndarray:
        return self.is_measured & (self.images.predictions != self.class_index)

    @cached_property
    def is_member(self) -> np.ndarray:
        """(N,) whether an image is of the class and lies beyond the threshold."""
        _, weights, threshold = self.selector
        is_beyond = self._get_values(self.is_measured) @ np.array(weights, np.float32) > threshold
        is_member = self.is_measured & ~self.is_other
        is_member[self.is_measured] &= is_beyond
        return is_member

    @cached_property
    def selector(self) -> tuple[str, list[float], float]:
        """The fields of `SelectedByStatistic` that separate the class best."""
        weights = (self.advantages * np.abs(self.advantages) / self.deviations).astype(np.float32)
        scores = self._get_values(self.is_measured) @ weights
        is_other, order = self.is_other[self.is_measured], np.argsort(-scores, kind="stable")
        # The largest distance between the two distributions, as in the Kolmogorov-Smirnov test.
        steps = np.where(is_other[order], -1 / is_other.sum(), 1 / (~is_other).sum())
        last_score = scores[order[steps.cumsum()[:-1].argmax()]]
        next_score = scores.max(initial=scores.min() - 1, where=scores < last_score)
        return self.statistic, weights.tolist(), float(last_score + next_score) / 2

    @cached_property
    def member_median(self) -> np.ndarray:
        return np.median(self._get_values(self.is_member), 0)

    @cached_property
    def shift(self) -> np.ndarray:
        """The members' median minus the other classes' median."""
        return self.member_median - np.median(self._get_values(self.is_other), 0)

    def create_candidate(
        self,
        kind: Kind,
        intervention: Intervention,
        title: str,
        predicate: str,
        specificity: Specificity = "named",
    ) -> Candidate:
        """Create the candidate that tests this difference with `intervention`."""
        scores = intervention.compute_scores(self.images.descriptors)
        members: Members = dict.fromkeys(rank_positive_scores(scores))
        return Candidate(
            kind,
            self.images,
            self.class_index,
            intervention,
            members,
            title,
            predicate,
            specificity,
        )

    def _get_values(self, is_selected: np.ndarray) -> np.ndarray:
        return self.images.descriptors[self.statistic][is_selected].astype(np.float32)


def find_class_differences(
    images: AuditedImages, statistic: str, is_measured: np.ndarray | None = None
) -> list[ClassDifference]:
    """Find the classes that differ in `statistic`, the clearest first.

    It uses Mann and Whitney's test on each column, with Bonferroni's correction.
    """
    is_measured = np.ones(len(images), bool) if is_measured is None else is_measured
    values, groups = images.descriptors[statistic][is_measured], images.predictions[is_measured] + 1
    total, counts = len(values), np.bincount(groups, minlength=images.predictions.max() + 2)
    if total < 2 * MIN_IMAGE_COUNT:
        return []
    rank_sums, deviations = [], []
    for column in values.T:
        column = column.astype(np.float32)
        _, inverse, tie_counts = np.unique(column, return_inverse=True, return_counts=True)
        ranks = (tie_counts.cumsum() - tie_counts / 2)[inverse] - total / 2
        rank_sums.append(np.bincount(groups, ranks, len(counts)))
        deviations.append(max(column.std(), 1e-3))
    pair_counts = (counts * (total - counts)).clip(1)
    advantages = np.transpose(rank_sums) / pair_counts[:, None]
    test_count = 2 * values.shape[1] * max(len(images.classes), 1)
    critical_z = -scipy.special.ndtri(_FALSE_ALARM_RATE / test_count)
    minimums = (critical_z * np.sqrt((total + 1) / (12 * pair_counts))).clip(_MIN_AUC - 0.5)
    largest = np.abs(advantages).max(1)
    is_different = (largest >= minimums) & (np.minimum(counts, total - counts) >= MIN_IMAGE_COUNT)
    return [
        ClassDifference(
            images, statistic, group - 1, is_measured, advantages[group], np.array(deviations)
        )
        for group in np.argsort(-largest, kind="stable").tolist()
        if group and is_different[group]
    ]


def propose_differences(
    kind: Kind,
    differences: list[ClassDifference],
    create_candidates: Callable[[ClassDifference], list[Candidate]],
    measure_anomaly: Callable[[ClassDifference], float],
) -> Iterator[Proposal]:
    """Propose the candidates of each difference.

    Two classes have one difference, seen from both sides. `measure_anomaly` then picks the class
    that is further from an ordinary image.
    """

    def create_if_testable(difference: ClassDifference) -> list[Candidate]:
        is_testable = difference.is_member.sum() >= MIN_IMAGE_COUNT
        return create_candidates(difference) if is_testable else []

    if len(differences) == 2 == len(differences[0].images.classes):
        differences = [max(differences, key=measure_anomaly)]
    for difference in differences:
        yield Proposal(kind, partial(create_if_testable, difference))


def find_associated_class(
    images: AuditedImages, members: Members, sample: Sequence[int] | None = None
) -> int | None:
    """Find the class that most members are predicted as, unless they are as frequent elsewhere.

    `sample` lists the images that were searched, if not all were. It may favour some classes.
    """
    searched = images.predictions if sample is None else images.predictions[list(sample)]
    groups, counts = np.unique(images.predictions[list(members)], return_counts=True)
    sizes = np.bincount(searched + 1)[groups + 1]
    excess = np.where(groups >= 0, counts - sizes * len(members) / len(searched), -np.inf)
    best = int(excess.argmax())
    rate = counts[best] / sizes[best]
    other_rate = (len(members) - counts[best]) / max(len(searched) - sizes[best], 1)
    class_size = (images.predictions == groups[best]).sum()
    # At least a quarter of the members among all images are expected in the class.
    is_frequent = 3 * rate * class_size >= other_rate * (len(images) - class_size)
    is_associated = is_frequent and counts[best] >= MIN_IMAGE_COUNT and rate >= 1.5 * other_rate
    return int(groups[best]) if is_associated and groups[best] >= 0 else None
