"""Which of a model's arguments are explained, and which are constants such as a padding mask."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from deepshap.core.batch import Batch
from deepshap.core.references import References
from deepshap.deep.trace.graph import Graph

Flags = list[bool]  # one per model argument


def find_varying_arguments(inputs: Batch, references: Batch) -> Flags:
    """Flag all arguments except integer ones that are equal in every row, such as a mask."""
    flags = [
        x.is_floating_point() or bool((x != x[:1]).any() or (ref.to(x.device) != x[:1]).any())
        for x, ref in zip(inputs, references, strict=True)
    ]
    return flags if any(flags) else [True] * len(flags)


def find_padding_masks(graph: Graph, inputs: Batch, references: Batch, varying: Flags) -> Flags:
    """Flag the arguments of zeros and ones that are first read after the named layers."""
    prefix = replace(graph, scores=graph.sources[0]).with_calls(graph.calls)
    read_values = {operand for call in prefix.calls for operand in call.operands}
    is_read_later = (value not in read_values for value in graph.inputs)
    return [
        varies and next(is_read_later) and all(bool(((t == 0) | (t == 1)).all()) for t in tensors)
        for varies, *tensors in zip(varying, inputs, references, strict=True)
    ]


def group_rows_by_mask(inputs: Batch, masks: Flags) -> tuple[Tensor, ...]:
    """Return the row indices that have each distinct mask."""
    joined = torch.cat([x.reshape(len(x), -1).cpu() != 0 for x in compress(inputs, masks)], 1)
    _, group_indices, counts = joined.unique(dim=0, return_inverse=True, return_counts=True)
    return group_indices.argsort().split(counts.tolist())


def copy_masks_to_references(inputs: Batch, masks: Flags, references: References) -> References:
    """Give the references the first input's padding masks, which describe that input."""

    def replace_masks(batch: Batch) -> Batch:
        arguments = zip(inputs, batch, masks, strict=True)
        return tuple(x[0].expand_as(ref) if is_mask else ref for x, ref, is_mask in arguments)

    return _map_references(references, replace_masks)


def select_arguments(
    flags: Flags, inputs: Batch, references: References
) -> tuple[Batch, References]:
    """Return the flagged arguments of the inputs and of the references."""

    def select_flagged(batch: Batch) -> Batch:
        return tuple(compress(batch, flags))

    return select_flagged(inputs), _map_references(references, select_flagged)


def _map_references(references: References, function: Callable[[Batch], Batch]) -> References:
    shared, per_input = (
        part and function(part) for part in (references.shared, references.per_input)
    )
    return References(shared, per_input)
