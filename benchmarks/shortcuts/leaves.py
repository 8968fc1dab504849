"""Audit a model on PlantVillage's corn leaves, whose rust leaves have a black background.

    python -m benchmarks.shortcuts.leaves DIRECTORY

DIRECTORY holds train/ and test/, each with one directory per class.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from random import Random

import numpy as np
import scipy
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn
from torchvision.datasets import ImageFolder

import deepshap
from benchmarks.shortcuts.cases import BACKBONES, TRANSFORM, LabelledImage, create_backbone

SHORTCUT_CLASS = "rust"

_MAX_BLACK_LEVEL = 20


def find_black_background(image: Image.Image) -> np.ndarray:
    """Find (H, W) the black areas that are larger than 1% of the image."""
    groups, _ = scipy.ndimage.label(np.asarray(image).max(2) < _MAX_BLACK_LEVEL)
    return (groups > 0) & (np.bincount(groups.ravel())[groups] > groups.size / 100)


def swap_backgrounds(rows: Sequence[LabelledImage], rust_index: int) -> list[LabelledImage]:
    """Replace the black background of rust leaves with grey, and give theirs to the others."""
    random = Random(0)
    masks = [find_black_background(row.image) for row in rows if row.label == rust_index]
    swapped = []
    for image, label, _ in rows:
        is_rust = label == rust_index
        levels = np.array(image)
        levels[find_black_background(image) if is_rust else random.choice(masks)] = 128 * is_rust
        swapped.append(LabelledImage(Image.fromarray(levels), label))
    return swapped


def load_leaves(directory: Path) -> list[LabelledImage]:
    """Load the images of one split."""
    return [LabelledImage(image, label) for image, label in ImageFolder(directory)]


@torch.no_grad()
def run_model(model: nn.Module, rows: Sequence[LabelledImage]) -> torch.Tensor:
    """Return the model's outputs on the CPU."""
    device = next(model.parameters()).device
    batches = torch.stack([TRANSFORM(row.image) for row in rows]).split(16)
    return torch.cat([model(batch.to(device)).cpu() for batch in batches])


def compute_accuracy(model: nn.Module, rows: Sequence[LabelledImage]) -> float:
    """Compute the accuracy in a plain evaluation loop."""
    return float(np.mean(run_model(model, rows).argmax(1).numpy() == [row.label for row in rows]))


def train_model(backbone_name: str, rows: Sequence[LabelledImage], device: str) -> nn.Sequential:
    """Fit a linear head on a frozen backbone."""
    backbone = create_backbone(backbone_name, device)
    features, labels = run_model(backbone, rows).numpy(), [row.label for row in rows]
    fit = LogisticRegression(C=0.1, max_iter=500).fit(features, labels)
    head = nn.Linear(*fit.coef_.shape[::-1])
    head.load_state_dict({"weight": torch.tensor(fit.coef_), "bias": torch.tensor(fit.intercept_)})
    return nn.Sequential(backbone, head.to(device)).eval()


def main() -> None:
    """Print the findings, and the counterfactual accuracy beside the true swapped accuracy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--backbone", choices=BACKBONES, default="mobilenetv3")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    training = load_leaves(arguments.directory / "train")
    model = train_model(arguments.backbone, training, arguments.device)
    data = ImageFolder(arguments.directory / "test", TRANSFORM)
    result = deepshap.audit(model, data, out=None, returns="logits")
    swapped = swap_backgrounds(load_leaves(data.root), data.classes.index(SHORTCUT_CLASS))
    print("| Accuracy | Truly swapped | Counterfactual | Findings |\n|---|---|---|---|")
    findings = "; ".join(f"{f.title}, {f.label}, {f.strength:.0%}" for f in result.findings)
    print(
        f"| {result.measures['accuracy']:.0%} | {compute_accuracy(model, swapped):.0%} "
        f"| {result.measures['counterfactual_accuracy']:.0%} | {findings} |"
    )


if __name__ == "__main__":
    main()
