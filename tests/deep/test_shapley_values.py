"""Adding up is not enough: the values are compared with brute force, the axioms, and shap."""

from itertools import permutations

import numpy as np
import pytest
import shap
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from deepshap import DeepExplainer
from deepshap.deep import program
from tests.deep.traits import CASES, randomise_weights


def compute_brute_force_values(function, x, ref):
    """Each element's mean gain over every order of switching from `ref` to `x`."""
    ranks = torch.tensor(list(permutations(range(x.numel()))))
    present = ranks[:, None] < torch.arange(x.numel() + 1)[:, None]
    mixed = torch.where(present, x.flatten(), ref.flatten())
    gains = function(mixed.view(-1, *x.shape[1:])).reshape(len(ranks), -1).diff()
    return gains.gather(1, ranks).mean(0).view(x.shape[1:])


def compute_deep_shap(function, x, ref, **options):
    return DeepExplainer(function, ref, **options)(x).values[0, 0]


def create_pair_strategy(numbers):
    return st.lists(numbers, min_size=12, max_size=12).map(
        lambda drawn: torch.tensor(drawn, dtype=torch.float64).view(2, 1, 6)
    )


WITH_TIES = create_pair_strategy(
    st.integers(-2, 2) | st.floats(-5, 5, allow_subnormal=False, width=32)
)
EXACT = {
    "product": lambda x: x[:, 0] * x[:, 1] - 2 * x[:, 2] * x[:, 3],
    "matrix product": lambda x: (x[:, None, :3] @ x[:, 3:, None])[:, 0],
    "quotient": lambda x: x[:, 0] / (x[:, 1] + 6),
    "power": lambda x: (x[:, 0] + 6) ** (x[:, 1] / 3),
    "amax": lambda x: x.amax(1),
    "min": lambda x: x.min(1).values,
    "maximum": lambda x: torch.maximum(x[:, :3], x[:, 3:]).sum(1),
    "overlapping windows": lambda x: F.max_pool1d(x[:, None], 3, 2, 1).sum(2),
    "dilated windows": lambda x: F.max_pool1d(x[:, None], 2, 3, 0, 2, ceil_mode=True).sum(2),
    "adaptive windows": lambda x: F.adaptive_max_pool2d(x.view(-1, 1, 2, 3), (1, 2)).sum((2, 3)),
}


@pytest.mark.parametrize("name", EXACT)
@given(pair=WITH_TIES)
def test_products_and_max_shap_are_exact_shapley_values(name, pair):
    actual = compute_deep_shap(EXACT[name], *pair, max_rule="shapley")
    torch.testing.assert_close(
        actual, compute_brute_force_values(EXACT[name], *pair), atol=1e-7, rtol=1e-7
    )


@pytest.mark.parametrize(("max_rule", "expected"), [("shapley", [3, 2, 0]), ("cross", [5, 0, 0])])
def test_the_papers_max_game(max_rule, expected):
    x = torch.tensor([[5.0, 4.0, 0.0]])
    assert compute_deep_shap(
        lambda x: x.amax(1), x, 0 * x, max_rule=max_rule
    ).tolist() == pytest.approx(expected)


def test_softmax_credits_the_logit_that_moved():
    def compute_first_probability(z):
        return z.softmax(1)[:, 0]

    x, ref = torch.tensor([[0.01, 3.0]]), torch.zeros(1, 2)
    torch.testing.assert_close(
        compute_deep_shap(compute_first_probability, x, ref),
        compute_brute_force_values(compute_first_probability, x, ref),
        atol=1e-3,
        rtol=0,
    )


def test_dummies_get_nothing_and_symmetric_features_get_equal_values():
    torch.manual_seed(0)
    net = randomise_weights(
        nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))
    )
    net[0].weight.data[:, 0] = 0
    net[0].weight.data[:, 1] = net[0].weight.data[:, 2]
    x, refs = torch.randn(3, 5), torch.randn(4, 5)
    x[:, 1], refs[:, 1], x[:, 3], refs[:, 3] = x[:, 2], refs[:, 2], 1.5, 1.5
    values = DeepExplainer(net, refs)(x, targets="all").values
    assert not values[..., 0].any() and not values[..., 3].any()
    torch.testing.assert_close(values[..., 1], values[..., 2])


@pytest.mark.parametrize("name", ["transformer_encoder", "maxpool_overlapping", "squeeze_excite"])
def test_batching_changes_nothing(name, monkeypatch):
    model, inputs, references = CASES[name]()
    one_by_one = torch.stack(
        [
            torch.cat(
                [DeepExplainer(model, r[None])(inputs, targets=t).values for t in range(3)], 1
            )
            for r in references
        ]
    ).mean(0)
    for cache_bytes in (10**9, 2500):  # the second forces tiles to be split
        monkeypatch.setattr(program, "_CPU_TENSOR_BYTES", cache_bytes)
        for size in (None, 1, 2, 7):
            actual = DeepExplainer(model, references, batch_size=size)(inputs, targets="all")
            torch.testing.assert_close(actual.values, one_by_one)


@pytest.fixture
def plain_case():
    """A model on which shap is right: plain modules and disjoint pooling."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 2)]
    layers += [nn.Tanh(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 6), nn.Sigmoid()]
    model = randomise_weights(nn.Sequential(*layers, nn.Linear(6, 4)))
    return model, torch.randn(3, 3, 12, 12), torch.randn(5, 3, 12, 12)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("order", [None, "max", "min", "max_abs"])
def test_shap_values_equal_shaps(plain_case, order):
    model, inputs, references = plain_case
    options = {"ranked_outputs": 2, "output_rank_order": order} if order else {}
    explainer = DeepExplainer(model, references, max_rule="cross")
    actual = explainer.shap_values(inputs, **options)
    peer = shap.DeepExplainer(model, references)
    # shap's additivity check ignores ranks.
    expected = peer.shap_values(inputs, check_additivity=not order, **options)
    if order:
        np.testing.assert_array_equal(actual[1], expected[1])
        actual, expected = actual[0], expected[0]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_allclose(explainer.expected_value, peer.expected_value, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_shap_values_of_several_inputs_are_a_list_like_shaps():
    model, inputs, references = CASES["two_inputs"]()
    # In float32, a tanh's secant over a short step is rounded differently by the two.
    inputs, references = ([part.double() for part in side] for side in (inputs, references))
    actual = DeepExplainer(model.double(), references).shap_values(inputs)
    expected = shap.DeepExplainer(model, references).shap_values(inputs)
    assert isinstance(actual, list)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_part, expected_part, atol=1e-8)


@pytest.mark.filterwarnings("ignore")
def test_ties_in_a_flat_reference_are_broken_as_shap_does():
    wide = nn.Conv2d(1, 128, 1), nn.ReLU(), nn.Conv2d(128, 128, 3, padding=1), nn.MaxPool2d(2)
    model = randomise_weights(nn.Sequential(*wide, nn.Flatten(), nn.Linear(128 * 144, 1)))
    inputs, flat = torch.randn(1, 1, 24, 24), torch.ones(1, 1, 24, 24)
    actual, expected = (
        explainer_class(model, flat).shap_values(inputs)
        for explainer_class in (DeepExplainer, shap.DeepExplainer)
    )
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def subtract_mean(x):
    return x - x.mean(1, keepdim=True)


SPELLINGS = {
    "rsqrt": lambda c: c * (c.pow(2).mean(1, keepdim=True) + 1e-8).rsqrt(),
    "sqrt": lambda c: c / torch.sqrt(c.var(1, correction=0) + 1e-8).unsqueeze(1),
    "power": lambda c: ((c * c).mean(1, keepdim=True) + 1e-8) ** -0.5 * c,
    "rms_norm": lambda c: F.rms_norm(c, (4,), eps=1e-8),
    "normalize": lambda c: 2 * F.normalize(c, eps=2e-4),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_norm_gets_the_same_values_however_it_is_spelled(name):
    x, references = torch.randn(1, 4), torch.cat([torch.zeros(1, 4), torch.randn(1, 4)])
    expected = compute_deep_shap(lambda x: F.layer_norm(x, (4,), eps=1e-8), x, references)
    actual = compute_deep_shap(lambda x: SPELLINGS[name](subtract_mean(x)), x, references)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
