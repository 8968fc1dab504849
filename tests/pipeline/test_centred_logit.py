"""A softmax ignores an offset shared by all logits, and so does the default score."""

import pytest
import torch
from torch import nn

import deepshap
from deepshap import DeepExplainer, Pipeline


def create_model(output_count=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.Tanh(), nn.Linear(8, output_count))


@pytest.mark.parametrize(
    "method", ["deep", "stepped", "gradient", "kernel", "sampling", "exact", "lime"]
)
def test_an_offset_shared_by_all_logits_gets_no_credit(method):
    model, batch = create_model(), torch.rand(2, 3, 4, 4)
    options = {"method": method, "references": torch.rand(2, 3, 4, 4), "returns": "logits"}
    if method not in ("deep", "gradient"):
        options["segments"] = 2, 2

    def shifted_model(x):
        return model(x) + 5 * x.mean((1, 2, 3)).sin()[:, None]

    expected, actual = (deepshap.explain(f, batch, **options) for f in (model, shifted_model))
    assert actual.score == "centred_logit"
    torch.testing.assert_close(actual.values, expected.values)
    logits = model(batch).detach()
    torch.testing.assert_close(actual.outputs[:, 0], logits.amax(1) - logits.mean(1))


@pytest.mark.parametrize("method", ["linear", "deep", "lrp"])
def test_a_linear_model_gets_its_centred_weights(method):
    model, rows = nn.Linear(4, 3, bias=False), 5 * torch.randn(2, 4)
    options = {} if method == "lrp" else {"references": torch.zeros(1, 4)}
    explanation = deepshap.explain(model, rows, method=method, targets=1, **options)
    expected = (model.weight[1] - model.weight.mean(0)).detach() * rows
    torch.testing.assert_close(explanation.values[:, 0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("output_count", "options", "expected"),
    [
        (3, {"returns": "multilabel"}, "logit"),
        (3, {"returns": "values"}, "value"),
        (1, {"returns": "logits"}, "logit"),
        (1, {"returns": "logits", "labels": ["no", "yes"]}, "logit"),
    ],
)
def test_a_model_without_a_softmax_is_explained_as_it_is(output_count, options, expected):
    model, batch = create_model(output_count), torch.rand(2, 3, 4, 4)
    explanation = Pipeline(model, references="black", **options)(batch, targets="all")
    assert explanation.score == expected
    torch.testing.assert_close(explanation.outputs[:, -1], model(batch)[:, -1].detach())


def test_explainer_classes_keep_the_raw_logit():
    model, batch = create_model(), torch.rand(2, 3, 4, 4)
    explanation = DeepExplainer(model, 0 * batch, returns="logits")(batch, targets="all")
    assert explanation.score == "logit"
    torch.testing.assert_close(explanation.outputs, model(batch).detach())
