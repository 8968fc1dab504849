"""One finding per cause: of several candidates that one artefact gives rise to, one is kept."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from deepshap.auditing.shortcuts.candidates import Candidate
from deepshap.auditing.shortcuts.descriptors import Descriptors
from deepshap.auditing.shortcuts.image_statistics import STATISTICS
from deepshap.auditing.shortcuts.interventions import Action
from deepshap.auditing.shortcuts.trials import Trial

_SAMPLE_SIZE = 8
_MIN_CORRELATION = 0.25  # between the members of two candidates that have one cause
_MIN_CONTAINED_FRACTION = 0.8
_MIN_REPRODUCED_FRACTION = 0.35
# Below these, a candidate captures only part of the cause. A template can fit one variant exactly.
_MIN_RELATIVE_STRENGTHS = {"exact": 0.6, "named": 0.5, "generic": 0.5}
_MIN_EXACT_STRENGTH = 0.75  # from this relative strength on, an exact candidate is preferred
_MIN_EXPLAINED = 0.5  # if no candidate explains more, strength decides
_STRENGTH_EXPONENT = 1 / 3  # small, since a wrong cause can overshoot
_WEIGHTS = {"exact": 1.2, "named": 1, "generic": 0.8}  # a generic candidate must fit clearly better


class TestedCandidate:
    """A candidate's finished trials: one per model, or None for a model that lacks its class."""

    def __init__(self, trials: Sequence[Trial | None]) -> None:
        self.trials = trials
        self.candidate = next(filter(None, trials)).candidate

    @cached_property
    def strength(self) -> float:
        return max(trial.strength.mean for trial in self.trials if trial)

    @cached_property
    def proven_models(self) -> set[int]:
        return {index for index, trial in enumerate(self.trials) if trial and trial.is_proven}

    def has_same_cause(self, other: "TestedCandidate") -> bool:
        """Return whether both occur in related images, and one's change reproduces the other."""
        first, second = self.candidate, other.candidate
        if "probe" in (first.kind, second.kind):
            return first.title == second.title
        # A mark that turns freely, such as a ruler, has one template for each of several angles.
        if (first.title, first.label) == (second.title, second.label):
            return True
        if not (first.is_member.std() and second.is_member.std()):
            return False
        if _is_part_of_common_mark(first, second) or _is_part_of_common_mark(second, first):
            return True
        if abs(np.corrcoef(first.is_member, second.is_member)[0, 1]) < _MIN_CORRELATION:
            return False
        # A class's evidence or spectrum is whatever its images hold, and so repeats any finding.
        if "generic" in (first.specificity, second.specificity):
            return True
        return self._reproduces_candidate(other) or other._reproduces_candidate(self)

    def measure_explained_difference(self, is_selected: np.ndarray) -> float:
        """Measure how much of the difference between two groups of images the change reproduces.

        Args:
            is_selected: (N,) the first group, which holds most members or most other images.
        """
        action, before, after = self._changes
        candidate = self.candidate
        is_aligned = np.cov(candidate.is_member, is_selected)[0, 1] >= 0
        is_target = is_selected if is_aligned == (action == "add") else ~is_selected
        total = 0.0
        for name in STATISTICS if is_target.std() else ():
            values = candidate.images.descriptors[name]
            target, source = (values[rows].mean(0, float) for rows in (is_target, ~is_target))
            deviations = values[:2000].astype(float).std(0).clip(0.01)
            change = (after[name].astype(float) - before[name]).mean(0)
            total += np.mean(
                ((target - source) ** 2 - (target - source - change) ** 2) / deviations**2
            )
        return float(total)

    @cached_property
    def _changes(self) -> tuple[Action, Descriptors, Descriptors]:
        """An action, and the descriptors of a few images before and after it."""
        candidate, images = self.candidate, self.candidate.images
        can_add = "add" in candidate.intervention.actions and not candidate.is_member.all()
        action: Action = "add" if can_add else "remove"
        indices = images.sample_indices(candidate.is_member != can_add, _SAMPLE_SIZE)
        before = Descriptors([images.model.descriptors[index] for index in indices])
        return action, before, images.describe_changes(candidate.intervention, action, indices)

    @cached_property
    def _score_range(self) -> float:
        """The mean score of the members minus that of the other images."""
        candidate, images = self.candidate, self.candidate.images
        means = []
        for is_eligible in (candidate.is_member, ~candidate.is_member):
            indices = images.sample_indices(is_eligible, 3 * _SAMPLE_SIZE)
            descriptors = Descriptors([images.model.descriptors[index] for index in indices])
            means.append(candidate.intervention.compute_scores(descriptors).mean())
        return float(means[0] - means[1])

    def _reproduces_candidate(self, other: "TestedCandidate") -> bool:
        _, before, after = self._changes
        compute_scores = other.candidate.intervention.compute_scores
        change = (compute_scores(after) - compute_scores(before)).mean()
        return abs(change) >= _MIN_REPRODUCED_FRACTION * other._score_range


def remove_duplicates(
    proven: Sequence[TestedCandidate], covers_each_model: bool
) -> list[TestedCandidate]:
    """Group proven candidates by cause, and keep the one that names each cause best.

    A replayed candidate is always kept. With `covers_each_model`, so is one that alone is proven
    for some model.
    """
    groups: list[list[TestedCandidate]] = []
    for tested in sorted(proven, key=lambda t: (t.candidate.specificity == "generic", -t.strength)):
        group = next((group for group in groups if _belongs_to_group(tested, group)), None)
        if group is None:
            groups.append(group := [])
        group.append(tested)
    selected = []
    for group in groups:
        group.sort(key=lambda tested: -tested.strength)
        replayed = [tested for tested in group if tested.candidate.is_replayed]
        selected += replayed or [_select_representative(group)]
    for group in groups if covers_each_model else ():
        while uncovered := [t for t in group if not _is_covered(t, group, selected)]:
            selected.append(_select_representative(uncovered))
    return selected


def _is_common_mark(candidate: Candidate) -> bool:
    return candidate.class_index is None and candidate.specificity == "exact"


def _is_part_of_common_mark(part: Candidate, mark: Candidate) -> bool:
    """Return whether `part` is the evidence of a small class that a mark in all classes causes."""
    is_contained = mark.is_member[part.is_member].mean() >= _MIN_CONTAINED_FRACTION
    return part.specificity == "generic" and _is_common_mark(mark) and is_contained


def _is_covered(
    tested: TestedCandidate, group: list[TestedCandidate], selected: list[TestedCandidate]
) -> bool:
    """Return whether each model that relies on `tested` has a kept finding of the same cause."""
    return all(
        any(other in group for other in selected if model in other.proven_models)
        or any(tested.has_same_cause(other) for other in selected if model in other.proven_models)
        for model in tested.proven_models
    )


def _belongs_to_group(tested: TestedCandidate, group: list[TestedCandidate]) -> bool:
    # A generic candidate may repeat two causes, and must not join them.
    specific = [other for other in group if other.candidate.specificity != "generic"]
    return any(map(tested.has_same_cause, specific or group))


def _select_representative(group: list[TestedCandidate]) -> TestedCandidate:
    """Select from duplicates that are sorted by strength."""
    # A loss of accuracy is no fraction of a score gap, so those strengths do not compare.
    specific = [tested for tested in group if tested.candidate.specificity != "generic"]
    if specific and _is_common_mark(specific[0].candidate):
        return specific[0]
    strongest = group[0]
    full_strength = min(strongest.strength, 1)  # more than the whole gap is an overshoot
    # Two candidates of one type see one difference from both sides, such as redder and more cyan.
    types = [type(tested.candidate.intervention) for tested in group]
    distinct = [t for index, t in enumerate(group) if types.index(types[index]) == index]
    eligible = [
        t
        for t in distinct
        if t.strength >= _MIN_RELATIVE_STRENGTHS[t.candidate.specificity] * full_strength
    ]
    exact = [tested for tested in eligible if tested.candidate.specificity == "exact"]
    if exact and exact[0].strength >= _MIN_EXACT_STRENGTH * full_strength:
        return exact[0]
    if len(eligible) == 1:
        return strongest

    def compute_fit(tested: TestedCandidate) -> float:
        # One split for all, since each candidate's own members would flatter its statistic.
        explained = tested.measure_explained_difference(strongest.candidate.is_member)
        weight = _WEIGHTS[tested.candidate.specificity] * tested.strength**_STRENGTH_EXPONENT
        return weight * max(explained, _MIN_EXPLAINED)

    return max(eligible, key=compute_fit)
