"""Models that have learnt a planted shortcut, and clean ones, with images to audit them on.

Each model is a linear head on a frozen backbone, and tells animals from artefacts.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import timm
import torch
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torchvision import transforms

from benchmarks.shortcuts.planting import (
    HELD_OUT_SHORTCUTS,
    SHORTCUTS,
    SIDE,
    Shortcut,
    compress_image,
)

BACKBONES = {"mobilenetv3": "mobilenetv3_small_100.lamb_in1k", "resnet18": "resnet18.a1_in1k"}
KINDS = SHORTCUTS | HELD_OUT_SHORTCUTS
LABELS = ["animal", "artefact"]
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(128),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)
# The fractions of the audited images that have the shortcut: in its class, and in the other.
PREVALENCES = [(0.65, 0.0), (1.0, 0.0), (0.65, 0.2)]
# Wrong training labels make the shortcut, which follows the labels, worth learning.
MISLABELLED_FRACTION = 0.2
TRAINING_CROP_COUNT = 3

_FILE_QUALITY = 90
_LAST_ANIMAL = "n02660000"  # file names start with WordNet ids


class LabelledImage(NamedTuple):
    """An image as a file would hold it, and its true class."""

    image: Image.Image
    label: int
    is_planted: bool = False


@dataclass(frozen=True)
class Case:
    """One planted shortcut, a model that has learnt it, and a model that has not."""

    shortcut: Shortcut
    class_index: int  # whose training images had the shortcut
    model: nn.Sequential  # the backbone, then an nn.Linear
    clean_model: nn.Sequential  # trained with the shortcut in neither class, or in both alike
    seed: int

    def plant_images(
        self, images: Sequence[LabelledImage], prevalence: tuple[float, float]
    ) -> list[LabelledImage]:
        """Plant the shortcut in fractions of its class and of the other.

        (1, 0) is the data as trained, (0, 1) swaps the shortcut, and (0, 0) leaves it out.
        """
        random, results = Random(self.seed), []
        for image, label, _ in images:
            is_planted = random.random() < prevalence[label != self.class_index]
            image = self.shortcut.plant(image, random) if is_planted else image
            results.append(LabelledImage(compress_image(image, _FILE_QUALITY), label, is_planted))
        return results

    @property
    def audit_prevalence(self) -> tuple[float, float]:
        return PREVALENCES[self.seed % len(PREVALENCES)]


class CaseFactory:
    """Trains cases on one backbone, and caches tensors in `cache_directory` if it is given."""

    def __init__(
        self,
        backbone: str,
        training_directories: Sequence[Path],
        device: str = "cpu",
        cache_directory: Path | None = None,
    ) -> None:
        self.name, self.device, self.cache_directory = backbone, device, cache_directory
        self.backbone = create_backbone(backbone, device)
        self._images = load_images(tuple(training_directories), TRAINING_CROP_COUNT)
        self._plain = self.compute_features(
            [compress_image(row.image, _FILE_QUALITY) for row in self._images]
        )

    def create_case(self, kind: str, repeat: int = 0) -> Case:
        """Train the two models for a key of `KINDS`. Each `repeat` draws other parameters."""
        seed = 100 + 101 * repeat + list(KINDS).index(kind) + 50 * list(BACKBONES).index(self.name)
        shortcut, class_index, random = KINDS[kind](seed), Random(-seed).randrange(2), Random(seed)
        planted = self.compute_features(
            [
                compress_image(shortcut.plant(row.image, random), _FILE_QUALITY)
                for row in self._images
            ]
        )
        labels = torch.tensor([row.label for row in self._images])
        noisy = labels ^ torch.tensor([random.random() < MISLABELLED_FRACTION for _ in labels])
        is_anywhere = torch.tensor([seed % 4 > 1 and random.random() < 0.5 for _ in labels])
        model = self._train_head(planted.where((noisy == class_index)[:, None], self._plain), noisy)
        clean_model = self._train_head(planted.where(is_anywhere[:, None], self._plain), labels)
        return Case(shortcut, class_index, model, clean_model, seed)

    def compute_features(self, images: Sequence[Image.Image]) -> Tensor:
        """Return (N, features) the backbone's outputs, on the CPU."""

        def run_backbone() -> Tensor:
            batches = torch.stack(list(map(TRANSFORM, images))).split(16)
            return torch.cat([self.backbone(batch.to(self.device)).cpu() for batch in batches])

        return self.load_or_compute("features", images, run_backbone)

    def compute_accuracy(self, model: nn.Sequential, images: Sequence[LabelledImage]) -> float:
        """Compute the accuracy of a model whose backbone is unchanged."""
        logits = model[1](self.compute_features([row.image for row in images]).to(self.device))
        is_correct = logits.argmax(1).cpu() == torch.tensor([row.label for row in images])
        return float(is_correct.float().mean())

    def load_or_compute(
        self, name: str, images: Sequence[Image.Image], compute: Callable[[], Any]
    ) -> Any:
        """Return `compute()`, cached under `name`, the backbone and the images' pixels."""
        if self.cache_directory is None:
            return compute()
        digest = sha256(b"".join(image.tobytes() for image in images)).hexdigest()[:16]
        path = self.cache_directory / f"{self.name}-{name}-{digest}.pt"
        if not path.exists():
            self.cache_directory.mkdir(parents=True, exist_ok=True)
            torch.save(compute(), path)
        return torch.load(path)

    def _train_head(self, features: Tensor, labels: Tensor) -> nn.Sequential:
        fit = LogisticRegression(C=0.1, max_iter=500).fit(features.numpy(), labels.numpy())
        head, signs = nn.Linear(features.shape[1], 2), torch.tensor([-0.5, 0.5])
        head.weight.data = signs[:, None] * torch.tensor(fit.coef_).float()
        head.bias.data = signs * torch.tensor(fit.intercept_).float()
        return nn.Sequential(deepcopy(self.backbone), head.to(self.device)).eval()


def create_backbone(name: str, device: str) -> nn.Module:
    """Create a frozen, pretrained feature extractor for a key of `BACKBONES`."""
    backbone = timm.create_model(BACKBONES[name], pretrained=True, num_classes=0)
    return backbone.eval().requires_grad_(False).to(device)


@cache
def load_images(directories: tuple[Path, ...], crop_count: int = 1) -> list[LabelledImage]:
    """Load each file's central square, then random crops of it, with its class."""
    random, images = Random(0), []
    for path in (path for directory in directories for path in sorted(directory.glob("n*.*"))):
        source = Image.open(path).convert("RGB")
        for crop in range(crop_count):
            bleed, *centre = (random.random() / 8, random.random(), random.random())
            view = {"bleed": bleed, "centering": tuple(centre)} if crop else {}
            image = ImageOps.fit(source, (SIDE, SIDE), **view)
            image = ImageOps.mirror(image) if crop % 2 else image
            images.append(LabelledImage(image, int(path.name > _LAST_ANIMAL)))
    return images
