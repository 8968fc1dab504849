"""The result of a run: its records, its measures and its verdict."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from deepshap.auditing.requirements import Requirement, Verdict
from deepshap.auditing.results.measures import (
    COLUMN_OF_MEASURE,
    GroupMeasures,
    Measures,
    Row,
    compute_class_measures,
    compute_group_measures,
    get_model_cells,
)
from deepshap.auditing.results.records import ImageRecord

if TYPE_CHECKING:
    from deepshap.auditing.shortcuts import Findings

# The columns of summary.csv. Those in a tuple appear once per model.
_COLUMNS = (
    "file",
    ("prediction", "probability", "method", "residual"),
    *("error", "explained", "true_class"),
    ("correct", "faithfulness", "fallback"),
    "agreement",
    ("value", "output", "base", "net", "net_negative", "border", "inside", "area", "pointing"),
    "mask_error",
)
_HEADLINE_FORMATS = {
    "accuracy": ".1%",
    "counterfactual_accuracy": ".1%",
    "worst_group_accuracy": ".1%",
    "inside": ".0%",
    "area": ".0%",
    "pointing": ".0%",
    "faithfulness": ".2f",
    "agreement": ".2f",
}
_SHARED_MEASURES = ("images", "failed", "failed_masks", "agreement")  # equal for both models


class Headline(NamedTuple):
    """One of the main measures, formatted for display."""

    measure: str
    title: str
    model: int | None  # None for a measure that two models share
    value: float
    text: str
    count: int  # type: ignore[assignment]  # the images on which it was measured
    total: int  # the images on which it could have been measured


@dataclass(frozen=True, repr=False)
class AuditResult:
    """The result of `deepshap.audit`.

    With two models, the names of per-model columns and measures end in `_a` and `_b`.

    Attributes:
        out: The output directory, or None if nothing was written.
        records: One record per finished image, in input order.
        skipped: The number of images whose results an earlier run had computed.
        unfinished: The number of images that an interrupted run did not reach.
        findings: The proven shortcuts, strongest first. None if no search ran.
        requirements: One verdict per requirement.
        notices: Sentences about fallbacks and about measures that are missing or partial.
    """

    out: Path | None
    models: Sequence[str]
    preprocessing: Sequence[str]  # per model
    settings: Sequence[str]
    records: Sequence[ImageRecord]
    skipped: int = 0
    unfinished: int = 0
    findings: "Findings | None" = None
    conditions: Sequence[Requirement] = ()
    notices: Sequence[str] = ()
    view: str = "smooth"
    vmax: float | None = None  # None gives each image its own colour scale
    cmap: Any = None
    alpha: float | None = None
    explain_arguments: Sequence[str] | None = None  # the flags that make `explain` save the values
    data_name: str = ""  # the directory to which the records' names are relative

    @property
    def report(self) -> Path | None:
        """The path of index.html, or None if nothing was written."""
        return self.out and self.out / "index.html"

    @cached_property
    def explained(self) -> list[ImageRecord]:
        """The records that have heatmaps."""
        return [record for record in self.records if record.attributions]

    @cached_property
    def errors(self) -> list[ImageRecord]:
        """The records of the images that failed."""
        return [record for record in self.records if record.error]

    @cached_property
    def requirements(self) -> list[Verdict]:
        """The verdicts. A failed image or mask adds one, unless a requirement sets its limit."""
        conditions = [] if self.unfinished else list(self.conditions)
        for measure in ("failed", "failed_masks"):
            has_limit = any(condition.measure == measure for condition in conditions)
            if self.measures[measure] and not has_limit:
                conditions.append(Requirement.from_text(f"{measure} == 0"))
        return [condition.evaluate(self.measures_by_class) for condition in conditions]

    @property
    def passed(self) -> bool:
        """Whether the run finished and every requirement holds."""
        return not self.unfinished and all(verdict.passed for verdict in self.requirements)

    @cached_property
    def measures(self) -> Measures:
        """The measures of the whole run, by name. A measure that was not computed is None."""
        return self._merge_models(by_class[None] for by_class in self.measures_by_class)

    @cached_property
    def measures_by_class(self) -> list[dict[str | None, Measures]]:
        """For each model, the measures of each class under its name and of all under None."""
        per_model = []
        for model in range(len(self.models)):
            by_class = compute_class_measures(self._successful_records, model)
            groups = [group for group in self.groups if group.model == model]
            accuracies = [group.accuracy for group in groups if group.accuracy is not None]
            is_complete = groups and len(accuracies) == len(
                groups
            )  # an unlabelled one may be worst
            by_class[None] |= {
                "failed": len(self.errors),
                "failed_masks": sum(bool(record.mask_error) for record in self.records),
                "worst_group_accuracy": min(accuracies) if is_complete else None,
            }
            if self.findings is not None:
                by_class[None] |= self.findings.get_measures(model)
            per_model.append(by_class)
        return per_model

    @cached_property
    def groups(self) -> list[GroupMeasures]:
        """The measures of each group_by value, and of the images with and without each finding."""
        finding_images = [finding.images for finding in self.findings or ()]
        return [
            group
            for model in range(len(self.models))
            for group in compute_group_measures(self._successful_records, model, finding_images)
        ]

    @property
    def group_rows(self) -> list[Row]:
        """One dict per group and model, as in groups.csv."""
        rows = []
        for group in self.groups:
            low, high = group.accuracy_interval or (None, None)
            row: Row = {"column": group.column, "value": group.value}
            row |= {"model": "AB"[group.model]} if len(self.models) > 1 else {}
            row |= {"images": group.images, "accuracy": group.accuracy}
            row |= {"accuracy_low": low, "accuracy_high": high}
            shares = enumerate(group.finding_shares, start=1)
            rows.append(row | {f"finding_{number}": share for number, share in shares})
        return rows

    @cached_property
    def columns(self) -> list[str]:
        """The columns of summary.csv, followed by those of the user's table."""
        columns: list[str] = []
        for entry in _COLUMNS:
            if isinstance(entry, tuple):
                columns += [name + suffix for suffix in self._suffixes for name in entry]
            elif entry != "agreement" or len(self.models) > 1:
                columns.append(entry)
        names = dict.fromkeys(name for record in self.records for name in record.metadata)
        return columns + [f"table_{name}" if name in columns else name for name in names]

    @property
    def rows(self) -> list[Row]:
        """One dict per image, as in summary.csv."""
        rows = []
        for record in self.records:
            per_model = [get_model_cells(record, model) for model in range(len(self.models))]
            true_classes = (prediction.true_class for prediction in record.predictions)
            cells = self._merge_models(per_model) | {
                "file": record.name,
                "explained": record.explained,
                "true_class": next(filter(None, true_classes), None),
                "error": record.error,
                "mask_error": record.mask_error,
            }
            for name, value in record.metadata.items():
                cells[f"table_{name}" if f"table_{name}" in self.columns else name] = value
            rows.append({column: cells.get(column) for column in self.columns})
        return rows

    @cached_property
    def classes(self) -> list[Row]:
        """One dict of measures per class, as in classes.csv."""
        per_model = self.measures_by_class
        labels = {label for by_class in per_model for label in by_class if label}
        return [
            {"class": label} | self._merge_models(by_class.get(label, {}) for by_class in per_model)
            for label in sorted(labels, key=str.casefold)
        ]

    @cached_property
    def class_columns(self) -> list[str]:
        """The columns of classes.csv: the measures that at least one class has."""
        names = {name for row in self.classes for name, value in row.items() if value is not None}
        return ["class", *(name for name in self.measures if name in names)]

    @cached_property
    def headlines(self) -> list[Headline]:
        """The main measures that this run computed."""
        headlines = []
        for measure, number_format in _HEADLINE_FORMATS.items():
            is_shared = measure in _SHARED_MEASURES
            for model in range(1 if is_shared else len(self.models)):
                if (value := self.measures_by_class[model][None].get(measure)) is None:
                    continue
                records = self._successful_records if "accuracy" in measure else self.explained
                column = COLUMN_OF_MEASURE.get(measure, "correct")
                cells = (get_model_cells(record, model)[column] for record in records)
                headlines.append(
                    Headline(
                        measure=measure,
                        title=measure.replace("_", " "),
                        model=None if is_shared else model,
                        value=value,
                        text=format(value, number_format),
                        count=sum(cell is not None for cell in cells),
                        total=len(records),
                    )
                )
        return headlines

    def format_headlines(self) -> list[str]:
        """Return each headline as a phrase, such as "accuracy A 75.0%" or "inside (of 3) 60%"."""
        phrases = []
        for headline in self.headlines:
            words = [headline.title]
            if len(self.models) > 1 and headline.model is not None:
                words.append("AB"[headline.model])
            if headline.count < headline.total:
                words.append(f"(of {headline.count:,})")
            phrases.append(" ".join([*words, headline.text]))
        return phrases

    def to_json(self) -> dict[str, Any]:
        """Return the content of findings.json."""
        return (self.findings.to_json() if self.findings is not None else {}) | {
            "measures": self.measures,
            "groups": [group._asdict() for group in self.groups],
            "requirements": [verdict._asdict() for verdict in self.requirements],
            "passed": self.passed,
        }

    def __repr__(self) -> str:
        phrases = self.format_headlines()
        phrases += [f"failed: {verdict}" for verdict in self.requirements if not verdict.passed]
        phrases += [str(self.report)] if self.report else []
        return f"<AuditResult of {len(self.records):,} images: {', '.join(phrases)}>"

    def _repr_html_(self) -> str:
        def create_list(tag: str, lines: Sequence[str]) -> str:
            items = "".join(f"<li>{html.escape(line)}</li>" for line in lines)
            return f"<{tag}>{items}</{tag}>" if lines else ""

        title = f"Audit of {' and '.join(self.models)} on {len(self.records):,} images"
        verdicts = [verdict.describe() for verdict in self.requirements]
        remarks = [] if self.findings is None else [self.findings.sentence]
        remarks += [*self.notices, *([f"Report: {self.report}"] if self.report else [])]
        return (
            f"<strong>{html.escape(title)}</strong>"
            + create_list("ul", [*self.format_headlines(), *verdicts])
            + create_list("ol", [finding.sentence for finding in self.findings or ()])
            + "".join(f"<p>{html.escape(remark)}</p>" for remark in remarks)
        )

    @cached_property
    def _successful_records(self) -> list[ImageRecord]:
        return [record for record in self.records if not record.error]

    @property
    def _suffixes(self) -> Sequence[str]:
        return ("_a", "_b") if len(self.models) > 1 else ("",)

    def _merge_models(self, per_model: Iterable[Row]) -> Row:
        return {
            name if name in _SHARED_MEASURES else name + suffix: value
            for suffix, row in zip(self._suffixes, per_model, strict=True)
            for name, value in row.items()
        }
