"""The shortcut search over a run's records, which is repeated only if its inputs have changed."""

from collections.abc import Sequence

import xxhash
from PIL import Image
from torch import Tensor

from deepshap.auditing.data.samples import DataSource, load_file_sample
from deepshap.auditing.model_context import ModelContext
from deepshap.auditing.results.digests import compute_digest
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.results.store import RecordStore
from deepshap.auditing.shortcuts import AuditedModel, Findings, SearchOptions, search_shortcuts


def find_shortcuts(
    records: Sequence[ImageRecord],
    source: DataSource,
    contexts: Sequence[ModelContext],
    options: SearchOptions,
    store: RecordStore | None,
    worker_count: int,
) -> Findings:
    """Return the cached findings for `records`, or search and cache the result.

    Args:
        records: One record per sample of `source`. Failed images are left out of the search.
        source: The data, from which the search reloads the images that it changes.
        contexts: The models.
        options: The options of the search.
        store: The cache, or None.
        worker_count: The number of threads that may load files at the same time.
    """
    key = _compute_search_key(records, options)
    if store and key and (content := store.load_search(key)) is not None:
        return Findings.from_json(content)
    thread_count = worker_count if source.load is load_file_sample else 0
    models = [
        _create_audited_model(records, source, model, context, thread_count)
        for model, context in enumerate(contexts)
    ]
    findings = search_shortcuts(models, options, show_progress=True)
    if store and key:
        store.save_search(key, findings.to_json(include_strips=True))
    return findings


def _compute_search_key(records: Sequence[ImageRecord], options: SearchOptions) -> str | None:
    """Return a digest of the search's inputs, or None if they include code."""
    if (options_key := options.get_cache_key()) is None:
        return None
    digest = xxhash.xxh3_128()
    for record in records:
        true_classes = [prediction.true_classes for prediction in record.predictions]
        identity = record.name, record.cache_key, record.output_signatures, true_classes
        digest.update(compute_digest(identity).encode())
    return compute_digest(options_key, digest.hexdigest())


def _create_audited_model(
    records: Sequence[ImageRecord],
    source: DataSource,
    model: int,
    context: ModelContext,
    thread_count: int,
) -> AuditedModel:
    samples = [s for s, record in zip(source.samples, records, strict=True) if not record.error]
    records, reader = [record for record in records if not record.error], context.reader

    def load_input(index: int) -> Tensor:
        return reader.read(source.load(samples[index])).tensor

    def load_source(index: int) -> Image.Image:
        return reader.read_source_image(source.load(samples[index]))

    _, output_spec = context.pipeline.predict(load_input(0)[None] if records else context.example)
    true_classes = (record.predictions[model].true_classes or () for record in records)
    return AuditedModel(
        classifier=context.classifier,
        output_spec=output_spec,
        normalisation=context.normalisation,
        names=[record.name for record in records],
        descriptors=[record.attributions[model].descriptor for record in records],
        true_classes=[classes[0] if len(classes) == 1 else None for classes in true_classes],
        load_input=load_input,
        load_source=load_source if context.has_source_images else None,
        transform=reader.transform_image if context.has_source_images else None,
        input_axes=reader.axes,
        worker_count=thread_count,
    )
