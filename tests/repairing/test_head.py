import pytest
import timm
import torch
from torch import nn
from torch.nn.utils import parametrizations

from deepshap import DeepShapError
from deepshap.core.outputs import OutputSpec
from deepshap.models.classifier import Classifier
from deepshap.repairing.head import Head

INPUTS = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def create_cnn(*layers):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), *layers).eval()


def create_pooling():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def create_head(model, returns="logits"):
    return Head(Classifier(model, "model"), OutputSpec(returns), INPUTS[:2])


def create_positive_convolution():
    layer = nn.Conv2d(4, 2, 1)
    nn.init.constant_(layer.bias, 10)
    return layer


def create_vit():
    sizes = {"img_size": 32, "embed_dim": 12, "depth": 1}
    return timm.create_model("vit_tiny_patch16_224", num_classes=3, **sizes).eval()


MODELS = {
    "linear": lambda: create_cnn(create_pooling(), nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 3)),
    "no bias": lambda: create_cnn(create_pooling(), nn.Linear(4, 3, bias=False)),
    "convolution, pooling": lambda: create_cnn(nn.Conv2d(4, 3, 1), create_pooling()),
    "pooling, convolution": lambda: create_cnn(
        nn.AdaptiveMaxPool2d(1), nn.Conv2d(4, 3, 1), nn.Flatten()
    ),
    "vit": create_vit,
}


@pytest.mark.parametrize("name", MODELS)
def test_new_parameters_map_the_features_to_the_copys_outputs(name):
    model = MODELS[name]()
    expected_original = model(INPUTS)
    head = create_head(model)
    runner = head.create_feature_runner(batch_size=2)
    with runner.preserve_state():
        features = runner((INPUTS,))
    weight, bias = torch.randn_like(head.weight), None if head.bias is None else torch.randn(3)

    head.set_parameters(weight, bias)

    expected = nn.functional.linear(features, weight, bias)
    torch.testing.assert_close(head.classifier.model(INPUTS), expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(model(INPUTS), expected_original)


@pytest.mark.parametrize(
    ("activation", "returns", "is_exclusive"),
    [
        (nn.Softmax(1), "probabilities", True),
        (nn.Sigmoid(), "probabilities", False),
        (nn.LogSoftmax(1), "logits", True),
        (nn.Identity(), "multilabel", False),
    ],
)
def test_the_activation_determines_the_loss(activation, returns, is_exclusive):
    model = create_cnn(create_pooling(), nn.Linear(4, 3), activation)
    assert create_head(model, returns).is_exclusive is is_exclusive


OTHER_MODELS = {
    "inactive relu": lambda: create_cnn(create_positive_convolution(), nn.ReLU(), create_pooling()),
    "max pooling": lambda: create_cnn(nn.Conv2d(4, 2, 1), nn.AdaptiveMaxPool2d(1), nn.Flatten()),
    "3x3 convolution": lambda: create_cnn(nn.Conv2d(4, 2, 3), create_pooling()),
    "weight norm": lambda: create_cnn(
        create_pooling(), parametrizations.weight_norm(nn.Linear(4, 2))
    ),
    "shared layer": lambda: create_cnn(create_pooling(), *[nn.Linear(4, 4)] * 2),
    "function": lambda: lambda images: images.mean((2, 3)),
}


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_another_head_is_refused_in_one_line_that_names_the_transform(name):
    with pytest.raises(DeepShapError, match=r"^[^\n]*as_transform\(\)[^\n]*$"):
        create_head(OTHER_MODELS[name]())
