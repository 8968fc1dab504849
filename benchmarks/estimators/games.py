"""Superpixel games of real classifiers, each with Shapley values to score estimates against.

A game has four outputs: the image's top three logits and its top probability.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from skimage.filters import gaussian
from skimage.segmentation import slic

# Model, image side, and the calls spent on the truth.
MOBILENET = ("mobilenetv3_small_100.lamb_in1k", 128, 65_536)
RESNET = ("resnet18.a1_in1k", 64, 32_768)

# Model, the image's index in its directory, and the superpixels asked of SLIC.
TUNING = [(MOBILENET, 6, 49), (MOBILENET, 14, 72), (MOBILENET, 24, 110)]
HELD_OUT = [
    (MOBILENET, 7, 49),
    (MOBILENET, 11, 64),
    (MOBILENET, 21, 90),
    (MOBILENET, 25, 105),
    (RESNET, 38, 56),
]


class TableGame:
    """A fully tabulated game: `values[mask]`, where bit i of `mask` keeps player i."""

    def __init__(self, path: Path) -> None:
        self.name = path.stem
        self.table = np.load(path)["values"].astype(float)
        self.players = len(self.table).bit_length() - 1

    def __call__(self, coalitions: np.ndarray) -> np.ndarray:
        return self.table[coalitions.astype(int) @ (1 << np.arange(self.players))]

    @cached_property
    def true_value_estimates(self) -> np.ndarray:
        """The exact values (outputs, players), twice."""
        masks = np.arange(len(self.table))
        sizes = np.bitwise_count(masks)
        share = 1 / (self.players * np.bincount(sizes[: len(masks) // 2]))
        without = [masks[masks >> player & 1 == 0] for player in range(self.players)]
        exact = [
            share[sizes[rest]] @ (self.table[rest | 1 << player] - self.table[rest])
            for player, rest in enumerate(without)
        ]
        return np.stack([np.transpose(exact)] * 2)


@dataclass
class ImageGame:
    """A classifier on an image whose absent superpixels are blurred."""

    model: str
    side: int
    truth_calls: int
    path: Path
    superpixels: int
    cache: Path

    def __post_init__(self) -> None:
        image = ImageOps.fit(Image.open(self.path).convert("RGB"), (self.side, self.side))
        pixels = np.asarray(image) / 255
        self.labels = torch.from_numpy(slic(pixels, self.superpixels, 30, start_label=0))
        self.images = [  # sharp and blurred, (H, W, 3)
            torch.from_numpy((array - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).float()
            for array in (pixels, gaussian(pixels, self.side / 12, channel_axis=-1))
        ]
        self.players = int(self.labels.max()) + 1
        self.name = f"{self.model.split('.')[0]}-{self.path.stem}-{self.players}"
        self._top = self._compute_logits(np.ones((1, self.players), bool))[0].topk(3).indices
        self._worth_cache: dict[bytes, np.ndarray] = {}

    def __call__(self, coalitions: np.ndarray) -> np.ndarray:
        coalitions = coalitions.astype(bool)
        uncached = {
            row.tobytes(): row for row in coalitions if row.tobytes() not in self._worth_cache
        }
        if uncached:
            logits = self._compute_logits(np.stack(list(uncached.values())))
            outputs = torch.cat([logits[:, self._top], logits.softmax(1)[:, self._top[:1]]], 1)
            self._worth_cache.update(zip(uncached, outputs.double().numpy(), strict=True))
        return np.stack([self._worth_cache[row.tobytes()] for row in coalitions])

    @torch.no_grad()
    def _compute_logits(self, coalitions: np.ndarray) -> torch.Tensor:
        model = _load_frozen_model(self.model, self.side)
        return torch.cat(
            [
                model(torch.where(members[:, self.labels, None], *self.images).permute(0, 3, 1, 2))
                for members in torch.from_numpy(coalitions).split(32)
            ]
        )

    @cached_property
    def true_value_estimates(self) -> np.ndarray:
        """Two independent estimates (outputs, players); their mean is the truth.

        Both are plain regressions on coalitions that no scored estimator sees, so their error
        adds equally to every estimator's, and their difference measures it.
        """
        path = self.cache / f"{self.name}.npz"
        if not path.exists():
            random = np.random.default_rng(20_170_522)
            sizes = random.integers(1, self.players, (self.truth_calls // 2, 1))
            pairs = random.random((len(sizes), self.players)).argsort(1) < sizes
            np.savez_compressed(path, pairs=pairs, odd=(self(pairs) - self(~pairs)) / 2)
        stored = np.load(path)
        full = np.ones((1, self.players), bool)
        total = (self(full) - self(~full))[0]
        parts = zip(np.split(stored["pairs"], 2), np.split(stored["odd"], 2), strict=True)
        return np.stack([_fit_regression(pairs, odd, total) for pairs, odd in parts])


def _fit_regression(pairs: np.ndarray, odd: np.ndarray, total: np.ndarray) -> np.ndarray:
    players = pairs.shape[1]
    share = pairs.mean(1, keepdims=True)
    root_weight = (share * (1 - share)) ** -0.5
    design, target = (pairs - share) * root_weight, (odd - (share - 0.5) * total) * root_weight
    return (np.linalg.lstsq(design, target, rcond=1e-10)[0] + total / players).T


@cache
def _load_frozen_model(name: str, side: int) -> torch.nn.Module:
    model = timm.create_model(name, pretrained=True).eval().to(memory_format=torch.channels_last)
    return torch.jit.freeze(torch.jit.trace(model, torch.zeros(2, 3, side, side)))


def create_image_games(specifications: list, image_directory: Path, cache: Path) -> list[ImageGame]:
    files = sorted(image_directory.iterdir())
    cache.mkdir(parents=True, exist_ok=True)
    return [
        ImageGame(*model, files[index % len(files)], superpixels, cache)
        for model, index, superpixels in specifications
    ]
