"""ImageNet's class names, and the lookup of a class index by name."""

import difflib
import re
import unicodedata
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError, format_option

WORDNET_ID = re.compile(r"n\d{8}")

_NameIndex = dict[str, list[int]]


def get_imagenet_labels(class_count: int) -> tuple[str, ...] | None:
    """Return the names of the ImageNet class set with `class_count` classes, if there is one."""
    return tuple(info.label_descriptions()) if (info := _get_imagenet_info(class_count)) else None


def is_imagenet(labels: tuple[str, ...]) -> bool:
    """Return whether `labels` are ImageNet-1k's, a few of which each library spells differently."""
    if len(labels) != 1000:
        return False
    pairs = zip(labels, get_imagenet_labels(1000) or (), strict=True)
    first_names = ([_normalise_name(label.split(",")[0]) for label in pair] for pair in pairs)
    return sum(actual == expected for actual, expected in first_names) > 990


def resolve_class_indices(classes: Any, labels: tuple[str, ...] | None) -> Any:
    """Replace every class name in a value of `targets` or `against` by its index.

    Returns:
        A list for a flat list, which applies to every input; a tensor for an array or a nested
        list; otherwise a single value.

    Raises:
        DeepShapError: If a name is unknown or ambiguous.
    """
    is_array = hasattr(classes, "tolist")
    indices = _replace_names(classes.tolist() if is_array else classes, labels)
    with suppress(TypeError, ValueError, RuntimeError):  # the explainer reports invalid values
        if (table := torch.tensor(indices)).ndim > 1 or is_array:
            return table
    return indices


def resolve_class_index(name: str, labels: tuple[str, ...] | None) -> int:
    """Return the index of a class, given its name, a synonym, its WordNet id or its index as text.

    Raises:
        DeepShapError: If `name` matches no class, or several.
    """
    labels = labels or ()
    matches, key = _find_matches(name, labels), _normalise_name(name)
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " and ".join(f"{index} ({labels[index]})" for index in matches[:4])
        raise DeepShapError(f"{name!r} names classes {choices}. Use the index.")
    if key.isdecimal():
        return int(key)
    if not labels:
        raise DeepShapError(
            f"the model has no class names to find {name!r} in. Pass {format_option('labels')}."
        )
    _, synonyms = _index_labels(labels)
    suggestions = [synonym for synonym in synonyms if key in synonym.split()][:3]
    if suggestions := suggestions or difflib.get_close_matches(key, synonyms):
        remedy = f"Did you mean {' or '.join(map(repr, suggestions))}?"
    else:
        remedy = f"Use one of {format_labels(labels, 6)}."
    raise DeepShapError(f"no class is named {name!r:.80}. {remedy}")


def find_class(name: str, labels: tuple[str, ...] | None) -> int | None:
    """Return the index of the class with this name, synonym or WordNet id, if it is unique."""
    matches = _find_matches(name, labels or ())
    return matches[0] if len(matches) == 1 else None


def translate_class_indices(
    indices: Tensor, source_labels: tuple[str, ...] | None, target_labels: tuple[str, ...] | None
) -> Tensor:
    """Convert indices into `source_labels` to the indices of the same names in `target_labels`.

    Raises:
        DeepShapError: If `target_labels` has no single class with one of the names.
    """
    if not (source_labels and target_labels) or source_labels == target_labels:
        return indices
    if is_imagenet(source_labels) and is_imagenet(target_labels):
        return indices

    def translate_index(index: int) -> int:
        for name in (source_labels[index], *source_labels[index].split(",")):
            if (target_index := find_class(name, target_labels)) is not None:
                return target_index
        raise DeepShapError(
            f"the second model has no single class named {source_labels[index]!r}. "
            "Choose targets that both models have, or give both the same labels."
        )

    return indices.clone().apply_(translate_index)


def format_labels(labels: tuple[str, ...], max_count: int) -> str:
    """Quote the first `max_count` labels for an error message."""
    quoted = ", ".join(f"{label!r:.40}" for label in labels[:max_count])
    return f"{quoted}, ..." if len(labels) > max_count else quoted


@cache
def _get_imagenet_info(class_count: int) -> Any:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": class_count})
    return ImageNetInfo(subset) if subset else None


def _replace_names(classes: Any, labels: tuple[str, ...] | None) -> Any:
    if isinstance(classes, list | tuple):
        return [_replace_names(item, labels) for item in classes]
    is_name = isinstance(classes, str) and classes != "all"
    return resolve_class_index(classes, labels) if is_name else classes


def _find_matches(name: str, labels: tuple[str, ...]) -> list[int]:
    full_names, synonyms = _index_labels(labels)
    key = _normalise_name(name)
    exact = [index for index in full_names.get(key, ()) if labels[index] == name]
    return exact or full_names.get(key) or synonyms.get(key) or _match_wordnet_id(key, labels)


def _normalise_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


@lru_cache(maxsize=4)
def _index_labels(labels: tuple[str, ...]) -> tuple[_NameIndex, _NameIndex]:
    """Return the class indices by normalised full name, and by comma-separated synonym."""
    full_names: _NameIndex = {}
    synonyms: _NameIndex = {}
    for index, label in enumerate(labels):
        full_names.setdefault(_normalise_name(label), []).append(index)
        for synonym in dict.fromkeys(map(_normalise_name, label.split(","))):
            synonyms.setdefault(synonym, []).append(index)
    return full_names, synonyms


def _match_wordnet_id(key: str, labels: tuple[str, ...]) -> list[int]:
    if not WORDNET_ID.fullmatch(key):
        return []
    info = _get_imagenet_info(len(labels)) or _get_imagenet_info(1000)
    if key not in info.label_names():
        return []
    index = info.label_names().index(key)
    name = _normalise_name(info.index_to_description(index).split(",")[0])
    if len(labels) == info.num_classes() and _normalise_name(labels[index]).startswith(name):
        return [index]
    return _index_labels(labels)[1].get(name, [])  # a subset of ImageNet, or another order
