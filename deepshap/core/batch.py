"""A batch: one tensor per model argument, all with the same number of rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError, format_exception

Batch = tuple[Tensor, ...]


def as_batch(data: Any, name: str) -> Batch:
    """Convert a tensor or array, or a tuple with one per model argument, to a `Batch`.

    Args:
        data: The user's inputs or references. Tensors are detached, not copied.
        name: What to call `data` in errors.

    Raises:
        DeepShapError: If `data` is empty, ragged, complex, sparse or not finite.
    """
    parts = data if isinstance(data, tuple | list) else (data,)
    if not parts or not all(
        isinstance(part, Tensor) or hasattr(part, "__array__") for part in parts
    ):
        raise DeepShapError(
            f"{name} must be a tensor or array, batch first, or a tuple with one per model "
            f"argument; got {type(data).__name__}. For image files, use deepshap.explain."
        )
    try:
        batch = tuple(
            part.detach().as_subclass(Tensor)
            if isinstance(part, Tensor)
            else torch.from_numpy(np.array(part))
            for part in parts
        )
    except (TypeError, ValueError) as error:
        raise DeepShapError(
            f"{name} are not numbers of one shape ({format_exception(error)}). "
            "Encode them as numbers, and resize all samples to the same shape."
        ) from None
    if any(part.ndim == 0 or part.numel() == 0 for part in batch):
        raise DeepShapError(f"{name} are empty. Pass at least one sample, batch first.")
    if len({len(part) for part in batch}) > 1:
        raise DeepShapError(
            f"the parts of {name} have {[len(part) for part in batch]} rows. "
            "Give every model argument the same number."
        )
    if any(part.is_complex() or part.layout != torch.strided for part in batch):
        raise DeepShapError(f"{name} are complex or sparse. Pass dense real numbers.")
    # The extremes show any NaN or infinity without a mask the size of the data.
    if not all(
        torch.stack(part.aminmax()).isfinite().all() for part in batch if part.is_floating_point()
    ):
        raise DeepShapError(f"{name} contain NaN or infinity. Replace those values first.")
    return batch


def to_dense_array(data: Any) -> Any:
    """Convert a sparse matrix, or a data frame of mixed dtypes, to an array. Return the rest."""
    if hasattr(data, "columns") and np.asarray(data).dtype == object:
        try:
            return np.asarray(data, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise DeepShapError(
                f"the data frame holds more than numbers ({format_exception(error)}). Encode those "
                "columns as numbers, and decode them inside your predict function."
            ) from None
    return data.toarray() if hasattr(data, "toarray") else data


def select_rows(batch: Batch, index: slice | Tensor) -> Batch:
    """Index every part of `batch` along its first axis."""
    return tuple(part[index] for part in batch)
