"""Calling the user's model on copies of the user's tensors, in batches that fit its device."""

from contextlib import AbstractContextManager
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from deepshap.core.batch import Batch, select_rows
from deepshap.core.errors import DeepShapError, format_exception, format_option
from deepshap.runtime.device import use_user_default_device
from deepshap.runtime.model_state import guard_weights, preserve_state
from deepshap.runtime.process_state import deliver_interrupts
from deepshap.runtime.scores import Output as Output
from deepshap.runtime.scores import select_scores
from deepshap.runtime.torchscript import use_unfused_torchscript

_ELEMENTS_PER_CPU_CALL = 640_000  # four images: larger batches fall out of the cache
_ELEMENTS_PER_GPU_CALL = 20_000_000  # enough work to outweigh the launches


def unwrap_model(model: Any) -> nn.Module:
    """Return the module behind wrappers or a bound method, or an empty module for a function."""
    model = _strip_wrappers(model)
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, nn.Module) else nn.Module()


def _strip_wrappers(model: Any) -> Any:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    while isinstance(model, nn.DataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, nn.DataParallel) else model._orig_mod
    return model


class ModelRunner:
    """A model as a function from a batch to scores (rows, classes), within `preserve_state()`.

    Args:
        model: A module or a function.
        output: A key, index or function that selects the scores from the model's result.
        batch_size: The rows per call of the model. By default it depends on the device.

    Raises:
        DeepShapError: If `model` is not callable, or `batch_size` is not a positive integer.
    """

    def __init__(self, model: Any, output: Output = None, batch_size: int | None = None) -> None:
        if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
            raise DeepShapError(
                f"{format_option('batch_size', batch_size)} is invalid. "
                "Use a positive integer, or leave it out."
            )
        model = _strip_wrappers(model)
        if not callable(model):
            raise DeepShapError(
                f"the model ({type(model).__name__}) cannot be called. "
                "Pass a torch module or a function."
            )
        self.model, self.output = model, output
        self.batch_size: int | None = batch_size
        self._owner, self.module = getattr(model, "__self__", model), unwrap_model(model)
        self._fixed_row_count = _get_exported_batch_size(model)
        self.min_row_count = self._fixed_row_count or 1  # smaller batches are padded
        self._max_row_count = 2**62  # until memory runs out

    def preserve_state(self) -> AbstractContextManager[None]:
        """Return the context in which the model may be called, and which restores all state."""
        return preserve_state(self._owner)

    @property
    def device(self) -> torch.device | None:
        """The device of the model's weights, or None for a function."""
        return None if (weight := self._get_first_weight()) is None else weight.device

    def copy_to_model(self, batch: Batch) -> Batch:
        """Return copies with the model's device and dtype, which the model may overwrite."""
        if (weight := self._get_first_weight()) is None:
            return tuple(part.clone() for part in batch)
        return tuple(
            part.to(weight.device, weight.dtype if part.is_floating_point() else None, copy=True)
            for part in batch
        )

    def get_rows_per_call(self, batch: Batch) -> int:
        """Return how many rows like those of `batch` one call of the model takes."""
        is_cpu = (self.device or batch[0].device).type == "cpu"
        elements = _ELEMENTS_PER_CPU_CALL if is_cpu else _ELEMENTS_PER_GPU_CALL
        row_count = self.batch_size or max(2, elements // sum(part[0].numel() for part in batch))
        return self._fixed_row_count or min(row_count, self._max_row_count)

    def _get_first_weight(self) -> Tensor | None:
        weights = chain(self.module.parameters(), self.module.buffers())
        return next((weight for weight in weights if weight.is_floating_point()), None)

    def __call__(self, batch: Batch) -> Tensor:
        """Return finite scores on the CPU, in at least float32.

        Raises:
            DeepShapError: If the model fails, runs out of memory or returns no finite scores.
        """
        return self.fetch_scores(self.launch_batches(batch))

    def launch_batches(self, batch: Batch) -> Tensor:
        """Return the scores on the model's device, without waiting for it."""
        parts, start = [], 0
        while start < len(batch[0]):
            rows = select_rows(batch, slice(start, start + self.get_rows_per_call(batch)))
            try:
                parts.append(self.call_model(self.copy_to_model(rows)))
                start += len(rows[0])
            except torch.OutOfMemoryError as error:
                if len(rows[0]) <= self.min_row_count:
                    raise DeepShapError(
                        f"the model runs out of memory on one input ({format_exception(error):.120}"
                        "). Free the device, or use smaller inputs or another device."
                    ) from None
                self._max_row_count = len(rows[0]) // 2
        return torch.cat(parts)

    @staticmethod
    def fetch_scores(scores: Tensor) -> Tensor:
        """Copy the result of `launch_batches` to the CPU, and refuse it unless it is finite."""
        scores = scores.cpu().to(torch.promote_types(scores.dtype, torch.float32))
        if not scores.isfinite().all():
            raise DeepShapError(
                "the model returned NaN or infinity. Check its weights and the inputs' scale."
            )
        return scores

    def call_model(self, batch: Batch) -> Tensor:
        """Call the model once on a result of `copy_to_model`, and return its scores unconverted."""
        row_count = len(batch[0])
        backup = self.copy_to_model(batch) if row_count == 1 else batch
        try:
            return self._call_padded(batch, max(row_count, self.min_row_count))
        except DeepShapError:
            if max(row_count, self.min_row_count) > 1 or self._fixed_row_count:
                raise
        scores = self._call_padded(backup, 2)  # a bare squeeze() drops a batch axis of size 1
        self.min_row_count = 2
        return scores

    def _call_padded(self, batch: Batch, padded_count: int) -> Tensor:
        row_count = len(batch[0])
        if padding := padded_count - row_count:
            batch = tuple(torch.cat([part, *[part[:1]] * padding]) for part in batch)
        deliver_interrupts()
        try:
            with (
                use_user_default_device(),
                guard_weights(),
                use_unfused_torchscript(self.module, batch[0].device),
            ):
                result = self.model(*batch)
        except (DeepShapError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            shapes = ", ".join(str(tuple(part.shape)) for part in batch)
            raise DeepShapError(
                f"the model failed on a batch of shape {shapes} ({format_exception(error)}). "
                "Check that the inputs are batch first and preprocessed as the model expects."
            ) from error
        return select_scores(result, self.output, padded_count)[:row_count]


def _get_exported_batch_size(model: Any) -> int | None:
    """Return the only batch size that a model exported with static shapes accepts."""
    if not isinstance(model, torch.fx.GraphModule):
        return None
    example = next(iter(model.graph.find_nodes(op="placeholder"))).meta.get("val")
    size = example.shape[0] if isinstance(example, Tensor) else None
    return size if isinstance(size, int) else None
