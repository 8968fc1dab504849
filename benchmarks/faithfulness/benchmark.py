"""One pretrained model with a directory of images, and the statistics that the tables share."""

import copy

import numpy as np
import timm
import torch
from PIL import Image
from scipy import stats

import deepshap
from deepshap import metrics

MODELS = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "ViT-Ti": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "ViT-B": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "MobileNetV3-S": "mobilenetv3_small_100.lamb_in1k",
}
FILLS = ("blur", "grey")
STEPS = 8


def format_interval(samples, sign=""):
    """Return the mean with the half-width of its 95% confidence interval."""
    half_width = stats.sem(samples) * stats.t.ppf(0.975, len(samples) - 1)
    return f"{np.mean(samples):{sign}.3f} ± {half_width:.3f}"


def format_ratio(numerators, denominators):
    """Return the ratio of means on the images that both have, with a paired bootstrap interval."""

    def divide_means(first, second, axis=0):
        return first.mean(axis) / second.mean(axis)

    pair = numerators[: len(denominators)], denominators
    result = stats.bootstrap(pair, divide_means, paired=True, method="percentile", rng=0)
    low, high = result.confidence_interval
    return f"{divide_means(*pair):.2f} ({low:.2f} to {high:.2f})"


class Benchmark:
    """The model `name`, the preprocessed `images` and each image's top class in `targets`."""

    def __init__(self, name, options):
        self.name, self.options = name, options
        self.patch_size = 16 if name.startswith("ViT") else None
        self.model = timm.create_model(MODELS[name], pretrained=True)
        self.model.eval().requires_grad_(False).to(options.device)
        self.config = timm.data.resolve_model_data_config(self.model)
        suffixes = Image.registered_extensions()
        paths = sorted(
            path for path in options.images.rglob("*") if path.suffix.lower() in suffixes
        )
        # File names sort by class, so without a shuffle the first images would all be animals.
        paths = np.random.default_rng(0).permutation(paths)[: options.count]
        transform = timm.data.create_transform(**self.config)
        images = [transform(Image.open(path).convert("RGB")) for path in paths]
        self.images = torch.stack(images).to(options.device)
        self._dtype = getattr(torch, options.dtype)
        self._inference_model = copy.deepcopy(self.model)
        self._inference_model.to(self._dtype, memory_format=torch.channels_last)
        logits = torch.cat([self.model(batch) for batch in self.images.split(8)])
        self.targets = logits.argmax(1).cpu()

    def compute_logits(self, batch):
        """Call the model in the chosen precision, for curves and games, which need no gradient."""
        batch = batch.to(self.images.device, self._dtype, memory_format=torch.channels_last)
        return self._inference_model(batch).float()

    def explain_images(self, images, targets, **settings):
        """Explain with the chosen score, and otherwise with the defaults and `settings`."""
        settings = {"score": self.options.score} | settings
        return deepshap.explain(self.model, images, targets=targets, **settings)

    def compute_areas(self, maps):
        """Return the area between the curves of the first N images, for smoothed maps (N, H, W)."""
        images, targets = self.images[: len(maps)], self.targets[: len(maps), None]
        settings = {"targets": targets, "steps": STEPS, "smoothing": 0, "returns": "logits"}
        curves = [
            metrics.faithfulness(self.compute_logits, maps, images, fill=fill, **settings)
            for fill in self.options.fills
        ]
        return np.mean([curve.area[:, 0].numpy() for curve in curves], 0)
