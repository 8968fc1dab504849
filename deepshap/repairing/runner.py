"""A whole repair: compute features, refit, audit both models on held-out images, and write."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.auditing.config import AuditConfig
from deepshap.auditing.data.annotation_matching import match_annotations
from deepshap.auditing.data.annotations import Annotation
from deepshap.auditing.data.samples import DataSource, Sample
from deepshap.auditing.distributed import is_rank_zero
from deepshap.auditing.model_context import CLASSIFIER_OPTIONS, ModelContext
from deepshap.auditing.report.html import write_report
from deepshap.auditing.report.overview import ReportVerdict
from deepshap.auditing.results.output_directory import FINDINGS_FILE, encode_json
from deepshap.auditing.runner import run_audit
from deepshap.core.errors import DeepShapError
from deepshap.core.outputs import OutputSpec
from deepshap.models.loader import resolve_classifier
from deepshap.repairing import evaluation
from deepshap.repairing.checkpoint_writer import CheckpointWriter
from deepshap.repairing.distillation import distil_backbone, find_tunable_weights
from deepshap.repairing.features import Features, ViewLoader, compute_features
from deepshap.repairing.head import Head
from deepshap.repairing.refit import compute_probabilities, find_rare_outputs, refit_layer
from deepshap.repairing.result import (
    TITLES,
    Outcomes,
    RepairResult,
    create_measure_rows,
    judge_repair,
)
from deepshap.repairing.selection import REPAIR_KEY, Shortcut, create_shortcuts, split_images
from deepshap.runtime.device import use_cpu_by_default
from deepshap.runtime.process_state import preserve_random_state

_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT = 32, 8000  # of a larger data set, a random sample is used
# Explaining is the costliest step, so only a sample of the held-out images is audited.
_AUDITED_FRACTION, _MIN_AUDITED_COUNT = 1 / 8, 40


@use_cpu_by_default()
@preserve_random_state()
@torch.inference_mode(False)
def run_repair(
    model: Any,
    source: DataSource,
    config: AuditConfig,
    weights: Path | None = None,
    weights_key: str | None = None,
) -> RepairResult:
    """Refit a copy of `model`, whose `Classifier` becomes the result's `model`.

    Args:
        model: Anything that `explain` accepts.
        source: The images.
        config: That of the audit of both models. The findings of its search are removed or, if
            there are none, its probes.
        weights: The checkpoint whose layout the repaired one gets.
        weights_key: The entry of that checkpoint.

    Raises:
        DeepShapError: If the model cannot be refitted, or the options or data do not fit it.
    """
    assert config.search is not None
    options, seed = config.pipeline_options, config.search.seed
    shortcuts = create_shortcuts(config.search.findings, config.search.probes)
    source, annotations = _sample_images(source, config.masks, seed)
    original = resolve_classifier(model, **{name: options.get(name) for name in CLASSIFIER_OPTIONS})
    context = ModelContext(original, source, options)
    if context.reader.axes.replace("C", "") != "HW":
        raise DeepShapError("a repair needs a model whose one input is a two-dimensional image.")
    _, spec = context.pipeline.predict(context.example)
    head = Head(original, spec, torch.cat([context.example, context.example.flip(-1)]))
    writer = config.out and CheckpointWriter(
        config.out, head.runner.module, head.name, weights, weights_key
    )

    interventions = [shortcut.intervention for shortcut in shortcuts]
    batch_size = options.get("batch_size")
    loader = ViewLoader(
        context, source, annotations, interventions, seed, config.num_workers, batch_size
    )
    features = compute_features(head.create_feature_runner(batch_size), loader, source.samples)
    _check_image_count(len(features.samples))
    penalty, held_out, outcomes = _refit_model(head, loader, features, shortcuts, spec)

    audited_count = max(_MIN_AUDITED_COUNT, int(_AUDITED_FRACTION * len(features.samples)))
    audited = replace(source, samples=_draw_samples(held_out, audited_count, seed))
    audit = run_audit([original, head.classifier], audited, config)
    tests = [shortcut.find_test(audit.findings) for shortcut in shortcuts]
    rows = create_measure_rows(outcomes, [shortcut.title for shortcut in shortcuts], tests)
    passed, sentence = judge_repair(outcomes, tests, audit)
    checkpoint = writer.path if writer and passed else None
    names = [sample.name for sample in held_out]
    result = RepairResult(
        head.classifier, passed, sentence, rows, names, audit, penalty, checkpoint
    )
    if writer and is_rank_zero():
        _write_result(result, writer)
    return result


def _write_result(result: RepairResult, writer: CheckpointWriter) -> None:
    """Replace the audit's verdict with the repair's, and write the checkpoint if it helped."""
    out = writer.path.parent
    if result.passed:
        writer.write_checkpoint()
    summary = {"sentence": result.sentence, "measures": result.measures}
    content = result.audit.to_json() | {"passed": result.passed, REPAIR_KEY: summary}
    (out / FINDINGS_FILE).write_bytes(encode_json(content))
    status = "failed" if not result.passed else "warning" if result.findings else "passed"
    verdict, measures = ReportVerdict(result.sentence, status), list(result.table.values())
    write_report(result.audit, out, titles=TITLES, verdict=verdict, measures=measures)


def _sample_images(
    source: DataSource, masks: Path | None, seed: int
) -> tuple[DataSource, dict[str, Annotation]]:
    """Return the images to use, and their object masks by name."""
    samples, annotations = source.samples, {}
    if masks is not None:
        samples, matches = match_annotations(masks, samples)
        annotations = {s.name: a for s, a in zip(samples, matches, strict=True) if a is not None}
    _check_image_count(len(samples))
    return replace(source, samples=_draw_samples(samples, _MAX_IMAGE_COUNT, seed)), annotations


def _draw_samples(samples: Sequence[Sample], max_count: int, seed: int) -> list[Sample]:
    indices = np.sort(np.random.default_rng(seed).permutation(len(samples))[:max_count])
    return [samples[index] for index in indices]


def _check_image_count(image_count: int) -> None:
    if image_count < _MIN_IMAGE_COUNT:
        raise DeepShapError(
            f"a repair needs at least {_MIN_IMAGE_COUNT} readable images, but the data has "
            f"{image_count}. Pass a few hundred, of all classes."
        )


def _refit_model(
    head: Head,
    loader: ViewLoader,
    features: Features,
    shortcuts: Sequence[Shortcut],
    spec: OutputSpec,
) -> tuple[float | None, list[Sample], Outcomes]:
    """Refit `head`'s copy, and return the penalty, the held-out images and the outcomes."""
    context, is_exclusive = loader.context, head.is_exclusive
    logits = F.linear(features.values, head.weight, head.bias)
    truths = evaluation.encode_ground_truths(
        features.ground_truths, len(head.weight), is_exclusive, spec.binary
    )
    labels, class_count = context.classifier.labels, len(head.weight) + spec.binary
    class_indices = [shortcut.find_class_index(labels, class_count) for shortcut in shortcuts]
    # A class's shortcut helps the model on the unchanged images, whereas any other disturbs it.
    reference_view = int(set(class_indices) == {None})
    probabilities = compute_probabilities(logits[:, reference_view], is_exclusive)
    targets = probabilities.where(truths.isnan(), truths)
    decisions = evaluation.decide_classes(targets, is_exclusive)
    classes = torch.cat([1 - decisions, decisions], 1) if spec.binary else decisions
    swapped_views = evaluation.select_swapped_views(classes, class_indices)

    is_labelled = ~truths.isnan().all(1)
    fitted, held_out = split_images((2 * classes.argmax(1) + is_labelled).numpy(), loader.seed)
    has_labels = bool(is_labelled[held_out].any())
    rows = held_out[is_labelled[held_out].numpy() == has_labels]

    # The original model is a teacher only if it is right without the shortcut.
    is_distilled = reference_view == 1 and find_rare_outputs(targets[fitted]).float().mean() > 0.5
    if is_distilled and (weights := find_tunable_weights(head, torch.cat([context.example] * 2))):
        samples = [features.samples[index] for index in fitted]
        distil_backbone(head, weights, loader, samples, logits[fitted, reference_view])
        values = _recompute_features(head, loader, [features.samples[index] for index in rows])
        penalty, new_logits = None, F.linear(values, head.weight, head.bias)
    else:
        values = features.values[fitted].to(context.device)
        weight, bias, penalty = refit_layer(
            values, targets[fitted], head.weight, head.bias, is_exclusive, reference_view
        )
        head.set_parameters(weight, bias)
        new_logits = F.linear(features.values[rows], weight, bias)

    expected = (truths if has_labels else decisions)[rows]
    is_correct, errors = [], []
    for outputs in compute_probabilities(torch.stack([logits[rows], new_logits]), is_exclusive):
        predictions = evaluation.decide_classes(outputs, is_exclusive)
        is_correct.append(evaluation.check_decisions(predictions, expected, swapped_views[rows]))
        errors.append(evaluation.compute_swapped_errors(outputs, expected, swapped_views[rows]))
    outcomes = Outcomes(np.stack(is_correct), np.stack(errors), has_labels)
    return penalty, [features.samples[index] for index in held_out], outcomes


def _recompute_features(head: Head, loader: ViewLoader, samples: Sequence[Sample]) -> Tensor:
    """Return the features of `head`'s copy in the order of `samples`, which were read before."""
    features = compute_features(head.create_feature_runner(loader.batch_size), loader, samples)
    if len(features.samples) < len(samples):
        raise DeepShapError("an image became unreadable during the repair. Run it again.")
    indices = {sample.name: index for index, sample in enumerate(features.samples)}
    return features.values[[indices[sample.name] for sample in samples]]
