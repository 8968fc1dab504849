"""The Gaussian filter."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor

_MIN_SIGMA = 0.1  # a smaller σ changes nothing, even in float64


def apply_gaussian_blur(
    data: Tensor, sigmas: Sequence[float], scales: Sequence[float] = (1,)
) -> Tensor:
    """Blur the last axes of `data`. Edges are mirrored, so the sum is preserved.

    The filter is applied to cosine transforms, of which a Gaussian leaves about 2·side/σ
    frequencies. If σ is a fraction of the side, the time per pixel is the same at every size.

    Args:
        data: A tensor of any real dtype, on any device.
        sigmas: One σ per blurred axis, in pixels.
        scales: Multiples of `sigmas`, whose Gaussians are averaged with weights `scales`.

    Returns:
        A tensor of the same shape, in at least float32.
    """
    data = data.to(torch.promote_types(data.dtype, torch.float32))
    sizes = tuple(data.shape[data.ndim - len(sigmas) :])
    bases, gains = _build_filter(sizes, tuple(map(float, sigmas)), tuple(scales), data.dtype)
    for axis, basis in bases.items():
        data = _multiply_along_axis(axis, basis.to(data.device), data)
    data = data * gains.to(data.device)
    for axis, basis in reversed(bases.items()):
        data = _multiply_along_axis(axis, basis.to(data.device).T, data)
    return data.contiguous()


def blur_images(images: Tensor, width: float, scales: Sequence[float] = (1,)) -> Tensor:
    """Blur the last two axes, with a σ that is the fraction `width` of their geometric mean."""
    return apply_gaussian_blur(images, [width * prod(images.shape[-2:]) ** 0.5] * 2, scales)


def _multiply_along_axis(axis: int, matrix: Tensor, data: Tensor) -> Tensor:
    if axis == -1:
        return data @ matrix.T
    return (matrix @ data.flatten(axis + 1)).unflatten(-1, data.shape[axis + 1 :])


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # the cached tensors may later be used with gradients
def _build_filter(
    sizes: tuple[int, ...], sigmas: tuple[float, ...], scales: tuple[float, ...], dtype: torch.dtype
) -> tuple[dict[int, Tensor], Tensor]:
    """Return each blurred axis's orthonormal cosine basis, and the gain of each coefficient."""
    bases, axis_gains = {}, []
    for axis, (size, sigma) in enumerate(zip(sizes, sigmas, strict=True), start=-len(sizes)):
        if sigma * max(scales) < _MIN_SIGMA:
            axis_gains.append([np.ones(1)] * len(scales))
            continue
        frequency_count = min(size, ceil(2.3 * size / (sigma * min(scales))) + 1)
        frequencies = np.pi / size * np.arange(frequency_count)
        cosines = np.cos(frequencies[:, None] * (np.arange(size) + 0.5))
        cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
        bases[axis] = torch.from_numpy(cosines).to(dtype)
        axis_gains.append([_compute_gain(frequencies, sigma * scale) for scale in scales])
    scale_gains = [reduce(np.multiply.outer, gains) for gains in zip(*axis_gains, strict=True)]
    gains = np.average(scale_gains, axis=0, weights=scales)
    gains = np.where(abs(gains) > 1e-14, gains, 0)  # subnormal numbers are slow
    return bases, torch.from_numpy(gains).to(dtype)


def _compute_gain(frequencies: np.ndarray, sigma: float) -> np.ndarray:
    offsets = np.arange(-ceil(8 * sigma), ceil(8 * sigma) + 1)
    kernel = np.exp(-0.5 * (offsets / sigma) ** 2)
    return np.cos(frequencies[:, None] * offsets) @ kernel / kernel.sum()
