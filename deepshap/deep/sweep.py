"""Every input against each of its references, in tiles and in bounded memory.

One side's recordings stay in memory while the other side is streamed, so N inputs and K shared
references cost N + K forward rows as long as either side fits.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from deepshap.core.batch import Batch, select_rows
from deepshap.core.references import References
from deepshap.core.targets import TargetSpec
from deepshap.deep.optimise.inductor import CompilationCache
from deepshap.deep.program import Program
from deepshap.deep.recording import INPUTS, REFERENCES, Recording
from deepshap.deep.tiling import Tiling, plan_tiling
from deepshap.runtime.memory import get_available_memory
from deepshap.runtime.transfer import copy_to_cpu

_ALL = slice(None)


class Scores(NamedTuple):
    """The scores of the inputs and of their references."""

    inputs: Tensor  # (N, classes)
    references: Sequence[Tensor]  # (1, K, classes) if shared, and (N, K', classes) if per input

    def concatenate_rows(self) -> Tensor:
        """Return all scores as (rows, classes)."""
        return torch.cat([self.inputs, *(grid.flatten(0, 1) for grid in self.references)])

    def average_references(self, mean: Callable[[Tensor], Tensor]) -> Tensor:
        """Extend a `mean` over one grid of references to all references of each input."""
        count = sum(grid.shape[1] for grid in self.references)
        first, *others = (mean(grid) * (grid.shape[1] / count) for grid in self.references)
        return sum(others, first)


class SweepResult(NamedTuple):
    """CPU tensors from one sweep."""

    values: list[Tensor]  # per source, (N, T, *shape)
    totals: Tensor  # (N, T) the sum of the values
    scores: Scores  # as the program computed them


class Sweep:
    """Runs `program` on batches, and caches the shared references' recordings if they fit."""

    def __init__(self, program: Program, batch_size: int | None, compiles: bool = False) -> None:
        self.program, self._batch_size = program, batch_size
        self._programs = {program.dtype: program}  # by multiplier dtype
        self._cache = _ReferenceCache(compiles)
        self._memory_fraction = 1.0  # halved whenever the device runs out of memory
        self._plan_tiling(self._memory_fraction)  # refuses at once what cannot fit

    def clear_references(self) -> None:
        """Drop the cached recordings. Call this whenever the shared references change."""
        self._cache.clear()

    def run(
        self,
        inputs: Batch,
        references: References,
        spec: TargetSpec,
        multiplier_dtype: torch.dtype | None = None,
    ) -> SweepResult:
        """Return the values of `inputs` for the targets in `spec`, averaged over `references`.

        Raises:
            DeepShapError: If one pair does not fit in memory.
        """
        dtype = multiplier_dtype or self.program.dtype
        if dtype not in self._programs:
            self._programs[dtype] = self.program.with_multiplier_dtype(dtype)
        # Freeing one large block makes glibc reuse a tile's memory instead of returning it to the
        # system after every layer. The block is never touched, so it costs nothing.
        torch.empty(33_000_000, dtype=torch.uint8)
        program, fraction = self._programs[dtype], self._memory_fraction
        while True:  # until _plan_tiling raises
            tiling = self._plan_tiling(fraction)
            with suppress(torch.OutOfMemoryError):  # a kernel's workspace, or another process
                result = _SweepJob(program, tiling, references, self._cache).run(inputs, spec)
                self._memory_fraction = fraction
                return result
            self.clear_references()
            fraction /= 2

    def _plan_tiling(self, memory_fraction: float) -> Tiling:
        cached_rows = sum(item.scores.shape[REFERENCES] for item in self._cache.recordings)
        available = get_available_memory(self.program.device) + cached_rows * self.program.row_bytes
        return plan_tiling(self.program, self._batch_size, int(memory_fraction * available))


class _ReferenceCache:
    """The shared references' recordings, and the compiled functions that hold them as constants."""

    def __init__(self, compiles: bool) -> None:
        self.compiles = compiles
        self.recordings: list[Recording] = []
        self.compiled = CompilationCache()

    def clear(self) -> None:
        self.recordings, self.compiled = [], CompilationCache()


class _Grid:
    """Rows (n, k, ...) to record, and their scores once they are recorded."""

    def __init__(self, parts: Batch, program: Program, tiling: Tiling) -> None:
        self._parts, self._program, self._segments = parts, program, tiling.segments
        row_count, self.column_count = parts[0].shape[:2]
        shape = row_count, self.column_count, program.graph.scores.shape[-1]
        self.scores = torch.empty(shape, dtype=program.dtype, device=program.device)

    def record_block(self, rows: slice, columns: slice) -> Recording:
        block = [part[rows, columns] for part in self._parts]
        recording = self._program.forward(block, self._segments)
        self.scores[rows, columns] = recording.scores[0, :, :, 0]
        return recording


class _SweepJob:
    """One call's work. A streamed recording is never bound, so it is freed before the next."""

    def __init__(
        self, program: Program, tiling: Tiling, references: References, cache: _ReferenceCache
    ) -> None:
        self._program, self._tiling, self._cache = program, tiling, cache
        self._reference_count = len(references)
        shared, per_input = references.shared, references.per_input
        self._shared = shared and _Grid(tuple(part[None] for part in shared), program, tiling)
        self._per_input = per_input and _Grid(per_input, program, tiling)

    def run(self, inputs: Batch, spec: TargetSpec) -> SweepResult:
        program, shared, (input_count, _) = self._program, self._shared, spec.targets.shape
        group_size = self._tiling.forward_rows
        if shared and shared.column_count > self._tiling.resident_rows:
            self._cache.clear()
            group_size = max(self._tiling.resident_rows, group_size)
        elif shared:
            self._record_shared_references(shared, input_count)
        values = [
            torch.empty(*spec.targets.shape, *source.shape, dtype=program.dtype)
            for source in program.graph.sources
        ]
        summaries = []
        for rows in _split_range(input_count, group_size):
            summary, *group_values = self._explain_group(
                select_rows(inputs, rows), spec[rows], rows
            )
            for output, part in zip(values, group_values, strict=True):
                copy_to_cpu(part, out=output[rows])
            summaries.append(summary.cpu())
        totals, scores = torch.cat(summaries).tensor_split([spec.targets.shape[1]], 1)
        reference_scores = [grid.scores.cpu() for grid in (shared, self._per_input) if grid]
        return SweepResult(values, totals, Scores(scores, reference_scores))

    def _record_shared_references(self, shared: _Grid, input_count: int) -> None:
        width, backward_rows, *_ = self._tiling
        if recordings := self._cache.recordings:
            shared.scores[:] = torch.cat([item.scores[0, :, :, 0] for item in recordings], 1)
            return
        if input_count == 1:  # only the references can fill its backward pass
            width = max(width, min(2 * width, backward_rows))
        blocks = _split_range(shared.column_count, width)
        self._cache.recordings = [shared.record_block(_ALL, columns) for columns in blocks]

    def _explain_group(self, inputs: Batch, spec: TargetSpec, rows: slice) -> Sequence[Tensor]:
        """Call `_compute_values`, compiled if that was requested and the references are cached."""
        program, has_against = self._program, spec.against is not None

        def compute_values(classes: Tensor, *parts: Tensor) -> list[Tensor]:
            on_device = replace(
                spec, targets=classes[0], against=classes[1] if has_against else None
            )
            return self._compute_values(parts, on_device, rows.start)

        # One copy in advance: a copy between the tiles would wait for the device.
        classes = torch.stack([t for t in (spec.targets, spec.against) if t is not None])
        arguments = [classes.to(program.device), *inputs]
        if self._cache.compiles and self._cache.recordings and not self._per_input:
            key = spec.score, spec.output_spec, program.multiplier_dtype
            return self._cache.compiled.call_function(key, compute_values, arguments)
        return compute_values(*arguments)

    def _compute_values(self, inputs: Batch, spec: TargetSpec, first_row: int) -> list[Tensor]:
        """Return the totals and scores side by side, and then each source's values."""
        program, shared, per_input = self._program, self._shared, self._per_input
        step = self._tiling.forward_rows
        grid = _Grid(tuple(part[:, None] for part in inputs), program, self._tiling)
        values = program.allocate_totals(*spec.targets.shape)
        blocks = [
            (rows, grid.record_block(rows, _ALL)) for rows in _split_range(len(values[0]), step)
        ]

        def add_references(ref: Recording, to_blocks: list[tuple[slice, Recording]]) -> None:
            for rows, x in to_blocks:
                self._attribute_tiles(spec[rows], x, ref, [part[rows] for part in values])

        for recording in self._cache.recordings if shared else ():
            add_references(recording, blocks)
        if shared and not self._cache.recordings:
            for columns in _split_range(shared.column_count, step):
                add_references(shared.record_block(_ALL, columns), blocks)
        if per_input:
            for rows, x in blocks:
                job_rows = slice(first_row + rows.start, first_row + rows.stop)
                for columns in _split_range(
                    per_input.column_count, step // (rows.stop - rows.start)
                ):
                    add_references(per_input.record_block(job_rows, columns), [(rows, x)])
        totals = sum_values([part.div_(self._reference_count) for part in values], program.device)
        return [torch.cat([totals, grid.scores[:, 0]], 1), *values]

    def _attribute_tiles(
        self, spec: TargetSpec, x: Recording, ref: Recording, totals: Sequence[Tensor]
    ) -> None:
        n, k, t = x.scores.shape[INPUTS], ref.scores.shape[REFERENCES], spec.targets.shape[1]
        capacity = self._tiling.backward_rows
        target_count = min(t, capacity)
        reference_count = min(k, capacity // target_count)
        for rows, columns, targets in product(
            _split_range(n, capacity // (target_count * reference_count)),
            _split_range(k, reference_count),
            _split_range(t, target_count),
        ):
            self._program.attribute_pairs(
                spec[rows, targets],
                x[rows],
                ref[rows].select_rows(REFERENCES, columns),
                [total[rows, targets] for total in totals],
            )


def sum_values(values: Sequence[Tensor], device: torch.device | str = "cpu") -> Tensor:
    """Return the sum (N, T) of the values (N, T, ...) of all sources, on `device`."""
    first, *others = (part.reshape(*part.shape[:2], -1).sum(2).to(device) for part in values)
    return sum(others, first)


def _split_range(stop: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, stop)) for start in range(0, stop, step)]
