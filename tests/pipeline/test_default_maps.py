"""A pretrained model's default heatmap points at what the model uses."""

import pytest
import timm
import torch
from PIL import Image
from skimage import data

import deepshap
from benchmarks.faithfulness.sanity_checks import shuffle_weights
from deepshap import metrics


@pytest.fixture(scope="module")
def model():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).requires_grad_(False)


@pytest.fixture(scope="module")
def explanation(model):
    return deepshap.explain(model, Image.fromarray(data.coffee()))


def test_the_heatmap_ranks_pixels_far_better_than_chance(model, explanation):
    area = metrics.faithfulness(model, explanation, fill="grey", steps=5).area
    random_area = metrics.faithfulness(
        model, torch.randn(1, 224, 224), explanation.inputs, fill="grey", steps=5
    ).area
    assert area > random_area.abs() + 0.2


def test_random_weights_destroy_the_map(model, explanation):
    randomised_model = shuffle_weights(
        model, torch.cat([explanation.inputs, explanation.inputs.flip(2)])
    )
    randomised = deepshap.explain(randomised_model, explanation.inputs, targets=explanation.targets)
    assert metrics.agreement(explanation, randomised).abs() < 0.4
