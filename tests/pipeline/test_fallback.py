"""A fallback names its real cause, and explains each image independently of the others."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

import deepshap


def create_model(layer):
    layers = nn.Conv2d(3, 4, 3), layer, nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)
    return nn.Sequential(*layers).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_observing", [False, True])
@pytest.mark.parametrize(
    "quantiser", [quantization.FakeQuantize, quantization.FusedMovingAvgObsFakeQuantize]
)
def test_the_fallback_reason_names_the_fake_quantiser(quantiser, is_observing):
    model, images = create_model(quantiser()), torch.randn(2, 3, 8, 8)
    model(3 * torch.randn(8, 3, 8, 8))  # calibrates the range
    model[1].enable_observer(is_observing)
    explanation = deepshap.explain(model, images, references=torch.zeros(1, 3, 8, 8))
    assert "fake_quantize" in explanation.fallback or "obs_fq" in explanation.fallback
    assert "called in 1" in explanation.fallback


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "gradient"}, {"method": "kernel", "segments": (2, 2)}],
    ids=["auto", "gradient", "kernel"],
)
def test_batch_statistics_do_not_connect_the_images_of_a_call(options):
    model = create_model(nn.BatchNorm2d(4, track_running_stats=False))
    images = torch.randn(3, 3, 8, 8) * torch.tensor([1.0, 3, 9]).view(3, 1, 1, 1)
    settings = {"references": torch.randn(2, 3, 8, 8), **options}
    expected = torch.cat([model(image[None]) for image in images]).detach()
    together, alone = (deepshap.explain(model, x, **settings) for x in (images, images[:1]))
    torch.testing.assert_close(together.class_outputs, expected)
    torch.testing.assert_close(together.outputs[:1], alone.outputs)
    torch.testing.assert_close(together.values[:1], alone.values)
    torch.testing.assert_close(deepshap.Pipeline(model, **settings).predict(images)[0], expected)


def test_a_model_that_has_no_scores_for_a_single_sample_is_refused():
    model = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 2))
    with pytest.raises(deepshap.DeepShapError, match="track_running_stats=True"):
        deepshap.explain(model, torch.randn(3, 4), references=torch.randn(5, 4))
