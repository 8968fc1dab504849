"""The recipes of the manual attribute a signal to the known region where it was planted."""

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.transforms.functional import five_crop, ten_crop

import deepshap

LEFT, RIGHT = (..., slice(8, 16), slice(4, 12)), (..., slice(16, 24), slice(20, 28))


def create_two_red_squares():
    image = 0.3 * torch.rand(1, 3, 32, 32)
    image[:, 0][LEFT] = image[:, 0][RIGHT] = 1
    return image


def build_red_detector():
    """Per pixel, a logit for "red" over its 3 × 3 neighbours, after one for "background"."""
    model = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.ReLU())
    with torch.no_grad():
        model[0].weight.zero_()[1] = torch.tensor([1.0, -1, -1]).view(3, 1, 1)
        model[0].bias.copy_(torch.tensor([1.0, -2]))
    return model


def compute_evidence_share(explanation, region):
    evidence = explanation.values.sum(2).clamp(min=0)
    return evidence[region].sum() / evidence.sum()


def test_a_mask_picks_one_of_two_objects_of_a_class():
    mask = torch.zeros(32, 32, dtype=torch.bool)
    mask[9:15, 5:11] = True
    explanation = deepshap.explain(
        build_red_detector(),
        create_two_red_squares(),
        output=lambda logits: logits[..., mask].mean(-1),
        targets=1,
    )
    assert explanation.method == "deep" and compute_evidence_share(explanation, LEFT) > 0.999


class Detector(nn.Module):
    """Has one query for each half of the image, and returns what DETR returns."""

    def __init__(self):
        super().__init__()
        self.features = build_red_detector()

    def forward(self, images):
        halves = nn.functional.adaptive_avg_pool2d(self.features(images), (1, 2))
        return {"logits": halves.flatten(2).mT, "pred_boxes": images.new_zeros(len(images), 2, 4)}


def test_a_query_picks_one_of_two_boxes():
    image = create_two_red_squares()
    for query, (inside, outside) in enumerate([(LEFT, RIGHT), (RIGHT, LEFT)]):
        explanation = deepshap.explain(
            Detector(), image, output=lambda out, query=query: out["logits"][:, query], targets=1
        )
        assert (
            compute_evidence_share(explanation, inside) > 0.8
            and compute_evidence_share(explanation, outside) == 0
        )


@pytest.mark.parametrize("crop", [five_crop, ten_crop])
def test_crops_inside_the_model_give_one_map_on_the_whole_image(crop):
    net = nn.Sequential(build_red_detector(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    transform = transforms.Compose([transforms.Resize(32), transforms.ToTensor()])

    def average_crops(images):
        crops = torch.stack(crop(images, 24), 1)
        return net(crops.flatten(0, 1)).unflatten(0, crops.shape[:2]).mean(1)

    image = Image.new("RGB", (96, 64), "grey")
    image.paste("red", (80, 0, 96, 16))  # a corner that the centre crop does not contain
    explanation = deepshap.explain(
        average_crops, image, preprocess=transform, targets=1, returns="values", references="black"
    )
    with torch.no_grad():
        expected = net(torch.stack(crop(transform(image), 24))).mean(0)[1]
    assert explanation.outputs.item() == pytest.approx(expected.item(), rel=1e-5)
    assert explanation.method == "deep" and explanation.photos[0].crop_in_original == (0, 0, 1, 1)
    assert compute_evidence_share(explanation, (..., slice(0, 10), slice(38, 48))) > 0.99
