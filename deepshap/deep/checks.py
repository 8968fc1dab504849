"""Checks that a graph captured on one sample is the model, and that its values add up."""

from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from torch import Tensor

from deepshap.core.batch import Batch, select_rows
from deepshap.core.errors import UnsupportedModelError
from deepshap.core.targets import TargetSpec
from deepshap.deep.sweep import Scores
from deepshap.deep.trace.graph import Graph
from deepshap.runtime.runner import ModelRunner

_RELATIVE_TOLERANCE = 3e-4  # of the score differences being explained


def check_same_graph(graph: Graph, capture: Callable[[Batch], Graph], x: Batch, ref: Batch) -> None:
    """Refuse a model with data-dependent control flow unless all samples give `graph`.

    Interpolations of an input and a reference are tried too, since a value that leaves torch can
    be equal at both ends and still matter in between.
    """
    if graph.data_dependent_ops:
        for sample in (*_iterate_rows([x, ref]), *_interpolate_samples(x, ref)):
            if not graph.is_same_as(capture(sample)):
                _refuse_model(
                    "the model's operators differ from sample to sample",
                    graph.data_dependent_ops[0],
                )


def is_replay_accurate(graph: Graph, replayed: Tensor, expected: Tensor) -> bool:
    """Return whether the program's scores (rows, classes) equal the model's, up to rounding."""
    rounding = max(map(_get_rounding_error, {replayed.dtype, *graph.dtypes}))
    spread = (expected - expected.mean(0)).abs().max()
    tolerance = _RELATIVE_TOLERANCE * spread + rounding * expected.abs().max()
    return bool((replayed - expected).abs().max() <= tolerance)


def check_replay(
    graph: Graph, replayed: Tensor, expected: Tensor, noise: Tensor | float = 0
) -> None:
    """Refuse a replay error, unless it is small and the model's rounding `noise` explains it."""
    error = (replayed - expected).abs().max()
    is_noise = error <= 10 * noise and error <= 0.01 * expected.abs().max()
    if not (is_noise or is_replay_accurate(graph, replayed, expected)):
        cause = next(
            iter(graph.data_dependent_ops), "it may keep state, or lose its digits to rounding"
        )
        _refuse_model(
            f"the operators captured on one sample miss the model's scores by {error:.2g}", cause
        )


def check_independence(runner: ModelRunner, x: Batch, ref: Batch) -> None:
    """Refuse a model whose scores for a sample depend on the other samples in its batch."""
    first, second = (
        runner(tuple(torch.cat([a[:1], b[:1].to(a)]) for a, b in zip(x, other, strict=True)))[0]
        for other in (x, ref)
    )
    if not torch.allclose(first, second, rtol=1e-6, atol=0):
        cause = "it may mix the samples of a batch, or keep state"
        _refuse_model("a sample's scores change with the others in its batch", cause)


def compute_score_changes(spec: TargetSpec, scores: Scores) -> Tensor:
    """Return each explained score (N, T) minus its mean over the references."""
    return spec.compute_mean_scores(scores.inputs[:, None]) - scores.average_references(
        spec.compute_mean_scores
    )


def find_additive_rows(
    totals: Tensor, spec: TargetSpec, scores: Scores, dtype: torch.dtype | None = None
) -> Tensor:
    """Return for each input whether its `totals` (N, T) equal the changes in its `scores`.

    Given a `dtype`, the tolerance also covers its rounding of scores of this magnitude.
    """
    changes = compute_score_changes(spec, scores)
    tolerance = _RELATIVE_TOLERANCE * changes.abs()
    if dtype is not None:
        tolerance = tolerance + _get_rounding_error(dtype) * scores.concatenate_rows().abs().max()
    if dtype not in (None, torch.float64):
        spread = scores.inputs - scores.average_references(lambda grid: grid.mean(1))
        tolerance = tolerance + _RELATIVE_TOLERANCE * spread.abs().amax(1, keepdim=True)
    return ((totals - changes).abs() <= tolerance).all(1)


def is_additive(
    totals: Tensor, spec: TargetSpec, scores: Scores, dtype: torch.dtype | None = None
) -> bool:
    """Return whether `find_additive_rows` holds for every input."""
    return bool(find_additive_rows(totals, spec, scores, dtype).all())


def _get_rounding_error(dtype: torch.dtype) -> float:
    """The relative error of a deep network. Half precision still accumulates in float32."""
    return torch.finfo(dtype).eps * {2: 10, 4: 100, 8: 1e4}[dtype.itemsize]


def _iterate_rows(batches: list[Batch]) -> Iterator[Batch]:
    for batch in batches:
        yield from (select_rows(batch, slice(index, index + 1)) for index in range(len(batch[0])))


def _interpolate_samples(x: Batch, ref: Batch) -> Iterator[Batch]:
    """Move each floating-point element by its own random fraction; integers stay."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):
        yield tuple(
            a[:1].lerp(b[:1].to(a), torch.rand(a[:1].shape, generator=generator).to(a))
            if a.is_floating_point()
            else a[:1]
            for a, b in zip(x, ref, strict=True)
        )


def _refuse_model(symptom: str, cause: str) -> NoReturn:
    raise UnsupportedModelError(f"{symptom}: {cause}")
