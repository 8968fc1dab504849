"""compile=True gives the eager values, follows a changed model, and survives a missing compiler."""

import pytest
import torch
from torch import nn

from deepshap import DeepExplainer
from deepshap.deep.trace import private
from tests.deep.traits import CASES


def assert_eager_values(explainer, model, inputs, **request):
    expected = DeepExplainer(model, explainer.references)(inputs, **request).values
    assert (explainer(inputs, **request).values - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    "name",
    [
        "maxpool_then_relu",
        pytest.param("squeeze_excite", marks=pytest.mark.slow),
        pytest.param("transformer_encoder", marks=pytest.mark.slow),
    ],
)
def test_compiled_calls_follow_inputs_targets_references_and_weights(name, caplog, monkeypatch):
    graphs, compile_with_inductor = [], private.compile_with_inductor

    def record_compilation(*arguments):
        graphs.append(compile_with_inductor(*arguments))
        return graphs[-1]

    monkeypatch.setattr(private, "compile_with_inductor", record_compilation)
    model, inputs, references = CASES[name]()
    explainer = DeepExplainer(model, references, compile=True)
    for index in range(3):
        assert_eager_values(explainer, model, inputs + index, targets=index % 2)
    assert len(graphs) == 1 and "without compilation" not in caplog.text
    references.mul_(2)
    assert_eager_values(explainer, model, inputs)
    next(model.parameters()).data.neg_()
    assert_eager_values(explainer, model, inputs)


def test_a_missing_compiler_leaves_the_eager_path(caplog, monkeypatch):
    from torch._inductor import config

    monkeypatch.setattr(config.cpp, "cxx", ("missing-compiler",))
    monkeypatch.setattr(config, "force_disable_caches", True)
    model, (inputs, references) = nn.Sequential(nn.Linear(3, 5), nn.ReLU()), torch.randn(2, 4, 3)
    explainer = DeepExplainer(model, references, compile=True)
    for _ in range(3):
        assert_eager_values(explainer, model, inputs)
    assert caplog.text.count("without compilation") == 1
