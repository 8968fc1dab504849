"""Models whose scores for one sample depend on the other samples in its batch."""

import torch
from torch import Tensor

from deepshap.core.batch import Batch, select_rows
from deepshap.core.errors import DeepShapError
from deepshap.runtime.runner import ModelRunner

_RELATIVE_TOLERANCE = 1e-4  # above the rounding noise of nondeterministic GPU kernels


def isolate_dependent_rows(runner: ModelRunner, inputs: Batch, references: Batch) -> None:
    """Set `runner.batch_size` to 1 if the model mixes the rows of a batch.

    BatchNorm with `track_running_stats=False` does. The test replaces the neighbours of the first
    input by a reference and the last input, and compares its scores.

    Raises:
        DeepShapError: If the model mixes rows, and its scores for a single row are constant.
    """
    if runner.batch_size == 1:
        return
    mixed = tuple(
        torch.cat([x[:1], ref[:1].to(x.device), x[-1:]])
        for x, ref in zip(inputs, references, strict=True)
    )
    repeated = tuple(torch.cat([part[:1]] * len(part)) for part in mixed)
    expected = runner(repeated)[0]
    if _is_close(runner(mixed)[0], expected) or not _is_close(runner(repeated)[0], expected):
        return  # the rows are independent, or the model is random
    batch_size = runner.batch_size
    runner.batch_size = 1
    scores = runner(mixed)
    if _is_close(scores, scores[0]):
        runner.batch_size = batch_size
        raise DeepShapError(
            "the model's scores for a sample depend on the other samples in its batch, and are "
            "constant for a single sample. Give its BatchNorm layers running statistics "
            "(track_running_stats=True), and do not reduce over the batch axis."
        )


def compute_independent_scores(runner: ModelRunner, inputs: Batch) -> Tensor:
    """Return scores that do not depend on the other rows. Most models pay one extra row for it."""
    scores = runner(inputs)
    if len(scores) == 1 or _is_close(runner(select_rows(inputs, slice(1))), scores[:1]):
        return scores
    isolate_dependent_rows(runner, inputs, select_rows(inputs, slice(1, 2)))
    return runner(inputs)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= _RELATIVE_TOLERANCE * expected.abs().max())
