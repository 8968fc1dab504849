"""The largest features, groups or regions of an explanation, with their names."""

from dataclasses import dataclass

import numpy as np
import torch

from deepshap.core.explanation import Explanation
from deepshap.core.explanation.fields import as_tuple
from deepshap.core.formatting import format_number

_MAX_ROWS = 12  # with more features, the last row is the sum of the remaining ones
_MAX_NAME_LENGTH = 40


@dataclass(frozen=True)
class Ranking:
    """The rows of a bar chart."""

    names: list[str]
    values: np.ndarray
    std_errors: np.ndarray  # NaN where there is none


def rank_features(explanation: Explanation) -> Ranking:
    """Sort the first target's values by magnitude. Several inputs give mean absolute values."""
    if explanation.segment_values is not None:
        table = torch.stack([values[0] for values in explanation.segment_values]).double().numpy()
    else:
        table = _concatenate_features(explanation.values, len(explanation))
    values = table[0] if len(table) == 1 else np.abs(table).mean(0)
    errors = np.full_like(values, np.nan)
    if explanation.std_errors is not None and len(table) == 1:
        errors = explanation.std_errors[0][0].numpy()
    order = np.argsort(-np.abs(values), kind="stable")
    shown, remaining = np.split(order, [_MAX_ROWS if len(order) <= _MAX_ROWS else _MAX_ROWS - 1])
    names = [_format_feature_name(explanation, int(index)) for index in shown]
    if not len(remaining):
        return Ranking(names, values[shown], errors[shown])
    return Ranking(
        [*names, f"{len(remaining):,} others"],
        np.append(values[shown], values[remaining].sum()),
        np.append(errors[shown], np.nan),
    )


def has_regions(explanation: Explanation) -> bool:
    """Return whether the segments are an image's regions, rather than groups of features."""
    segments = explanation.segments
    return segments is not None and segments.ndim > 2 and not _has_feature_names(explanation)


def _format_feature_name(explanation: Explanation, index: int) -> str:
    """Return the name of feature or group `index`, with its value for one feature of one input."""
    if has_regions(explanation):
        return f"region {index}"
    if explanation.at_layer:
        return f"unit {index}"
    group_names = explanation.settings.get("group_names", ())
    members = [index]
    if explanation.segments is not None:
        members = (explanation.segments[0].flatten() == index).nonzero()[:, 0].tolist()
    names = explanation.feature_names if _has_feature_names(explanation) else None
    name = ", ".join(names[member] if names else f"feature {member}" for member in members)
    name = " ".join((group_names[index] if index < len(group_names) else name).split())
    name = name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"
    if len(members) > 1 or len(explanation) > 1:
        return name
    value = _concatenate_features(explanation.inputs, 1)[0, members[0]]
    return f"{name} = {format_number(value, digits=4)}"


def _has_feature_names(explanation: Explanation) -> bool:
    feature_count = sum(tensor[0].numel() for tensor in as_tuple(explanation.inputs))
    return len(explanation.feature_names or ()) == feature_count


def _concatenate_features(
    tensors: torch.Tensor | tuple[torch.Tensor, ...], row_count: int
) -> np.ndarray:
    columns = [tensor.reshape(row_count, -1).double() for tensor in as_tuple(tensors)]
    return torch.cat(columns, dim=1).numpy()
