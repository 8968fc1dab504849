import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from deepshap import DeepShapError, UnsupportedModelError
from deepshap.core.references import References
from deepshap.explainers.gradient import GradientExplainer


def create_network(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, outputs))


@pytest.mark.parametrize("score", ["logit", "probability"])
def test_one_reference_gives_captums_integrated_gradients(score):
    from captum.attr import IntegratedGradients

    model, x, ref = create_network(), torch.randn(3, 5), torch.randn(1, 5)
    explanation = GradientExplainer(model, ref, budget=40, batch_size=7)(
        x, targets=[2, 0], score=score
    )
    peer = IntegratedGradients(model if score == "logit" else lambda z: model(z).softmax(1))
    for column, target in enumerate([2, 0]):
        expected = peer.attribute(x, ref, target, n_steps=20, method="riemann_middle")
        assert_close(explanation.values[:, column], expected.float(), atol=1e-5, rtol=1e-4)


@given(st.integers(1, 6), st.integers(6, 30), st.integers(0, 99))
def test_a_linear_model_gets_its_weights_times_the_mean_difference(references, points, seed):
    torch.manual_seed(seed)
    model, x, refs = nn.Linear(4, 2), torch.randn(2, 4), torch.randn(references, 4)
    explanation = GradientExplainer(model, refs, budget=2 * points, seed=seed)(x, targets="all")
    assert_close(explanation.values, model.weight.detach() * (x - refs.mean(0))[:, None])


def test_an_operator_without_a_rule_is_explained_and_a_product_splits_evenly():
    explanation = GradientExplainer(lambda x: x.cumprod(1)[:, -1], torch.zeros(1, 3))(
        torch.tensor([[1.0, 2.0, 3.0]])
    )
    assert_close(explanation.values[0, 0], torch.full((3,), 2.0), atol=1e-3, rtol=0)


def test_log_odds_of_a_certain_class_and_a_contrast_add_up():
    model = create_network()
    x, refs = torch.randn(2, 5), torch.randn(4, 5)
    explainer = GradientExplainer(
        lambda z: model(z) + torch.tensor([40.0, 0, 0]), refs, budget=4000
    )
    for request in ({"score": "log_odds"}, {"against": 2}):
        assert explainer(x, **request).residual.abs().max() < 5e-3


def test_shap_values_agree_with_shap():
    import shap

    model, x, refs = create_network(), torch.randn(2, 5), torch.randn(4, 5)
    expected = shap.GradientExplainer(model, refs, batch_size=500).shap_values(x, 2000, rseed=0)
    explainer = GradientExplainer(model, data=refs)
    np.testing.assert_allclose(explainer.shap_values(x, 400, rseed=1), expected, atol=0.02)
    ranked, indices = explainer.shap_values(x, ranked_outputs=2)
    assert ranked.shape == (2, 5, 2) and indices.tolist() == model(x).topk(2).indices.tolist()


def test_integer_arguments_are_constant_and_each_input_has_its_references():
    def gather_scores(x, index):
        return x.gather(1, index[:, None]) * 3

    x, index = torch.randn(2, 4), torch.tensor([1, 3])
    per_input = torch.randn(2, 1, 4)
    references = References(per_input=(per_input, torch.zeros(2, 1, dtype=torch.long)))
    explanation = GradientExplainer(gather_scores)((x, index), references=references)
    assert_close(explanation.values[0][:, 0], 3 * (x - per_input[:, 0]) * torch.eye(4)[index])
    assert not explanation.values[1].any() and explanation.residual.abs().max() < 1e-5


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.round().sum(1),
        lambda x: x.detach().sum(1),
        lambda x: x.numpy().sum(1),
        lambda x: (x.detach() * x).sum(1),
    ],
    ids=["rounds", "detaches", "leaves torch", "detaches one path"],
)
def test_a_model_with_incomplete_gradients_is_refused(model):
    with pytest.raises(UnsupportedModelError, match='method="kernel"'):
        GradientExplainer(model, torch.zeros(1, 4))(torch.full((1, 4), 3.0))


def test_the_model_and_the_users_tensors_are_left_alone():
    model = nn.Sequential(nn.ReLU(inplace=True), create_network(), nn.Dropout()).train()
    x, refs = torch.randn(2, 5), torch.randn(3, 5)
    before = x.clone(), refs.clone()
    with torch.inference_mode():
        GradientExplainer(model, refs)(x)
    assert_close((x, refs), before)
    assert model.training and not (x.requires_grad or refs.requires_grad)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("budget", [3, 2.5, "many", 10**9])
def test_an_unusable_budget_is_refused(budget):
    with pytest.raises(DeepShapError, match="budget"):
        GradientExplainer(create_network(), torch.zeros(1, 5), budget=budget)
