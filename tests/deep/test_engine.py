"""References as data, matched rows, and what the engine keeps between calls."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from deepshap import DeepExplainer
from deepshap.core.outputs import OutputSpec
from deepshap.core.references import References
from deepshap.core.targets import resolve_targets
from deepshap.deep import engine as engine_module
from deepshap.deep import tiling
from deepshap.deep.engine import Engine
from deepshap.deep.rules import build_deep_shap_table
from deepshap.runtime.runner import ModelRunner
from tests.deep.traits import CASES, Net


class EngineDriver:
    """The engine, as an explainer drives it."""

    def __init__(self, model, batch_size=None):
        self.runner = ModelRunner(model, batch_size=batch_size)
        self.engine = Engine(self.runner, build_deep_shap_table("cross", {}))

    def __call__(self, x, shared=None, per_input=None):
        references = References(
            *(None if part is None else (part,) for part in (shared, per_input))
        )
        with self.runner.preserve_state():
            scores = self.engine.compute_scores((x,))
            (values,), base = self.engine.compute_deep_shap(
                (x,), scores, references, target_all_classes(scores)
            )
        return values, base


def target_all_classes(scores):
    return resolve_targets(scores, "all", 1, None, "logit", OutputSpec("logits"))


@settings(max_examples=min(10, settings().max_examples))
@given(
    name=st.sampled_from(["squeeze_excite", "maxpool_overlapping", "transformer_encoder"]),
    counts=st.tuples(st.integers(1, 3), st.integers(0, 3), st.integers(1, 3)),
    batch_size=st.sampled_from([None, 1, 2, 5]),
    resident_bytes=st.sampled_from([1, tiling.RESIDENT_BYTES]),
)
def test_per_input_references_give_what_each_input_gets_alone(
    name, counts, batch_size, resident_bytes
):
    (model, inputs, references), (n, k, per_input_count) = CASES[name](), counts
    per_input = torch.randn(n, per_input_count, *inputs.shape[1:])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "RESIDENT_BYTES", resident_bytes)
        patch.setattr(tiling, "MAX_RESIDENT_BYTES", resident_bytes)
        values, base = EngineDriver(model, batch_size)(
            inputs[:n], references[:k] if k else None, per_input
        )
    for index in range(n):
        alone = DeepExplainer(model, torch.cat([references[:k], per_input[index]]))
        expected = alone(inputs[index : index + 1], targets="all")
        torch.testing.assert_close(values[index], expected.values[0], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(base[index], expected.base_values[0])


def test_neighbours_in_one_recording_are_matched_rows():
    model, _, chain = CASES["inplace_residual_block"]()
    explain = EngineDriver(model)
    with explain.runner.preserve_state():
        spec = target_all_classes(explain.engine.compute_scores((chain[:1],)))
        program = explain.engine.get_program((chain[:1],), (chain[1:],))
        states = program.record_batch((chain,))
        (steps,) = program.attribute_pairs(spec, states[1:], states[:-1])
    expected, _ = explain(chain[1:], per_input=chain[:-1, None])
    torch.testing.assert_close(steps[:, :, 0].cpu(), expected)


def test_a_warm_call_on_one_input_runs_the_model_once(monkeypatch):
    model, inputs, references = CASES["transformer_encoder"]()
    explain, rows = EngineDriver(model), []
    explain(inputs[:1], references)
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    monkeypatch.delattr(engine_module, "capture_graph")
    explain(inputs[1:2], references.clone())
    assert rows == [1]


SETTINGS = {"slope": 0.1}


def forward(m, x):
    first, second = m.first(x), m.second(x)
    return F.leaky_relu(first if m.straight else second, SETTINGS["slope"]) * m.scale + m.offset


CHANGES = {
    "a write through .data": lambda m, _: m.first.weight.data[1, 1].mul_(1 + 2e-7),
    "a write through NumPy": lambda m, _: m.first.weight.detach().numpy().__imul__(2),
    "swapped rows": lambda m, _: m.first.weight.data.copy_(m.first.weight.flip(0)),
    "a plain tensor attribute": lambda m, _: m.scale.neg_(),
    "a plain number": lambda m, _: setattr(m, "offset", 1e-6),
    "a global": lambda _, patch: patch.setitem(SETTINGS, "slope", 0.2),
    "a patched function": lambda _, patch: patch.setattr(F, "leaky_relu", F.elu),
    "other wiring of the same calls": lambda m, _: setattr(m, "straight", False),
    "a hook": lambda m, _: m.first.register_forward_hook(lambda *args: args[2].clamp(min=-1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_the_inputs_scores_hide_is_noticed(name, monkeypatch):
    """At zero, both layers return their bias of one, whatever their weights and the slope."""
    parts = {"first": nn.Linear(2, 2), "second": nn.Linear(2, 2)}
    model = Net(forward, **parts, straight=True, scale=torch.ones(2), offset=0.0)
    for layer in parts.values():
        layer.bias.data.fill_(1)
    explain, x, references = EngineDriver(model), torch.zeros(1, 2), 20 * torch.randn(6, 2)
    before = explain(x, references)
    CHANGES[name](model, monkeypatch)
    actual, fresh = explain(x, references), EngineDriver(model)(x, references)
    assert not all(map(torch.equal, before, fresh))
    assert all(map(torch.equal, actual, fresh))


def test_two_threads_capture_two_models_at_once():
    """Every forward pass of one model waits for the other's, so their captures overlap."""
    cases = [CASES[name]() for name in ("transformer_encoder", "fused_attention")]
    both = threading.Barrier(2, timeout=30)

    def explain(case, layer):
        return DeepExplainer(case.model, case.references, layer=layer)(case.inputs).values

    layers = "patches", "qkv"
    expected = [*map(explain, cases, layers)]
    for case in cases:
        case.model.head.register_forward_pre_hook(lambda *_: (both.wait(), None)[1])
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close([*pool.map(explain, cases, layers)], expected)
    assert not is_in_torch_dispatch_mode() and torch.backends.cuda.flash_sdp_enabled()
