import pytest
import torch
from torch import nn

from deepshap import DeepExplainer
from tests.deep.traits import CASES, randomise_weights


def explain_with_reveal_cancel(model, x, references):
    return DeepExplainer(model, references, activation_rule="reveal_cancel")(x, targets=0)


@pytest.mark.parametrize(("a", "b"), [(3.0, 1.0), (1.0, 3.0)])
def test_the_papers_minimum_is_shared_equally(a, b):
    """Rescale gives all of min(a, b) = a − relu(a − b) to the smaller one."""

    def compute_minimum(x):
        return x[:, :1] - (x @ torch.tensor([[1.0], [-1.0]])).relu()

    x = torch.tensor([[a, b]])
    assert explain_with_reveal_cancel(
        compute_minimum, x, 0 * x
    ).values.flatten().tolist() == pytest.approx([0.5, 0.5])
    assert DeepExplainer(compute_minimum, 0 * x)(x).values.flatten().tolist() == [
        float(a < b),
        float(b < a),
    ]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.SiLU(), nn.ELU()])
def test_positive_and_negative_terms_get_their_shapley_values(activation):
    layer = randomise_weights(nn.Sequential(nn.Conv2d(2, 1, 3), nn.BatchNorm2d(1))).double()
    x, ref = torch.randn(2, 1, 2, 3, 3, dtype=torch.float64)
    terms = torch.autograd.functional.jacobian(lambda t: layer(t).sum(), x) * (x - ref)
    up, down = terms.clamp(min=0), terms.clamp(max=0)

    def compute_multiplier(term, other):
        f = [activation(layer(ref) + z).sum() for z in (0, term, other, term + other)]
        return (f[1] - f[0] + f[3] - f[2]) / 2 / term

    expected = up * compute_multiplier(up.sum(), down.sum()) + down * compute_multiplier(
        down.sum(), up.sum()
    )
    explanation = explain_with_reveal_cancel(nn.Sequential(layer, activation, nn.Flatten()), x, ref)
    torch.testing.assert_close(explanation.values[:, 0], expected.detach())


@pytest.mark.parametrize(
    "name",
    ["inplace_residual_block", "squeeze_excite", "transformer_encoder"],
)
def test_whole_networks_add_up(name):
    model, inputs, references = CASES[name]()
    assert explain_with_reveal_cancel(model, inputs, references).residual.abs().max() < 1e-4
    rules = DeepExplainer(model, references, activation_rule="reveal_cancel").inspect()
    assert "reveal-cancel" in {usage.rule for usage in rules}
