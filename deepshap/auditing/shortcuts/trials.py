"""Tests of a candidate: change images, call the user's model again, and measure the effect.

Screening tries a few images and only decides whether to go on. Confirmation tries a fixed number
of other images, so that its interval does not depend on that decision.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from deepshap.auditing.shortcuts.audited_images import NO_CLASS, AuditedImages
from deepshap.auditing.shortcuts.candidates import Candidate
from deepshap.auditing.shortcuts.interventions import Action
from deepshap.auditing.shortcuts.statistics import (
    Estimate,
    estimate_mean,
    estimate_paired_difference,
    estimate_proportion,
    estimate_strength,
)

MIN_STRENGTH = 0.2  # of a finding for one class
MIN_ACCURACY_LOSS = 0.05  # the same for a finding in all classes
SCREENING_SIZE, CONFIRMATION_SIZE = 24, 48  # images of all actions together

_ACCURACY_TEST_SIZE = 160  # a change of prediction says less than a change of score
_MIN_SUBJECT_COUNT = 3
_MIN_COUNTERFACTUAL_SIZE, _MAX_COUNTERFACTUAL_SIZE = 160, 1000

Subjects = dict[Action, list[int]]


@dataclass(frozen=True)
class Effect:
    """What one action, or its control, did to some images."""

    image_count: int
    score_change: Estimate
    flip_count: int
    accuracy_change: Estimate | None  # on the images whose true class is known

    @property
    def flip_rate(self) -> Estimate:
        return estimate_proportion(self.flip_count, self.image_count)

    def to_json(self) -> dict[str, Any]:
        """Return the keys that findings.json has for an action."""
        return {
            "tested": self.image_count,
            **self.score_change.to_json("score_change"),
            "flips": self.flip_count,
            **self.flip_rate.to_json("flip_rate"),
            **(self.accuracy_change.to_json("accuracy_change") if self.accuracy_change else {}),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Effect":
        """Read the result of `to_json`."""
        has_accuracy = "accuracy_change" in data
        accuracy = Estimate.from_json(data, "accuracy_change") if has_accuracy else None
        return cls(
            data["tested"], Estimate.from_json(data, "score_change"), data["flips"], accuracy
        )


class Outcomes(NamedTuple):
    """Arrays with one row per image, and a column for the action and one for its control."""

    score_changes: np.ndarray
    is_flipped: np.ndarray  # whether the image left the class, or joined it where that was added
    accuracy_changes: np.ndarray  # −1, 0 or 1; only for the images whose true class is known

    def summarise_effects(self) -> tuple[Effect, ...]:
        """Return the effect of the action and, if it has a control, the effect of that."""
        return tuple(
            Effect(
                len(scores),
                estimate_mean([scores]),
                int(is_flipped.sum()),
                estimate_paired_difference(accuracy) if len(accuracy) else None,
            )
            for scores, is_flipped, accuracy in zip(*(array.T for array in self), strict=True)
        )


class Trial:
    """The test of a candidate on one model.

    Args:
        candidate: What is tested.
        images: The images of that model.
        class_index: The candidate's class in that model, or None for a test of accuracy.
    """

    def __init__(
        self, candidate: Candidate, images: AuditedImages, class_index: int | None
    ) -> None:
        self.candidate, self.images, self.class_index = candidate, images, class_index
        self.outcomes: dict[Action, Outcomes] = {}

    def run(self, subjects: Subjects) -> None:
        """Change and score `subjects`, replacing any earlier outcomes."""
        self.outcomes = {
            action: self._measure_outcomes(action, subjects[action]) for action in subjects
        }

    @property
    def strength(self) -> Estimate:
        if self.class_index is None:
            return estimate_strength(self.compute_net_effects())
        gap = self.images.get_score_gap(self.class_index)
        return estimate_strength(self.compute_net_effects(), gap.relative_error)

    @property
    def is_proven(self) -> bool:
        minimum = MIN_ACCURACY_LOSS if self.class_index is None else MIN_STRENGTH
        return self.strength.mean >= minimum and self.strength.low > 0

    def compute_net_effects(self) -> list[np.ndarray]:
        """Return, per action, each image's effect beyond its control's, as a strength."""
        net_effects = []
        for action, outcomes in self.outcomes.items():
            if self.class_index is not None:
                gap = self.images.get_score_gap(self.class_index).value
                effects = outcomes.score_changes / (-gap if action == "remove" else gap)
            elif len(outcomes.accuracy_changes) >= _MIN_SUBJECT_COUNT:
                effects = -outcomes.accuracy_changes / self._compute_accuracy()
            else:
                effects = outcomes.is_flipped.astype(float)
            # A control that moves the score the other way must not add to the effect.
            has_control = effects.shape[1] > 1 and effects[:, 1].mean() > 0
            net_effects.append(effects[:, 0] - effects[:, 1] if has_control else effects[:, 0])
        return net_effects

    def _compute_accuracy(self) -> float:
        """Compute the accuracy on the labelled images that lack the candidate, at least 10%."""
        images = self.images
        is_counted = (images.true_classes != NO_CLASS) & ~self.candidate.is_member
        return max(float(np.mean((images.predictions == images.true_classes)[is_counted])), 0.1)

    def _measure_outcomes(self, action: Action, indices: list[int]) -> Outcomes:
        images, intervention = self.images, self.candidate.intervention
        changed = images.run_changed(intervention, action, indices, has_control=True)
        variants = [images.get_outputs(indices), *changed.unbind(1)]
        rows, true_classes = np.arange(len(indices)), images.true_classes[indices]
        classes = images.descriptors["prediction"][indices]
        if self.class_index is not None:
            classes = np.full(len(indices), self.class_index)

        def subtract_original(columns: list[np.ndarray]) -> np.ndarray:
            values = np.stack(columns, 1).astype(float)
            return values[:, 1:] - values[:, :1]

        scores = subtract_original([images.compute_scores(v)[rows, classes] for v in variants])
        decisions = subtract_original([images.is_predicted(v, classes) for v in variants])
        accuracy = subtract_original([images.is_predicted(v, true_classes) for v in variants])
        is_flipped = decisions != 0
        if self.class_index is not None:
            is_flipped = decisions == (1 if action == "add" else -1)
        return Outcomes(scores, is_flipped, accuracy[true_classes != NO_CLASS])


def select_subjects(candidate: Candidate) -> tuple[Subjects, Subjects]:
    """Select disjoint images for screening and for confirmation.

    Screening is empty where images are too few to split, or where it must not end the test.
    """
    images, actions = candidate.images, list(candidate.intervention.actions)
    is_possible = candidate.is_searched.copy()
    if candidate.kind == "background":
        is_possible &= images.descriptors["background_mask"].any(1)
    split, size = SCREENING_SIZE // len(actions), CONFIRMATION_SIZE // len(actions)
    is_own = images.predictions == candidate.class_index
    eligible = {"remove": is_own & candidate.is_member, "add": ~is_own & ~candidate.is_member}
    if candidate.class_index is None:
        actions, size = ["add"], _ACCURACY_TEST_SIZE
    pools = {
        action: pool
        for action in actions
        if len(pool := images.sample_indices(eligible[action] & is_possible, split + size))
        >= _MIN_SUBJECT_COUNT
    }
    is_small = any(len(pool) < 2 * split for pool in pools.values())
    if is_small or candidate.is_replayed or candidate.class_index is None:
        return {}, {action: pool[:size] for action, pool in pools.items()}
    return (
        {action: pool[:split] for action, pool in pools.items()},
        {action: pool[split:] for action, pool in pools.items()},
    )


def passes_screening(strength: Estimate) -> bool:
    """Return whether a strength from screening leaves a finding possible."""
    return strength.high >= MIN_STRENGTH


def estimate_strength_difference(first: Trial, second: Trial) -> Estimate:
    """Estimate how much stronger a candidate is in one model than in another, image by image."""
    pairs = list(zip(first.compute_net_effects(), second.compute_net_effects(), strict=True))
    if any(len(a) != len(b) for a, b in pairs):  # the models know different true classes
        return estimate_strength([sample for a, b in pairs for sample in (2 * a, -2 * b)])
    return estimate_strength([a - b for a, b in pairs])


def estimate_counterfactual_accuracy(images: AuditedImages, trial: Trial | None) -> Estimate | None:
    """Estimate the accuracy with a shortcut removed from its true class and added to the others.

    Args:
        images: The images of one model.
        trial: The shortcut's test on that model, or None to change nothing.

    Returns:
        None if no true class is known.
    """
    is_labelled = images.true_classes != NO_CLASS
    if not (labelled_count := int(is_labelled.sum())):
        return None
    is_correct = is_labelled & (images.predictions == images.true_classes)
    if trial is None:
        return estimate_proportion(int(is_correct.sum()), labelled_count)
    size = np.clip(len(images) // 25, _MIN_COUNTERFACTUAL_SIZE, _MAX_COUNTERFACTUAL_SIZE)
    sample = np.array(images.sample_indices(is_labelled, size))
    is_own, is_member = images.true_classes == trial.class_index, trial.candidate.is_member
    eligible: dict[Action, np.ndarray] = {"remove": is_own & is_member, "add": ~is_own & ~is_member}
    is_correct_after = is_correct.copy()
    for action, is_eligible in eligible.items():
        if indices := sample[is_eligible[sample]].tolist():
            outputs = _compute_changed_outputs(trial, action, indices)
            is_correct_after[indices] = images.is_predicted(outputs, images.true_classes[indices])
    if len(sample) == labelled_count:
        return estimate_proportion(int(is_correct_after.sum()), labelled_count)
    # The change is estimated on the sample, and the accuracy before it is known exactly.
    changes = is_correct_after[sample].astype(int) - is_correct[sample]
    estimate = np.add(estimate_paired_difference(changes), is_correct.sum() / labelled_count)
    return Estimate(*estimate.clip(0, 1).tolist())


def _compute_changed_outputs(trial: Trial, action: Action, indices: list[int]) -> Tensor:
    images, intervention = trial.images, trial.candidate.intervention
    if intervention.can_perform(action) or trial.class_index is None:
        return images.run_changed(intervention, action, indices)[:, 0]
    # An impossible action would undo the other one, whose mean effect the trial has measured.
    (outcomes,) = trial.outcomes.values()
    change = -float(outcomes.score_changes[:, 0].mean())
    return images.shift_score(images.get_outputs(indices), trial.class_index, change)
