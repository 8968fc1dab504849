"""float16 multipliers give float32's values to 0.5%, or are replaced by them."""

import pytest
import torch
from torch import nn

from deepshap import DeepExplainer
from deepshap.deep import mixed_precision
from tests.deep.traits import CASES


@pytest.fixture(autouse=True)
def float16_for_every_call(request, monkeypatch):
    device_type = request.config.getoption("device", "cpu")
    monkeypatch.setattr(mixed_precision, "DEVICE_TYPES", {device_type})
    monkeypatch.setattr(mixed_precision, "MIN_RECORD_BYTES", 0)


def compute_errors(model, inputs, references, **request):
    actual, expected = (
        DeepExplainer(model, references, precision=precision)(inputs, **request).values.flatten(2)
        for precision in (None, "float32")
    )
    return ((actual - expected).norm(dim=2) / expected.norm(dim=2)).amax(1)


@pytest.mark.parametrize("score", ["logit", "centred_logit", "probability"])
@pytest.mark.parametrize(
    "name",
    ["inplace_residual_block", "squeeze_excite", "transformer_encoder", "maxpool_overlapping"],
)
def test_float16_is_used_and_stays_within_half_a_percent(name, score):
    model, inputs, references = CASES[name]()
    inputs = torch.cat([inputs, -inputs])
    assert 1e-5 < compute_errors(model, inputs, references, score=score).max() < 5e-3


@pytest.mark.parametrize("gain", [1e-7, 1e4], ids=["underflow", "overflow"])
def test_multipliers_outside_the_range_of_float16_are_repeated_in_float32(gain):
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2))
    model[0].weight.data /= gain
    model[0].bias.data /= gain
    model[2].weight.data *= gain
    assert compute_errors(model, *torch.randn(2, 9, 6)).max() < 1e-5


def test_an_error_that_adds_up_is_found_by_the_comparison_with_float32():
    """float16 rounds 1.0004 to 1, so it gives two features zero in place of opposite values."""
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.ReLU(), nn.Linear(2, 1, bias=False))
    model[0].weight.data = torch.tensor([[1.0004, -1.0004, 1 / 64], [1, -1, 0]])
    model[2].weight.data = torch.tensor([[1.0, -1]])
    x, references = torch.tensor([[2.0, 2, 1], [3, 3, 2]]), torch.zeros(1, 3)
    x[:, 0] += 1e-4  # keeps both units active
    assert compute_errors(model, x, references).max() < 1e-3


def test_a_saturated_probability_keeps_its_digits():
    model = nn.Linear(4, 2)
    model.bias.data = torch.tensor([25.0, 0])
    errors = compute_errors(model, *torch.randn(2, 5, 4), targets=1, score="probability")
    assert errors.max() < 5e-3
