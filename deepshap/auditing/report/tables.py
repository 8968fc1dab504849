"""The report's tables: classes, groups, search coverage, errors and the confusion matrix."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict
from urllib.parse import urlencode

from deepshap.auditing.report.columns import CLASS_COLUMNS, format_estimate, format_percentage
from deepshap.auditing.report.overview import format_group
from deepshap.auditing.results.measures import GroupMeasures
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.results.result import AuditResult

if TYPE_CHECKING:
    from deepshap.auditing.shortcuts import Findings

_MAX_MATRIX_CLASSES = 12
_MAX_FINDING_COLUMNS = 3


class TableRow(TypedDict):
    """Formatted cells, of which the first is the row's label."""

    cells: list[str]
    filters: NotRequired[dict[str, str] | None]  # makes the label a link to the gallery
    badge: NotRequired[str]  # follows the label


class Table(TypedDict):
    """What `createTable` in tabs.js displays."""

    headers: list[str]
    rows: list[TableRow]


def create_class_table(result: AuditResult) -> Table:
    """Return the measures of all images and then of each class, the least accurate first."""
    per_model = result.measures_by_class
    columns = [
        (column, by_class, f" ({tag})" * (column.is_per_model and len(per_model) > 1))
        for column in CLASS_COLUMNS
        for tag, by_class in zip("AB" if column.is_per_model else "A", per_model, strict=False)
        if by_class[None].get(column.key) is not None
    ]
    predictions = [prediction for record in result.records for prediction in record.predictions]
    has_true_classes = any(prediction.true_class for prediction in predictions)
    # The gallery filters by model A's labels, and holds only the explained images.
    first_predictions = [record.predictions[0] for record in result.explained]
    linked_labels = {p.true_class if has_true_classes else p.prediction for p in first_predictions}

    def get_lowest_accuracy(label: str) -> float:
        accuracies = (by_class.get(label, {}).get("accuracy") for by_class in per_model)
        return min((accuracy for accuracy in accuracies if accuracy is not None), default=2)

    labels = sorted((row["class"] for row in result.classes), key=get_lowest_accuracy)
    rows: list[TableRow] = []
    for label in [None, *labels]:
        cells = [
            column.format_cell(by_class.get(label, {}).get(column.key))
            for column, by_class, _ in columns
        ]
        rows.append({"cells": [label or "All images", *cells]})
        if label and label in linked_labels:
            rows[-1]["filters"] = {"truth" if has_true_classes else "predicted": label}
    headers = [column.title + suffix for column, _, suffix in columns]
    label_header = "True class" if has_true_classes else "Predicted class"
    return {"headers": [label_header, *headers], "rows": rows}


def create_group_table(result: AuditResult, subsets: Mapping[str, Any]) -> Table:
    """Return each group's accuracy and share of findings. `subsets` holds the linked groups."""
    groups_by_name: dict[str, list[GroupMeasures]] = defaultdict(list)
    for group in result.groups:
        groups_by_name[format_group(group)].append(group)
    suffixes = [" (A)", " (B)"] if len(result.models) > 1 else [""]
    worst = [by_class[None]["worst_group_accuracy"] for by_class in result.measures_by_class]
    finding_count = min(len(result.findings or ()), _MAX_FINDING_COLUMNS)

    def get_lowest_accuracy(name: str) -> float:
        return min(2 if g.accuracy is None else g.accuracy for g in groups_by_name[name])

    rows: list[TableRow] = []
    for name in sorted(groups_by_name, key=get_lowest_accuracy):
        groups, cells, badges = groups_by_name[name], [], []
        for group in groups:
            if group.accuracy is None or group.accuracy_interval is None:
                cells.append("–")
                continue
            cells.append(format_estimate(group.accuracy, *group.accuracy_interval))
            if group.accuracy == worst[group.model] and group.accuracy < 1:
                badges.append(f"worst{suffixes[group.model]}")
        cells += map(format_percentage, groups[0].finding_shares[:finding_count])
        rows.append(
            {
                "cells": [name, f"{groups[0].images:,}", *cells],
                "filters": {"subset": name} if name in subsets else None,
                "badge": ", ".join(badges),
            }
        )
    headers = ["Group", "Images", *(f"Accuracy{suffix}" for suffix in suffixes)]
    headers += [f"With finding {index + 1}" for index in range(finding_count)]
    return {"headers": headers, "rows": rows}


def create_coverage_table(findings: "Findings | None") -> Table:
    """Return, for each kind of shortcut, what was tested or why it was not searched."""
    rows: list[TableRow] = []
    for coverage in findings.coverage if findings is not None else ():
        kind, tested = coverage.kind, f"{coverage.tested_count:,} of {coverage.candidate_count:,}"
        confirmed_count = sum(finding.kind == kind for finding in findings or ())
        if coverage.reason:
            tested, outcome = "", f"Not searched: {coverage.reason}"
        elif confirmed_count:
            outcome = f"{confirmed_count:,} confirmed"
        else:
            outcome = "None confirmed" if coverage.candidate_count else "No candidate found"
        is_incomplete = coverage.tested_count < coverage.candidate_count
        cells = [kind.capitalize(), tested, outcome]
        rows.append({"cells": cells, "badge": "incomplete" * is_incomplete})
    return {"headers": ["Kind of shortcut", "Candidates tested", "Outcome"], "rows": rows}


def create_error_table(result: AuditResult) -> Table:
    """Return each failed image with its error message."""
    rows: list[TableRow] = [{"cells": [r.name, r.error or ""]} for r in result.errors]
    return {"headers": ["File", "Why it has no heatmap"], "rows": rows}


def create_confusion_matrix(
    records: Sequence[ImageRecord], model_index: int
) -> dict[str, Any] | None:
    """Return the matrix of the most confused classes, or None if no image has a true class."""
    counts: Counter[tuple[str, str]] = Counter()  # by true and predicted class
    explained_counts: Counter[tuple[str, str]] = Counter()
    totals: Counter[str] = Counter()
    correct_pairs = set()
    for record in records:
        if record.predictions and (prediction := record.predictions[model_index]).true_class:
            pair = prediction.true_class, prediction.prediction
            counts[pair] += 1
            explained_counts[pair] += bool(record.attributions)
            totals[pair[0]] += 1
            if prediction.correct:
                correct_pairs.add(pair)
    if not counts:
        return None

    def create_cell(true_class: str, predicted_class: str) -> dict[str, Any]:
        pair = true_class, predicted_class
        filters = {"truth": true_class, "predicted": predicted_class, "model": "AB"[model_index]}
        link = "#" + urlencode({"tab": "gallery", **filters}, errors="backslashreplace")
        return {
            "count": counts[pair],
            "share": counts[pair] / totals[true_class],
            "is_correct": pair in correct_pairs,
            "link": link if explained_counts[pair] == counts[pair] else None,
        }

    ranked_pairs = sorted(counts, key=lambda pair: (pair in correct_pairs, -counts[pair]))
    all_labels = list(dict.fromkeys(label for pair in ranked_pairs for label in pair))
    labels = sorted(all_labels[:_MAX_MATRIX_CLASSES], key=str.casefold)
    rows = {row: [create_cell(row, column) for column in labels] for row in labels if totals[row]}
    return {"labels": labels, "rows": rows, "class_count": len(all_labels)}
