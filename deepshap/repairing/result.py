"""The result of a repair: its measures before and after, and its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deepshap.auditing.report.overview import MeasureRow, format_finding
from deepshap.auditing.results.result import AuditResult
from deepshap.auditing.shortcuts import Finding
from deepshap.auditing.shortcuts.statistics import (
    estimate_mean,
    estimate_paired_difference,
    estimate_proportion,
)

TITLES = ("Original", "Repaired")


class Outcomes(NamedTuple):
    """Which held-out images each model classifies correctly."""

    is_correct: np.ndarray  # (original and repaired model, N, unchanged and swapped image)
    swapped_errors: np.ndarray  # (original and repaired model, N) of the probabilities
    has_labels: bool  # if not, the original predictions count as correct

    @property
    def measure(self) -> str:
        """The name of the proportion of correct images."""
        return "accuracy" if self.has_labels else "consistency"


@dataclass(frozen=True, repr=False)
class RepairResult:
    """The result of `deepshap.repair`. All measures are from images that the refit did not see.

    Attributes:
        model: A repaired copy of the module, or a `Classifier` if `model` was one or a name.
        passed: Whether the repair helped.
        sentence: The verdict, with its reason.
        table: By measure, a row whose `estimates` are (mean, low, high) before and after.
        held_out: The names of those images.
        audit: The audit of the original and the repaired model on a sample of them.
        penalty: The regularisation strength that validation chose for the last layer, or None if
            the backbone was fine-tuned instead.
        checkpoint: The file that was written, or None if `out` is None or the repair did not help.
    """

    model: Any
    passed: bool
    sentence: str
    table: dict[str, MeasureRow]
    held_out: list[str]
    audit: AuditResult
    penalty: float | None
    checkpoint: Path | None

    def __repr__(self) -> str:
        return f"<RepairResult: {self.sentence}>"

    @property
    def measures(self) -> dict[str, float | None]:
        """The means of `table`: `name` for the repaired model, and `name_before`."""
        return {
            name + suffix: None if estimate is None else estimate[0]
            for name, row in self.table.items()
            for suffix, estimate in zip(("_before", ""), row.estimates, strict=True)
        }

    @property
    def findings(self) -> list[Finding]:
        """The shortcuts that the new search proved for the repaired model."""
        return select_remaining(self.audit)

    @property
    def report(self) -> Path | None:
        """The path of index.html, or None if nothing was written."""
        return self.audit.report


def select_remaining(audit: AuditResult) -> list[Finding]:
    """Select the findings that are proven for the second model of `audit`."""
    return [f for f in audit.findings or () if (reliance := f.models[1]) and reliance.proven]


def create_measure_rows(
    outcomes: Outcomes, titles: Sequence[str], tests: Sequence[Finding | None]
) -> dict[str, MeasureRow]:
    """Create the rows of the before-and-after table, by the name of their measure.

    Args:
        outcomes: Those of both models.
        titles: The title of each removed shortcut.
        tests: The audit's test of each, or None if the held-out images did not permit one.
    """
    name, image_count = outcomes.measure, outcomes.is_correct.shape[1]
    prefix = "" if outcomes.has_labels else "with the original predictions, "
    unchanged, swapped = (
        [estimate_proportion(count, image_count) for count in counts]
        for counts in outcomes.is_correct.sum(1).T.tolist()
    )
    rows = {
        name: MeasureRow(name.capitalize(), f"{prefix}on the images as they are", unchanged),
        f"counterfactual_{name}": MeasureRow(
            f"Counterfactual {name}",
            f"{prefix}with the shortcut removed from its class and applied to the others",
            swapped,
        ),
    }
    for number, (title, test) in enumerate(zip(titles, tests, strict=True), start=1):
        models = test.models if test else (None, None)
        estimates = [model.strength if model else None for model in models]
        key = "strength" if number == 1 else f"strength_{number}"
        rows[key] = MeasureRow("Strength", f"of {title}", estimates)
    return rows


def judge_repair(
    outcomes: Outcomes, tests: Sequence[Finding | None], audit: AuditResult
) -> tuple[bool, str]:
    """Decide whether the repair helped, and say why. The arguments are as above.

    A model that has nothing but the shortcut ends up guessing, and then gains on swapped images
    what it loses on unchanged ones. So the gain must be more than twice the loss.
    """
    before, after = outcomes.is_correct.astype(int)
    loss, gain = (before - after)[:, 0].mean(), estimate_paired_difference((after - before)[:, 1])
    unchanged, swapped = (
        f"{outcomes.measure} from {old:.0%} to {new:.0%}"
        for old, new in outcomes.is_correct.mean(1).T
    )
    summary = (
        f"on {len(before):,} held-out images, it changed counterfactual {swapped}, and {unchanged}."
    )
    is_weaker = all(test and test.leans_more == 0 for test in tests)
    # Few predictions flip under a faint shortcut, so the probabilities show a gain sooner.
    error_decrease = estimate_mean([outcomes.swapped_errors[0] - outcomes.swapped_errors[1]])
    is_better = gain.low > 0 or (gain.mean > 0 and error_decrease.low > 0)
    if gain.mean < 0 or not (is_better or is_weaker):
        remedy = "Use more images, or retrain with finding.as_transform() as an augmentation."
        return False, f"The repair did not clearly help: {summary} {remedy}"
    if loss > 0 and gain.mean <= 2 * loss:
        remedy = "Retrain with finding.as_transform() as an augmentation instead."
        return False, f"The repair did not help, since it cost too much: {summary} {remedy}"
    is_searched = audit.findings is not None and audit.findings.searched
    outcome = "proved no shortcut in the repaired model" if is_searched else "was incomplete"
    if remaining := select_remaining(audit):
        titles = map(format_finding, remaining)
        outcome = f"proved that the repaired model relies on: {'; '.join(dict.fromkeys(titles))}"
    search = f"A new search of {len(audit.records):,} images {outcome}."
    return True, f"The repair helped: {summary} {search}"
