"""Samples from an indexable data set: PyTorch's, torchvision's, Hugging Face's or a list."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torch.utils.data._utils import worker

from deepshap.auditing.data.columns import ColumnSelection, parse_target
from deepshap.auditing.data.items import (
    ItemParser,
    TransformRecorder,
    report_dataset_errors,
)
from deepshap.auditing.data.samplers import flatten_dataset
from deepshap.auditing.data.samples import (
    DataSource,
    LabelSet,
    LoadedSample,
    Sample,
    create_relative_names,
    make_absolute,
)
from deepshap.core.errors import DeepShapError
from deepshap.runtime.process_state import preserve_random_state

_PROBE_COUNT = 8  # evenly spaced items, since data sets are often sorted by class

_Probe = tuple[Sample, LoadedSample]


@dataclass
class _DatasetPart:
    """One of the data sets inside `Subset` and `ConcatDataset` wrappers."""

    dataset: Any
    parser: ItemParser
    is_indexed_by_lists: bool  # as under `DataLoader(sampler=BatchSampler(...), batch_size=None)`
    class_names: tuple[str, ...] | None
    records_transform: bool = False  # set once recording is verified to change no item
    index_map: Sequence[int] = ()  # from its class indices to those of all parts
    copies: dict[tuple[int, int], Any] = field(default_factory=dict)  # by process and thread

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"copies": {}}

    def fetch_item(self, index: int, recorder: TransformRecorder | None = None) -> Any:
        """Return the item as the user's collate function would receive it.

        Each thread of each process loads from its own shallow copy. The user's data set therefore
        keeps its `transform`, and a file that it opens on first use is not shared with workers.
        """
        if (key := (os.getpid(), threading.get_ident())) not in self.copies:
            self.copies[key] = _copy_dataset(self.dataset)
        dataset = self.copies[key]
        if dataset is not self.dataset and _list_transform_owners(self.dataset):
            for attributes in _list_transform_owners(dataset):
                attributes["transform"] = recorder or self.dataset.transform
        with report_dataset_errors():
            if self.is_indexed_by_lists:
                return dataset[[index]]
            return [dataset[index]] if self.parser.is_batched else dataset[index]

    def load(self, index: int, recorder: TransformRecorder | None = None) -> LoadedSample:
        """Load an item, with the untransformed image if `recorder` verifies it."""
        loaded, _ = self.parser.parse_item(self.fetch_item(index, recorder))
        if recorder and recorder.has_produced(loaded.image):
            loaded = loaded._replace(original=recorder.original, orientation=recorder.orientation)
        return loaded

    def map_target(self, target: Any) -> Any:
        """Return `target` with this part's class indices replaced by those of all parts."""
        if isinstance(target, LabelSet):
            return target._replace(classes=tuple(map(self.map_target, target.classes)))
        is_mapped = isinstance(target, int) and 0 <= target < len(self.index_map)
        return self.index_map[target] if is_mapped else target


def _copy_dataset(dataset: Any) -> Any:
    """Return a shallow copy, or `dataset` itself if it cannot be copied safely."""
    if hasattr(dataset, "__del__"):  # deleting a copy could close the files that both share
        return dataset
    try:
        duplicate = copy(dataset)
        if len(_list_transform_owners(dataset)) > 1:
            duplicate.transforms = copy(dataset.transforms)
    except Exception:  # such as a wrapper whose __getattr__ recurses before it is initialised
        return dataset
    return duplicate


def _copy_nested_datasets(dataset: Any, copies: dict[int, Any]) -> Any:
    """Copy `dataset` and those that it wraps, and store each copy under its original's id."""
    if id(dataset) not in copies:
        duplicate = copies[id(dataset)] = _copy_dataset(dataset)
        if isinstance(duplicate, Subset) and duplicate is not dataset:
            duplicate.dataset = _copy_nested_datasets(dataset.dataset, copies)
        elif isinstance(duplicate, ConcatDataset) and duplicate is not dataset:
            duplicate.datasets = [_copy_nested_datasets(part, copies) for part in dataset.datasets]
    return copies[id(dataset)]


def _initialise_copies(
    dataset: Any, parts: Sequence[_DatasetPart], worker_init_fn: Callable[[int], None]
) -> None:
    """Give this thread copies of `parts` that `worker_init_fn` has prepared as in worker 0."""
    copies: dict[int, Any] = {}
    duplicate = _copy_nested_datasets(dataset, copies)
    previous_info = worker._worker_info
    worker._worker_info = worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=duplicate)
    try:
        with preserve_random_state(), report_dataset_errors():
            worker_init_fn(0)
    finally:
        worker._worker_info = previous_info
    for part in parts:
        part.copies[os.getpid(), threading.get_ident()] = copies[id(part.dataset)]


def _list_transform_owners(dataset: Any) -> list[dict[str, Any]]:
    """Return the attribute dicts that hold the `transform` of `dataset`."""
    # Some of torchvision's data sets call it through their `transforms` attribute.
    owners = (dataset, getattr(dataset, "transforms", None))
    attributes, nested = (getattr(owner, "__dict__", {}) for owner in owners)
    if not callable(attributes.get("transform")):
        return []
    return (
        [attributes, nested] if nested.get("transform") is attributes["transform"] else [attributes]
    )


@dataclass(frozen=True)
class _DatasetLoader:
    """The `load` function of a `DataSource`, as a picklable object."""

    parts: Sequence[_DatasetPart]
    locations: Sequence[tuple[int, int]]  # per `Sample.index`: part index and item index

    def locate_sample(self, sample: Sample) -> tuple[_DatasetPart, int]:
        """Return the part that holds `sample`, and the sample's index in it."""
        part_index, index = self.locations[sample.index]
        return self.parts[part_index], index

    def __call__(self, sample: Sample) -> LoadedSample:
        part, index = self.locate_sample(sample)
        recorder = TransformRecorder(part.dataset.transform) if part.records_transform else None
        loaded = part.load(index, recorder)
        return loaded._replace(target=part.map_target(loaded.target))


def read_indexed_dataset(
    dataset: Any,
    indices: Iterable[int],
    parser: ItemParser,
    is_indexed_by_lists: bool = False,
    worker_init_fn: Callable[[int], None] | None = None,
) -> DataSource:
    """List the items of `dataset`, and verify its transform and class names on a few of them.

    Args:
        dataset: An object with `__len__` and `__getitem__`.
        indices: The items to audit.
        parser: Converts an item.
        is_indexed_by_lists: Whether the data set takes a list of indices and returns a batch.
        worker_init_fn: That of the user's DataLoader. It runs in this process only if no item
            loads without it, because it may change process settings such as signal handlers.

    Raises:
        DeepShapError: If none of the first items loads, or if the transform is random.
    """
    datasets, locations = flatten_dataset(dataset, indices)
    if not locations:
        return DataSource([])
    parts = []
    for part_dataset in datasets:
        class_names, part_parser = read_class_names(part_dataset, parser)
        parts.append(_DatasetPart(part_dataset, part_parser, is_indexed_by_lists, class_names))
    samples = _create_samples(parts, locations)
    load = _DatasetLoader(parts, locations)
    probe_indices = np.unique(np.linspace(0, len(samples) - 1, _PROBE_COUNT).round().astype(int))
    probe_samples = [samples[index] for index in probe_indices]
    try:
        probes = _load_probes(load, probe_samples)
    except DeepShapError:
        if worker_init_fn is None:
            raise
        _initialise_copies(dataset, parts, worker_init_fn)
        probes = _load_probes(load, probe_samples)
    _refuse_random_transform(load, probes)
    transform = _enable_transform_recording(load, probes)

    for sample, loaded in probes:
        part, _ = load.locate_sample(sample)
        if sample.path and _has_remapped_target(part, sample.path, loaded):
            part.class_names = None
    class_names = _merge_class_names(parts)
    targets = [load.locate_sample(sample)[0].map_target(loaded.target) for sample, loaded in probes]

    first_sample, first = probes[0]
    first_part, first_index = load.locate_sample(first_sample)
    _, selection = first_part.parser.parse_item(first_part.fetch_item(first_index))
    # Items without a file name are named alike on all ranks, even if each rank has its own shard.
    contents = b"".join(serialise_content(loaded) for sample, loaded in probes if not sample.path)
    return DataSource(
        samples,
        load,
        class_names,
        known_targets=tuple(dict.fromkeys(targets)),
        transform=transform,
        example=get_example(first),
        group_by=selection.group_by,
        digest=xxhash.xxh3_64_hexdigest(contents),
    )


def _load_probes(load: _DatasetLoader, samples: Sequence[Sample]) -> list[_Probe]:
    """Load `samples`. A broken item is skipped, unless all are broken."""
    probes, errors = [], []
    for sample in samples:
        try:
            probes.append((sample, load(sample)))
        except DeepShapError as error:
            errors.append(error)
    if not probes:
        raise errors[0]
    return probes


def _refuse_random_transform(load: _DatasetLoader, probes: Sequence[_Probe]) -> None:
    for sample, loaded in islice(cycle(probes), _PROBE_COUNT):
        has_transform = callable(getattr(load.locate_sample(sample)[0].dataset, "transform", None))
        if has_transform and serialise_content(load(sample)) != serialise_content(loaded):
            raise DeepShapError(
                f"the Dataset yields different images when {sample.name} is loaded twice. "
                "Give it the evaluation transform, without random augmentation."
            )


def get_example(loaded: LoadedSample) -> Tensor | None:
    """Return the image if it is a model input, which is a floating-point tensor."""
    is_input = isinstance(loaded.image, Tensor) and loaded.image.is_floating_point()
    return loaded.image if is_input else None  # type: ignore[return-value]


def serialise_content(loaded: LoadedSample) -> bytes:
    """Return bytes that are equal for two samples if their images and targets are."""
    image: Any = loaded.image
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy()
    content = os.fsencode(image) if isinstance(image, Path) else image.tobytes()
    return content + repr(loaded.target).encode()


def _enable_transform_recording(
    load: _DatasetLoader, probes: Sequence[_Probe]
) -> Callable[..., Any] | None:
    """Return the one transform that produces the yielded tensors, and let the parts record it."""
    sample, expected = probes[0]
    part, index = load.locate_sample(sample)
    own_transform = getattr(part.dataset, "transform", None)
    if not callable(own_transform) or get_example(expected) is None:
        return None
    recorder = TransformRecorder(own_transform)
    with suppress(DeepShapError):  # the data set may need the transform's type or attributes
        part.load(index, recorder)
    if not recorder.has_produced(expected.image):
        return None
    transform = recorder.create_pil_transform()
    for part_index, index in dict(load.locations).items():
        if not _has_equivalent_transform(load.parts[part_index], index, own_transform, transform):
            return None
    for part in load.parts:
        part.records_transform = True
    return transform


def _has_equivalent_transform(
    part: _DatasetPart, index: int, own_transform: Any, pil_transform: Callable[..., Any]
) -> bool:
    """Whether `part` has `own_transform`, or one that gives the same tensor for an item."""
    with suppress(Exception):  # it has no transform, or one of another kind
        if part.dataset.transform is own_transform:
            return True
        loaded: Any = part.load(index, TransformRecorder(part.dataset.transform))
        return torch.equal(pil_transform(loaded.original), loaded.image)
    return False


def read_class_names(dataset: Any, parser: ItemParser) -> tuple[tuple[str, ...] | None, ItemParser]:
    """Return the names of the class indices of `dataset`, and `parser` adapted to its targets."""
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):  # Hugging Face
        category_names = {name: f.names for name, f in features.items() if hasattr(f, "names")}
        parser = replace(parser, category_names=category_names)
        feature = features.get(parser.selection.find_label_column(list(features)))
        element = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        if names := getattr(element or feature, "names", None):
            return tuple(names), replace(parser, has_class_lists=element is not None)
    classes = getattr(dataset, "classes", None)
    classes = classes.tolist() if isinstance(classes, np.ndarray) else classes
    if not isinstance(classes, list | tuple) or not classes:
        return None, parser
    if target_transform := getattr(dataset, "target_transform", None):
        try:
            targets = [parse_target(target_transform(index)) for index in range(len(classes))]
        except Exception:  # it takes something other than a class index
            return None, parser
        for index, target in enumerate(targets):
            if target not in (index, LabelSet((index,), len(classes))):
                return None, parser
    # torchvision's ImageNet has a tuple of synonyms per class.
    names = [", ".join(name) if isinstance(name, list | tuple) else str(name) for name in classes]
    return tuple(names), parser


def _has_remapped_target(part: _DatasetPart, path: Path, loaded: LoadedSample) -> bool:
    """Whether an ImageFolder yields another index than its `classes` has for the directory."""
    if not hasattr(part.dataset, "root") or not isinstance(loaded.target, int):
        return False
    names = part.class_names or ()
    directory = Path(os.path.relpath(path, Path(part.dataset.root).expanduser())).parts[0]
    return directory in names and names.index(directory) != loaded.target


def _merge_class_names(parts: Sequence[_DatasetPart]) -> tuple[str, ...] | None:
    """Return the class names of all parts, and set `index_map` of those that number differently."""
    name_lists = [part.class_names for part in parts if part.class_names]
    if not name_lists:
        return None
    all_names = set().union(*name_lists)
    merged = next((names for names in name_lists if set(names) == all_names), None)
    merged = merged or tuple(sorted(all_names))
    indices = {name: index for index, name in enumerate(merged)}
    for part in parts:
        if part.class_names and part.class_names != merged:
            part.index_map = [indices[name] for name in part.class_names]
    return merged


def _create_samples(
    parts: Sequence[_DatasetPart], locations: Sequence[tuple[int, int]]
) -> list[Sample]:
    """Name the items after their files or indices, so that a name is the same in every Subset."""
    files = [_list_files(part.dataset, part.parser.selection) for part in parts]
    samples: list[Sample] = []
    for part_index, index in locations:
        name, path = files[part_index][index] if files[part_index] else (f"{index:06}", None)
        samples.append(Sample(name, path, index=len(samples)))
    if len({sample.name.casefold() for sample in samples}) == len(samples):
        return samples
    prefixes = [Path(str(getattr(part.dataset, "root", ""))).name for part in parts]
    if not all(prefix.strip(".") for prefix in prefixes) or len(set(prefixes)) < len(parts):
        prefixes = [f"dataset{part_index}" for part_index in range(len(parts))]
    return [
        replace(sample, name=f"{prefixes[part_index]}/{sample.name}")
        for sample, (part_index, _) in zip(samples, locations, strict=True)
    ]


def _list_files(dataset: Any, selection: ColumnSelection) -> list[tuple[str, Path]]:
    """Return each item's name and path if the data set lists its files, or else an empty list."""
    from torchvision.datasets import DatasetFolder

    root, paths = None, []
    if isinstance(dataset, DatasetFolder):
        root, paths = Path(dataset.root).expanduser(), [entry[0] for entry in dataset.samples]
    elif hasattr(dataset, "with_format") and hasattr(dataset, "column_names"):  # Hugging Face
        column = selection.find_image_column(dataset.column_names)
        for table in dataset.with_format("arrow", [column]).iter(1000) if column else ():
            flat = table.flatten()  # an Image feature is a struct of "bytes" and "path"
            for name in {f"{column}.path", column} & set(flat.column_names):
                paths += flat[name].to_pylist() if "string" in str(flat[name].type) else []
    if len(paths) != len(dataset) or not all(paths):
        return []
    absolute_paths = list(map(make_absolute, paths))
    names = create_relative_names(absolute_paths, make_absolute(root) if root else None)
    if len({name.casefold() for name in names}) < len(names):  # archives may keep only base names
        names = [f"{index:06}/{name}" for index, name in enumerate(names)]
    return list(zip(names, map(Path, paths), strict=True))
