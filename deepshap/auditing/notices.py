"""Sentences that tell the user which results are missing, partial or from a fallback method."""

from collections.abc import Sequence

from deepshap.auditing.config import AuditConfig
from deepshap.auditing.model_context import ModelContext
from deepshap.auditing.results.records import ImageRecord
from deepshap.core.errors import format_option
from deepshap.core.methods import METHOD_TITLES


def format_fallback(model: str, method: str, reason: str | None) -> str:
    """Return the notice that `method` was used for `model` because Deep SHAP refused it."""
    return f"{METHOD_TITLES[method]} was used instead of Deep SHAP on {model}: {reason}"


def describe_missing_measures(
    records: Sequence[ImageRecord], context: ModelContext, config: AuditConfig
) -> list[str]:
    """Return a notice for each measure that covers fewer images than the user may assume."""
    notices = _describe_missing_ground_truth(records, context)
    if config.masks is None:
        return notices
    explained = [record for record in records if record.attributions]
    if failed := [record for record in explained if record.mask_error]:
        notices.append(
            f"The masks of {len(failed):,} of {len(explained):,} images cannot be used; "
            f"for {failed[0].name}, {failed[0].mask_error}"
        )
    unmeasured = [r for r in explained if r.attributions[0].inside is None and not r.mask_error]
    if unmeasured:
        notices.append(
            f"{len(unmeasured):,} of {len(explained):,} images have no mask or an empty one in "
            f"{config.masks}, such as {unmeasured[0].name}. The mask measures exclude them."
        )
    return notices


def describe_coverage(
    records: Sequence[ImageRecord], models: Sequence[str], unfinished_count: int
) -> list[str]:
    """Return notices about the images that have no heatmap, or one from a fallback method."""
    notices = []
    explained = [record for record in records if record.attributions]
    for index, model in enumerate(models):
        summaries = (record.attributions[index] for record in explained)
        if fallbacks := [summary for summary in summaries if summary.fallback]:
            scope = f"{model} for {len(fallbacks):,} of {len(explained):,} images"
            notices.append(format_fallback(scope, fallbacks[0].method, fallbacks[0].fallback))
    if unfinished_count:
        notices.append(
            f"The run stopped before the last {unfinished_count:,} images. "
            "Run the same command again to continue."
        )
    if omitted_count := sum(not record.error for record in records) - len(explained):
        notices.append(f"Only mistakes are shown. {omitted_count:,} other images have no heatmap.")
    return notices


def _describe_missing_ground_truth(
    records: Sequence[ImageRecord], context: ModelContext
) -> list[str]:
    predicted = [record for record in records if record.predictions]
    unlabelled = [r for r in predicted if not any(p.true_class for p in r.predictions)]
    if not unlabelled or context.classifier.returns == "values":
        return []
    if len(unlabelled) < len(predicted):
        return [
            f"{len(unlabelled):,} of {len(predicted):,} images have no true class among the "
            f"model's labels, such as {unlabelled[0].name}. The accuracy excludes them."
        ]
    if not context.ground_truth.expects_classes:
        return []
    if unlabelled[0].predictions[0].value is not None and context.output_count == 1:
        return [
            "There is no accuracy, since the model's one output is treated as a value. "
            f"If it is a classifier, give {format_option('labels')} its two classes."
        ]
    reason = context.ground_truth.missing_reason or "no image has a true class."
    return [f"There is no accuracy, since {reason}"]
