"""Large inputs stay within the memory that is available, or are refused with the figure."""

import re
import subprocess
import sys
import weakref

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from deepshap import DeepExplainer, DeepShapError, UnsupportedModelError
from deepshap.deep import sweep
from deepshap.deep.program import Program
from deepshap.deep.rules import build_deep_shap_table
from deepshap.deep.trace import fingerprint
from deepshap.deep.trace.capture import capture_graph
from deepshap.runtime.runner import ModelRunner
from tests.deep.traits import create_case, create_convolution, create_head


def create_deep_case():
    layers = [layer for _ in range(12) for layer in (create_convolution(4), nn.ReLU())]
    return create_case(
        nn.Sequential(create_convolution(), nn.MaxPool2d(3, 1, 1), *layers, create_head())
    )


def capture_model(model, x):
    runner = ModelRunner(model)
    with runner.preserve_state():
        return capture_graph(runner, (x,), [True], build_deep_shap_table("cross", {}).rewrites)


@pytest.mark.parametrize("available_bytes", [20_000, 50_000, 100_000, 300_000])
def test_less_memory_changes_no_value(available_bytes, monkeypatch):
    """The records of one pair take about 30 kB, so the first two of these recompute them."""
    model, inputs, references = create_deep_case()
    explainer = DeepExplainer(model, references)
    expected = explainer(inputs, top_k=2).values
    monkeypatch.setattr(sweep, "get_available_memory", lambda _: available_bytes)
    torch.testing.assert_close(explainer(inputs, top_k=2).values, expected, atol=1e-4, rtol=1e-3)


def test_what_cannot_fit_is_refused_before_any_reference_runs(monkeypatch):
    (model, inputs, references), rows = create_deep_case(), []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    monkeypatch.setattr(sweep, "get_available_memory", lambda _: 1000)
    with pytest.raises(DeepShapError, match=r"needs at least \d.* of memory") as caught:
        DeepExplainer(model, references)(inputs[:1])
    assert set(rows) == {1} and not isinstance(caught.value, UnsupportedModelError)


def test_a_layer_too_wide_for_memory_is_never_run(monkeypatch):
    monkeypatch.setattr(fingerprint, "_MIN_CHECKED_ELEMENTS", 10)
    x = torch.ones(1, 1, 8, 8)
    explainer = DeepExplainer(nn.Upsample(scale_factor=2**17), x)
    with pytest.raises(DeepShapError, match=r"needs at least 17,592\.2 GB"):
        explainer(x)


def test_running_out_of_memory_shrinks_the_tile(monkeypatch):
    model, inputs, references = create_deep_case()
    expected, backward = DeepExplainer(model, references)(inputs).values, Program.backward

    def fail_on_many_pairs(program, grad, *recordings):
        if grad.shape[:3].numel() > 2:
            raise torch.OutOfMemoryError
        return backward(program, grad, *recordings)

    monkeypatch.setattr(Program, "backward", fail_on_many_pairs)
    actual = DeepExplainer(model, references)(inputs).values
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_capture_keeps_no_activation_alive():
    storages, alive = [], []

    def model(x):
        for _ in range(5):
            x = x.tanh()
            storages.append(weakref.ref(x.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        return x

    assert len(capture_model(model, torch.ones(1, 3)).calls) == 5 and alive == [1]


def write_step_by_step(x):
    states = x.new_zeros(x.shape)
    for step in range(x.shape[1]):
        states[:, step] = (x[:, step] + states[:, step - 1]).tanh()
    return states.mean(1)


def test_writing_step_by_step_costs_in_proportion_to_the_steps():
    def count_elements(steps):
        calls = capture_model(write_step_by_step, torch.randn(1, steps, 3)).calls
        return sum(call.out.shape.numel() for call in calls)

    assert count_elements(80) < 4.2 * count_elements(20)


SLICES = st.tuples(st.integers(0, 5), st.integers(1, 3), st.integers(1, 2))


@given(st.lists(st.tuples(SLICES, SLICES, st.booleans()), max_size=6), st.booleans())
def test_any_writes_into_one_tensor_give_the_linear_maps_values(writes, from_zeros):
    def model(x):
        y = x.new_zeros(x.shape) if from_zeros else x * 2
        y[:, 0] = x[:, 1]
        for (to, count, step), (start, *_), constant in writes:
            source = 3 * y[:, start : start + count] + x[:, start : start + count]
            y[:, to::step][:, :count] = 1 if constant else source
        return y + y[:, 2:3]

    x, reference = torch.randn(2, 1, 12)
    actual = DeepExplainer(model, reference)(x, targets="all").values
    slopes = torch.autograd.functional.jacobian(model, x)[0, :, 0]
    torch.testing.assert_close(actual[0], slopes * (x - reference), atol=1e-4, rtol=1e-4)


UNDER_A_CAP = """
import resource, psutil, torch, deepshap
layers = [m for _ in range(12) for m in (torch.nn.Conv2d(8, 8, 1), torch.nn.ReLU())]
model = torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
def explain(size):
    x, reference = torch.randn(2, 1, 8, size, size)
    return deepshap.DeepExplainer(model, reference)(x)
explain(8)
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 800_000_000,) * 2)
print(float(explain(1030).residual))  # a pair's records alone take 0.81 GB
try:
    explain(1900)
except deepshap.DeepShapError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces the limit")
def test_under_a_real_cap():
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    residual, refusal = run.stdout.splitlines()
    assert abs(float(residual)) < 1e-5 and re.search(r"needs at least [\d.]+ GB", refusal)
