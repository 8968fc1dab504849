"""The terminal output of `explain`, `audit` and `compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from deepshap.auditing.results.measures import FINDING_COLUMN, GroupMeasures
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.results.result import AuditResult
from deepshap.auditing.results.value_files import (
    FIGURE_SUFFIX,
    REGIONS_SUFFIX,
    create_region_rows,
    load_values,
)
from deepshap.auditing.shortcuts import Findings
from deepshap.cli.terminal import print_line, print_table
from deepshap.core.explanation import Explanation
from deepshap.core.methods import MAX_REFERENCES, REFERENCE_KINDS
from deepshap.io.formats import find_images
from deepshap.models.classifier import Classifier
from deepshap.plot.page.captions import format_target

_MAX_DETAILED_IMAGES = 5  # the images of a larger run are not printed one by one
_MAX_REGIONS = 8
_MAX_FINDINGS = 5
_MAX_NEAR_MISSES = 3
_MAX_GROUPS = 12


def print_settings(classifiers: Sequence[Classifier], pipeline_options: Mapping[str, Any]) -> None:
    """Print each model's preprocessing, since a wrong setting causes no error."""
    for classifier in classifiers:
        print_line(f"{classifier.name}: {classifier.get_image_preprocessing().describe()}")
    references = pipeline_options.get("references", REFERENCE_KINDS[0])
    limit = str(pipeline_options.get("max_references", MAX_REFERENCES))
    is_sampled = (
        references not in REFERENCE_KINDS and limit.isdecimal() and Path(references).is_dir()
    )
    if is_sampled and (count := len(find_images(Path(references)))) > int(limit):
        print_line(
            f"References: {limit} of the {count:,} images in {references}; see --max-references."
        )


def print_result(result: AuditResult) -> None:
    """Print the findings, the groups, the headline measures and the verdicts."""
    if len(result.records) <= _MAX_DETAILED_IMAGES:
        for record in result.explained:
            if record.files:
                _print_record(record, result)
    if result.findings is not None:
        _print_findings(result.findings)
    if groups := [group for group in result.groups if group.accuracy is not None]:
        _print_groups(groups, has_two_models=len(result.models) > 1)
    explained_count, failed_count = len(result.explained), len(result.errors)
    counts = {
        "explained": explained_count - result.skipped,
        "already done": result.skipped,
        "omitted as no mistake": len(result.records) - explained_count - failed_count,
        "failed": failed_count,
    }
    phrases = [f"{count:,} {name}" for name, count in counts.items() if count]
    print_line()
    print_line(f"{', '.join([*phrases, *result.format_headlines()])}. Report: {result.report}")
    for verdict in result.requirements if result.conditions else ():
        print_line(verdict.describe())


def print_targets(explanation: Explanation, faithfulness: Sequence[float] = ()) -> None:
    """Print a row for each target of the first input of `explanation`."""
    rows, spec = [], explanation.output_spec
    heading = "probability" if spec.has_probabilities else "value"
    for column, target in enumerate(explanation.targets[0]):
        row = {
            "class": format_target(explanation[0, column]),
            heading: spec.format_display_value(float(explanation.display_values[0, target])),
            "output": f"{explanation.outputs[0, column]:.3f}",
            "base": f"{explanation.base_values[0, column]:.3f}",
            "residual": f"{explanation.residual[0, column]:.1e}",
        }
        row |= {"faithfulness": f"{faithfulness[column]:.2f}"} if faithfulness else {}
        rows.append(row | {"": "net negative" if explanation.net_negative[0, column] else ""})
    print_table(rows)


def _print_findings(findings: Findings) -> None:
    print_line()
    if not findings.searched:
        print_line(f"The search for shortcuts did not run. {findings.sentence}")
        return
    print_line(findings.sentence if findings else f"No shortcut was proven. {findings.sentence}")
    for number, finding in enumerate(findings[:_MAX_FINDINGS], start=1):
        print_line(f"  {number}. {finding.sentence}")
    if len(findings) > _MAX_FINDINGS:
        print_line(f"  The report lists all {len(findings)}.")
    for finding in findings.near_misses[:_MAX_NEAR_MISSES]:
        print_line(f"  Near miss: {finding.sentence}")


def _print_groups(groups: Sequence[GroupMeasures], has_two_models: bool) -> None:
    rows = []
    for group in sorted(groups, key=lambda group: group.accuracy or 0)[:_MAX_GROUPS]:
        low, high = group.accuracy_interval or (0, 1)
        name = group.value if group.column == FINDING_COLUMN else f"{group.column} {group.value}"
        rows.append(
            {
                "group": f"{'AB'[group.model]}: {name}" if has_two_models else name,
                "images": f"{group.images:,}",
                "accuracy": f"{group.accuracy:.1%}",
                "95% interval": f"{low:.0%} to {high:.0%}",
            }
        )
    print_line()
    print_table(rows)
    if len(groups) > _MAX_GROUPS:
        print_line(f"  These are the least accurate groups; groups.csv has all {len(groups):,}.")


def _print_record(record: ImageRecord, result: AuditResult) -> None:
    assert result.out is not None
    path = result.out / record.name
    print_line()
    print_line(f"{path}{FIGURE_SUFFIX}")
    explanations = load_values(result.out, record)
    for model, prediction, summary, explanation in zip(
        result.models, record.predictions, record.attributions, explanations, strict=True
    ):
        print_line(
            f"  {model} predicts {prediction.prediction} ({prediction.reading}); "
            f"method {summary.method}, score {explanation.score.replace('_', '-')}"
        )
        print_targets(explanation, summary.faithfulness)
        if explanation.segments is not None:
            print_line(f"  The first class's largest regions; all are in {path}{REGIONS_SUFFIX}")
            _print_regions(explanation[0, 0])


def _print_regions(explanation: Explanation) -> None:
    rows = [
        {
            "region": str(row["region"]),
            "value": f"{row['value']:+.3f}",
            **({} if row["std_error"] is None else {"std error": f"{row['std_error']:.3f}"}),
            "area": f"{row['area']:.1%}",
            "x": str(row["x"]),
            "y": str(row["y"]),
        }
        for row in create_region_rows(explanation)[:_MAX_REGIONS]
    ]
    print_table(rows, text_columns=0)
