"""Measures over sets of records: all images, each class and each group.

A measure that was not computed is None.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from math import sqrt
from statistics import fmean
from typing import Any, NamedTuple

from deepshap.auditing.results.records import ImageRecord

Row = dict[str, Any]
Measures = dict[str, float | None]

# Each of these measures is the mean of one column of summary.csv.
COLUMN_OF_MEASURE = {
    "accuracy": "correct",
    "inside": "inside",
    "area": "area",
    "pointing": "pointing",
    "border": "border",
    "net_negative": "net_negative",
    "faithfulness": "faithfulness",
    "agreement": "agreement",
}
NO_TRUE_CLASS = "(no true class)"
FINDING_COLUMN = "finding"
_MISSING_VALUE = "(missing)"
_Z_95 = 1.959964


class GroupMeasures(NamedTuple):
    """One model's accuracy on one group of images."""

    column: str  # a group_by column, or FINDING_COLUMN
    value: str
    model: int
    images: int
    accuracy: float | None
    accuracy_interval: tuple[float, float] | None  # Wilson's, at 95%
    finding_shares: list[float]  # per finding, the fraction of the group's images that have it


def get_model_cells(record: ImageRecord, model: int) -> Row:
    """Return the cells of summary.csv that hold the results of the model with index `model`."""
    cells: Row = {"agreement": record.agreement}
    if record.predictions:
        cells |= vars(record.predictions[model])
    if record.attributions:
        cells |= vars(record.attributions[model])
        cells["faithfulness"] = next(iter(cells["faithfulness"]), None)
    return cells


def compute_class_measures(
    records: Sequence[ImageRecord], model: int
) -> dict[str | None, Measures]:
    """Return the measures of each class under its name, and of all `records` under None.

    An image counts under its true class or, if no image has one, under its predicted class.
    """
    rows = [get_model_cells(record, model) for record in records]
    class_column = "true_class" if any(row["true_class"] for row in rows) else "prediction"
    rows_by_class: dict[str | None, list[Row]] = defaultdict(list, {None: rows})
    for row in rows:
        rows_by_class[row[class_column] or NO_TRUE_CLASS].append(row)
    return {label: _compute_means(class_rows) for label, class_rows in rows_by_class.items()}


def compute_group_measures(
    records: Sequence[ImageRecord], model: int, finding_images: Sequence[Collection[str]]
) -> list[GroupMeasures]:
    """Measure each value of each group_by column, and the images with and without each finding.

    Args:
        records: The records of the images that did not fail.
        model: The index of the model.
        finding_images: For each finding, the names of the images that have it.
    """
    finding_names = [set(names) for names in finding_images]
    records_by_group: dict[tuple[str, str], list[ImageRecord]] = defaultdict(list)
    for record in records:
        for column, value in record.groups.items():
            records_by_group[column, value or _MISSING_VALUE].append(record)
    records_by_group = dict(sorted(records_by_group.items()))
    for number, names in enumerate(finding_names, start=1):
        for prefix, has_finding in (("with", True), ("without", False)):
            if members := [record for record in records if (record.name in names) == has_finding]:
                records_by_group[FINDING_COLUMN, f"{prefix} finding {number}"] = members
    groups = []
    for (column, value), members in records_by_group.items():
        outcomes = [record.predictions[model].correct for record in members]
        correct_count, labelled_count = outcomes.count(True), len(outcomes) - outcomes.count(None)
        accuracy = correct_count / labelled_count if labelled_count else None
        interval = None if accuracy is None else compute_wilson_interval(accuracy, labelled_count)
        shares = [fmean(record.name in names for record in members) for names in finding_names]
        groups.append(GroupMeasures(column, value, model, len(members), accuracy, interval, shares))
    return groups


def _compute_means(rows: Sequence[Mapping[str, Any]]) -> Measures:
    means: Measures = {"images": len(rows)}
    for measure, column in COLUMN_OF_MEASURE.items():
        values = [row[column] for row in rows if row.get(column) is not None]
        means[measure] = fmean(values) if values else None
    return means


def compute_wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a `rate` that was observed in `count` trials."""
    weight = _Z_95**2 / count
    centre = (rate + weight / 2) / (1 + weight)
    radius = sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return max(centre - radius, 0), min(centre + radius, 1)
