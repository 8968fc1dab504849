"""A graph with a hook on every call: forward passes record, backward passes apply the rules."""

from collections.abc import Iterator, Sequence
from copy import copy
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from deepshap.core.targets import TargetSpec
from deepshap.deep.accumulator import GradAccumulator
from deepshap.deep.recording import INPUTS, REFERENCES, RecomputedRecords, Recording, Records
from deepshap.deep.rules.hook import LEADING_AXIS_COUNT, RuleTable
from deepshap.deep.rules.linear import Linear
from deepshap.deep.seeds import compute_seed_multipliers
from deepshap.deep.trace.graph import Call, Graph, Value, map_leaves

# The largest tensor of a pass: a CPU's must stay in cache, and a GPU's must outweigh its launch.
_CPU_TENSOR_BYTES, _GPU_TENSOR_BYTES = 6_500_000, 900_000_000
_MIN_LOOPED_ELEMENTS = 100_000
_FLOAT16_SEED_MAGNITUDE = 256  # keeps multipliers above float16's subnormal range


class Multipliers(NamedTuple):
    """The result of a backward pass for a block of (input, reference) pairs."""

    rows: range  # indices of the inputs
    x: Recording
    ref: Recording
    per_source: list[Tensor | None]  # each (targets, inputs, references, ...)


class Program:
    """An executable form of `graph`, with the hooks of `table`, that computes in `dtype`."""

    def __init__(self, graph: Graph, table: RuleTable, dtype: torch.dtype) -> None:
        self.graph, self.device, self._table = graph, graph.scores.device, table
        self.dtype = self.multiplier_dtype = dtype
        self.hooks = self._backward_hooks = [
            table.create_hook(call.cast_floats(dtype)) for call in graph.calls
        ]
        self._is_on_path = [graph.carries_multipliers(call) for call in graph.calls]
        self._max_rows = [_count_fitting_rows(call, dtype) for call in graph.calls]
        self.rows_per_pass = min(self._max_rows, default=1)
        last_readers = {
            value: index for index, call in enumerate(graph.calls) for value in call.operands
        }
        self._dead_values: list[list[Value]] = [[] for _ in graph.calls]  # after each call
        for value, index in last_readers.items():
            if value is not graph.scores and value not in graph.sources:
                self._dead_values[index].append(value)
        # Per row: each call's record, the temporaries of a pass, and a complete recording.
        self.record_bytes = [
            hook.count_record_elements() * dtype.itemsize if is_on_path else 0
            for hook, is_on_path in zip(self.hooks, self._is_on_path, strict=True)
        ]
        self.working_bytes = self._count_peak_elements() * dtype.itemsize
        self.row_bytes = sum(self.record_bytes) + _count_elements(graph.sources) * dtype.itemsize

    def with_multiplier_dtype(self, dtype: torch.dtype) -> "Program":
        """Return a program that stores multipliers in `dtype`, and shares this one's recordings.

        Linear operators run in `dtype`. Activations keep their precision, because rounding them
        changes which element wins a max-pooling window and ruins small differences Δx.
        """
        program = copy(self)
        program.multiplier_dtype = dtype
        program._max_rows = [_count_fitting_rows(call, dtype) for call in self.graph.calls]
        program._backward_hooks = [
            self._table.create_hook(call.cast_floats(dtype)) if isinstance(hook, Linear) else hook
            for call, hook in zip(self.graph.calls, self.hooks, strict=True)
        ]
        return program

    def record_batch(self, batch: Sequence[Tensor]) -> Recording:
        """Run `forward` on a plain batch, whose rows are laid along the inputs' axis."""
        return self.forward([part[:, None] for part in batch])

    def forward(self, grid: Sequence[Tensor], segments: Sequence[range] = ()) -> Recording:
        """Run a grid of rows (n, k, ...), and record the activations that the rules need.

        Args:
            grid: One tensor per model argument.
            segments: Ranges of call indices. If given, only one segment's records are kept at a
                time, and the others are recomputed.
        """
        values, records = self._run_calls(
            grid, segments[-1] if segments else range(len(self.hooks))
        )
        if segments:
            last_records = records
            records = RecomputedRecords(segments, lambda calls: self._run_calls(grid, calls)[1])
            records.update(last_records)
        sources = [values[source].to(self.dtype) for source in self.graph.sources]
        return Recording(values[self.graph.scores].to(self.dtype), sources, records)

    def compute_scores(self, batch: Sequence[Tensor]) -> Tensor:
        """Return the scores (rows, classes) on the CPU, without recording."""
        no_calls = range(len(self.hooks), len(self.hooks))
        grids = zip(*(part[None].split(self.rows_per_pass, 1) for part in batch), strict=True)
        scores = [
            self._run_calls(grid, no_calls)[0][self.graph.scores].flatten(0, -2) for grid in grids
        ]
        return torch.cat(scores).to("cpu", self.dtype)

    def _run_calls(
        self, grid: Sequence[Tensor], recorded: range
    ) -> tuple[dict[Value, Tensor], Records]:
        """Run the calls before `recorded.stop`, and record those in `recorded`."""
        values, records = {}, dict.fromkeys(recorded)
        for value, part in zip(self.graph.inputs, grid, strict=True):
            part = part.to(value.device, value.dtype)
            part = part.to(self.dtype) if part.is_floating_point() else part
            values[value] = part.reshape(1, *part.shape[:2], *value.shape)
        for index, hook in enumerate(self.hooks[: recorded.stop]):
            operands = [values[value] for value in hook.call.operands]
            with hook.wrap_replay_errors():
                if self._is_on_path[index] and index in recorded:
                    values[hook.call.out], records[index] = hook.run_and_record(operands)
                else:
                    values[hook.call.out] = hook.forward(*operands)
            for value in self._dead_values[index]:
                del values[value]
        return values, records

    def allocate_totals(self, input_count: int, target_count: int) -> list[Tensor]:
        """Return zeros per source, to which `attribute_pairs` can add."""
        return [
            torch.zeros(input_count, target_count, *s.shape, dtype=self.dtype, device=s.device)
            for s in self.graph.sources
        ]

    def attribute_pairs(
        self, spec: TargetSpec, x: Recording, ref: Recording, totals: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """Add each source's values (n, T, *shape), summed over the references, to `totals`.

        A single row in `x`, `ref` or `spec` broadcasts over all n inputs.
        """
        grad = compute_seed_multipliers(spec, x.scores, ref.scores)
        t, n, k = map(
            max, *(tensor.shape[:LEADING_AXIS_COUNT] for tensor in (grad, x.scores, ref.scores))
        )
        totals, unit = totals or self.allocate_totals(n, t), None
        if self.multiplier_dtype == torch.float16:
            largest = grad.abs().amax((2, 3, 4), keepdim=True).clamp_min(1e-30)
            grad = grad * (_FLOAT16_SEED_MAGNITUDE / largest)
            unit = (largest / _FLOAT16_SEED_MAGNITUDE).flatten(1).T.expand(n, t)
        grad = grad.to(self.multiplier_dtype).expand(t, n, k, -1, -1)
        for rows, x_block, ref_block, per_source in self.backward(grad, x, ref):
            row_slice = slice(rows.start, rows.stop)
            sources = zip(totals, per_source, x_block.sources, ref_block.sources, strict=True)
            for total, multipliers, x_source, ref_source in sources:
                if multipliers is not None:
                    values = _sum_contributions(multipliers, x_source, ref_source).transpose(0, 1)
                    if unit is not None:
                        values *= unit[row_slice, :, *[None] * (values.ndim - 2)].to(values.device)
                    total[row_slice] += values
        return totals

    def backward(self, grad: Tensor, x: Recording, ref: Recording) -> Iterator[Multipliers]:
        """Propagate the scores' multipliers `grad` to the sources, block by block."""
        accumulator = GradAccumulator(grad.shape[:LEADING_AXIS_COUNT], self.graph)
        accumulator.add_grad(self.graph.scores, grad)
        return self._propagate_multipliers(
            len(self.hooks), accumulator, range(grad.shape[INPUTS]), x, ref
        )

    def _propagate_multipliers(
        self, stop: int, accumulator: GradAccumulator, rows: range, x: Recording, ref: Recording
    ) -> Iterator[Multipliers]:
        _, n, k = accumulator.lead
        for index in filter(self._is_on_path.__getitem__, reversed(range(stop))):
            # Deep layers want many rows per weight read, and wide ones few rows, to stay in cache.
            if n * k > 1 and prod(accumulator.lead) > self._max_rows[index]:
                axis = INPUTS if n >= k else REFERENCES  # square tiles read the fewest records
                middle = -(-max(n, k) // 2)
                for half in (slice(middle), slice(middle, None)):
                    yield from self._propagate_multipliers(
                        index + 1,
                        accumulator.select_rows(axis, half),
                        rows[half] if axis == INPUTS else rows,
                        x.select_rows(axis, half),
                        ref.select_rows(axis, half),
                    )
                return
            self._apply_rule(index, accumulator, x.get_record(index), ref.get_record(index))
        per_source = [accumulator.totals.get(source) for source in self.graph.sources]
        yield Multipliers(rows, x, ref, per_source)

    def _apply_rule(self, index: int, accumulator: GradAccumulator, x: object, ref: object) -> None:
        hook = self._backward_hooks[index]
        grad = accumulator.totals.pop(hook.call.out)
        with hook.wrap_replay_errors():
            if self.multiplier_dtype == self.dtype or hook.supports_mixed_precision:
                result = hook.backward(grad, x, ref)
            else:
                result = hook.backward(grad.to(self.dtype), x, ref)
                result = map_leaves(lambda t: t.to(self.multiplier_dtype), result)
            operand_grads = result if isinstance(result, list) else [result]
            for operand, operand_grad in zip(hook.call.operands, operand_grads, strict=True):
                accumulator.add_grad(operand, operand_grad)

    def _count_peak_elements(self) -> int:
        """Count the live values at the largest call, with temporaries of that call's size."""
        # Each input also has a reference, multipliers and values.
        peak = live = 4 * _count_elements(self.graph.inputs)
        for call, dead_values in zip(self.graph.calls, self._dead_values, strict=True):
            live += call.out.shape.numel()
            peak = max(peak, live + _count_elements([call.out, *call.operands]))
            live -= _count_elements(dead_values)
        return peak


def _sum_contributions(multipliers: Tensor, x: Tensor, ref: Tensor) -> Tensor:
    """Return the sum of multipliers · (x − ref) over the references."""
    if not x.is_cpu or x.numel() < _MIN_LOOPED_ELEMENTS:
        return ((x - ref) * multipliers).sum(REFERENCES)
    # One reference at a time, the temporaries stay in the cache.
    xs, refs = (t.expand(-1, *multipliers.shape[1:]).unbind(REFERENCES) for t in (x, ref))
    first, *others = multipliers.unbind(REFERENCES)
    total = (xs[0] - refs[0]) * first
    for index, factor in enumerate(others, 1):
        total.addcmul_(xs[index] - refs[index], factor)
    return total


def _count_fitting_rows(call: Call, dtype: torch.dtype) -> int:
    widest = max(value.shape.numel() for value in (call.out, *call.operands))
    limit = _CPU_TENSOR_BYTES if call.out.device.type == "cpu" else _GPU_TENSOR_BYTES
    row_bytes = max(1, widest * dtype.itemsize)
    # A single row gets slower kernels, so two rows may exceed the limit.
    return max(limit // row_bytes, 2 if row_bytes < limit else 1)


def _count_elements(values: Sequence[Value]) -> int:
    return sum(value.shape.numel() for value in values)
