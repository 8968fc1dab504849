"""The last stage of the pass: threads store the results while the model works on the next batch."""

import errno
import shutil
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from deepshap import plot
from deepshap.auditing.config import AuditConfig
from deepshap.auditing.progress import create_progress_bar
from deepshap.auditing.report.csv_export import to_csv
from deepshap.auditing.report.html import write_report
from deepshap.auditing.results.output_directory import (
    CLASSES_FILE,
    FINDINGS_FILE,
    GROUPS_FILE,
    SUMMARY_FILE,
    OutputDirectory,
    encode_json,
)
from deepshap.auditing.results.ownership import INTERNAL_DIRECTORY, check_replaceable
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.results.result import AuditResult
from deepshap.auditing.results.sources import compute_source
from deepshap.auditing.results.value_files import (
    FIGURE_SUFFIX,
    compute_style_digest,
    draw_figure,
    encode_values,
    load_values,
)
from deepshap.auditing.single_pass.batch_explainer import ImageResult
from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.explanation import Explanation

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_FIGURE_THREAD_COUNT = 4  # PNG compression and most of the drawing release the GIL
_SHARED_SCALE_QUANTILE = 0.9


class ResultWriter:
    """Stores batches of results in the background, and returns them in their original order.

    Args:
        directory: The output directory, or None to store nothing.
        config: The run's options.
        stored_records: The records of earlier runs, by name.
    """

    def __init__(
        self,
        directory: OutputDirectory | None,
        config: AuditConfig,
        stored_records: Mapping[str, ImageRecord],
    ) -> None:
        self._directory, self._config, self._stored_records = directory, config, stored_records
        self._thread_count = _FIGURE_THREAD_COUNT if config.save_values else 1
        self._executor = ThreadPoolExecutor(self._thread_count)
        self._pending: deque[Future[list[ImageResult]]] = deque()

    def submit_batch(self, results: Sequence[ImageResult]) -> list[ImageResult]:
        """Queue `results`, and return earlier results that have been stored since the last call.

        This blocks while the queue is full, which bounds the memory and what a kill can lose.
        """
        self._pending.append(self._executor.submit(self._write_batch, results))
        finished = []
        while self._pending and (
            self._pending[0].done() or len(self._pending) > self._thread_count
        ):
            self._pending[0].exception()  # waits; an interrupt here must leave it in the queue
            finished += self._pending.popleft().result()
        return finished

    def close(self) -> Iterator[ImageResult]:
        """Wait for the queued batches, and yield their results."""
        self._executor.shutdown()
        while self._pending:
            yield from self._pending.popleft().result()

    def _write_batch(self, results: Sequence[ImageResult]) -> list[ImageResult]:
        if self._directory is None:
            return list(results)
        results = [
            result._replace(record=self._complete_record(result), explanations=())
            for result in results
        ]
        # A record is stored after its files, and without a message that may hold absolute paths.
        changed = (result.record for result in results if self._has_changed(result))
        self._directory.store.save_records(replace(r, mask_error=None) for r in changed)
        return results

    def _has_changed(self, result: ImageResult) -> bool:
        record = result.record
        if not record.attributions:
            return False
        return result.is_new or record.source != self._stored_records[record.name].source

    def _complete_record(self, result: ImageResult) -> ImageRecord:
        """Save the image's files if there are any, and return the record that lists them."""
        record = replace(result.record, source=compute_source(result.image.sample))
        stored = self._stored_records.get(record.name)
        if result.explanations:
            try:
                record = replace(record, file_digest=result.image.file_digest)
                return self._save_files(record, result.explanations, stored)
            except DeepShapError as error:
                return ImageRecord(record.name, error=str(error))
            except OSError as error:
                if error.errno in DISK_ERRORS:
                    raise
                message = f"cannot save its files: {error.strerror}. Check {format_option('out')}."
                return ImageRecord(record.name, error=message)
        if result.is_new and stored is not None:  # an earlier run's files stay on disk
            return replace(record, files=stored.files, file_digest=stored.file_digest)
        return record

    def _save_files(
        self, record: ImageRecord, explanations: Sequence[Explanation], stored: ImageRecord | None
    ) -> ImageRecord:
        directory, view = self._directory, self._config.explanation.view
        assert directory is not None
        if view == "regions":
            explanations = list(map(plot.by_region, explanations))
        record, files = _draw_record(record, explanations, view, self._config.style)
        files |= encode_values(record.name, explanations)
        figure_name, *value_names = files
        new_names = [name for name in value_names if stored is None or name not in stored.files]
        check_replaceable(directory.path / figure_name, [directory.path / n for n in new_names])
        if stored is not None and stored.has_current_files:
            # Were the process killed below, the stored record would vouch for other values.
            directory.store.save_records([replace(stored, has_current_files=False)])
        directory.write_files(files)
        if stored is not None:
            directory.delete_value_files(stored, keep=files)
        sizes = {name: len(content) for name, content in files.items()}
        return replace(record, files=sizes, has_current_files=True)


def write_summaries(directory: OutputDirectory, result: AuditResult) -> None:
    """Write the CSV files, the report and, if a search ran, findings.json."""
    files = {
        SUMMARY_FILE: to_csv(result.columns, result.rows),
        CLASSES_FILE: to_csv(result.class_columns, result.classes),
    }
    if group_rows := result.group_rows:
        files[GROUPS_FILE] = to_csv(list(group_rows[0]), group_rows)
    else:
        (directory.path / GROUPS_FILE).unlink(missing_ok=True)
    if result.findings is not None:
        files[FINDINGS_FILE] = encode_json(result.to_json())
    directory.write_files(files)
    write_report(result, directory.path)
    # Only the report of version 0.2.0, which has just been replaced, used these copies.
    shutil.rmtree(directory.path / INTERNAL_DIRECTORY / "previews", ignore_errors=True)


def compute_shared_limit(limits: Sequence[float]) -> float | None:
    """Return the colour limit for vmax="shared". A few strong heatmaps must not fade the rest."""
    return (float(np.quantile(limits, _SHARED_SCALE_QUANTILE)) or None) if limits else None


def redraw_figures(
    directory: OutputDirectory, config: AuditConfig, records: Sequence[ImageRecord]
) -> None:
    """Redraw, from their saved values, the figures of `records` that have another style."""
    style, view = config.style, config.explanation.view
    if config.has_shared_scale:
        limits = [
            record.figure_limit
            or draw_figure(load_values(directory.path, record), view, style).limit
            for record in records
        ]
        style = replace(style, vmax=compute_shared_limit(limits))
    style_digest = compute_style_digest(style)

    def redraw_figure(record: ImageRecord) -> None:
        record, files = _draw_record(record, load_values(directory.path, record), view, style)
        check_replaceable(directory.path / (record.name + FIGURE_SUFFIX), [])
        directory.write_files(files)
        sizes = {name: len(content) for name, content in files.items()}
        directory.store.save_records([replace(record, files=record.files | sizes)])

    outdated = [record for record in records if record.figure_style != style_digest]
    with (
        ThreadPoolExecutor(_FIGURE_THREAD_COUNT) as executor,
        create_progress_bar("drawing", len(outdated), shown=True) as progress,
    ):
        for _ in executor.map(redraw_figure, outdated):
            progress.update()


def _draw_record(
    record: ImageRecord, explanations: Sequence[Explanation], view: str, style: plot.HeatmapStyle
) -> tuple[ImageRecord, dict[str, bytes]]:
    """Return `record` with its figure's style noted, and the figure's content by file name."""
    figure = draw_figure(explanations, view, style)
    record = replace(
        record,
        figure_style=compute_style_digest(style),
        figure_limit=figure.limit if style.vmax is None else record.figure_limit,
    )
    return record, {record.name + FIGURE_SUFFIX: figure.to_png()}
