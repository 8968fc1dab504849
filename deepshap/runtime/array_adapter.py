"""Predict functions that take NumPy arrays or data frames in place of tensors."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from deepshap.core.batch import as_batch
from deepshap.core.errors import DeepShapError, format_exception
from deepshap.runtime.model_state import guard_weights
from deepshap.runtime.runner import ModelRunner


class ArrayModel:
    """Adapts a plain function, which may expect arrays or data frames, to take tensors.

    It gets the kind of data that the user passed as inputs. Only if its very first call fails is
    the other kind tried, and if that fails too, both errors are reported.
    """

    def __init__(self, function: Callable[[Any], Any], like: Any) -> None:
        self._function = function
        self._converters: dict[str, Callable[[Tensor], Any]] = {
            "an array": lambda batch: batch.cpu().numpy(),
            "a tensor": lambda batch: batch,
        }
        if isinstance(like, Tensor):
            self._converters = dict(reversed(self._converters.items()))
        elif hasattr(like, "columns"):
            self._converters = {
                "a data frame": lambda batch: type(like)(batch.numpy(), columns=like.columns),
                **self._converters,
            }

    def __call__(self, batch: Tensor) -> Any:
        failures = {}
        for kind, convert in self._converters.items():
            if len(self._converters) == 1:
                return _to_numeric_array(self._function(convert(batch)))
            try:
                returned = self._function(convert(batch.clone()))
            except DeepShapError:
                raise
            except Exception as error:
                failures[kind] = error
            else:
                self._converters = {kind: convert}
                return _to_numeric_array(returned)
        causes = " and on ".join(
            f"{kind} ({format_exception(error)})" for kind, error in failures.items()
        )
        raise DeepShapError(
            f"the model failed on {causes} of shape {tuple(batch.shape)}. "
            "Check that it takes a batch, preprocessed as your inputs are."
        ) from next(iter(failures.values()))


def _to_numeric_array(returned: Any) -> Any:
    """Convert a pandas result to an array. Other types are left for `output=` to select from."""
    if not hasattr(returned, "to_numpy") and not isinstance(returned, np.ndarray):
        return returned
    if (scores := np.asarray(returned)).dtype.kind not in "biuf":
        raise DeepShapError(
            f"the model returned {scores.ravel()[:2]!s:.60}, not numbers. "
            "Pass a function that returns scores, such as predict_proba."
        )
    return scores


def adapt_to_tensors(model: Any, like: Any) -> Any:
    """Wrap a function in an `ArrayModel` for data `like`. Return modules and methods unchanged."""
    is_module = isinstance(getattr(model, "__self__", model), nn.Module)
    return model if is_module else ArrayModel(model, like)


def requires_arrays(model: Any, inputs: Any) -> bool:
    """Return whether `model` fails on `inputs` as a tensor, but runs on an array or data frame."""

    def can_run(function: Any) -> bool:
        with ModelRunner(model).preserve_state(), guard_weights(), suppress(Exception):
            function(*(part[:2].clone() for part in batch))
            return True
        return False

    batch = as_batch(inputs, "inputs")
    return len(batch) == 1 and not can_run(model) and can_run(adapt_to_tensors(model, inputs))


def get_column_names(data: Any) -> tuple[str, ...] | None:
    """Return the column names of a data frame, or None for other data."""
    return tuple(map(str, data.columns)) if hasattr(data, "columns") else None


def validate_column_names(*name_lists: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """Return the names in `name_lists`, or raise a `DeepShapError` if any two lists differ."""
    orders = list(dict.fromkeys(names for names in name_lists if names is not None))
    if len(orders) > 1:
        raise DeepShapError(
            f"the columns {orders[1]!r:.100} differ from {orders[0]!r:.100}. "
            "Give the inputs and the background the model's columns, in the same order."
        )
    return orders[0] if orders else None
