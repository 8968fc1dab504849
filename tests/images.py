"""Images, small classifiers and synthetic explanations for the tests."""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from deepshap import Explanation

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
PREPROCESS = transforms.Compose(
    [
        transforms.Resize(36),
        transforms.CenterCrop(32),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
)


def create_image(width=90, height=60, seed=0):
    """Return a smooth, asymmetric RGB image."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def to_pixel_tensor(image):
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255


def create_small_cnn(classes=3):
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, classes)).eval()


def create_explanation(values, **fields):
    """Return an additive explanation with `values` (N, T, *input shape)."""
    row_count, target_count = values.shape[:2]
    probabilities = torch.arange(target_count + 1.0, 0, -1).softmax(0).repeat(row_count, 1)
    defaults = {
        "values": values,
        "targets": torch.arange(target_count).repeat(row_count, 1),
        "outputs": values.flatten(2).sum(2) + 1,
        "base_values": torch.ones(row_count, target_count),
        "method": "deep",
        "inputs": torch.zeros_like(values[:, 0]),
        "probabilities": probabilities[:, :target_count],
        "class_probabilities": probabilities,
    }
    return Explanation(**defaults | fields)
