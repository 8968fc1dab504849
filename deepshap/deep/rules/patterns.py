"""Layers that reach the graph as several calls, and need one rule for the whole."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import replace

import torch
from torch import Tensor

from deepshap.deep.trace.graph import Call, Graph, Value, is_pointwise
from deepshap.deep.trace.private import Operator

aten = torch.ops.aten

_SQUARE_ROOTS = {aten.sqrt, aten.linalg_vector_norm}
_POSITIVITY_PRESERVING = {
    *(aten.view, aten._unsafe_view, aten.unsqueeze, aten.expand, aten._to_copy),
    *(aten.add, aten.clamp, aten.clamp_min),
}


def run_activation(x: Tensor, steps: list[Call]) -> Tensor:
    """Run a hand-written activation: pointwise calls whose only varying input is `x`."""
    tensors = {steps[0].operands[0]: x}
    for step in steps:
        tensors[step.out] = step.run(*(tensors[operand] for operand in step.operands))
    return tensors[steps[-1].out]


def is_activation(call: Call) -> bool:
    """Return whether `call` is an elementwise function of one varying operand."""
    return len(call.operands) == 1 and (call.op is run_activation or is_pointwise(call.op))


def fuse_activations(graph: Graph, spared: Container[Operator]) -> Graph:
    """Fuse pointwise calls that branch from one value and rejoin, as in x·sigmoid(x).

    The fused call gets the Rescale rule, even if it contains comparisons or overflows. Operators
    in `spared` are not fused.
    """
    # For each value, its root and the steps that lead from the root to it.
    expressions: dict[Value, tuple[Value, list[Call]]] = {}
    calls = []
    for call in graph.calls:
        paths = [expressions.get(operand, (operand, [])) for operand in call.operands]
        root = paths[0][0]
        has_single_root = all(other is root for other, _ in paths) and root.shape == call.out.shape
        is_fusable = is_pointwise(call.op) and call.op_packet not in spared
        if has_single_root and is_fusable and root.dtype.is_floating_point:
            earlier = {step for _, steps in paths for step in steps}
            steps = [*sorted(earlier, key=lambda step: step.out.number), call]
            if call.out not in graph.sources and len(steps) < 64:  # keeps long chains linear-time
                expressions[call.out] = root, steps
            if len(paths) > 1 or not call.operands[0].dtype.is_floating_point:
                call = replace(
                    call, op=run_activation, args={"x": root, "steps": steps}, output_index=0
                )
        calls.append(call)
    return graph.with_calls(calls)


def divide_by_scale(x: Tensor, scale: Tensor) -> Tensor:
    """Run a hand-written norm: a division by a vector norm or a standard deviation."""
    return x / scale


def match_normalisations(graph: Graph) -> Graph:
    """Replace each division by a square root that many elements share with `divide_by_scale`.

    The product rule would also add up, but with huge cancelling values if either root is small.
    """
    producers = {call.out: call for call in graph.calls if call.out not in graph.sources}

    def find_producer(value: Value, skipped: Container[Operator]) -> Call | None:
        while (
            (call := producers.get(value)) and call.op_packet in skipped and len(call.operands) == 1
        ):
            if call.op_packet is aten.add and not _is_epsilon_addition(call):
                break
            value = call.operands[0]
        return call

    def match_normalisation(call: Call) -> Call:
        if call.op_packet is not aten.mul or len(call.operands) != 2:
            return call
        for x, factor in (call.operands, call.operands[::-1]):
            inverse = find_producer(factor, {aten._to_copy})
            if inverse and inverse.op_packet is aten.reciprocal and x.shape == call.out.shape:
                root = find_producer(inverse["self"], _POSITIVITY_PRESERVING)
                is_shared = root is not None and root.out.shape.numel() < x.shape.numel()
                if root and is_shared and root.op_packet in _SQUARE_ROOTS:
                    args = {"x": x, "scale": inverse["self"]}
                    return replace(call, op=divide_by_scale, args=args)
        return call

    return graph.with_calls(map(match_normalisation, graph.calls))


def _is_epsilon_addition(call: Call) -> bool:
    return isinstance(call["other"], float) and call["other"] * call["alpha"] >= 0


def is_reshape(call: Call) -> bool:
    """Return whether `call` keeps its operand's elements, in their order."""
    return call.op_packet in (aten.view, aten._unsafe_view, aten.clone) and "dtype" not in call.args


def count_readers(graph: Graph) -> Counter[Value]:
    """Count each value's uses as an operand, a source or the scores."""
    return Counter([graph.scores, *graph.sources, *(v for c in graph.calls for v in c.operands)])


def merge_pairs(graph: Graph, merge: Callable[[Call, Call], list[Call] | None]) -> Graph:
    """Replace a producer and its only reader by `merge(producer, reader)`, unless that is None."""
    readers = count_readers(graph)
    calls: dict[Value, Call] = {}
    for call in graph.calls:
        producer = calls.get(call.operands[0])
        merged = None
        if producer is not None and len(call.operands) == 1 and readers[producer.out] == 1:
            merged = merge(producer, call)
        if merged:
            del calls[call.operands[0]]
        calls.update({new_call.out: new_call for new_call in merged or [call]})
    return graph.with_calls(calls.values())


def match_dense_layers(graph: Graph) -> Graph:
    """Replace each product with a constant matrix on the right by a dense layer."""

    def match_dense_layer(call: Call) -> Call:
        if call.op is not aten.mm.default or call.varies("mat2"):
            return call
        args = {"input": call["self"], "weight": call["mat2"].T, "bias": None}
        return replace(call, op=aten.linear.default, args=args)

    return graph.with_calls(map(match_dense_layer, graph.calls))
