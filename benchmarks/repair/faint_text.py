"""Repair a stock ImageNet model on images of many classes, half of which carry faint text.

    python -m benchmarks.repair.faint_text DIRECTORY... --font FILE [--count 300]

File names start with WordNet ids. The first --count images are audited and repaired on. The model
is measured on the others, and on those that the repair held out, each also mirrored.
"""

import argparse
import sys
from pathlib import Path

import timm
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import nn

from benchmarks.repair.measuring import add_device_arguments, audit_and_repair, format_time_ratios
from benchmarks.shortcuts.cases import BACKBONES
from benchmarks.shortcuts.faint_text import STOCK_TRANSFORM, load_imagenet_images


def add_text(image: Image.Image, font: Path) -> Image.Image:
    """Add the watermark of ImageNet-W (Li et al., 2023) to a copy of an image of 224 pixels."""
    opacity = Image.new("L", image.size)
    ImageDraw.Draw(opacity).text((2, 90), "捷径" * 3, 128, ImageFont.truetype(font, 36))
    return Image.composite(Image.new("RGB", image.size, "white"), image, opacity)


@torch.no_grad()
def compute_accuracy(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> float:
    """Compute the accuracy in a plain evaluation loop."""
    device = next(model.parameters()).device
    predictions = torch.cat([model(batch.to(device)).argmax(1).cpu() for batch in inputs.split(8)])
    return (predictions == labels).float().mean().item()


def main() -> None:
    """Print the accuracies without and with the true text, before and after the repair."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--font", type=Path, required=True, help="such as Noto Sans CJK Regular")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--backbone", choices=BACKBONES, default="mobilenetv3")
    add_device_arguments(parser)
    arguments = parser.parse_args()
    model = timm.create_model(BACKBONES[arguments.backbone], pretrained=True)
    model.eval().to(arguments.device)
    rows = load_imagenet_images(arguments.directories, sys.maxsize)
    labels = torch.tensor([row.label for row in rows])
    images = [row.image for row in rows[: arguments.count]]
    images[1::2] = [add_text(image, arguments.font) for image in images[1::2]]
    inputs = torch.stack(list(map(STOCK_TRANSFORM, images)))
    data = torch.utils.data.TensorDataset(inputs, labels[: arguments.count])
    repaired, run = audit_and_repair(
        model, data, keep_failed=True, num_workers=arguments.num_workers
    )

    unseen = [*map(int, run["held_out"]), *range(arguments.count, len(rows))]
    images = [rows[index].image for index in unseen]
    images, labels = images + list(map(ImageOps.mirror, images)), labels[2 * unseen]
    plain = torch.stack(list(map(STOCK_TRANSFORM, images)))
    marked = torch.stack([STOCK_TRANSFORM(add_text(image, arguments.font)) for image in images])
    before, after = (
        [compute_accuracy(version, inputs, labels) for inputs in (plain, marked)]
        for version in (model, repaired)
    )
    recovery = (after[1] - before[1]) / (before[0] - before[1])
    print("| Finding | Images | Before: without, with the text | Repaired | Recovered | Time |")
    print("|---" * 6 + "|")
    print(
        f"| {run['finding']} | {len(unseen)} | {before[0]:.1%}, {before[1]:.1%} "
        f"| {after[0]:.1%}, {after[1]:.1%} | {recovery:.0%} "
        f"| {format_time_ratios(run)} |\n\n{run.get('sentence', '')}"
    )


if __name__ == "__main__":
    main()
