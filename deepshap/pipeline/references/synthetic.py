"""Synthetic reference images, as pixels in [0, 1]."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from deepshap.core.filters import apply_gaussian_blur

PER_INPUT_KINDS = ("mixed", "blur", "mean")  # these depend on the input's pixels
REFERENCE_COUNT = 8
_DEFOCUS_SIGMA = 0.01  # as a fraction of each side
_LEAF_COUNT = 80
_MIN_LEAF_RADIUS = 0.06  # as a fraction of each side

_Sampler = Callable[[tuple[int, ...], np.random.Generator], np.ndarray]


def draw_shared_references(kind: str, shape: Sequence[int], seed: int) -> Tensor:
    """Return the images (K, *shape) of `kind` that are the same for every input. K may be 0."""
    if kind == "neutral":  # sharp leaves alone would all resemble the same few classes
        sharp, soft = _draw_images(_draw_dead_leaves, tuple(shape), seed).chunk(2)
        return torch.cat([sharp, _blur_relative(soft, _DEFOCUS_SIGMA).clamp(0, 1)])
    if kind in ("leaves", "noise", "mixed"):
        sampler = _draw_noise if kind == "noise" else _draw_dead_leaves
        count = REFERENCE_COUNT // 2 if kind == "mixed" else REFERENCE_COUNT
        return _draw_images(sampler, tuple(shape), seed)[:count].clone()
    return torch.zeros(int(kind == "black"), *shape)


def draw_per_input_references(kind: str, pixels: Tensor, seed: int) -> Tensor:
    """Return the images (K, C, *spatial) of `kind` that derive from `pixels`. K may be 0."""
    pixels = pixels.float()[None]
    if kind == "mean":
        return pixels.mean(tuple(range(2, pixels.ndim)), keepdim=True).expand_as(pixels)
    if kind not in PER_INPUT_KINDS:
        return pixels[:0]
    blurred = _blur_relative(pixels, 0.05).clamp(*pixels.aminmax())
    if kind == "blur":
        return blurred
    leaves = _draw_images(_draw_dead_leaves, tuple(pixels.shape[1:]), seed)[REFERENCE_COUNT // 2 :]
    band_passed = _blur_relative(leaves, 0.015) - _blur_relative(leaves, 0.08)
    return (blurred + band_passed).clamp(blurred.clamp(max=0), blurred.clamp(min=1))


def _blur_relative(images: Tensor, relative_sigma: float) -> Tensor:
    return apply_gaussian_blur(images, [relative_sigma * side for side in images.shape[2:]])


@lru_cache(maxsize=2)  # "mixed" needs them for each input, of one model or of two
def _draw_images(sampler: _Sampler, shape: tuple[int, ...], seed: int) -> Tensor:
    rng = np.random.default_rng(seed)
    images = [torch.from_numpy(sampler(shape, rng)).float() for _ in range(REFERENCE_COUNT)]
    return torch.stack(images).clamp(0, 1).contiguous()


def _draw_dead_leaves(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw overlapping textured ellipses of all sizes: the dead leaves model of natural images.

    The result has a photograph's edges, surfaces and muted colours, but no recognisable object.
    """
    channel_count, *sides = shape
    background = rng.normal(0.46, 0.1) + rng.normal(0, 0.05, channel_count)
    image = np.full((*sides, channel_count), background)
    coordinates = [(np.arange(side) + 0.5) / side for side in sides]
    for _ in range(_LEAF_COUNT):
        radius = min(_MIN_LEAF_RADIUS * (1 + rng.pareto(1.4)), 0.5)
        # A leaf is the image of the unit ball under `matrix`, so its extents are the rows' norms.
        matrix = radius * rng.normal(np.eye(len(sides)), 0.4)
        offsets = [axis - rng.random() for axis in coordinates]
        box = tuple(
            slice(*offset.searchsorted([-extent, extent]))
            for offset, extent in zip(offsets, np.linalg.norm(matrix, axis=1), strict=True)
        )
        grid = np.ix_(*(offset[part] for offset, part in zip(offsets, box, strict=True)))
        inside = sum(sum(map(np.multiply, row, grid)) ** 2 for row in np.linalg.inv(matrix)) < 1
        image[box][inside] = background + rng.normal(0, 0.2) + rng.normal(0, 0.06, channel_count)
    return np.moveaxis(image, -1, 0) + 0.05 * _draw_pink_noise((1, *sides), rng)


def _draw_noise(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return 0.5 + 0.2 * _draw_pink_noise(shape, rng)


def _draw_pink_noise(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw noise of unit power whose amplitude falls as 1/frequency, as a photograph's does."""
    axes = tuple(range(1, len(shape)))
    frequency = np.sqrt(sum(axis**2 for axis in np.ix_(*map(np.fft.fftfreq, shape[1:]))))
    spectrum = np.fft.fftn(rng.standard_normal(shape), axes=axes)
    noise = np.fft.ifftn(spectrum / frequency.clip(min=1 / max(shape[1:])), axes=axes).real
    return noise / np.sqrt(np.mean(noise**2))
