"""What a rule is: a forward hook that records, and a backward hook that passes multipliers down.

Every tensor has three leading axes (targets, inputs, references) before the shape that the model
saw. Inputs are recorded as (1, n, 1, ...) and references as (1, 1, k, ...), or as (1, n, 1, ...) to
match them row by row. A formula written for one pair broadcasts over all of them, and over the
targets too. Rules count axes from the end.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepshap.core.errors import UnsupportedModelError, format_exception
from deepshap.deep.trace.graph import Call, is_pointwise, map_leaves
from deepshap.deep.trace.private import Operator
from deepshap.deep.trace.recorder import Rewrites

LEADING_AXIS_COUNT = 3  # the number of leading axes


class SliceGrad(NamedTuple):
    """Multipliers for a slice of an operand, which avoids a tensor of zeros per slice."""

    operand_index: tuple[Any, ...]
    grad: Tensor

    def allocate_operand(self, shape: Sequence[int]) -> Tensor:
        """Return zeros of the operand's `shape`, with the memory layout of the slice."""
        if len(shape) != self.grad.ndim:
            return self.grad.new_zeros(shape)
        inner = sorted(
            range(LEADING_AXIS_COUNT, len(shape)), key=lambda axis: -self.grad.stride()[axis]
        )
        order, dtype, device = (
            [*range(LEADING_AXIS_COUNT), *inner],
            self.grad.dtype,
            self.grad.device,
        )
        return torch.empty_permuted(shape, order, dtype=dtype, device=device).zero_()


class Hook:
    """The forward and backward hook of one operator call. This base class has no rule."""

    name: str | None = None  # the rule that `inspect` lists; None if there is no rule
    copies = 0  # a record's size, as a multiple of the operands' size
    supports_mixed_precision = False  # `backward` takes a `grad` of lower precision than records
    parts: Sequence["Hook"] = ()  # the hooks that this one delegates to

    def __init__(self, call: Call) -> None:
        self.call = call

    def forward(self, *operands: Tensor) -> Tensor:
        """Return the call's result for its varying `operands`."""
        if is_pointwise(self.call.op):
            return self.call.run(*operands)
        return vmap_pairs(self.call.run, *operands)

    def run_and_record(self, operands: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """Run the forward hook, and return the call's result and its record."""
        out = self.forward(*operands)
        return out, self.record(out, *operands)

    def record(self, out: Tensor, /, *operands: Tensor) -> Any:
        """Return the activations that `backward` needs, for inputs and references alike."""

    def count_record_elements(self) -> int:
        """Return the approximate number of elements in the record of one row."""
        return self.copies * sum(operand.shape.numel() for operand in self.call.operands)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor | SliceGrad | list[Tensor]:
        """Return the operands' multipliers m, for which ⟨m, Δoperands⟩ = ⟨grad, Δout⟩.

        Args:
            grad: The result's multipliers. Other calls may share it, so it must not be overwritten.
            x: The record of the inputs.
            ref: The record of the references.
        """
        raise NotImplementedError

    def get_negative_axis(self, dim: int) -> int:
        """Return axis `dim` of the first operand, counted from the end."""
        rank = len(self.call.operands[0].shape)
        return dim % rank - rank

    @contextmanager
    def wrap_replay_errors(self) -> Iterator[None]:
        """Raise an `UnsupportedModelError` that names the call if torch cannot vectorise it."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            operator, layer, _ = self.call.origin
            raise UnsupportedModelError(
                f"{operator}, called in {layer}, could not be replayed ({format_exception(error)})"
            ) from error


Rule = Callable[[Call], Hook]  # a Hook class, or a function that selects one


class Formula(Hook):
    """A rule of elementwise steps and sums over the last axis, which can be fused into one loop."""

    def __init__(
        self, name: str, formula: Callable, record: Callable, copies: int, call: Call
    ) -> None:
        super().__init__(call)
        self.name, self.copies = name, copies
        self.formula, self._record = _bind_keywords(formula, call), _bind_keywords(record, call)

    def forward(self, *operands: Tensor) -> Tensor:
        return self.call.run(*operands)

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        return self._record(out, *operands)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Any:
        compute_dtype = torch.promote_types(grad.dtype, torch.float32)
        multipliers = self.formula(*map_leaves(lambda t: t.to(compute_dtype), [grad, x, ref]))
        return map_leaves(lambda t: t.to(grad.dtype), multipliers)


def _bind_keywords(function: Callable, call: Call) -> Callable:
    """Bind the keyword-only parameters to the call's arguments of those names, or `operator`."""
    code, available = function.__code__, {**call.args, "operator": call.run}
    names = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    return partial(function, **{name: available[name] for name in names})


def _record_operands(out: Tensor, *operands: Tensor) -> Any:
    return operands if len(operands) > 1 else operands[0]


def rule(
    name: str, record: Callable = _record_operands, copies: int = 1
) -> Callable[[Callable], Rule]:
    """Return a decorator that makes a rule of a formula in (grad, x, ref).

    Args:
        name: The name that `inspect` lists.
        record: A function of (out, *operands), whose results the formula gets as `x` and `ref`.
        copies: The size of that record, as a multiple of the operands' size.
    """
    return lambda formula: partial(Formula, name, formula, record, copies)


@dataclass(frozen=True)
class RuleTable:
    """A method's rules, and the rewrites that express other operators in those that have one."""

    rules: Mapping[Operator, Rule]
    pointwise: Rule  # for pointwise operators that `rules` does not name
    rewrites: Rewrites
    custom: frozenset[Operator] = frozenset()  # have a user's rule, so passes must not merge them
    kernels: Callable[[Hook], Hook] = lambda hook: hook  # returns a faster, equivalent hook

    def create_hook(self, call: Call) -> Hook:
        """Return the hook for `call`. Its `name` is None if the table has no rule."""
        if call.output_index:  # indices and saved statistics carry no multipliers
            return Hook(call)
        fallback = self.pointwise if is_pointwise(call.op) else Hook
        return self.kernels(self.rules.get(call.op_packet, fallback)(call))


def vmap_pairs(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Vectorise a `function` of single rows over the broadcast leading axes of `tensors`."""
    lead = torch.broadcast_shapes(*(tensor.shape[:LEADING_AXIS_COUNT] for tensor in tensors))
    rows = [
        t.expand(*lead, *t.shape[LEADING_AXIS_COUNT:]).flatten(0, LEADING_AXIS_COUNT - 1)
        for t in tensors
    ]
    result = torch.vmap(function)(*rows)
    if isinstance(result, Tensor):
        return result.unflatten(0, lead)
    return [part.unflatten(0, lead) for part in result]


def apply_to_samples(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Call `function` with the leading axes merged into the model's own batch axis."""
    return function(x.flatten(0, LEADING_AXIS_COUNT)).unflatten(
        0, x.shape[: LEADING_AXIS_COUNT + 1]
    )


def midpoint(x: Tensor, ref: Tensor) -> Tensor:
    """Return the mean of `x` and `ref`, which the formulas write with a bar."""
    return torch.lerp(x, ref, 0.5)


def get_epsilon(like: Tensor) -> float:
    """Return the machine epsilon of the dtype of `like`."""
    return torch.finfo(like.dtype).eps


def get_tiny(like: Tensor) -> float:
    """Return a number that prevents division by zero, and is too small to change any other."""
    return torch.finfo(like.dtype).tiny / get_epsilon(like)


def apply_along_last_axis(function: Callable[[Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """Apply along axis `dim` a `function` that acts on the last axis. For rewrites."""
    if dim % x.ndim == x.ndim - 1:
        return function(x)
    return function(x.transpose(dim, -1)).transpose(dim, -1)


def reduce_over_axes(
    reduce: Callable[[Tensor], Tensor], x: Tensor, dims: Sequence[int] | None, keepdim: bool
) -> Tensor:
    """Apply over the axes `dims` a function that reduces each row of a matrix. For rewrites."""
    axes = sorted(dim % x.ndim for dim in dims) if dims else list(range(x.ndim))
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [x.shape[axis] for axis in others]
    reduced = reduce(x.permute(others + axes).reshape(prod(shape), -1))
    if keepdim:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return reduced.reshape(shape)
