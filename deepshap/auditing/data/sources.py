"""The entry point of this package: any supported `data` argument as a `DataSource`."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import xxhash
from torch.utils import data as torch_data

from deepshap.auditing.data.columns import ColumnSelection
from deepshap.auditing.data.datasets import (
    get_example,
    read_class_names,
    read_indexed_dataset,
    serialise_content,
)
from deepshap.auditing.data.files import list_file_samples
from deepshap.auditing.data.items import ItemParser, report_dataset_errors
from deepshap.auditing.data.samplers import list_loader_indices
from deepshap.auditing.data.samples import DataSource, LoadedSample, Sample, Target, format_names
from deepshap.auditing.data.tables import TABLE_SUFFIXES, read_csv_table, read_dataframe
from deepshap.core.errors import DeepShapError, format_option

_MAX_STREAM_LENGTH = 2_000_000  # ImageNet's training set has 1.3 million images
_END_OF_STREAM = object()


@contextmanager
def open_data(
    data: Any,
    image_column: str | None = None,
    label_column: str | None = None,
    group_by: str | Sequence[str] | None = (),
) -> Iterator[DataSource]:
    """List the images of `data`, each once, without loading more than a few of them.

    Args:
        data: Image files, directories or patterns; a CSV file; a DataFrame; a Dataset, Hugging Face
            data set or DataLoader; or an iterable, which is spooled to a temporary directory.
        image_column: The column or item key that holds the images.
        label_column: The column or item key that holds the true classes.
        group_by: The columns or item keys that define groups.

    Yields:
        The source, which can load its samples until the context ends.

    Raises:
        DeepShapError: If `data` has another type, is empty or lacks a named column.
    """
    group_columns = (group_by,) if isinstance(group_by, str) else tuple(group_by or ())
    selection = ColumnSelection(image_column, label_column, group_columns)
    paths = data if isinstance(data, list | tuple) else [data]
    with ExitStack() as stack:
        if paths and all(isinstance(path, str | os.PathLike) for path in paths):
            data = _read_paths(list(map(Path, paths)), selection)
        elif hasattr(data, "iloc") and hasattr(data, "columns"):
            data = read_dataframe(data, selection)
        source = data if isinstance(data, DataSource) else _read_dataset(data, selection, stack)
        if not source.samples:
            raise DeepShapError("data has no items. Pass at least one image.")
        yield source


def _read_paths(paths: Sequence[Path], selection: ColumnSelection) -> DataSource:
    tables = [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()]
    if tables and len(paths) > 1:
        raise DeepShapError(f"the table {tables[0]} is one of {len(paths)} paths. Pass it alone.")
    if tables:
        return read_csv_table(tables[0], selection)
    if selection != ColumnSelection():
        raise DeepShapError(
            f"{format_option('image_column')}, {format_option('label_column')} and "
            f"{format_option('group_by')} name columns, but {paths[0]} is not a table. "
            "Pass a .csv file with one row per image."
        )
    return DataSource(list_file_samples(paths))


def _read_dataset(data: Any, selection: ColumnSelection, stack: ExitStack) -> DataSource:
    loader = data if isinstance(data, torch_data.DataLoader) else None
    dataset = data if loader is None else loader.dataset
    if isinstance(dataset, Mapping):  # such as Hugging Face's DatasetDict
        raise DeepShapError(
            f"data is a {type(dataset).__name__} with the keys {format_names(list(dataset))}. "
            "Pass one data set, such as its validation split."
        )
    parser, is_indexed_by_lists = ItemParser(selection), False
    if loader is not None:
        is_indexed_by_lists = isinstance(loader.sampler, torch_data.BatchSampler)
        is_default = loader.collate_fn in (torch_data.default_collate, torch_data.default_convert)
        collate = None if is_default else loader.collate_fn
        is_collated = collate is not None and loader.batch_sampler is not None
        parser = ItemParser(selection, collate, is_batched=is_collated or is_indexed_by_lists)

    is_stream = isinstance(dataset, torch_data.IterableDataset)
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not is_stream
    if is_indexed:
        indices = (
            range(len(cast(Sized, dataset))) if loader is None else list_loader_indices(loader)
        )
        worker_init_fn = None if loader is None else loader.worker_init_fn
        source = read_indexed_dataset(dataset, indices, parser, is_indexed_by_lists, worker_init_fn)
    elif isinstance(dataset, Iterable):
        source = _spool_stream(dataset, parser, Path(stack.enter_context(TemporaryDirectory())))
    else:
        raise DeepShapError(
            f"data is a {type(data).__name__}. Pass a directory, a CSV file, a DataFrame, "
            "a Dataset or a DataLoader."
        )
    if loader is None:
        return source
    options = {name: getattr(loader, name) for name in ("num_workers", "multiprocessing_context")}
    if loader.worker_init_fn is not None and is_indexed:  # a stream has been read already
        options["worker_init_fn"] = partial(_initialise_worker, loader.worker_init_fn, dataset)
    return replace(source, loader_options=options)


def _initialise_worker(initialise: Callable[[int], None], dataset: Any, worker_id: int) -> None:
    """Call the user's `worker_init_fn`, which expects their data set in `get_worker_info()`."""
    object.__setattr__(torch_data.get_worker_info(), "dataset", dataset)
    initialise(worker_id)


def _spool_stream(stream: Iterable[Any], parser: ItemParser, directory: Path) -> DataSource:
    """Write every item of `stream` into `directory`, so that any process can load it again.

    Raises:
        DeepShapError: If the stream fails or does not end, or if the disk is full.
    """
    class_names, parser = read_class_names(stream, parser)
    samples: list[Sample] = []
    targets: dict[Target, None] = {}
    digest, example, group_by = xxhash.xxh3_64(), None, parser.selection.group_by
    with report_dataset_errors():
        iterator = iter(stream)
    for index in range(_MAX_STREAM_LENGTH + 1):
        with report_dataset_errors():
            item = next(iterator, _END_OF_STREAM)
        if item is _END_OF_STREAM:
            return DataSource(
                samples,
                partial(_load_spooled_sample, directory),
                class_names,
                tuple(targets),
                example=example,
                group_by=group_by,
                digest=digest.hexdigest(),
            )
        loaded, selection = parser.parse_item([item] if parser.is_batched else item)
        if index == 0:
            example, group_by = get_example(loaded), selection.group_by
        try:
            (directory / str(index)).write_bytes(pickle.dumps(loaded))
        except OSError as error:
            raise DeepShapError(
                f"cannot keep item {index:,} of the stream in {directory.parent}: "
                f"{error.strerror}. Set TMPDIR to a larger disk, or pass an indexable Dataset."
            ) from None
        samples.append(Sample(f"{index:06}", index=index))
        targets[loaded.target] = None
        digest.update(serialise_content(loaded))
    raise DeepShapError(
        f"the stream has more than {_MAX_STREAM_LENGTH:,} items. Make it end after one epoch."
    )


def _load_spooled_sample(directory: Path, sample: Sample) -> LoadedSample:
    return pickle.loads((directory / str(sample.index)).read_bytes())
