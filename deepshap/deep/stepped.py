"""Stepped Deep SHAP: DeepLIFT between consecutive states of a chain from a reference to the input.

Each step of a chain reveals more of the input's regions. Only their elements differ in that pair,
so each element is credited once, and the steps' sums telescope to f(x) − f(reference).
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from deepshap.core.errors import UnsupportedModelError, format_option
from deepshap.core.targets import TargetSpec
from deepshap.deep.checks import check_replay, is_additive, is_replay_accurate
from deepshap.deep.engine import Engine
from deepshap.deep.program import Program
from deepshap.deep.recording import Recording
from deepshap.deep.sweep import Scores, sum_values
from deepshap.deep.tiling import plan_tiling
from deepshap.runtime.memory import get_available_memory

Record = Callable[[Tensor], Recording]
Pairs = Iterator[tuple[Tensor, Recording, Recording]]  # each row's chain, and its two states


class Chains(NamedTuple):
    """One input's chains. With K references, chain c starts from reference c mod K."""

    x: Tensor  # (1, *shape)
    references: Tensor  # (K, *shape)
    region_indices: Tensor  # of each element, in a shape that broadcasts to the input's
    reveal_steps: Tensor  # (chains, regions) the step that reveals each region, from 0

    @property
    def step_count(self) -> int:
        return int(self.reveal_steps.max()) + 1

    def build_states(self, step: int, chain_indices: Tensor) -> Tensor:
        """Return the state of each chain before `step`."""
        is_revealed = (self.reveal_steps[chain_indices] < step).to(self.x.device)
        references = self.references[chain_indices % len(self.references)]
        return torch.where(is_revealed[:, self.region_indices], self.x, references)


class SteppedResult(NamedTuple):
    """The attributions of one input."""

    values: Tensor  # (T, *shape) the mean over the chains
    region_sums: Tensor  # (chains, T, regions) on the CPU
    scores: Scores  # of the chains' ends, as the program computed them


def compute_stepped_deep_shap(
    engine: Engine, chains: Chains, spec: TargetSpec, expected: Scores, batch_size: int | None
) -> SteppedResult:
    """Attribute along `chains`, and check the result against the model's `expected` scores.

    Raises:
        UnsupportedModelError: If the values do not add up, in float64 either.
    """
    expected_rows = expected.concatenate_rows()
    for float64 in (False, True):  # some networks cancel more digits than float32 has
        program = engine.get_program((chains.x,), (chains.references,), float64)
        result = _attribute_chains(program, chains, spec, batch_size)
        rows, totals = result.scores.concatenate_rows(), sum_values([result.values[None]])
        is_replayed = is_replay_accurate(program.graph, rows, expected_rows)
        if is_replayed and is_additive(totals, spec, result.scores, program.dtype):
            return result
    check_replay(program.graph, rows, expected_rows)
    raise UnsupportedModelError(
        "the steps do not add up to the change in the scores; the model may divide by nearly "
        "zero, or pass through infinities",
        f"Try other references, or {format_option('method', 'kernel')}.",
    )


def _attribute_chains(
    program: Program, chains: Chains, spec: TargetSpec, batch_size: int | None
) -> SteppedResult:
    tiling = plan_tiling(program, batch_size, get_available_memory(program.device))
    (chain_count, region_count), target_count = chains.reveal_steps.shape, spec.targets.shape[1]
    max_rows = min(tiling.forward_rows, -(-tiling.backward_rows // target_count))

    def record_rows(rows: Tensor) -> Recording:
        return program.forward([rows[:, None]], tiling.segments)

    end_scores: list[Tensor] = []
    pairs = _record_step_by_step(record_rows, chains, end_scores, max_rows)
    (total,) = program.allocate_totals(1, target_count)
    region_sums = torch.zeros(chain_count, target_count, region_count, dtype=torch.float64)
    region_indices = chains.region_indices.expand(chains.x.shape[1:]).flatten().to(total.device)
    for chain_indices, current, previous in pairs:
        (values,) = program.allocate_totals(len(chain_indices), target_count)
        for start in range(0, target_count, tiling.backward_rows):
            tile = slice(None), slice(start, start + tiling.backward_rows)
            program.attribute_pairs(spec[tile], current, previous, [values[tile]])
        total += values.sum(0)
        sums = values.new_zeros(len(chain_indices), target_count, region_count)
        sums.index_add_(2, region_indices, values.flatten(2))
        region_sums.index_add_(0, chain_indices, sums.cpu().double())
    input_scores, reference_scores = torch.cat(end_scores, 1)[0, :, 0, 0].cpu().tensor_split([1])
    scores = Scores(input_scores, [reference_scores[None]])
    return SteppedResult(total[0, :, 0] / chain_count, region_sums, scores)


def _record_step_by_step(
    record: Record, chains: Chains, end_scores: list[Tensor], max_rows: int
) -> Pairs:
    """Records the input and each reference once, and appends their scores to `end_scores`."""
    reference_count, step_count, end = len(chains.references), chains.step_count, record(chains.x)
    end_scores.append(end.scores)
    chain_grid = torch.arange(len(chains.reveal_steps)).view(-1, reference_count)
    for columns in torch.arange(reference_count).split(max_rows):
        start = record(chains.references[columns])
        end_scores.append(start.scores)
        row_count = max_rows if len(columns) == 1 else len(columns)
        for chain_indices in chain_grid[:, columns].flatten().split(row_count):
            previous = start
            for step in range(1, step_count):
                current = record(chains.build_states(step, chain_indices))
                yield chain_indices, current, previous
                previous = current
            yield chain_indices, end, previous
