"""Checks that refuse a run that cannot reach a valid verdict, as early as possible."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from deepshap.auditing.config import AuditConfig
from deepshap.auditing.data.ground_truth import format_class_names
from deepshap.auditing.data.samples import DataSource
from deepshap.auditing.model_context import ModelContext
from deepshap.auditing.requirements import EVERY_CLASS, Requirement
from deepshap.auditing.results.ownership import is_output
from deepshap.auditing.results.records import ImageRecord
from deepshap.core.errors import DeepShapError, format_option
from deepshap.io.formats import find_images
from deepshap.models.labels import resolve_class_index


def check_references(config: AuditConfig) -> None:
    """Refuse a directory of references that holds results, since any image in it may be drawn."""
    references, out = config.pipeline_options.get("references"), config.out
    if not isinstance(references, str | os.PathLike) or not Path(references).is_dir():
        return
    contains_out = out is not None and out.resolve().is_relative_to(Path(references).resolve())
    if contains_out or any(map(is_output, find_images(references))):
        raise DeepShapError(
            f"the heatmaps in {references} would serve as references. "
            f"Keep {format_option('out')} outside that directory."
        )


def check_groups(source: DataSource, config: AuditConfig) -> None:
    """Refuse a requirement on groups without group_by: a model without findings has no group."""
    for requirement in config.requirements:
        if requirement.measure == "worst_group_accuracy" and not source.group_by:
            raise DeepShapError(
                f"{requirement.text!r} needs groups. Add {format_option('group_by')}, or require "
                "counterfactual_accuracy to limit the cost of a finding."
            )


def check_ground_truth(contexts: Sequence[ModelContext], config: AuditConfig) -> None:
    """Refuse options that need true classes if no image has one."""
    requires_accuracy = any("accuracy" in condition.measure for condition in config.requirements)
    needs_ground_truth = requires_accuracy or config.mistakes or config.explanation.against_true
    reasons = [context.ground_truth.missing_reason for context in contexts]
    if needs_ground_truth and all(reasons):
        raise DeepShapError(f"this run needs true classes, but {reasons[0]}")


def check_target_offsets(
    contexts: Sequence[ModelContext], records: Collection[ImageRecord]
) -> None:
    """Refuse targets that the predictions show to be counted from 1."""
    for model, context in enumerate(contexts):
        predictions = (record.predictions[model] for record in records if record.predictions)
        context.ground_truth.check_target_offset(
            (p.true_classes, p.classes) for p in predictions if p.true_classes
        )


def check_comparable(first: ModelContext, second: ModelContext, source: DataSource) -> None:
    """Refuse two models whose heatmaps of `source` cannot be compared."""
    if first.example.ndim > 4 or second.example.ndim > 4:
        raise DeepShapError("volumes and videos cannot be compared. Audit each model separately.")
    has_labels = first.classifier.labels and second.classifier.labels
    if first.output_count != second.output_count and not has_labels:
        raise DeepShapError(
            f"one model has {first.output_count} outputs and the other {second.output_count}, so "
            f"their indices need not correspond. Give each model its {format_option('labels')}."
        )
    normalisation, other = first.reader.normalisation, second.reader.normalisation
    if (
        source.example is not None
        and normalisation
        and other
        and not normalisation.is_equivalent(other)
    ):
        raise DeepShapError(
            "data yields preprocessed tensors, but the two models have different normalisations. "
            "Pass image files or PIL images."
        )


def resolve_requirement_labels(
    requirements: Sequence[Requirement], contexts: Sequence[ModelContext]
) -> list[Requirement]:
    """Replace each class index or synonym in `requirements` by the class's full label."""
    resolved = []
    for requirement in requirements:
        if requirement.label is not None and requirement.label != EVERY_CLASS:
            labels = contexts[requirement.model or 0].classifier.labels
            index = resolve_class_index(requirement.label, labels)
            requirement = replace(requirement, label=format_class_names([index], labels or ()))
        resolved.append(requirement)
    return resolved
