import pytest
import torch
from torch import nn
from zennit import composites, rules
from zennit.attribution import Gradient

from deepshap import DeepShapError, LRPExplainer
from tests.deep.traits import CASES, randomise_weights

ZENNIT = {
    "epsilon": rules.Epsilon(1e-6),
    "gamma": rules.Gamma(0.25, stabilizer=1e-6),
    "z+": rules.ZPlus(stabilizer=1e-6),
}


def create_vgg(bias=True):
    def create_block(a, b):
        convolutions = [nn.Conv2d(n, b, 3, padding=1, bias=bias) for n in (a, b)]
        return convolutions[0], nn.ReLU(), convolutions[1], nn.ReLU(), nn.MaxPool2d(2)

    head = nn.Flatten(), nn.Linear(32, 9, bias=bias), nn.ReLU(), nn.Linear(9, 3, bias=bias)
    return randomise_weights(
        nn.Sequential(*create_block(3, 4), *create_block(4, 8), *head)
    ).double()


@pytest.mark.parametrize("convolutions", ZENNIT)
def test_relevance_equals_zennits(convolutions):
    model, inputs = create_vgg(), torch.randn(4, 3, 8, 8, dtype=torch.float64)
    explanation = LRPExplainer(model, convolutions=convolutions)(inputs, targets=1)
    layers = [
        (nn.Conv2d, ZENNIT[convolutions]),
        (nn.Linear, ZENNIT["epsilon"]),
        (nn.ReLU, rules.Pass()),
    ]
    with Gradient(model, composites.LayerMapComposite(layers)) as attribute:
        _, expected = attribute(inputs, lambda scores: scores * torch.tensor([0, 1, 0]))
    torch.testing.assert_close(explanation.values[:, 0], expected)


@pytest.mark.parametrize("convolutions", ZENNIT)
def test_without_biases_relevance_is_conserved(convolutions):
    explainer = LRPExplainer(create_vgg(bias=False), convolutions=convolutions, epsilon=1e-12)
    assert explainer(torch.randn(2, 3, 8, 8), targets="all").residual.abs().max() < 1e-8


@pytest.mark.parametrize("name", ["squeeze_excite", "transformer_encoder", "lstm", "two_inputs"])
def test_an_inputs_relevance_does_not_depend_on_its_batch(name):
    model, inputs, _ = CASES[name]()
    together, apart = (LRPExplainer(model, batch_size=size)(inputs, top_k=2) for size in (None, 1))
    torch.testing.assert_close(together.values, apart.values, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("options", [{"epsilon": 0}, {"gamma": "1"}, {"convolutions": "flat"}])
def test_bad_options_are_named(options):
    with pytest.raises(DeepShapError, match=next(iter(options))):
        LRPExplainer(create_vgg(), **options)
