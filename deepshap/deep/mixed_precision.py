"""float16 multipliers on a GPU, used only while they are verified against float32."""

from itertools import count

import torch
from torch import Tensor

from deepshap.core.batch import Batch, select_rows
from deepshap.core.references import References
from deepshap.core.targets import TargetSpec
from deepshap.deep.checks import find_additive_rows
from deepshap.deep.sweep import Sweep, SweepResult

MAX_RELATIVE_ERROR = 5e-3  # of a map, in the Euclidean norm
MIN_RECORD_BYTES = 2_000_000_000  # read by a call; in smaller calls the launches take the time
DEVICE_TYPES = {"cuda"}
_CALLS_PER_COMPARISON = 16


class MixedPrecisionSweep:
    """Runs large calls of `sweep` with float16 multipliers, and repeats inputs in float32.

    An input is repeated if its values fail float32's additivity check. The first call, and every
    16th, also repeats its first input; if that differs too much, float16 is abandoned.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._call_indices = sweep, count()
        program = sweep.program
        self._is_enabled = program.device.type in DEVICE_TYPES and program.dtype == torch.float32

    def run(self, inputs: Batch, references: References, spec: TargetSpec) -> SweepResult:
        """Return what `Sweep.run` does, within `MAX_RELATIVE_ERROR`."""
        record_bytes = spec.targets.numel() * len(references) * self._sweep.program.row_bytes
        if not self._is_enabled or record_bytes < MIN_RECORD_BYTES:
            return self._sweep.run(inputs, references, spec)
        result = self._sweep.run(inputs, references, spec, torch.float16)
        is_additive = find_additive_rows(result.totals, spec, result.scores, torch.float32)
        is_repeated = ~is_additive
        if next(self._call_indices) % _CALLS_PER_COMPARISON == 0:
            is_repeated[is_additive.nonzero()[:1]] = True
        if not len(rows := is_repeated.nonzero()[:, 0]):
            return result
        exact = self._sweep.run(
            select_rows(inputs, rows), references.select_inputs(rows), spec[rows]
        )
        is_accurate = _compute_errors(result, exact, rows) <= MAX_RELATIVE_ERROR
        if (is_additive[rows] & ~is_accurate).any():
            self._is_enabled = False
            return self._sweep.run(inputs, references, spec)
        if len(is_additive) >= 8 and is_additive.float().mean() < 0.5:  # repeats outweigh the gain
            self._is_enabled = False
        for reduced, precise in zip(
            [result.totals, *result.values], [exact.totals, *exact.values], strict=True
        ):
            reduced[rows] = precise
        return result


def _compute_errors(result: SweepResult, exact: SweepResult, rows: Tensor) -> Tensor:
    """Return the largest relative error over the targets, for each of the `rows` of `result`."""
    actual, expected = (
        torch.cat([part.reshape(*part.shape[:2], -1) for part in values], 2)
        for values in ([part[rows] for part in result.values], exact.values)
    )
    return ((actual - expected).norm(dim=2) / expected.norm(dim=2).clamp_min(1e-30)).amax(1)
