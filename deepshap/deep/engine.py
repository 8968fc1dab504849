"""Capture, prepare, sweep and check, reusing whatever has not changed since the last call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from deepshap.core.batch import Batch, select_rows
from deepshap.core.errors import (
    DeepShapError,
    UnsupportedModelError,
    format_exception,
    format_option,
)
from deepshap.core.references import References
from deepshap.core.targets import TargetSpec
from deepshap.deep.arguments import (
    Flags,
    copy_masks_to_references,
    find_padding_masks,
    find_varying_arguments,
    group_rows_by_mask,
    select_arguments,
)
from deepshap.deep.checks import (
    check_independence,
    check_replay,
    check_same_graph,
    compute_score_changes,
    is_additive,
    is_replay_accurate,
)
from deepshap.deep.mixed_precision import MixedPrecisionSweep
from deepshap.deep.prepare import RuleCoverage, compute_rule_coverage, prepare_program
from deepshap.deep.program import Program
from deepshap.deep.rules.hook import RuleTable
from deepshap.deep.sweep import Scores, Sweep, SweepResult, sum_values
from deepshap.deep.trace.capture import capture_graph
from deepshap.deep.trace.fingerprint import Fingerprint, run_with_fingerprint
from deepshap.deep.trace.graph import Graph
from deepshap.deep.trace.layers import Layer
from deepshap.runtime.runner import ModelRunner


@dataclass
class _PreparedModel:
    graph: Graph
    sweep: Sweep
    mixed_precision_sweep: MixedPrecisionSweep
    # The references that the sweep has recorded, with the user's model's scores for them.
    shared_references: tuple[Fingerprint, Tensor] | None = None


class Engine:
    """Applies a table of rules to a model. Use it within `runner.preserve_state()`.

    Args:
        runner: Calls the model.
        table: The rules of the method.
        layers: Inner layers to attribute to, in place of the inputs.
        multiplier_dtype: The dtype in which multipliers are stored. None selects the model's, or
            verified float16 for large calls on a GPU.
        compiles: Whether recurring batch shapes are compiled with TorchInductor.
    """

    def __init__(
        self,
        runner: ModelRunner,
        table: RuleTable,
        layers: Sequence[Layer] = (),
        multiplier_dtype: torch.dtype | None = None,
        compiles: bool = False,
    ) -> None:
        self._runner, self._table, self._layers = runner, table, layers
        self._multiplier_dtype, self._compiles = multiplier_dtype, compiles
        self._model_fingerprint: Fingerprint | None = None
        self._prepared: _PreparedModel | None = None
        # The input dtypes for which `_prepared` is known to be valid, until the model changes.
        self._validated_dtypes: list[torch.dtype] | None = None

    @property
    def is_model_unchanged(self) -> bool:
        """Whether `compute_scores` has shown that the last call's program is still valid."""
        return self._validated_dtypes is not None

    def compute_scores(self, inputs: Batch) -> Tensor:
        """Return the model's own scores. Every call starts here, which detects a changed model."""
        runner, is_batch = self._runner, len(inputs[0]) > 1
        # A GPU computes the batch while Python takes the fingerprint. On a CPU the fingerprint
        # comes first, because it refuses an input that would exhaust the memory.
        is_gpu = (runner.device or inputs[0].device).type == "cuda"
        pending = runner.launch_batches(inputs) if is_batch and is_gpu else None
        first_scores, fingerprint = run_with_fingerprint(runner, select_rows(inputs, slice(1)))
        if fingerprint != self._model_fingerprint:
            self._validated_dtypes = None
            self._model_fingerprint = fingerprint
        if pending is not None:
            return runner.fetch_scores(pending)
        return runner(inputs) if is_batch else first_scores

    def compute_rule_coverage(self, references: Batch) -> list[RuleCoverage]:
        """Return the rule that each layer type gets."""
        self._runner(select_rows(references, slice(1)))  # raises if the model cannot run at all
        graph = self._capture_graph(references, find_varying_arguments(references, references))
        return compute_rule_coverage(graph, self._table)

    def compute_deep_shap(
        self, inputs: Batch, scores: Tensor, references: References, spec: TargetSpec
    ) -> tuple[Batch, Tensor]:
        """Return the values (N, T, ...) of each argument or layer, and the base values (N, T).

        Raises:
            UnsupportedModelError: If an operator has no rule, or a check fails.
        """
        all_references = references.concatenate_all()
        inputs = tuple(
            x.to(ref.dtype) if ref.is_floating_point() and not x.is_floating_point() else x
            for x, ref in zip(inputs, all_references, strict=True)
        )
        varying, masks = find_varying_arguments(inputs, all_references), []
        if self._layers and sum(varying) > 1:
            graph = self._capture_graph(inputs, varying)
            masks = find_padding_masks(graph, inputs, all_references, varying)
        groups = references.split_groups()  # each group's references are recorded only once
        if any(masks):
            # A model may branch on its mask or index by it, so each distinct mask is a constant of
            # its own program.
            varying = [varies and not mask for varies, mask in zip(varying, masks, strict=True)]
            groups = [(i, references.select_inputs(i)) for i in group_rows_by_mask(inputs, masks)]
        if not groups:
            return self._explain_batch(inputs, scores, references, spec, varying)
        results = []
        for rows, refs in groups:
            x = select_rows(inputs, rows)
            refs = copy_masks_to_references(x, masks, refs) if any(masks) else refs
            values, base_values = self._explain_batch(x, scores[rows], refs, spec[rows], varying)
            results.append((*values, base_values))
        order = torch.cat([rows for rows, _ in groups]).argsort()
        *joined, base_values = (torch.cat(parts)[order] for parts in zip(*results, strict=True))
        return tuple(joined), base_values

    def compute_relevance(self, inputs: Batch, scores: Tensor, spec: TargetSpec) -> Batch:
        """Return the inputs times their multipliers, for rules that need no reference."""
        varying = find_varying_arguments(inputs, inputs)
        halved = tuple(x[:1] / 2 if x.is_floating_point() else x[:1] for x in inputs)
        prepared = self._prepare_model(inputs, halved, varying)
        zeros = References(tuple(torch.zeros_like(x[:1]) for x in inputs))
        result = prepared.sweep.run(*select_arguments(varying, inputs, zeros), spec)
        check_replay(prepared.graph, result.scores.inputs, scores)
        return self._restore_layout(result, inputs, varying, scores.dtype)

    def get_program(self, inputs: Batch, references: Batch, float64: bool = False) -> Program:
        """Return the program, with every argument varying, for a method that pairs rows itself."""
        prepared = self._prepare_model(inputs, references, [True] * len(inputs))
        sweep = self._create_sweep(prepared.graph, torch.float64) if float64 else prepared.sweep
        return sweep.program

    def _explain_batch(
        self,
        inputs: Batch,
        scores: Tensor,
        references: References,
        spec: TargetSpec,
        varying: Flags,
    ) -> tuple[Batch, Tensor]:
        all_references, dtype = references.concatenate_all(), self._multiplier_dtype
        prepared = self._prepare_model(inputs, all_references, varying)
        graph, has_custom_rules = prepared.graph, bool(self._table.custom)
        expected = Scores(scores, self._compute_reference_scores(prepared, references))
        x, ref = select_arguments(varying, inputs, references)
        if dtype is None and not has_custom_rules:
            result = prepared.mixed_precision_sweep.run(x, ref, spec)
        else:
            result = prepared.sweep.run(x, ref, spec, dtype)

        is_replayed = is_replay_accurate(
            graph, result.scores.concatenate_rows(), expected.concatenate_rows()
        )
        # The built-in rules are known to add up, so a small error is rounding. A user's are not.
        is_rounded = not has_custom_rules or dtype == torch.bfloat16
        rounding = (dtype or prepared.sweep.program.dtype) if is_rounded else None
        is_valid = is_replayed and is_additive(result.totals, spec, result.scores, rounding)
        changes = compute_score_changes(spec, result.scores)
        if not (is_valid and is_additive(changes, spec, expected)):
            check_independence(self._runner, inputs, all_references)
        if not is_valid:
            result = self._repeat_in_float64(graph, x, ref, spec, expected)
        values = self._restore_layout(result, inputs, varying, scores.dtype)
        return values, expected.average_references(spec.compute_mean_scores)

    def _compute_reference_scores(
        self, prepared: _PreparedModel, references: References
    ) -> list[Tensor]:
        """Run the user's model on the references; on shared ones only if they have changed."""
        grids = []
        if references.shared:
            fingerprint = Fingerprint.from_tensors(references.shared)
            if prepared.shared_references is None or prepared.shared_references[0] != fingerprint:
                prepared.shared_references = None
                prepared.sweep.clear_references()
                scores = references.scores
                scores = self._runner(references.shared) if scores is None else scores
                prepared.shared_references = fingerprint, scores[None]
            grids.append(prepared.shared_references[1])
        if per_input := references.per_input:
            scores = self._runner(tuple(part.flatten(0, 1) for part in per_input))
            grids.append(scores.unflatten(0, per_input[0].shape[:2]))
        return grids

    def _repeat_in_float64(
        self, graph: Graph, x: Batch, ref: References, spec: TargetSpec, expected: Scores
    ) -> SweepResult:
        """Very deep or badly scaled networks cancel more digits than float32 has."""
        result = self._create_sweep(graph, torch.float64).run(x, ref, spec)
        if self._table.custom and not is_additive(
            result.totals, spec, result.scores, torch.float64
        ):
            raise UnsupportedModelError(
                "the values do not add up to the change in the scores",
                "Check that each of your rules satisfies "
                "<rule(grad), x - ref> = <grad, operator(x) - operator(ref)>.",
            )
        totals = sum_values([part.to(expected.inputs.dtype).double() for part in result.values])
        if not is_additive(totals, spec, result.scores, torch.float32):
            raise UnsupportedModelError(
                "the values do not add up to the change in the scores; the model may divide by "
                "nearly zero, or pass through infinities",
                f"Try other references, or {format_option('method', 'kernel')}.",
            )
        # Without folding and in float32, the graph has about the model's own rounding error.
        unfolded = Program(replace(graph, sources=()), self._table, torch.float32)
        exact = result.scores.concatenate_rows()
        rounded = torch.cat([*map(unfolded.compute_scores, (x, ref.concatenate_all()))])
        check_replay(graph, exact, expected.concatenate_rows(), (rounded - exact).abs().max())
        return result

    def _capture_graph(self, inputs: Batch, varying: Flags) -> Graph:
        sample = select_rows(inputs, slice(1))
        return capture_graph(self._runner, sample, varying, self._table.rewrites, self._layers)

    def _create_sweep(self, graph: Graph, dtype: torch.dtype) -> Sweep:
        if dtype == torch.float64 and graph.inputs[0].device.type not in ("cpu", "cuda"):
            graph = graph.move_to_cpu()  # Apple's GPUs have no float64
        program = prepare_program(graph, self._table, dtype, is_traceable=self._compiles)
        return Sweep(program, self._runner.batch_size, self._compiles)

    def _prepare_model(self, inputs: Batch, references: Batch, varying: Flags) -> _PreparedModel:
        """Return the last call's program if it is still valid, or else a new one."""
        prepared, input_dtypes = self._prepared, [x.dtype for x in inputs]
        if prepared and all(varying) and self._validated_dtypes == input_dtypes:
            return prepared
        self._validated_dtypes = None
        try:
            graph = self._capture_graph(inputs, varying)
            if prepared is None or not prepared.graph.is_same_as(graph):
                self._prepared = prepared = None  # frees the old weights and recordings first
                dtype = torch.promote_types(graph.scores.dtype, torch.float32)
                sweep = self._create_sweep(graph, dtype)
                self._prepared = prepared = _PreparedModel(graph, sweep, MixedPrecisionSweep(sweep))
        except torch.OutOfMemoryError as error:
            raise DeepShapError(
                f"the device has no memory for a copy of the model ({format_exception(error):.120})"
                f". Free memory, or use another device or {format_option('method', 'kernel')}."
            ) from None
        check_same_graph(graph, partial(self._capture_graph, varying=varying), inputs, references)
        # A fingerprint covers neither constant arguments, nor other branches, nor layer outputs.
        if all(varying) and not (graph.data_dependent_ops or self._layers):
            self._validated_dtypes = input_dtypes
        return prepared

    def _restore_layout(
        self, result: SweepResult, inputs: Batch, varying: Flags, dtype: torch.dtype
    ) -> Batch:
        """Drop the captured sample's batch axis, and give constant arguments zeros."""
        if self._layers:
            batch_axis = (self._runner.min_row_count,)
            return tuple(
                (part[:, :, 0] if part.shape[2:3] == batch_axis else part).to(dtype)
                for part in result.values
            )
        parts = (part[:, :, 0].to(dtype) for part in result.values)
        return tuple(
            next(parts) if varies else torch.zeros(*result.totals.shape, *x.shape[1:], dtype=dtype)
            for x, varies in zip(inputs, varying, strict=True)
        )
