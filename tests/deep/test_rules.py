"""Every rule's multipliers add up, and become the gradient in the limit."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepshap.deep.optimise.fusion import FusedFormula
from deepshap.deep.optimise.symbols import trace_formula
from deepshap.deep.prepare import prepare_program
from deepshap.deep.rules import build_deep_shap_table
from deepshap.deep.trace.capture import capture_graph
from deepshap.runtime.runner import ModelRunner
from tests.deep.operators import KINKED, LINEAR, MAXIMA, SMOOTH

SHAPE = (1, 4, 4, 4)
FUNCTIONS = LINEAR | SMOOTH | KINKED | MAXIMA
CASES = [(name, "cross") for name in FUNCTIONS] + [(name, "shapley") for name in MAXIMA]
SPACINGS = {  # how an input and its reference are made of two normal draws
    "apart": lambda a, b: (a, b),
    "equal": lambda a, b: (a, a),
    "partly equal": lambda a, b: (a, a.where(b > 0, b)),
    "close": lambda a, b: (a, a + 1e-6 * b),
    "tiny": lambda a, b: (a * 1e-12, b * 1e-12),
    "zero": lambda a, b: (a * 0, b.relu()),
    "tied": lambda a, b: (a.round(), b.round()),
    "saturated": lambda a, b: (a * 30, b * 30),
}


def get_flat_function(name):
    return lambda x: FUNCTIONS[name](x).reshape(1, -1)


@cache
def build_program(name, max_rule, dtype):
    table, runner = build_deep_shap_table(max_rule, {}), ModelRunner(get_flat_function(name))
    with runner.preserve_state():
        graph = capture_graph(runner, (torch.randn(SHAPE, dtype=dtype),), [True], table.rewrites)
        return prepare_program(graph, table, dtype)


@torch.no_grad()
def compute_multipliers(name, max_rule, grad, x, ref):
    prepared = build_program(name, max_rule, x.dtype)
    sides = prepared.record_batch([x]), prepared.record_batch([ref])
    return next(prepared.backward(grad[None, None, None], *sides)).per_source[0].reshape(SHAPE)


def draw_case(name, seed, dtype):
    generator = torch.Generator().manual_seed(seed)
    a, b = (torch.randn(SHAPE, generator=generator, dtype=dtype) for _ in range(2))
    return a, b, torch.randn(get_flat_function(name)(a).shape, generator=generator, dtype=dtype)


@pytest.mark.parametrize(("name", "max_rule"), CASES)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32))
def test_multipliers_add_up(name, max_rule, seed):
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 1e-4)):
        a, b, grad = draw_case(name, seed, dtype)
        for spacing, create_pair in SPACINGS.items():
            x, ref = create_pair(a, b)
            above = grad * get_flat_function(name)(x), grad * get_flat_function(name)(ref)
            below = compute_multipliers(name, max_rule, grad, x, ref) * (x - ref)
            size = sum(float(terms.abs().sum()) for terms in (*above, below)) + x.abs().max()
            error = (below.sum() - (above[0] - above[1]).sum()).abs()
            assert error <= tolerance * size / 10, (spacing, dtype)


@pytest.mark.parametrize(("name", "max_rule"), CASES)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32))
def test_multipliers_become_the_gradient(name, max_rule, seed):
    a, b, grad = draw_case(name, seed, torch.float64)
    for x in (a, a * 8):
        slope = (
            grad * (get_flat_function(name)(x + 1e-6 * b) - get_flat_function(name)(x - 1e-6 * b))
        ).sum() / 2e-6
        for ref in (x, x + 1e-13 * b, x + 1e-9 * b):
            actual = compute_multipliers(name, max_rule, grad, x, ref)
            torch.testing.assert_close((actual * b).sum(), slope, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["layer norm", "attention", "overlapping pooling", "elu", "sort"])
def test_matched_rows_get_the_multipliers_of_single_pairs(name):
    prepared, rows = build_program(name, "cross", torch.float32), torch.randn(4, *SHAPE[1:])
    grads, chain = (
        torch.randn(3, *get_flat_function(name)(rows[:1]).shape),
        prepared.record_batch([rows]),
    )
    actual = next(prepared.backward(grads[None, :, None], chain[1:], chain[:-1])).per_source[0]
    for index, grad in enumerate(grads):
        alone = compute_multipliers(name, "cross", grad, rows[index + 1][None], rows[index][None])
        torch.testing.assert_close(actual[0, index, 0], alone)


def test_every_formula_can_be_compiled():
    """Compiling starts only after much work, so an unknown function would show late."""
    for name in FUNCTIONS:
        prepared, x = build_program(name, "cross", torch.float32), torch.randn(SHAPE)
        recording = prepared.record_batch([x])
        for index, hook in enumerate(prepared.hooks):
            if isinstance(hook, FusedFormula):
                assert trace_formula(
                    hook.eager.formula, [x, *[recording.get_record(index)] * 2]
                ).results


def test_the_cases_reach_every_rule():
    reached = {
        call.op_packet
        for name in FUNCTIONS
        for call in build_program(name, "cross", torch.float32).graph.calls
    }
    aten = torch.ops.aten
    only_from_compilers = {aten._reshape_alias, aten._unsafe_index}
    assert set(build_deep_shap_table("cross", {}).rules) - reached == only_from_compilers
