import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from deepshap import (
    DeepExplainer,
    DeepShapError,
    ExactExplainer,
    FeatureMasker,
    SuperpixelMasker,
    UnsupportedModelError,
)
from deepshap.core.references import References
from deepshap.deep.program import Program
from deepshap.explainers.stepped import SteppedExplainer


def build_network(features, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(features, 16), nn.ReLU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 3)
    model = nn.Sequential(*layers).requires_grad_(False)
    for layer in layers[::2]:
        layer.weight *= 3
    return model


def build_cnn():
    torch.manual_seed(0)
    first = nn.Conv2d(3, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, nn.Conv2d(6, 6, 3), nn.SiLU(), nn.Flatten(), nn.Linear(96, 4))


def compute_error(actual, exact):
    actual, exact = (torch.stack(item.segment_values) for item in (actual, exact))
    return float((actual - exact).norm() / exact.norm())


@settings(max_examples=15, deadline=None)
@given(st.integers(1, 5), st.integers(30, 90), st.sampled_from([None, 1, 3]), st.integers(0, 99))
def test_values_add_up_and_do_not_depend_on_the_batch_size(references, budget, batch_size, seed):
    model, x, refs = build_network(7, seed), torch.randn(2, 7), torch.randn(references, 7)
    actual, other = (
        SteppedExplainer(model, refs, budget=budget, seed=seed, batch_size=size)(
            x, targets="all", score="probability"
        )
        for size in (batch_size, 64)
    )
    assert_close(actual.values.sum(2), model(x).softmax(1) - model(refs).softmax(1).mean(0))
    assert_close(actual.values, other.values)
    assert_close(actual.values, torch.stack(actual.segment_values))


def test_two_players_get_their_exact_shapley_values():
    model, x, refs = build_network(2), torch.randn(3, 2), torch.randn(4, 2)
    exact = ExactExplainer(model, FeatureMasker(refs))(x, against=1)
    assert_close(SteppedExplainer(model, refs)(x, against=1).values, exact.values)


def test_one_region_is_deep_shap():
    model, x, refs = build_cnn(), torch.randn(1, 3, 12, 12), torch.randn(2, 3, 12, 12)
    actual = SteppedExplainer(model, refs, segments=(1, 1))(x)
    assert_close(actual.values, DeepExplainer(model, refs)(x).values)


def test_region_sums_approach_exact_shapley_values_within_their_intervals():
    model, x, ref = build_network(12), torch.randn(12, 12), torch.randn(1, 12)
    exact = ExactExplainer(model, FeatureMasker(ref))(x)
    deep = float((DeepExplainer(model, ref)(x).values - exact.values).norm() / exact.values.norm())
    small, large = (SteppedExplainer(model, ref, budget=budget)(x) for budget in (64, 512))
    assert compute_error(large, exact) < 0.7 * compute_error(small, exact) < 0.5 * deep
    for actual in (small, large):
        z_scores = (actual.values - exact.values).abs() / torch.stack(actual.std_errors)
        assert (z_scores <= 1.96).float().mean() >= 0.9
        assert z_scores.median() > 0.2  # so the intervals are not merely wide


def test_pixels_keep_their_own_values_and_sum_to_their_regions():
    model, x = build_cnn(), torch.randn(2, 3, 12, 12)
    ref = x[:1].clone()
    ref[..., 4:] = 0
    actual = SteppedExplainer(model, ref, segments=SuperpixelMasker((2, 3)))(x, top_k=2)
    sums = actual.values.unflatten(4, (3, 4)).unflatten(3, (2, 6)).sum((2, 4, 6)).flatten(2)
    assert_close(sums, torch.stack(actual.segment_values))
    assert not actual.values[0, ..., :4].any() and not actual.std_errors[0][:, [0, 3]].any()
    assert actual.values[1, 0, 0, :6, :4].std() > 0


def test_each_input_starts_from_its_own_references():
    model, x, per_input = build_network(6), torch.randn(2, 6), torch.randn(2, 1, 6)
    actual = SteppedExplainer(model)(x, references=References(per_input=(per_input,)))
    assert_close(actual.values[1:], SteppedExplainer(model, per_input[1])(x[1:]).values)


@pytest.mark.parametrize("references, budget", [(1, 64), (1, 256), (3, 100), (8, 64)])
def test_the_budget_bounds_the_passes_beyond_the_ends(monkeypatch, references, budget):
    passes, forward, backward = [], Program.forward, Program.backward

    def count_forward(self, grid, *args):
        passes.append(len(grid[0]))
        return forward(self, grid, *args)

    def count_backward(self, grad, *args):
        passes.append(grad.shape[1])
        return backward(self, grad, *args)

    monkeypatch.setattr(Program, "forward", count_forward)
    monkeypatch.setattr(Program, "backward", count_backward)
    SteppedExplainer(build_network(40), torch.randn(references, 40), budget=budget)(
        torch.randn(1, 40)
    )
    assert 0.75 * budget <= sum(passes) - references - 1 <= budget


def test_what_cannot_be_done_is_refused_with_a_remedy():
    x = torch.ones(1, 5)
    with pytest.raises(DeepShapError, match="at least 24, or fewer references"):
        SteppedExplainer(build_network(5), torch.randn(8, 5), budget=20)(x)
    with pytest.raises(DeepShapError, match="2 tensors"):
        SteppedExplainer(torch.add, (x, x))((x, x))
    with pytest.raises(UnsupportedModelError, match="cumprod"):
        SteppedExplainer(lambda z: z.cumprod(1), 0 * x)(x)
