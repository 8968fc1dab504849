"""Images of two classes, the second with a mark, and a model that looks only at the mark."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from deepshap.auditing.shortcuts.image_tensors import convert_to_pil
from tests.auditing.shortcuts.synthetic import (
    LABELS,
    SIDE,
    add_marks,
    create_images,
    detect_mark,
)

IMAGE_COUNT = 48
OPTIONS = {"returns": "logits", "references": torch.full((1, 3, SIDE, SIDE), 0.5)}


def create_dataset(marked_class=1, seed=0, count=IMAGE_COUNT):
    """The second class is redder. With `marked_class` 0, the mark is swapped."""
    images, classes = create_images(count, seed=seed), torch.arange(count) % 2
    images[:, 0] += 0.2 * classes[:, None, None] - 0.1
    return TensorDataset(add_marks(images, range(marked_class, count, 2)), classes)


def save_dataset(directory):
    for index, (image, label) in enumerate(create_dataset()):
        (directory / LABELS[label]).mkdir(parents=True, exist_ok=True)
        convert_to_pil(image).save(directory / LABELS[label] / f"{index:02}.png")


class MarkModel(nn.Module):
    """Its features are the mark and, unless `sees_colour` is false, the redness."""

    def __init__(self, output_count=2, sees_colour=True):
        super().__init__()
        self.register_buffer("colour_gain", torch.tensor(5.0 * sees_colour))
        self.head = nn.Linear(2, output_count)
        signs = torch.tensor([-1.0, 1.0][-output_count:])
        self.head.weight.data = signs[:, None] * torch.tensor([4.0, 0.0])
        self.head.bias.data = signs * -2

    def forward(self, images):
        redness = (images[:, 0] - images[:, 1]).mean((1, 2)) * self.colour_gain
        return self.head(torch.stack([detect_mark(images), redness], 1))


@torch.no_grad()
def compute_accuracy(model, marked_class):
    """Run a plain evaluation loop on new images, with the true mark."""
    images, classes = create_dataset(marked_class, seed=1).tensors
    logits = model(images)
    predictions = logits.argmax(1) if logits.shape[1] > 1 else logits[:, 0] > 0
    return (predictions == classes).float().mean().item()
