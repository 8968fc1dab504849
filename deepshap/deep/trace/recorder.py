"""Records every operator call that depends on the input, while the model runs as usual.

Intercepting operators rather than modules covers functional calls, reused layers, `no_grad`,
checkpointing, custom autograd functions and TorchScript. For

    y = x @ weight.T; y += 1; y.log_softmax(1)

it executes `weight.T` and stores the result as a constant, records `mm`, records `add_` as `add`,
and lets a rewrite express `log_softmax` as `logsumexp` and a difference.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor

from deepshap.deep.trace import private
from deepshap.deep.trace.aliases import AliasTracker, Content
from deepshap.deep.trace.graph import Call, Origin, Value, flatten_leaves, is_pointwise, map_leaves
from deepshap.deep.trace.layers import LayerTracker
from deepshap.deep.trace.private import Operator

aten = torch.ops.aten

# Functions that define an operator by simpler ones. Each takes the operator's arguments and
# returns its results (None for any it does not provide), or NotImplemented to leave it as it is.
Rewrites = Mapping[Operator, Callable[..., Any]]

_READ_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like, aten.randint_like, aten.new_empty_strided),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.is_same_size),
}
_SLICES = {aten.slice, aten.select, aten.alias, aten.detach}
_SIDE_EFFECT = -1  # as an `output_index`: like every result but the first, it has no rule


class Recorder(private.OperatorMode):
    """A dispatch mode that appends to `calls` every operator call with a varying argument."""

    def __init__(self, rewrites: Rewrites, layers: LayerTracker) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.data_dependent_ops: list[str] = []
        self.aliases = AliasTracker(self._emit_positional)
        self._rewrites, self._layers = rewrites, layers
        self._numbers = count()
        self._outermost: Operator = None  # the operator that the model itself called

    def add_input(self, tensor: Tensor) -> Value:
        """Mark `tensor` as varying, and return its `Value`."""
        value = self._create_value(tensor)
        self.aliases.bind_content(tensor, value)
        return value

    def record_data_dependence(self, action: str) -> None:
        """Record an `action` of the model that may give other samples a different graph."""
        self.data_dependent_ops.append(f"it {action} in {self._layers.get_current_layer()[0]}")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._outermost is not None:
            return self._dispatch_operator(op, args, kwargs or {})
        self._outermost = op
        try:
            return self._dispatch_operator(op, args, kwargs or {})
        finally:
            self._outermost = None

    def _dispatch_operator(self, op: Operator, args: Any, kwargs: Any) -> Any:
        op_packet, defaults = op.overloadpacket, private.get_parameters(op)
        arguments = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        if op_packet is aten.as_strided or _has_tag("inplace_view", op):
            return op(*args, **kwargs)  # the alias tracker resolves these views by address
        is_varying = any(map(self.aliases.is_varying, _find_tensors(arguments)))
        if op_packet in _READ_SHAPE_ONLY or not is_varying:
            if _has_tag("nondeterministic_seeded", op):
                self.record_data_dependence("draws random numbers")
            for target in _find_mutated_tensors(op, arguments):
                self.aliases.record_write(target, target)
            return op(*args, **kwargs)
        if decomposition := private.get_decomposition(op):
            with self:
                return decomposition(*args, **kwargs)
        if op_packet in _SLICES and not self.aliases.has_current_view(args[0]):
            return op(*args, **kwargs)  # avoids gathering a whole tensor to read a slice
        if private.get_mutated_parameters(op) and op_packet not in self._rewrites:
            self._record_write(op, arguments, args, kwargs)
            returned = op(*args, **kwargs)
            # An operator that updates its buffers, as a fake quantiser does, has other results too.
            targets = _find_mutated_tensors(op, arguments)
            for result in _find_tensors(returned):
                if not any(result is target for target in targets):
                    value = self._emit_call(op, result, arguments, _SIDE_EFFECT)
                    self.aliases.bind_content(result, value)
            return returned
        if op is aten.mm.default and self._outermost is aten.addmm.default:
            # The rewrite of a dense layer that has already run: its result is never read.
            a, b = args
            returned = torch.zeros(len(a), b.shape[1], dtype=a.dtype, device=a.device)
        else:  # the model gets the real operator's results, since it may rely on their strides
            returned = op(*args, **kwargs)
        with self:
            rewritten = self._rewrites.get(op_packet, _skip_rewrite)(*args, **kwargs)
        self._record_results(op, arguments, flatten_leaves(returned), rewritten)
        return returned

    def _record_results(
        self, op: Operator, arguments: Any, results: list[Any], rewritten: Any
    ) -> None:
        if not _find_tensors(results):
            self.record_data_dependence("reads a tensor's value into Python")
        if _has_tag("dynamic_output_shape", op) and op.overloadpacket is not aten.index:
            self.record_data_dependence("makes a tensor whose size depends on the input")
        if _has_tag("nondeterministic_seeded", op) and rewritten is NotImplemented:
            self.record_data_dependence("draws random numbers")
        provided = dict(enumerate([] if rewritten is NotImplemented else flatten_leaves(rewritten)))
        for output_index, result in enumerate(results):
            if isinstance(result, Tensor) and not self.aliases.has_current_view(result):
                replacement = provided.get(output_index)
                content = (
                    self._emit_call(op, result, arguments, output_index)
                    if replacement is None
                    else self._read_leaf(replacement)
                )
                self.aliases.bind_content(result, content)

    def _record_write(
        self, op: Operator, arguments: dict[str, Any], args: Any, kwargs: Any
    ) -> None:
        """Record `x.add_(y)` and `add(x, y, out=z)` as the functional call `add(x, y)`."""
        mutated, targets = private.get_mutated_parameters(op), _find_mutated_tensors(op, arguments)
        name, functional_op = op.overloadpacket.__name__, None
        if name.endswith("_") or all(parameter in kwargs for parameter in mutated):
            functional_op = getattr(getattr(torch.ops, op.namespace), name.removesuffix("_"), None)
        if functional_op is aten.copy:  # which would copy all of the storage around its target
            functional_op = self._rewrites.get(functional_op, functional_op)
        if functional_op is None:
            contents = [self._emit_call(op, target, arguments, _SIDE_EFFECT) for target in targets]
        else:
            with self:
                results = flatten_leaves(
                    functional_op(*args, **{k: kwargs[k] for k in kwargs if k not in mutated})
                )
                results = [new.to(old.dtype) for new, old in zip(results, targets, strict=True)]
            contents = [self._read_leaf(result) for result in results]
            for target, result in zip(targets, results, strict=True):
                if target.shape != result.shape:
                    target.resize_(result.shape)  # as the operator is about to do to its out=
        for target, content in zip(targets, contents, strict=True):
            self.aliases.record_write(target, content)

    def _read_leaf(self, leaf: Any) -> Any:
        return self.aliases.read_content(leaf) if isinstance(leaf, Tensor) else leaf

    def _emit_call(
        self, op: Operator, result: Tensor, arguments: dict[str, Any], output_index: int = 0
    ) -> Value:
        args = map_leaves(self._read_leaf, arguments)
        if is_pointwise(op):  # equal ranks let operands broadcast behind the engine's own axes
            args = map_leaves(lambda leaf: self._prepend_axes(leaf, result.ndim), args)
        return self._append_call(op, args, self._create_value(result), output_index)

    def _emit_positional(self, op: Operator, shape: Sequence[int], *args: Any) -> Value:
        arguments = dict(zip(private.get_parameters(op), args, strict=True))
        like = next(leaf for leaf in flatten_leaves(args) if isinstance(leaf, Value))
        return self._append_call(op, arguments, self._create_value(like, shape))

    def _prepend_axes(self, leaf: Any, rank: int) -> Any:
        if not isinstance(leaf, Value) or len(leaf.shape) == rank:
            return leaf
        shape = torch.Size([1] * (rank - len(leaf.shape))) + leaf.shape
        return self._emit_positional(aten.view.default, shape, leaf, shape)

    def _append_call(
        self, op: Operator, args: dict[str, Any], out: Value, output_index: int = 0
    ) -> Value:
        operator = str((self._outermost or op).overloadpacket).removesuffix("_")
        self.calls.append(
            Call(op, args, out, Origin(operator, *self._layers.get_current_layer()), output_index)
        )
        return out

    def _create_value(self, like: Content, shape: Sequence[int] | None = None) -> Value:
        size = like.shape if shape is None else torch.Size(shape)
        return Value(next(self._numbers), size, like.dtype, like.device)


@cache
def _has_tag(tag: str, op: Operator) -> bool:
    return getattr(torch.Tag, tag) in op.tags


def _find_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in flatten_leaves(tree) if isinstance(leaf, Tensor)]


def _find_mutated_tensors(op: Operator, arguments: dict[str, Any]) -> list[Tensor]:
    return _find_tensors([arguments[name] for name in private.get_mutated_parameters(op)])


def _skip_rewrite(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented
