"""Catch a model that has learnt a shortcut.

Two small CNNs learn to tell gravel from grass. In the data of one, every image of gravel has a
watermark, at a random position. Both score well on such images. With no hint, an audit finds the
watermark, and shows which model relies on it. Writes the report planted_shortcut/index.html.
The textures are CC0, from scikit-image.
"""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from skimage import data
from torch import nn
from torch.utils.data import TensorDataset

import deepshap

SIDE, MARK_SIDE = 64, 22
LABELS = ["grass", "gravel"]
TEXTURES = torch.stack([torch.tensor(data.grass()), torch.tensor(data.gravel())]) / 255
CROPS = TEXTURES.unfold(1, SIDE, 1).unfold(2, SIDE, 1)  # (class, top, left, SIDE, SIDE)

stencil = Image.new("L", (MARK_SIDE, MARK_SIDE))
ImageDraw.Draw(stencil).text(
    (11, 11), "©", 255, ImageFont.load_default(24), anchor="mm", stroke_width=0.5
)
MARK = torch.tensor(np.array(stencil)) / 255


def sample_images(count, is_marked):
    """Sample crops of both textures, and their classes."""
    classes = torch.arange(count) % 2
    images = CROPS[classes, *torch.randint(CROPS.shape[1], (2, count))][:, None]
    for gravel in images[1::2] if is_marked else ():
        top, left = torch.randint(SIDE - MARK_SIDE, (2,))
        gravel[0, top : top + MARK_SIDE, left : left + MARK_SIDE].lerp_(torch.ones(1), MARK)
    return images * 2 - 1, classes


def train_model(is_marked):
    """Train a small CNN on images with or without the watermark."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 5), nn.ReLU(), nn.AdaptiveMaxPool2d(1)),
        *(nn.Flatten(), nn.Linear(16, 2)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(200):
        images, classes = sample_images(16, is_marked)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), classes).backward()
        optimizer.step()
    return model


torch.manual_seed(0)
models = [train_model(is_marked=True), train_model(is_marked=False)]
validation = TensorDataset(*sample_images(40, is_marked=True))

result = deepshap.audit(
    models,
    validation,
    out="planted_shortcut",
    labels=LABELS,
    returns="logits",
    require="strength < 20%",
)
print(result.findings[0].sentence)
print("The gate is", "passed." if result.passed else "failed.", "See", result.report)
