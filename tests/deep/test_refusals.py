"""What cannot be explained by rules is refused, with its operator and layer. Nothing is guessed."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from deepshap import DeepExplainer, DeepShapError, LRPExplainer, UnsupportedModelError
from tests.deep.traits import Net

aten = torch.ops.aten


def create_model(function):
    router = Net(lambda m, x: function(x))
    return nn.Sequential(nn.Linear(4, 4), router, nn.Linear(4, 2))


def create_data():
    return torch.randn(5, 4) * 2, torch.randn(6, 4) * 2


UNSUPPORTED_FUNCTIONS = {
    "branch": (lambda x: x.relu() if x[0, 0] > 0 else -x, "value into Python in 1"),
    "item": (lambda x: x / x.abs().max().item(), "value into Python in 1"),
    "list": (lambda x: x + torch.tensor(x.tolist()), "NumPy or Python in 1"),
    "numpy": (lambda x: torch.from_numpy(np.tanh(x.numpy())), "NumPy or Python in 1"),
    "partly numpy": (lambda x: x + torch.from_numpy(np.tanh(x.numpy())), "NumPy or Python in 1"),
    "numpy in place": (lambda x: (np.tanh(x.numpy(), out=x.numpy()), x)[1], "NumPy or Python"),
    "dropout": (lambda x: F.dropout(x, 0.5, training=True), "random numbers in 1"),
    "noise": (lambda x: x + torch.randn_like(x), "random numbers in 1"),
    "python noise": (lambda x: x * random.random(), "may mix the samples"),
    "batch mean": (lambda x: x - x.mean(0) + x, "may mix the samples"),
    "batch roll": (lambda x: x.roll(1, 0), "may mix the samples"),
    "batch softmax": (lambda x: x * x.softmax(0), "may mix the samples"),
    "selection": (lambda x: x + x[x > 0].sum(), "aten.index"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FUNCTIONS)
def test_models_whose_graph_depends_on_the_sample_are_refused(name):
    function, cause = UNSUPPORTED_FUNCTIONS[name]
    inputs, references = create_data()
    with pytest.raises(UnsupportedModelError, match=cause):
        DeepExplainer(create_model(function), references)(inputs)


def test_a_branch_that_every_sample_takes_is_explained():
    inputs, references = create_data()
    model = create_model(lambda x: x.tanh() if x.isfinite().all() else x)
    plain = nn.Sequential(model[0], nn.Tanh(), model[2])
    torch.testing.assert_close(
        *(DeepExplainer(m, references)(inputs).values for m in (model, plain))
    )


def test_every_operator_without_a_rule_is_named_at_once():
    inputs, references = create_data()
    explainer = DeepExplainer(create_model(lambda x: x.cummax(1).values.cumprod(1)), references)
    with pytest.raises(
        UnsupportedModelError, match=r"cummax, called in 1; aten\.cumprod, called in 1"
    ):
        explainer(inputs)
    assert [usage[:3] for usage in explainer.inspect()] == [
        ("Net", "aten.cummax", None),
        ("Net", "aten.cumprod", None),
        ("Linear", "aten.addmm", "linear"),
    ]


def test_an_operator_off_the_path_to_the_scores_needs_no_rule():
    inputs, references = create_data()
    explanation = DeepExplainer(lambda x: (2 * x, x.cummax(1)), references)(inputs, targets=1)
    torch.testing.assert_close(explanation.values[:, 0, 1], 2 * (inputs - references.mean(0))[:, 1])


def test_a_users_rule_holds_for_that_explainer_only():
    def spread_change(grad, x, ref, operator):
        """All of each output's change, spread over the inputs by least squares."""
        change = (grad * (operator(x) - operator(ref))).sum()
        return change * (x - ref) / (x - ref).square().sum()

    inputs, references = create_data()
    model = create_model(lambda x: x.cummax(1).values)
    explanation = DeepExplainer(model, references, rules={aten.cummax: spread_change})(inputs)
    assert explanation.residual.abs().max() < 1e-5
    with pytest.raises(UnsupportedModelError):
        DeepExplainer(model, references)(inputs)


def test_a_users_rule_that_does_not_add_up_is_refused():
    inputs, references = create_data()
    gradient = {aten.relu: lambda grad, x, ref, operator: grad * (x > 0)}
    with pytest.raises(UnsupportedModelError, match="each of your rules"):
        DeepExplainer(create_model(torch.relu), references, rules=gradient)(inputs)


def test_a_custom_operator_takes_a_rule_by_name():
    @torch.library.custom_op("deepshap_tests::halve", mutates_args=())
    def halve_values(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() / 2)

    halve_values.register_autograd(lambda _, grad: grad / 2)

    inputs, references = create_data()
    with pytest.raises(UnsupportedModelError, match=r"deepshap_tests\.halve"):
        DeepExplainer(halve_values, references)(inputs)
    rules = {torch.ops.deepshap_tests.halve: "rescale"}
    explanation = DeepExplainer(halve_values, references, rules=rules)(inputs, targets=0)
    torch.testing.assert_close(explanation.values[:, 0, 0], (inputs - references.mean(0))[:, 0] / 2)


def test_a_layer_that_some_paths_avoid_is_an_error():
    model = Net(lambda m, x: m.inner(x) + x, inner=nn.Linear(4, 4))
    inputs, references = create_data()
    with pytest.raises(DeepShapError, match="around the named layer"):
        DeepExplainer(model, references, layer="inner")(inputs)


def test_a_bug_in_the_model_is_not_called_unsupported():
    inputs, references = create_data()
    with pytest.raises(DeepShapError, match="ZeroDivisionError") as caught:
        DeepExplainer(create_model(lambda x: x * (1 / 0)), references)(inputs)
    assert not isinstance(caught.value, UnsupportedModelError)


def copy_through_numpy(x):
    return torch.from_numpy(x.numpy().copy())


SMALL_FAULTS = {
    "beside a huge output": lambda x: torch.stack(
        [1e5 * x[:, 0], x[:, 1] * copy_through_numpy(x[:, 2])], 1
    ),
    "mixing beside a huge output": lambda x: torch.stack(
        [1e6 * x[:, 0], x[:, 1] + x[:, 2].mean()], 1
    ),
    "mixing in half precision": lambda x: (100 + x + x.mean(0)).bfloat16(),
    "a branch in half precision": lambda x: (100 + (x if x[0, 0] > 0 else -x)).bfloat16(),
    "a detour that cancels": lambda x: x + copy_through_numpy(x[:, 1:2] - x[:, 2:]),
}


@pytest.mark.parametrize("name", SMALL_FAULTS)
def test_a_small_fault_is_refused_beside_large_scores(name):
    inputs, references = torch.tensor([[1.0, 3, 3], [2, 1, 1]]), torch.tensor([[-1.0, -2, -2]])
    with pytest.raises(UnsupportedModelError):
        DeepExplainer(SMALL_FAULTS[name], references)(inputs, targets=1)


def test_lrp_notices_a_detour_on_a_single_input():
    with pytest.raises(UnsupportedModelError, match="NumPy"):
        LRPExplainer(lambda x: x[:, :1] + copy_through_numpy(x[:, 1:]))(torch.ones(1, 2))


def test_a_users_rule_is_checked_on_the_scale_of_the_explained_score():
    zero_rule = {aten.tanh: lambda grad, x, ref, operator: 0 * grad}
    explainer = DeepExplainer(
        lambda x: x.tanh() + torch.tensor([0, 20]), torch.zeros(1, 2), rules=zero_rule
    )
    with pytest.raises(UnsupportedModelError, match="each of your rules"):
        explainer(torch.tensor([[1.0, 0.0]]), targets=0, score="probability")


@pytest.mark.parametrize("op", [aten.conv2d, aten.softmax, aten.relu_, aten.batch_norm])
def test_a_rule_that_could_never_apply_is_an_error(op):
    with pytest.raises(DeepShapError, match="would never apply"):
        DeepExplainer(torch.relu, torch.zeros(1, 2), rules={op: "linear"})


def test_values_too_large_to_add_up_in_their_own_type_are_refused():
    def compute_scores(x):
        return (x / (x.abs().sum(1, keepdim=True) + 1e-12)) @ torch.tensor([[1.0], [-2.0], [0.5]])

    with pytest.raises(UnsupportedModelError, match="Try other references"):
        DeepExplainer(compute_scores, torch.zeros(1, 3))(torch.tensor([[1.0, 2.0, 3.0]]))


def test_layers_in_series_are_an_error():
    inputs, references = create_data()
    with pytest.raises(DeepShapError, match="downstream of another named layer"):
        DeepExplainer(create_model(torch.tanh), references, layer=["0", "1"])(inputs)


def test_a_layer_that_returns_its_input_is_not_credited_with_other_paths():
    model = Net(lambda m, x: x + m.drop(x), drop=nn.Dropout())
    inputs, references = create_data()
    with pytest.raises(DeepShapError, match="around the named layer"):
        DeepExplainer(model, references, layer="drop")(inputs)


def test_a_model_that_loses_digits_to_rounding_is_still_explained():
    """As one with stale BatchNorm statistics does."""
    norm = nn.BatchNorm1d(4).eval()
    norm.running_mean.fill_(30_000)
    model = nn.Sequential(nn.Linear(4, 4), norm, nn.Tanh())
    model[0].bias.data.fill_(30_000)
    inputs, references = create_data()
    explanation = DeepExplainer(model, references)(inputs, targets="all").values
    exact = DeepExplainer(model.double(), references)(inputs, targets="all").values
    torch.testing.assert_close(explanation, exact.float(), atol=1e-2, rtol=0)
