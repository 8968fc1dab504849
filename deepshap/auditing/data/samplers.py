"""The items that a Dataset or DataLoader covers, each once and in a reproducible order."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import data as torch_data

from deepshap.core.errors import DeepShapError


def list_loader_indices(loader: torch_data.DataLoader) -> list[int]:
    """List the indices that `loader` draws from, whatever its order, rank and `drop_last`.

    Raises:
        DeepShapError: If a custom sampler omits items at random or through `drop_last`.
    """
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    item_count = len(loader.dataset)  # type: ignore[arg-type]
    if type(sampler) is torch_data.WeightedRandomSampler:
        return sampler.weights.nonzero()[:, 0].tolist()
    if type(sampler) is torch_data.RandomSampler:
        return list(range(len(sampler.data_source)))
    if hasattr(sampler, "num_replicas"):  # DistributedSampler and its variants in other libraries
        return list(range(item_count))
    draws = _draw_indices(sampler)
    indices = set(draws)
    is_truncated = len(draws) > len(indices) or getattr(sampler, "drop_last", False)
    is_explicit = isinstance(sampler, list | tuple | torch_data.SubsetRandomSampler)
    is_partial = len(indices) < item_count and not is_explicit
    if is_partial and (is_truncated or indices != set(_draw_indices(sampler))):
        raise DeepShapError(
            f"the DataLoader's {type(sampler).__name__} draws {len(indices):,} of {item_count:,} "
            "items, at random or with drop_last. Pass loader.dataset, or a Subset of it."
        )
    return sorted(indices)


def _draw_indices(sampler: Iterable[Any]) -> list[int]:
    """Return the indices of one epoch of a sampler or batch sampler."""
    try:
        return [
            index
            for draw in sampler
            for index in ([draw] if type(draw) is int else torch.as_tensor(draw).view(-1).tolist())
        ]
    except (TypeError, ValueError, RuntimeError):
        raise DeepShapError(
            f"the DataLoader's {type(sampler).__name__} must yield integer indices or lists of "
            "them. Pass a list of (image, class) items instead."
        ) from None


def flatten_dataset(
    dataset: Any, indices: Iterable[int]
) -> tuple[list[Any], list[tuple[int, int]]]:
    """Look through nested `Subset` and `ConcatDataset` wrappers.

    Returns:
        The underlying data sets, and the distinct (data set index, item index) pairs of `indices`.
    """
    parts: dict[int, Any] = {}  # by id
    item_indices: dict[int, set[int]] = {}
    for index in indices:
        part = dataset
        while True:
            get_item = type(part).__getitem__  # a subclass that overrides it changes the items
            if get_item is torch_data.Subset.__getitem__:
                part, index = part.dataset, int(part.indices[index]) % len(part.dataset)
            elif get_item is torch_data.ConcatDataset.__getitem__:
                child = bisect_right(part.cumulative_sizes, index)
                index -= part.cumulative_sizes[child - 1] if child else 0
                part = part.datasets[child]
            else:
                break
        parts[id(part)] = part
        item_indices.setdefault(id(part), set()).add(index)
    pairs = [
        (part_index, index)
        for part_index, part_indices in enumerate(item_indices.values())
        for index in sorted(part_indices)
    ]
    return list(parts.values()), pairs
