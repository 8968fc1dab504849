import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import deepshap
from deepshap.core.outputs import OutputSpec
from deepshap.models.classifier import Classifier
from deepshap.repairing.distillation import find_tunable_weights
from deepshap.repairing.head import Head

CLASS_COUNT, SIDE = 16, 16


def create_images(classes, blue=0.0):
    """A class is one faintly red cell of a 4×4 grid."""
    images = torch.zeros(len(classes), 3, 4, 4)
    images[:, 0], images[:, 2] = 0.04 * torch.eye(CLASS_COUNT)[classes].view(-1, 4, 4), blue
    return nn.functional.interpolate(images, SIDE)


def create_model():
    """Each feature reads its red cell. The first also reads blue, which then outweighs red."""
    backbone, head = nn.Linear(48, CLASS_COUNT, False), nn.Linear(CLASS_COUNT, CLASS_COUNT, False)
    backbone.weight.data, head.weight.data = torch.eye(CLASS_COUNT, 48), 150 * torch.eye(16)
    backbone.weight.data[0, 32:] = 0.003
    return nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), backbone, head).requires_grad_(False)


def add_blue(image):
    return Image.merge("RGB", [*image.split()[:2], Image.new("L", image.size, 255)])


def test_the_backbone_unlearns_a_shortcut_for_classes_that_the_images_lack(tmp_path):
    model, classes, all_classes = create_model(), torch.arange(64) % 12, torch.arange(CLASS_COUNT)
    result = deepshap.repair(
        model,
        TensorDataset(create_images(classes), classes),
        probes={"blue": add_blue},
        out=tmp_path,
        search_budget=1,
        returns="logits",
        references=torch.zeros(1, 3, SIDE, SIDE),
    )

    assert not model(create_images(all_classes, blue=1)).argmax(1).any()
    for blue in (0, 1):
        assert torch.equal(result.model(create_images(all_classes, blue)).argmax(1), all_classes)
    assert result.passed and result.penalty is None
    assert result.measures["counterfactual_accuracy"] == 1
    assert torch.equal(result.model[3].weight, model[3].weight)
    assert torch.equal(result.model[2].weight == 0, model[2].weight == 0)
    assert not any(p.requires_grad or p.grad is not None for p in result.model.parameters())
    torch.testing.assert_close(torch.load(result.checkpoint), result.model.state_dict())


class Detach(nn.Module):
    def forward(self, features):
        return features.detach()


@pytest.mark.parametrize(
    ("change_model", "expected_count"),
    [
        (lambda model: model, 1),
        (lambda model: model.bfloat16(), 0),
        (lambda model: model.insert(3, Detach()), 0),
    ],
)
def test_only_float32_weights_with_a_gradient_are_tuned(change_model, expected_count):
    example = create_images(torch.arange(2))
    head = Head(Classifier(change_model(create_model()), "model"), OutputSpec("logits"), example)
    assert len(find_tunable_weights(head, example)) == expected_count
