"""The report's first screen: the verdict sentence, the requirements and the main measures."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from deepshap.auditing.report.columns import format_percentage
from deepshap.auditing.requirements import COUNT_MEASURES, Requirement, Verdict
from deepshap.auditing.results.measures import (
    FINDING_COLUMN,
    GroupMeasures,
    compute_wilson_interval,
)
from deepshap.auditing.results.result import AuditResult
from deepshap.core.formatting import format_number

if TYPE_CHECKING:
    from deepshap.auditing.shortcuts import Finding, Findings

_MAX_LISTED_VALUES = 4
# A run adds these requirements itself, so a reader may not know their syntax.
_ZERO_FAILURE_SUBJECTS = {"failed == 0": "image", "failed_masks == 0": "mask"}


class ReportVerdict(NamedTuple):
    """The sentence at the top of the report.

    Attributes:
        sentence: Plain text.
        status: "passed", "failed", "warning" or "neutral", which selects its colour.
    """

    sentence: str
    status: str


class MeasureRow(NamedTuple):
    """One row of the table of measures at the top of the report.

    Attributes:
        title: The measure's name, such as "Accuracy".
        description: A phrase that explains it.
        estimates: For each model, fractions `(mean, low, high)` or `(mean,)`, or None if the
            measure was not computed.
    """

    title: str
    description: str
    estimates: Sequence[Sequence[float] | None]


def create_verdict(result: AuditResult) -> ReportVerdict:
    """Summarise the requirements, the search, the mistakes and the failed images in a sentence."""
    findings, requirement_count = result.findings, len(result.requirements)
    failure_count = sum(not verdict.passed for verdict in result.requirements)
    clauses = _describe_images(result)
    if findings:
        clauses = f"{_describe_strongest_finding(result, findings)}; {clauses}"
    elif findings is not None:
        clauses = f"{_describe_search_without_findings(findings)}; {clauses}"
    needs_attention = findings is not None and (len(findings) > 0 or is_inconclusive(findings))

    if result.unfinished:
        remaining = format_count(result.unfinished, "image")
        return ReportVerdict(f"Incomplete, with {remaining} left: {clauses}.", "failed")
    requirements = format_count(requirement_count, "requirement")
    if failure_count:
        return ReportVerdict(f"Failed {failure_count} of {requirements}: {clauses}.", "failed")
    if requirement_count and needs_attention:
        return ReportVerdict(f"Passed {requirements}, but {clauses}.", "warning")
    if requirement_count:
        return ReportVerdict(f"Passed {requirements}: {clauses}.", "passed")
    status = "warning" if needs_attention else "neutral"
    return ReportVerdict(f"{clauses[0].upper()}{clauses[1:]}.", status)


def format_requirement(verdict: Verdict) -> str:
    """Return a requirement with its measured values, in which fractions are percentages."""
    if subject := _ZERO_FAILURE_SUBJECTS.get(verdict.requirement):
        failure_count = next(iter(verdict.measured.values()))  # the same for both models
        return f"no {subject} may fail ({failure_count:,.0f} failed)"
    measure = Requirement.from_text(verdict.requirement).measure
    is_fraction = measure not in (*COUNT_MEASURES, "faithfulness", "agreement")
    phrases = []
    for scope, value in list(verdict.measured.items())[:_MAX_LISTED_VALUES]:
        if value is None:
            text = "not measured"
        else:  # with more digits than elsewhere, since the value may be close to its bound
            text = format_number(value * 100, digits=4) + "%" if is_fraction else f"{value:,.6g}"
        phrases.append(f"{scope}: {text}" if scope else "measured: " * (value is not None) + text)
    if len(verdict.measured) > _MAX_LISTED_VALUES:
        phrases.append(f"{len(verdict.measured) - _MAX_LISTED_VALUES:,} more")
    # Otherwise "not measured" would contradict the strength of finding 1 beside it.
    if measure in ("strength", "findings") and None in verdict.measured.values():
        phrases.append("the search for shortcuts was incomplete")
    return f"{verdict.requirement} ({'; '.join(phrases)})"


def create_measure_rows(result: AuditResult) -> Iterator[MeasureRow]:
    """Yield the measures that decide whether a model ships."""
    model_indices, findings = range(len(result.models)), result.findings
    outcomes = [_count_outcomes(result, model_index) for model_index in model_indices]
    if any(labelled_count for _, labelled_count in outcomes):
        estimates = [_estimate_accuracy(*counts) for counts in outcomes]
        yield MeasureRow("Accuracy", "on the images as they are", estimates)
        if findings:
            description = _describe_swap(findings[0])
            yield MeasureRow(
                "Counterfactual accuracy", description, findings.counterfactual_accuracy
            )
        elif findings is not None and findings.searched:
            description = "the same, since there is no finding to swap"
            yield MeasureRow("Counterfactual accuracy", description, estimates)
    if findings:
        yield MeasureRow(
            "Strength of finding 1",
            "the share of correct predictions that it costs"
            if findings[0].label is None
            else "the share of its class's lead in score that it accounts for",
            [reliance.strength if reliance else None for reliance in findings[0].models],
        )
    if any(group.accuracy is not None for group in result.groups):
        yield _create_worst_group_row(result)
    # A mean over a few masks says little about the model, so it stays in the class table.
    mask_count = sum(record.attributions[0].inside is not None for record in result.explained)
    if 2 * mask_count > len(result.explained):
        measures = [by_class[None] for by_class in result.measures_by_class]
        area = format_percentage(measures[0]["area"] or 0)
        yield MeasureRow(
            "Evidence inside the masks",
            f"the masks of {format_count(mask_count, 'image')} cover {area} of the area",
            [None if row["inside"] is None else (row["inside"],) for row in measures],
        )


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 image" and "1,200 images"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_finding(finding: "Finding") -> str:
    """Return a noun phrase, such as "a mark (bottom right, orange) in class cat"."""
    return finding.title if finding.label is None else f"{finding.title} in class {finding.label}"


def format_group(group: GroupMeasures) -> str:
    """Return a group's name, as in "site: north" and "with finding 1"."""
    return group.value if group.column == FINDING_COLUMN else f"{group.column}: {group.value}"


def _describe_swap(finding: "Finding") -> str:
    """Say which changes the counterfactual accuracy includes. Blur, for one, cannot be undone."""
    if finding.label is None:
        return "with finding 1 applied to the images"
    if finding.kind == "pattern" or len(finding.action_texts) > 1:  # any pattern can be hidden
        return "with finding 1 swapped: removed from its class and applied to the others"
    return "with finding 1 swapped; since it cannot be undone, half of the swap is extrapolated"


def _create_worst_group_row(result: AuditResult) -> MeasureRow:
    estimates, names = [], []
    for model_index in range(len(result.models)):
        groups = [g for g in result.groups if g.model == model_index and g.accuracy is not None]
        worst = min(groups, key=lambda group: group.accuracy or 0, default=None)
        estimates.append(worst and (worst.accuracy or 0, *(worst.accuracy_interval or ())))
        if worst:
            tag = f"{'AB'[model_index]}: " * (len(result.models) > 1)
            names.append(f"{tag}{format_group(worst)} ({format_count(worst.images, 'image')})")
    return MeasureRow("Worst-group accuracy", "; ".join(names), estimates)


def _count_outcomes(result: AuditResult, model_index: int) -> tuple[int, int]:
    """Return the number of misclassified images and the number that have a true class."""
    records = (record for record in result.records if record.predictions)
    outcomes = [record.predictions[model_index].correct for record in records]
    return outcomes.count(False), len(outcomes) - outcomes.count(None)


def _estimate_accuracy(mistake_count: int, labelled_count: int) -> tuple[float, ...] | None:
    if not labelled_count:
        return None
    accuracy = 1 - mistake_count / labelled_count
    return accuracy, *compute_wilson_interval(accuracy, labelled_count)


def _describe_images(result: AuditResult) -> str:
    readable_count = len(result.records) - len(result.errors)
    phrases = []
    for model_index, name in enumerate(["A", "B"] if len(result.models) > 1 else [""]):
        mistake_count, labelled_count = _count_outcomes(result, model_index)
        noun = "image" if labelled_count == readable_count else "labelled image"
        counts = f"{mistake_count:,} of {format_count(labelled_count, noun)}"
        if labelled_count:
            verb = "is" if mistake_count == 1 else "are"
            phrases.append(
                f"{name} misclassifies {counts}" if name else f"{counts} {verb} misclassified"
            )
    if not phrases:
        images = format_count(readable_count, "image")
        phrases = [f"mistakes in the {images} cannot be counted without true classes"]
    failures = "no image is unreadable"
    if result.errors:
        failures = f"{format_count(len(result.errors), 'image')} could not be read or explained"
    return f"{', '.join(phrases)}, and {failures}"


def _describe_strongest_finding(result: AuditResult, findings: "Findings") -> str:
    finding, is_comparison = findings[0], len(result.models) > 1
    tags = [tag for tag, model in zip("AB", finding.models, strict=False) if model and model.proven]
    subject = "both models rely" if len(tags) > 1 else f"model {''.join(tags)} relies"
    clause = f"{subject if is_comparison else 'the model relies'} on {format_finding(finding)}"
    if len(findings) > 1:
        clause += f" (the strongest of {len(findings):,} findings)"
    changes = [
        f"from {format_percentage(accuracy, 1)} to {format_percentage(counterfactual.mean, 1)}"
        + f" for {tag}" * is_comparison
        for tag, by_class, counterfactual in zip(
            "AB", result.measures_by_class, findings.counterfactual_accuracy, strict=False
        )
        if counterfactual and (accuracy := by_class[None]["accuracy"]) is not None
    ]
    return (
        f"{clause}, and swapping it takes accuracy {' and '.join(changes)}" if changes else clause
    )


def _describe_search_without_findings(findings: "Findings") -> str:
    searched_count = sum(not coverage.reason for coverage in findings.coverage)
    if not searched_count:
        return "no search for shortcuts was possible"
    tested = format_count(findings.tested_count, "candidate")
    scope = [f"{tested} tested", f"{searched_count} of {len(findings.coverage)} kinds searched"]
    if findings.untested_count:
        scope.insert(1, f"{findings.untested_count:,} left untested")
    if findings.near_misses:
        scope.append(f"{len(findings.near_misses):,} nearly confirmed")
    outcome = "no shortcut was confirmed"
    if is_inconclusive(findings):
        outcome = "the search for shortcuts is inconclusive"
    return f"{outcome} ({', '.join(scope)})"


def is_inconclusive(findings: "Findings") -> bool:
    """Whether the search left too much open for a lack of findings to mean much."""
    has_few_tests = not findings.searched or not findings.tested_count
    return has_few_tests or findings.untested_count > 0 or len(findings.near_misses) > 0
