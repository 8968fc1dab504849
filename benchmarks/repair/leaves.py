"""Repair a model of PlantVillage's corn leaves, whose rust leaves have a black background.

    python -m benchmarks.repair.leaves DIRECTORY [--weights FILE]

DIRECTORY holds train/, val/ and test/. The model is audited and repaired on val/, and measured on
test/. Without --weights, a linear head is trained on train/.
"""

import argparse
from pathlib import Path

import timm
import torch
from torchvision.datasets import ImageFolder

from benchmarks.repair.measuring import add_device_arguments, audit_and_repair, format_time_ratios
from benchmarks.shortcuts.cases import BACKBONES, TRANSFORM
from benchmarks.shortcuts.leaves import (
    SHORTCUT_CLASS,
    compute_accuracy,
    load_leaves,
    swap_backgrounds,
    train_model,
)


def main() -> None:
    """Print the ordinary and the truly swapped accuracy, before and after the repair."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--backbone", choices=BACKBONES, default="mobilenetv3")
    parser.add_argument("--weights", type=Path, help="a state dict of the fine-tuned timm model")
    parser.add_argument("--split", default="val", help="the images to audit and repair on")
    add_device_arguments(parser)
    arguments = parser.parse_args()
    data = ImageFolder(arguments.directory / arguments.split, TRANSFORM)
    if arguments.weights:
        model = timm.create_model(BACKBONES[arguments.backbone], num_classes=len(data.classes))
        model.load_state_dict(torch.load(arguments.weights, "cpu"))
        model.eval().to(arguments.device)
    else:
        training = load_leaves(arguments.directory / "train")
        model = train_model(arguments.backbone, training, arguments.device)
    repaired, run = audit_and_repair(
        model, data, returns="logits", num_workers=arguments.num_workers
    )
    rows = load_leaves(arguments.directory / "test")
    swapped = swap_backgrounds(rows, data.classes.index(SHORTCUT_CLASS))
    before, after = (
        f"{compute_accuracy(version, rows):.1%}, {compute_accuracy(version, swapped):.1%}"
        for version in (model, repaired)
    )
    print("| Finding | Before: ordinary, swapped | Repaired | Time: wall clock, CPU |")
    print(
        f"|---|---|---|---|\n| {run['finding']} | {before} | {after} | {format_time_ratios(run)} |"
    )


if __name__ == "__main__":
    main()
