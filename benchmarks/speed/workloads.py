"""The jobs that are timed. Weights are pretrained where that is possible; the data is noise."""

from pathlib import Path
from typing import NamedTuple

import skimage.data
import timm
import torch
from PIL import Image
from torch import nn

TIMM = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "ViT-Ti": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "ViT-B/16": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
}


class Workload(NamedTuple):
    model: str
    inputs: int
    references: int
    targets: int = 1
    precision: str | None = None
    size: int = 224

    def __str__(self):
        extras = {
            f"top {self.targets}": self.targets > 1,
            self.precision: self.precision,
            f"{self.size:,} pixels": self.size != 224,
        }
        counts = f"{self.inputs:,} × {self.references:,}"
        return ", ".join([self.model, counts, *filter(extras.get, extras)])

    def build_job(self, options):
        """The model, inputs, references, and the batch sizes worth trying for a peer."""
        torch.manual_seed(0)
        if self.model == "MNIST CNN":
            features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()
            head = (
                nn.MaxPool2d(2),
                nn.Flatten(),
                nn.Linear(9216, 128),
                nn.ReLU(),
                nn.Linear(128, 10),
            )
            model, shape, sizes = nn.Sequential(*features, *head), (1, 28, 28), (10, 25, 50, 100)
        elif self.model == "MLP":
            layers = (
                nn.Linear(30, 128),
                nn.ReLU(),
                nn.Linear(128, 128),
                nn.ReLU(),
                nn.Linear(128, 3),
            )
            model, shape, sizes = nn.Sequential(*layers), (30,), (100, 400, 2000, 10_000)
        else:
            model = timm.create_model(TIMM[self.model], pretrained=not options.random_weights)
            shape, sizes = (3, self.size, self.size), (1, 2, 4)
        inputs, references = (torch.randn(n, *shape) for n in (self.inputs, self.references))
        return model.eval(), inputs, references, sizes


def save_image(directory, number=0):
    """A JPEG of ImageNet's usual size. Each `number` gives another crop of it."""
    path = Path(directory) / f"{number:03}.jpg"
    crop = skimage.data.chelsea()[number // 20 :, number % 20 :]
    Image.fromarray(crop).resize((500, 375)).save(path, quality=90)
    return path


_IMAGE_MODELS = "ResNet-18", "ResNet-50", "EfficientNet-B0", "ConvNeXt-T", "ViT-B/16"
WORKLOADS = [
    *(Workload(name, 16, 16) for name in _IMAGE_MODELS),
    Workload("MNIST CNN", 64, 100),
    Workload("ResNet-18", 8, 16, targets=5),
    Workload("ResNet-18", 64, 1),
    Workload("MLP", 1000, 100),
]
if torch.ops.mkldnn._is_mkldnn_bf16_supported():
    WORKLOADS += [Workload(name, 16, 16, precision="bfloat16") for name in _IMAGE_MODELS[:2]]
