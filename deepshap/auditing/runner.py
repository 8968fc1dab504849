"""A whole run: prepare the models, pass over the images, search, and write the report."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from deepshap.auditing import preflight
from deepshap.auditing.cached_search import find_shortcuts
from deepshap.auditing.config import AuditConfig
from deepshap.auditing.data.annotation_matching import match_annotations
from deepshap.auditing.data.annotations import Annotation
from deepshap.auditing.data.samples import DataSource, GroundTruthError
from deepshap.auditing.distributed import ProcessGroup, open_process_group
from deepshap.auditing.model_context import ModelContext
from deepshap.auditing.notices import describe_coverage, describe_missing_measures
from deepshap.auditing.progress import logger
from deepshap.auditing.results.output_directory import (
    OutputDirectory,
    join_output_directory,
    lock_output_directory,
)
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.results.redaction import redact_table_cells, strip_absolute_paths
from deepshap.auditing.results.result import AuditResult
from deepshap.auditing.results.sources import delete_absent_images, resolve_name_collisions
from deepshap.auditing.single_pass.cache import RecordCache
from deepshap.auditing.single_pass.image_pass import ImagePass
from deepshap.auditing.single_pass.writer import (
    DISK_ERRORS,
    compute_shared_limit,
    redraw_figures,
    write_summaries,
)
from deepshap.core.errors import DeepShapError, format_exception, format_option
from deepshap.runtime.device import use_cpu_by_default
from deepshap.runtime.process_state import preserve_random_state


@use_cpu_by_default()
@preserve_random_state()
def run_audit(models: Sequence[Any], source: DataSource, config: AuditConfig) -> AuditResult:
    """Explain the images of `source` under one model or two, and evaluate the requirements.

    Under torchrun, every rank processes a share of the images and returns the whole result.

    Raises:
        DeepShapError: If the options do not fit the data or the models, or if writing fails.
    """
    preflight.check_references(config)
    preflight.check_groups(source, config)
    samples = source.samples
    annotations: Sequence[Annotation | None] = [None] * len(samples)
    if config.masks is not None:
        samples, annotations = match_annotations(config.masks, samples)
    source = replace(source, samples=samples)
    is_audit = config.search is not None
    contexts = [
        ModelContext(model, source, config.pipeline_options, is_ground_truth_optional=not is_audit)
        for model in models
    ]
    if len(contexts) > 1:
        preflight.check_comparable(contexts[0], contexts[1], source)
    preflight.check_ground_truth(contexts, config)
    requirements = preflight.resolve_requirement_labels(config.requirements, contexts)
    config = replace(config, requirements=requirements)

    with (
        _translate_errors(config),
        open_process_group() as group,
        _open_directory(config, group) as directory,
    ):
        if directory and group.rank == 0 and is_audit:
            directory.revoke_verdict()  # a run that fails must not leave an earlier pass
        stored = directory.store.load_records() if directory and group.rank == 0 else {}
        group.check_equal("images", (source.digest, [sample.name for sample in samples]))
        samples = group.broadcast(resolve_name_collisions(samples, stored))
        source = replace(source, samples=samples)
        shares = [samples[rank :: group.size] for rank in range(group.size)]
        own_records = group.scatter(
            [{s.name: stored[s.name] for s in share if s.name in stored} for share in shares]
        )
        cache = RecordCache(contexts, config, own_records)
        group.check_equal("weights or options", cache.settings_digest)
        image_pass = ImagePass(
            replace(source, samples=shares[group.rank]),
            {s.name: a for s, a in zip(samples, annotations, strict=True) if a is not None},
            contexts,
            config,
            cache,
            directory,
        )
        try:
            image_pass.run()
            if directory and group.rank:
                directory.store.close()  # rank 0 merges this database once all ranks arrive
            records: dict[str, ImageRecord] = {}
            new_names: set[str] = set()
            for share in group.gather((image_pass.records, image_pass.new_names)):
                records |= share[0]
                new_names |= share[1]
            if is_audit or config.requirements:
                preflight.check_target_offsets(contexts, records.values())
            if directory and group.rank == 0:
                directory.store.merge_rank_databases()
                if is_audit:
                    delete_absent_images(directory, samples, stored, records)
            findings = None
            if config.search is not None and group.rank == 0:
                findings = find_shortcuts(
                    [records[sample.name] for sample in samples],
                    source,
                    contexts,
                    config.search,
                    directory.store if directory else None,
                    image_pass.worker_count,
                )
        except GroundTruthError:
            raise  # a partial report would show a wrong accuracy
        except BaseException:
            if directory and group.rank == 0 and image_pass.new_names:
                _write_partial_report(directory, image_pass, source, contexts, config)
            raise

        result = _create_result(records, new_names, source, contexts, config)
        result = replace(result, findings=group.broadcast(findings))
        if group.rank == 0:
            for notice in describe_missing_measures(result.records, contexts[0], config):
                logger.warning(notice)
        if directory and group.rank == 0:
            if config.save_values:
                redraw_figures(directory, config, [records[r.name] for r in result.explained])
            write_summaries(directory, result)
            directory.delete_thumbnails(keep={p for r in result.records for p in r.thumbnails})
        group.broadcast(None)  # no rank returns before the report exists
        return result


def _create_result(
    records: Mapping[str, ImageRecord],
    new_names: set[str],
    source: DataSource,
    contexts: Sequence[ModelContext],
    config: AuditConfig,
) -> AuditResult:
    shown = [
        _hide_unrequested(records[s.name], config) for s in source.samples if s.name in records
    ]
    explained = [record for record in shown if record.attributions]
    unfinished_count = len(source.samples) - len(shown)
    classifiers = [context.classifier for context in contexts]
    model_names = [classifier.name for classifier in classifiers]
    preprocessing = [
        classifier.preprocessing.describe() if classifier.preprocessing else "inputs as given"
        for classifier in classifiers
    ]
    notices = describe_missing_measures(shown, contexts[0], config)
    notices += describe_coverage(shown, model_names, unfinished_count)
    vmax = config.style.vmax
    if config.has_shared_scale:
        vmax = compute_shared_limit([record.limit for record in explained])
    return AuditResult(
        out=config.out,
        models=list(map(strip_absolute_paths, model_names)),
        preprocessing=list(map(strip_absolute_paths, preprocessing)),
        settings=list(map(strip_absolute_paths, _describe_settings(config))),
        records=redact_table_cells(shown),
        skipped=sum(record.name not in new_names for record in explained),
        unfinished=unfinished_count,
        conditions=config.requirements,
        notices=list(map(strip_absolute_paths, notices)),
        view=config.explanation.view,
        vmax=vmax,
        cmap=config.style.cmap,
        alpha=config.style.alpha,
        explain_arguments=config.explain_arguments,
        data_name=config.data_name,
    )


def _hide_unrequested(record: ImageRecord, config: AuditConfig) -> ImageRecord:
    """Remove what was computed only for the search, or saved only by an earlier run."""
    if config.mistakes and not record.is_mistake:
        return replace(record, attributions=[], targets=[], agreement=None, files={})
    return replace(record, files={}) if record.files and not config.save_values else record


def _describe_settings(config: AuditConfig) -> list[str]:
    """Return the options that the user set, for the report. The records name the method."""
    options = config.explanation
    against = "the true class" if options.against_true else options.against
    settings = {"score": options.score, "against": against, **config.pipeline_options}
    return [
        f"{name} {value}"
        for name, value in settings.items()
        if name != "method" and isinstance(value, str | int | float | os.PathLike)
    ]


def _write_partial_report(
    directory: OutputDirectory,
    image_pass: ImagePass,
    source: DataSource,
    contexts: Sequence[ModelContext],
    config: AuditConfig,
) -> None:
    result = _create_result(image_pass.records, image_pass.new_names, source, contexts, config)
    with suppress(OSError, DeepShapError):  # the disk may be full
        write_summaries(directory, replace(result, conditions=()))
    finished_count = len(result.records) - len(result.errors)
    logger.warning(
        f"Stopped. {finished_count:,} of {len(source.samples):,} images are in {directory.path}."
    )


@contextmanager
def _open_directory(config: AuditConfig, group: ProcessGroup) -> Iterator[OutputDirectory | None]:
    if config.out is None:
        yield None
    elif group.rank == 0:
        with lock_output_directory(config.out) as directory:
            group.broadcast(directory.run_id)
            yield directory
    else:
        with join_output_directory(config.out, group.broadcast(""), group.rank) as directory:
            yield directory


@contextmanager
def _translate_errors(config: AuditConfig) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        raise DeepShapError(
            f"cannot write to {config.out}: {error.strerror}. "
            "Free some space, then run the same command again to continue."
        ) from None
    except RuntimeError as error:
        # torch raises this from a signal handler, so it can surface at any line of the run.
        if not str(error).startswith("DataLoader worker"):
            raise
        raise DeepShapError(
            f"a process that loads images has stopped ({format_exception(error)}). "
            f"Check the free memory, or set {format_option('num_workers', 0)}."
        ) from None
