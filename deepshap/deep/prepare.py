"""From a captured graph to a program: simplify it, and find a rule for every call or refuse."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch

from deepshap.core.errors import DeepShapError, UnsupportedModelError, format_option
from deepshap.deep.optimise import kernels, simplify
from deepshap.deep.program import Program
from deepshap.deep.rules import patterns, reveal_cancel
from deepshap.deep.rules.hook import RuleTable
from deepshap.deep.rules.linear import Linear
from deepshap.deep.rules.maxpool import CrossMax
from deepshap.deep.trace.graph import Graph, Origin

aten = torch.ops.aten


class RuleCoverage(NamedTuple):
    """One operator as one type of layer calls it."""

    layer_type: str
    operator: str
    rule: str | None
    layers: int
    example: str  # the first such layer


def prepare_program(
    graph: Graph, table: RuleTable, dtype: torch.dtype, is_traceable: bool = False
) -> Program:
    """Return the optimised program of `graph`, which computes in `dtype`.

    With `is_traceable` it uses plain torch operators only, so that it can be compiled.

    Raises:
        UnsupportedModelError: If `table` has no rule for an operator.
        DeepShapError: If the named layers do not separate the inputs from the scores.
    """
    graph = _merge_for_rules(graph, table)
    _refuse_missing_rules(graph, table)
    _validate_source_layers(graph)
    fast_table = table if is_traceable else replace(table, kernels=kernels.select_kernel)
    return Program(_merge_for_speed(graph, table), fast_table, dtype)


def _merge_for_speed(graph: Graph, table: RuleTable) -> Graph:
    """Apply the merges that only save time."""
    graph = _fold_layers(graph, table)
    if not table.custom:
        graph = simplify.select_before_permute(graph)
    if table.rules[aten.max_pool2d_with_indices] is CrossMax and aten.relu not in table.custom:
        graph = simplify.pool_before_relu(graph)
    return graph


def compute_rule_coverage(graph: Graph, table: RuleTable) -> list[RuleCoverage]:
    """Return the rule that each type of layer gets, with those that get none first."""
    layers_by_rule: dict[tuple[str, str, str | None], dict[str, None]] = {}
    graph = _merge_for_rules(graph, table)
    for call in filter(graph.carries_multipliers, graph.calls):
        operator, layer, layer_type = call.origin
        layers_by_rule.setdefault((layer_type, operator, table.create_hook(call).name), {})[
            layer
        ] = None
    # An operator that was decomposed is listed by its nonlinear parts.
    rule_counts = Counter(key[:2] for key in layers_by_rule)
    usages = [
        RuleCoverage(*key, len(layers), next(iter(layers)))
        for key, layers in layers_by_rule.items()
        if key[2] != Linear.name or rule_counts[key[:2]] == 1
    ]
    return sorted(usages, key=lambda usage: usage.rule is not None)


def _merge_for_rules(graph: Graph, table: RuleTable) -> Graph:
    """Apply the merges that change which rule applies."""
    graph = patterns.fuse_activations(patterns.match_normalisations(graph), spared=table.custom)
    if reveal_cancel.run_activated_layer in table.rules:
        graph = reveal_cancel.join_layers(_fold_layers(graph, table), spared=table.custom)
    return graph


def _fold_layers(graph: Graph, table: RuleTable) -> Graph:
    """Fold biases and BatchNorm into dense and convolution layers, unless a user's rule applies."""
    if table.custom & {aten.mm, aten.mul, aten.add, aten.convolution}:
        return graph
    return simplify.fold_weights(patterns.match_dense_layers(graph))


def _refuse_missing_rules(graph: Graph, table: RuleTable) -> None:
    missing = [
        c for c in graph.calls if graph.carries_multipliers(c) and table.create_hook(c).name is None
    ]
    if not missing:
        return
    integer_values = {source for source in graph.sources if not source.dtype.is_floating_point}
    for call in graph.calls:
        if integer_values.intersection(call.operands):
            if call in missing:
                raise UnsupportedModelError(
                    f"{call.origin.layer} looks up integer inputs, which have no parts to credit",
                    f"Pass layer={call.origin.layer!r} to explain the vectors that it returns.",
                )
            if not call.out.dtype.is_floating_point:
                integer_values.add(call.out)
    origins: dict[str, Origin] = {call.origin.operator: call.origin for call in reversed(missing)}
    descriptions = "; ".join(
        f"{o.operator}, called in {o.layer}" for o in reversed(origins.values())
    )
    raise UnsupportedModelError(
        f"no rule for {descriptions}",
        f"Pass one with rules= in Python, or use {format_option('method', 'kernel')}.",
    )


def _validate_source_layers(graph: Graph) -> None:
    """Values at named layers add up only if every path to the scores leads through exactly one."""
    bypassing, downstream = set(graph.inputs) - set(graph.sources), set(graph.sources)
    for call in graph.calls:
        if downstream.intersection(call.operands):
            if call.out in graph.sources:
                raise DeepShapError(
                    f"layer {call.origin.layer!r} is downstream of another named layer, so the two "
                    "cannot share the credit. Explain each in a call of its own."
                )
            downstream.add(call.out)
        if call.out not in graph.sources and bypassing.intersection(call.operands):
            if graph.carries_multipliers(call) or call.out is graph.scores:
                raise DeepShapError(
                    f"the input also reaches the scores around the named layer, and rejoins in "
                    f"{call.origin.layer}, so the values could not add up. Name a layer that all "
                    "paths cross, or pass layer= a list with one on each path."
                )
            bypassing.add(call.out)
