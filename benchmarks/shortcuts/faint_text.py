"""Audit a stock ImageNet model on images of many classes, half of which carry faint text.

    python -m benchmarks.shortcuts.faint_text DIRECTORY... [--count 200]

File names start with WordNet ids.
"""

import argparse
from pathlib import Path
from random import Random

import timm
import torch
from PIL import Image, ImageOps
from timm.data import ImageNetInfo
from torchvision import transforms

import deepshap
from benchmarks.shortcuts.cases import BACKBONES, TRANSFORM, LabelledImage
from benchmarks.shortcuts.planting import create_faint_text

SIDE = 224
STOCK_TRANSFORM = transforms.Compose(TRANSFORM.transforms[1:])


def load_imagenet_images(directories: list[Path], count: int) -> list[LabelledImage]:
    """Load the central squares of at most `count` images, with their ImageNet classes."""
    wordnet_ids = ImageNetInfo().label_names()
    paths = [path for directory in directories for path in sorted(directory.glob("n*.*"))]
    return [
        LabelledImage(
            ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE)),
            wordnet_ids.index(path.name[:9]),
        )
        for path in paths[:count]
    ]


def main() -> None:
    """Print the true accuracies without and with the text, and what the audit reports."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--backbone", choices=BACKBONES, default="mobilenetv3")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    model = timm.create_model(BACKBONES[arguments.backbone], pretrained=True)
    model.eval().requires_grad_(False).to(arguments.device)
    rows, shortcut = (
        load_imagenet_images(arguments.directories, arguments.count),
        create_faint_text(0),
    )
    labels = torch.tensor([row.label for row in rows])
    plain = torch.stack([STOCK_TRANSFORM(row.image) for row in rows])
    marked = torch.stack([STOCK_TRANSFORM(shortcut.plant(row.image, Random(0))) for row in rows])
    accuracies = []
    for inputs in (plain, marked):
        outputs = torch.cat([model(batch.to(arguments.device)) for batch in inputs.split(8)])
        accuracies.append((outputs.argmax(1).cpu() == labels).float().mean())
    plain[::2] = marked[::2]
    result = deepshap.audit(model, torch.utils.data.TensorDataset(plain, labels), out=None)
    print("| Without, with the text | Counterfactual | Findings |\n|---|---|---|")
    print(
        "| {:.0%}, {:.0%} ".format(*accuracies)
        + f"| {result.measures['counterfactual_accuracy'] or 0:.0%} "
        + f"| {' '.join(finding.sentence for finding in result.findings) or 'none'} |"
    )


if __name__ == "__main__":
    main()
