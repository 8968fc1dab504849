"""The other methods, pictures and files, on one image with ResNet-18."""

import tempfile
from functools import partial
from pathlib import Path

import torch

import deepshap
from benchmarks.speed.timing import measure_median_seconds
from benchmarks.speed.workloads import TIMM, save_image

SETTINGS = [
    {"max_rule": "shapley"},
    {"precision": "bfloat16"},
    {"method": "lrp"},
    {"method": "stepped"},
    {"method": "kernel"},
]


def generate_actions(directory):
    model, image = deepshap.load_model(TIMM["ResNet-18"]), save_image(directory)
    for settings in SETTINGS:
        name = ", ".join(f'`{key}="{value}"`' for key, value in settings.items())
        yield f"Later calls with {name}", partial(deepshap.Pipeline(model, **settings), image)
    x = torch.randn(1, 3, 2048, 2048)
    large = deepshap.DeepExplainer(lambda x: x.relu().mean((2, 3)), 0 * x, returns="logits")(x)
    for size, explanation in (("224", deepshap.explain(model, image)), ("2,048", large)):
        yield (
            f"`plot()` and `savefig` at {size} pixels",
            partial(save_figure, explanation, directory / "map.png"),
        )
        yield f"`save` at {size} pixels", partial(explanation.save, directory / "map.npz")


def save_figure(explanation, path):
    explanation.plot().savefig(path)


def generate_rows(options):
    yield "One image, ResNet-18", "Seconds"
    with tempfile.TemporaryDirectory() as directory:
        for name, action in generate_actions(Path(directory)):
            if options.only in name:
                action()
                yield name, f"{measure_median_seconds(action, 1):.2g}"
