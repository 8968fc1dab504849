"""A model as a linear sequence of operator calls on one sample."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepshap.deep.trace.private import Operator

aten = torch.ops.aten

_CONTAINERS = list, tuple, dict
_CPU = torch.device("cpu")
_UNTAGGED_POINTWISE = {aten.hardswish, aten.leaky_relu, aten.log_sigmoid_forward, aten._to_copy}


@cache
def is_pointwise(op: Operator) -> bool:
    """Return whether `op` is an elementwise function."""
    is_tagged = torch.Tag.pointwise in getattr(op, "tags", ())
    return is_tagged or getattr(op, "overloadpacket", None) in _UNTAGGED_POINTWISE


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that varies with the input. Constants are stored in the graph as plain tensors."""

    number: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Origin(NamedTuple):
    """The operator that the user's model called, and the layer that called it."""

    operator: str
    layer: str
    layer_type: str


@dataclass(frozen=True, eq=False)
class Call:
    """One call of `op`, whose arguments are `Value`s and constants."""

    op: Operator
    args: dict[str, Any]  # by the names in the operator's schema
    out: Value
    origin: Origin
    output_index: int = 0  # which of the operator's results `out` is

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def op_packet(self) -> Operator:
        """The key into the rule table: aten.add for aten.add.Tensor."""
        return getattr(self.op, "overloadpacket", self.op)

    @cached_property
    def operands(self) -> list[Value]:
        """The varying arguments, in order."""
        return [leaf for leaf in flatten_leaves(self.args) if isinstance(leaf, Value)]

    def varies(self, name: str) -> bool:
        """Return whether the argument `name` contains a `Value`."""
        return any(isinstance(leaf, Value) for leaf in flatten_leaves(self.args.get(name)))

    def bind_operands(self, operands: Iterable[Any]) -> dict[str, Any]:
        """Return the arguments, with the varying ones replaced by `operands`."""
        remaining = iter(operands)
        return map_leaves(
            lambda leaf: next(remaining) if isinstance(leaf, Value) else leaf, self.args
        )

    def run(self, *operands: Tensor) -> Tensor:
        """Return the call's result for `operands`."""
        result = self.op(**self.bind_operands(operands))
        return result if isinstance(result, Tensor) else result[self.output_index]

    def cast_floats(self, dtype: torch.dtype) -> "Call":
        """Return the same call with all floating-point constants and dtype arguments in `dtype`."""

        def convert_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Call):
                return leaf.cast_floats(dtype)
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                return leaf.to(dtype)
            return dtype if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf

        return replace(self, args=map_leaves(convert_leaf, self.args))


@dataclass(frozen=True, eq=False)
class Graph:
    """The calls that lead from the model's inputs to its scores, in execution order."""

    inputs: tuple[Value, ...]
    sources: tuple[Value, ...]  # what the scores are attributed to: inputs, or layers' outputs
    calls: tuple[Call, ...]
    scores: Value
    data_dependent_ops: tuple[str, ...]  # reasons why another sample may give another graph

    def with_calls(self, calls: Iterable[Call]) -> "Graph":
        """Return the graph with `calls`, less those that reach neither a source nor the scores."""
        live_values, live_calls = {self.scores, *self.sources}, []
        for call in reversed(list(calls)):
            if call.out in live_values:
                live_values.update(call.operands)
                live_calls.append(call)
        return replace(self, calls=tuple(reversed(live_calls)))

    @cached_property
    def path_values(self) -> set[Value]:
        """The values that lie between a source and the scores, where multipliers flow."""
        reached = set(self.sources)
        for call in self.calls:
            if reached.intersection(call.operands):
                reached.add(call.out)
        path = reached & {self.scores}
        for call in reversed(self.calls):
            if call.out in path and call.out not in self.sources:
                path.update(reached.intersection(call.operands))
        return path

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The floating-point types that the model computes in."""
        values = (self.scores, *(call.out for call in self.calls))
        return {value.dtype for value in values if value.dtype.is_floating_point}

    def carries_multipliers(self, call: Call) -> bool:
        """Return whether multipliers propagate through `call`."""
        return call.out in self.path_values and call.out not in self.sources

    def move_to_cpu(self) -> "Graph":
        """Return a copy with all values and constants on the CPU."""
        move_value = cache(lambda value: replace(value, device=_CPU))

        def move_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Value | Tensor):
                return move_value(leaf) if isinstance(leaf, Value) else leaf.cpu()
            return _CPU if isinstance(leaf, torch.device) else leaf

        calls = (
            replace(c, args=map_leaves(move_leaf, c.args), out=move_leaf(c.out)) for c in self.calls
        )
        inputs, sources = (tuple(map(move_leaf, values)) for values in (self.inputs, self.sources))
        return Graph(inputs, sources, tuple(calls), move_leaf(self.scores), self.data_dependent_ops)

    def is_same_as(self, other: "Graph") -> bool:
        """Return whether `other` makes the same calls with the same constants."""

        def flatten_graph(graph: Graph) -> list[Any]:
            calls = [(call.op, call.args, call.out, call.output_index) for call in graph.calls]
            return flatten_leaves([graph.inputs, graph.sources, graph.scores, calls])

        leaves, other_leaves = flatten_graph(self), flatten_graph(other)
        return len(leaves) == len(other_leaves) and all(map(_is_same_leaf, leaves, other_leaves))


def _is_same_leaf(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        has_same_type = (a.dtype, a.device) == (b.dtype, b.device)
        return has_same_type and torch.equal(a.to_dense(), b.to_dense())
    return vars(a) == vars(b) if isinstance(a, Value) else a == b


def flatten_leaves(tree: Any) -> list[Any]:
    """Return the leaves of nested dicts, lists and tuples, in order."""
    if not isinstance(tree, _CONTAINERS):
        return [tree]
    leaves = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        leaves += flatten_leaves(item) if isinstance(item, _CONTAINERS) else [item]
    return leaves


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Map `function` over nested dicts, lists and tuples. It is faster than torch's pytrees."""
    if isinstance(tree, dict):
        return {name: map_leaves(function, item) for name, item in tree.items()}
    if isinstance(tree, _CONTAINERS):
        return [map_leaves(function, item) for item in tree]
    return function(tree)
