"""Tracing a rule's formula with symbols in place of tensors, to get scalar expressions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from deepshap.deep.trace.graph import flatten_leaves, map_leaves


class Step(NamedTuple):
    """Step n defines the variable vn. The first steps read the inputs in0, in1 and so on."""

    expression: str
    stage: int = 0  # the number of passes along the last axis that must precede it
    is_sum: bool = False  # of the expression, over the last axis


class Script(NamedTuple):
    """A formula as steps, from which a Numba loop is generated."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]  # step indices

    @property
    def has_sums(self) -> bool:
        return any(step.is_sum for step in self.steps)


class Symbol:
    """A placeholder for a float32 tensor, which records the torch functions applied to it."""

    dtype = torch.float32

    def __init__(self, steps: dict[Step, int], step: Step) -> None:
        self.steps, self.stage, self.index = steps, step.stage, steps.setdefault(step, len(steps))

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        return partial(_FUNCTIONS[name], self)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> "Symbol":
        return _FUNCTIONS[function.__name__](*args, **(kwargs or {}))


def _define_operation(template: str) -> Callable[..., Any]:
    def add_step(*args: Any) -> Symbol:
        symbols = [arg for arg in args if isinstance(arg, Symbol)]
        names = (f"v{a.index}" if isinstance(a, Symbol) else f"float32({a})" for a in args)
        step = Step(template.format(*names), max(symbol.stage for symbol in symbols))
        return Symbol(symbols[0].steps, step)

    return add_step


_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "and": "&"}
for _name, _sign in (_OPERATORS | {"lt": "<", "gt": ">", "eq": "=="}).items():
    setattr(Symbol, f"__{_name}__", _define_operation(f"{{0}} {_sign} {{1}}"))
    setattr(Symbol, f"__r{_name}__", _define_operation(f"{{1}} {_sign} {{0}}"))
Symbol.__neg__ = _define_operation("-{}")  # type: ignore[operator]


def _trace_sum(x: Symbol, axis: int, keepdim: bool) -> Symbol:
    assert axis == -1 and keepdim
    return Symbol(x.steps, Step(f"v{x.index}", x.stage + 1, is_sum=True))


def _trace_gelu(x: Any, approximate: str) -> Any:
    if approximate == "tanh":
        return x * (x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)).sigmoid()
    # The normal distribution's tail, to 7.5e-8: Abramowitz and Stegun, 26.2.17.
    t, tail = 1 / (1 + x.abs() * 0.2316419), 0.0
    for term in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
        tail = (tail + term / math.sqrt(2 * math.pi)) * t
    return x.relu() - x.abs() * tail * (x * x * -0.5).exp()


_divide_by_length = _define_operation("{} / float32(length)")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": _define_operation("abs({})"),
    "to": lambda x, dtype: _define_operation("float32({})")(x),
    "exp": _define_operation("exp({})"),
    "where": _define_operation("{1} if {0} else {2}"),
    "clamp_min": _define_operation("max({}, {})"),
    "clamp_max": _define_operation("min({}, {})"),
    "clamp": lambda x, low, high: x.clamp_min(low).clamp_max(high),
    "relu": lambda x: x.clamp_min(0),
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "sum": _trace_sum,
    "mean": lambda x, axis, keepdim: _divide_by_length(x.sum(axis, keepdim)),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "silu": lambda x, inplace: x / (1 + (-x).exp()),
    "gelu": _trace_gelu,
}


def trace_formula(formula: Callable[..., Any], arguments: list[Any]) -> Script:
    """Return the script of `formula`, called with a symbol for each leaf of `arguments`."""
    steps: dict[Step, int] = {}
    results = formula(*map_leaves(lambda _: Symbol(steps, Step(f"in{len(steps)}")), arguments))
    return Script(tuple(steps), tuple(result.index for result in flatten_leaves(results)))
