"""What inputs are compared with: Captum's baselines, and shap's background."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deepshap.core.batch import Batch, select_rows
from deepshap.core.errors import DeepShapError


@dataclass(frozen=True, eq=False)
class References:
    """A batch that all inputs share, a batch for each input, or both.

    Attributes:
        shared: Per model argument, (K, *input shape).
        per_input: Per model argument, (N, K', *input shape).
        scores: The model's outputs on `shared`, if they were computed during this call.
        other_outputs: Its outputs on other images, which show their range.
        group_indices: (N,) equal for inputs whose `per_input` references are equal, if known.
        refresh: For references that were optimised for the model, a function that returns them
            again, regenerated if necessary. An explainer calls it if the model may have changed.
    """

    shared: Batch | None = None
    per_input: Batch | None = None
    scores: Tensor | None = None
    other_outputs: Tensor | None = None
    group_indices: Tensor | None = None
    refresh: Callable[[], "References"] | None = None

    def __len__(self) -> int:
        """Return the number of references per input."""
        shared_count = len(self.shared[0]) if self.shared else 0
        return shared_count + (self.per_input[0].shape[1] if self.per_input else 0)

    def get_input_references(self, index: int) -> Batch:
        """Return all references of the input at `index`."""
        return _concatenate_batches(
            self.shared, self.per_input and tuple(part[index] for part in self.per_input)
        )

    def concatenate_all(self) -> Batch:
        """Return the references of all inputs, with each shared one once."""
        return _concatenate_batches(
            self.shared, self.per_input and tuple(p.flatten(0, 1) for p in self.per_input)
        )

    def select_inputs(self, index: slice | Tensor) -> "References":
        """Return the references of the inputs that `index` selects."""
        return replace(
            self,
            per_input=self.per_input and select_rows(self.per_input, index),
            group_indices=None,
        )

    def split_groups(self) -> list[tuple[Tensor, "References"]]:
        """Return each group's input indices with its references as shared ones, or no groups."""
        if self.group_indices is None:
            return []
        groups = (torch.where(self.group_indices == i)[0] for i in self.group_indices.unique())
        return [(rows, References(self.get_input_references(int(rows[0])))) for rows in groups]

    def check_shapes(self, inputs: Batch) -> None:
        """Raise a `DeepShapError` unless a shared reference has the shape of an input."""
        input_shapes = [str(tuple(part.shape[1:])) for part in inputs]
        reference_shapes = [str(tuple(part.shape[1:])) for part in self.shared or inputs]
        if input_shapes != reference_shapes:
            raise DeepShapError(
                f"each input has shape {' and '.join(input_shapes)}, but each reference "
                f"{' and '.join(reference_shapes)}. "
                "Give both the same shape, with a batch axis first even for a single sample."
            )

    def move_to_devices_of(self, inputs: Batch) -> "References":
        """Return these references with each argument on the device of that part of `inputs`."""

        def move_batch(batch: Batch | None) -> Batch | None:
            return batch and tuple(ref.to(x.device) for ref, x in zip(batch, inputs, strict=True))

        return replace(self, shared=move_batch(self.shared), per_input=move_batch(self.per_input))

    def append_other_outputs(self, outputs: Tensor) -> Tensor:
        """Return `outputs` followed by `other_outputs`."""
        return outputs if self.other_outputs is None else torch.cat([outputs, self.other_outputs])


def _concatenate_batches(first: Batch | None, second: Batch | None) -> Batch:
    if first and second:
        return tuple(map(torch.cat, zip(first, second, strict=True)))
    return first or second or ()
