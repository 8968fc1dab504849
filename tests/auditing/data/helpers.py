"""Small data sets, and the true classes that the audit reads from them."""

from pathlib import Path

import numpy as np
from PIL import Image
from torchvision import transforms

from deepshap.auditing.data.ground_truth import GroundTruthResolver
from deepshap.auditing.data.sources import open_data

TRANSFORM = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])


def write_images(*names, mode="RGB", **save_options):
    """Write a different 12 × 10 noise image to each path."""
    for name in names:
        pixels = np.random.default_rng(list(name.encode())).integers(0, 256, (10, 12, 4), np.uint8)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).convert(mode).save(name, **save_options)


def create_files(*names):
    """Create empty files, for tests that decode nothing."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def load_all(data, **columns):
    """Return every loaded sample by its name."""
    with open_data(data, **columns) as source:
        loaded = {sample.name: source.load(sample) for sample in source.samples}
        assert len(loaded) == len(source.samples)
        return loaded


def resolve_classes(data, output_count, labels=None, returns=None, **columns):
    """Return the resolver, and each sample's true class indices or None."""
    with open_data(data, **columns) as source:
        resolver = GroundTruthResolver(source, labels and tuple(labels), output_count, returns)
        truths = [
            resolver.resolve_sample(sample, source.load(sample).target) for sample in source.samples
        ]
    return resolver, [truth and truth.classes for truth in truths]
