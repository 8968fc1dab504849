"""Stock classifiers add up unmodified. The whole sweep runs with -m slow."""

import pytest
import skimage.data
import timm
import torch
from PIL import Image

import deepshap
from benchmarks.architectures import (
    LIBRARIES,
    TOLERANCE,
    build_case,
    compute_additivity_error,
    compute_deepshap_values,
)

PRETRAINED = [
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "efficientnet_b0.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
]


@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_models_add_up_on_real_images(name):
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    arrays = skimage.data.chelsea(), skimage.data.coffee(), skimage.data.astronaut()
    images = torch.stack([transform(Image.fromarray(array)) for array in arrays])
    explanation = deepshap.DeepExplainer(model, images[1:])(images[:1], top_k=2)
    with torch.no_grad():
        scores = model(images)[:, explanation.targets[0]]
    change = scores[0] - scores[1:].mean(0)
    torch.testing.assert_close(explanation.values[0].sum((1, 2, 3)), change, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["resnet18", "vgg11_bn", "densenet121"])
def test_torchvisions_classics_add_up(name):
    assert (
        compute_additivity_error(compute_deepshap_values, *build_case("torchvision", name)) < 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "name"), [(z, n) for z, (_, names) in LIBRARIES.items() for n in names]
)
def test_every_family_adds_up(library, name):
    assert compute_additivity_error(compute_deepshap_values, *build_case(library, name)) < TOLERANCE
