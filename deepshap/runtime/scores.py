"""Selecting the scores (rows, classes) from whatever a model returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError, format_option

Output = Callable[[Any], Tensor] | str | int | None


def select_scores(result: Any, output: Output, row_count: int) -> Tensor:
    """Return the scores in a model's `result` for a batch of `row_count` rows.

    Args:
        result: The model's return value.
        output: A key, index or function that selects the scores, or None to find them.
        row_count: The size of the batch.

    Raises:
        DeepShapError: If the scores are missing, ambiguous, or not one row per sample.
    """
    scores = _select_item(result, output, row_count)
    if isinstance(scores, np.ndarray):
        scores = torch.from_numpy(scores.copy())
    if not isinstance(scores, Tensor):
        keys = f" with keys {list(scores)!r:.100}" if isinstance(scores, Mapping) else ""
        raise DeepShapError(
            f"the model returned {type(scores).__name__}{keys}; expected a Tensor of shape "
            f"(batch_size, class_count). {_describe_output_option()}"
        )
    is_squeezed = row_count == 1 and scores.ndim < 2
    if not (is_squeezed or _has_row_shape(scores, row_count)):
        raise DeepShapError(
            f"the model returned shape {tuple(scores.shape)} for {row_count} samples, not "
            "(samples, classes). Reduce it in the model or, in Python, by a function as output."
        )
    return scores.reshape(row_count, -1)


def _select_item(result: Any, output: Output, row_count: int) -> Any:
    if callable(output):
        return output(result)
    if output is not None:
        try:
            return result[output]
        except (KeyError, IndexError, TypeError):
            raise DeepShapError(
                f"the model returned {type(result).__name__}, which has no item {output!r}. "
                + _describe_output_option()
            ) from None
    if hasattr(result, "logits"):
        return result.logits
    if isinstance(result, Mapping):
        return result.get("logits", result)
    is_sequence = isinstance(result, tuple | list) and result
    return _select_first_item(result, row_count) if is_sequence else result


def _select_first_item(result: Sequence[Any], row_count: int) -> Any:
    """Refuses if another item could be the scores too, as in (embedding, logits)."""
    choices = {
        index: f"{format_option('output', index)} ({item[0].numel()} numbers per input)"
        for index, item in enumerate(result)
        if isinstance(item, Tensor) and item.is_floating_point() and _has_row_shape(item, row_count)
    }
    if choices.keys() - {0}:
        raise DeepShapError(
            f"the model returns {len(result)} items, and does not say which are its scores. "
            f"Pass {', or '.join(list(choices.values())[:5])}."
        )
    return result[0]


def _has_row_shape(scores: Tensor, row_count: int) -> bool:
    return scores.shape[:1] == (row_count,) and sum(size > 1 for size in scores.shape[1:]) <= 1


def _describe_output_option() -> str:
    return f"Set {format_option('output')} to the scores' key or index or, in Python, a function."
