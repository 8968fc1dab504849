"""The single pass over one rank's images: load, explain and store, all overlapping in time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from deepshap.auditing.config import AuditConfig
from deepshap.auditing.data.annotations import Annotation
from deepshap.auditing.data.samples import DataSource
from deepshap.auditing.distributed import is_rank_zero
from deepshap.auditing.model_context import ModelContext
from deepshap.auditing.notices import format_fallback
from deepshap.auditing.progress import create_progress_bar, logger
from deepshap.auditing.results.output_directory import OutputDirectory
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.results.redaction import strip_absolute_paths
from deepshap.auditing.single_pass.batch_explainer import BatchExplainer, ImageResult
from deepshap.auditing.single_pass.cache import RecordCache
from deepshap.auditing.single_pass.loading import BatchDataset, choose_worker_count, load_batches
from deepshap.auditing.single_pass.writer import ResultWriter
from deepshap.core.errors import DeepShapError

# If the model fails in the same way on this many images and on no image yet succeeds, the options
# are the likely cause.
_MAX_IDENTICAL_FAILURES = 3
_FIGURE_THUMBNAIL_SIZE = 400
_GEOMETRY_THUMBNAIL_SIZE = 16  # masks and comparisons need only the position of the crop


class ImagePass:
    """One rank's pass. Its attributes remain valid if `run` is interrupted.

    Attributes:
        records: The records of the finished images, by name.
        new_names: The names of the images that were explained and not taken from the cache.
        worker_count: The number of DataLoader workers.
    """

    def __init__(
        self,
        source: DataSource,
        annotations: Mapping[str, Annotation],
        contexts: Sequence[ModelContext],
        config: AuditConfig,
        cache: RecordCache,
        directory: OutputDirectory | None,
    ) -> None:
        self.records: dict[str, ImageRecord] = {}
        self.new_names: set[str] = set()
        self._source, self._config = source, config
        self._model_names = [context.classifier.name for context in contexts]
        self._explainer = BatchExplainer(contexts, config, cache)
        self._writer = ResultWriter(directory, config, cache.records)
        thumbnail_size = _GEOMETRY_THUMBNAIL_SIZE if config.masks or len(contexts) > 1 else None
        self._dataset = BatchDataset(
            source,
            annotations,
            readers=[context.reader for context in contexts],
            labels=[context.classifier.labels for context in contexts],
            batch_size=self._explainer.batch_size,
            out=config.out,
            thumbnail_size=_FIGURE_THUMBNAIL_SIZE if config.save_values else thumbnail_size,
            needs_file_digests=config.save_values,
        )
        batch_bytes = self._explainer.batch_size * sum(c.example.nbytes for c in contexts)
        self.worker_count = choose_worker_count(
            source, config.num_workers, contexts[0].device, batch_bytes
        )
        self._model_errors: Counter[str] = Counter()
        self._has_succeeded = False
        self._unlogged_errors: list[str] = []
        self._models_with_fallback: set[str] = set()

    def run(self) -> None:
        """Process all images.

        Raises:
            DeepShapError: If the first images all fail in the model for the same reason.
            OSError: If the output directory cannot be written.
        """
        batches = load_batches(self._dataset, self.worker_count)
        progress = create_progress_bar("explaining", len(self._source.samples), is_rank_zero())
        try:
            with closing(batches), progress:
                for batch in batches:
                    for results in self._explainer.process_batch(batch):
                        self._check_results(results)
                        self._add_results(self._writer.submit_batch(results))
                        self._log_errors(force=False)
                        progress.update(len(results))
            self._add_results(self._writer.close())
        except BaseException:
            with suppress(OSError, DeepShapError):  # the disk may be full
                self._add_results(self._writer.close())
            raise
        self._log_errors(force=True)

    def _check_results(self, results: Sequence[ImageResult]) -> None:
        for result in results:
            self._has_succeeded |= not result.record.error
            if result.model_error is not None and not self._has_succeeded:
                self._model_errors[str(result.model_error)] += 1
                limit = min(_MAX_IDENTICAL_FAILURES, len(self._source.samples))
                if self._model_errors[str(result.model_error)] == limit:
                    raise result.model_error

    def _add_results(self, results: Iterable[ImageResult]) -> None:
        for image, record, is_new, *_ in results:
            path = str(image.sample.path or record.name)
            if record.error:
                message = record.error if path in record.error else f"{path}: {record.error}"
                self._unlogged_errors.append(message)
            elif is_new:
                self.new_names.add(record.name)
            for model, summary in zip(self._model_names, record.attributions, strict=False):
                if summary.fallback and model not in self._models_with_fallback:
                    self._models_with_fallback.add(model)
                    logger.warning(format_fallback(model, summary.method, summary.fallback))
            self.records[record.name] = replace(
                record,
                error=self._redact_paths(record.error, path, record.name),
                mask_error=self._redact_paths(record.mask_error, path, record.name),
                groups={name: image.columns.get(name, "") for name in self._source.group_by},
                metadata=dict(image.columns),
            )

    def _log_errors(self, force: bool) -> None:
        """Log the failed images, unless the same error may yet stop the whole run."""
        if force or self._has_succeeded or not self._model_errors:
            for message in self._unlogged_errors:
                logger.error(message)
            self._unlogged_errors.clear()

    def _redact_paths(self, message: str | None, path: str, name: str) -> str | None:
        if not message:
            return None
        if self._config.out is not None:
            message = message.replace(f"{self._config.out / name}", name)
        return strip_absolute_paths(message.replace(path, name))
