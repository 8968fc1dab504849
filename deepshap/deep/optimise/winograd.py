"""Winograd's F(4×4, 3×3): a 3×3 convolution in 36 products per 16 outputs instead of 144.

Window and weight are polynomials. Each is evaluated at six points per axis, the values are
multiplied, and the outputs are interpolated from the products. Both transforms are sparse
matrices over lines and pixels, so that neither padding nor tiles are ever copied.

Every output is rounded at the scale of its tile's largest, which would break ties and turn zeros
into noise. So it only passes multipliers down, and never computes activations.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import prod
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.deep.optimise.convolutions import (
    Geometry,
    Kernel,
    PackedConvolution,
    transpose_weight,
)
from deepshap.deep.trace import private
from deepshap.deep.trace.graph import Call

Step = Callable[[Tensor], Tensor]

_TILE, _WINDOW = 4, 6
_PRODUCTS = _WINDOW**2
_CHUNK_ELEMENTS = 850_000  # the temporaries are several times larger
_MAX_IMAGE_ELEMENTS = 3_300_000  # beyond, an image's temporaries fall out of the cache
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these round under twice as much as a sum


def _build_vandermonde(count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial with `count` coefficients at each point."""
    finite = [[point**power for power in range(count)] for point in _POINTS]
    return torch.tensor([*finite, [0] * (count - 1) + [1]], dtype=torch.float64, device="cpu")


_WEIGHT_TRANSFORM = _build_vandermonde(3)
_INPUT_TRANSFORM = (
    _build_vandermonde(_WINDOW).inverse().T.round(decimals=12)
)  # its zeros are then skipped
_OUTPUT_TRANSFORM = _build_vandermonde(_TILE).T


def is_profitable(call: Call) -> bool:
    """It trades products for passes over memory, which gains nothing with AVX-512."""
    weight, (_, _, *sizes) = call["weight"], call["input"].shape
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX2"
        and (weight.dtype, *weight.shape[2:]) == (torch.float32, 3, 3)
        and private.is_onednn_supported(weight)
        and max(call["groups"], *call["stride"], *call["dilation"], *call["padding"]) == 1
        and all(count >= 32 and count % 16 == 0 for count in weight.shape[:2])
        and min(sizes) > 4
        and prod(sizes) * max(weight.shape[:2]) <= _MAX_IMAGE_ELEMENTS
    )


class WinogradConvolution(PackedConvolution):
    @cached_property
    def _backward_kernel(self) -> Step:
        margins = [2 - padding for padding in self._kernel.geometry.padding]
        return _Winograd(transpose_weight(self.call["weight"], 1), None, Geometry(margins))


class _Winograd(Kernel):
    def _prepare_kernel(self, shape: torch.Size) -> Step:
        # Its weight is four times as large, and must be read for enough pixels.
        if shape.numel() // shape[1] < max(self.weight.shape[:2]):
            return super()._prepare_kernel(shape)
        return build_winograd_kernel(self.weight, self.geometry.padding, shape)


def build_winograd_kernel(weight: Tensor, padding: Sequence[int], shape: Sequence[int]) -> Step:
    """Return the convolution, for channels-last float32 inputs of this shape on the CPU."""
    rows, channels, *sizes = shape
    max_count = max(1, _CHUNK_ELEMENTS // (max(weight.shape[:2]) * prod(sizes)))
    count = max(n for n in range(1, max_count + 1) if rows % n == 0)  # equal parts share the set-up
    key = count, *sizes, *padding
    transforms = _TRANSFORM_CACHE[key] = _TRANSFORM_CACHE.get(key) or _SparseTransforms(*key)

    # The products are a 1×1 convolution over the tiles, with one group per pair of points.
    spectrum = _WEIGHT_TRANSFORM.kron(_WEIGHT_TRANSFORM).to(weight) @ weight.reshape(-1, 9).T
    geometry = (0, 0), (1, 1), (1, 1), _PRODUCTS
    tiles_shape = 1, _PRODUCTS * channels, transforms.tiles, 1
    multiply = private.create_onednn_convolution(
        spectrum.view(-1, channels, 1, 1), None, geometry, None, tiles_shape
    )

    def convolve_chunk(x: Tensor) -> Tensor:
        x = transforms.transform_columns(transforms.transform_rows(x.movedim(1, -1)))
        x = multiply(x.view(1, transforms.tiles, 1, -1).movedim(-1, 1))
        x = transforms.restore_rows(transforms.restore_columns(x.movedim(1, -1)))
        return x.view(count, *transforms.out, -1).movedim(-1, 1)

    return (
        convolve_chunk
        if count == rows
        else lambda x: torch.cat([*map(convolve_chunk, x.split(count))])
    )


class _SparseTransforms:
    """The four sparse steps for images of one size. A band is one row of tiles."""

    def __init__(self, count: int, height: int, width: int, top: int, left: int) -> None:
        self.out = height + 2 * top - 2, width + 2 * left - 2
        (lines, down), (columns, across) = (
            _locate_windows(height, top),
            _locate_windows(width, left),
        )
        bands = count * len(lines)
        self.tiles = bands * len(columns)
        line, column = (torch.arange(size, device="cpu") for size in self.out)

        # (image, line) to (band, point down), on whole lines
        self.transform_rows = _build_sparse_product(
            (count, height), lambda grid: grid[:, lines], down
        )
        # (band, point down, column) to (tile, point down, point across), on pixels
        self.transform_columns = _build_sparse_product(
            (bands, _WINDOW, width),
            lambda grid: grid[..., columns].transpose(1, 2),
            across[:, None],
        )
        # and back again
        self.restore_columns = _build_sparse_product(
            (bands, len(columns), _WINDOW, _WINDOW),
            lambda grid: grid[:, column // _TILE].transpose(1, 2),
            _OUTPUT_TRANSFORM[column % _TILE],
        )
        self.restore_rows = _build_sparse_product(
            (count, len(lines), _WINDOW),
            lambda grid: grid[:, line // _TILE],
            _OUTPUT_TRANSFORM[line % _TILE],
        )


_TRANSFORM_CACHE: WeakValueDictionary[tuple[int, ...], _SparseTransforms] = WeakValueDictionary()


def _locate_windows(size: int, pad: int) -> tuple[Tensor, Tensor]:
    """Along one axis, each window's indices (tiles, 1, 6) and their weights (tiles, points, 6)."""
    starts = torch.arange(-pad, size + pad - 2, _TILE, device="cpu")
    indices = starts[:, None, None] + torch.arange(_WINDOW, device="cpu")
    inside = indices.clamp(0, size - 1)
    return inside, _INPUT_TRANSFORM * (inside == indices)


def _build_sparse_product(shape: Sequence[int], select_terms: Step, weights: Tensor) -> Step:
    """Weighted sums of vectors that lie in a grid of this `shape`.

    `select_terms` takes the grid of their indices to the terms of each sum, along the last axis.
    """
    vector_indices = torch.arange(prod(shape), device="cpu").view(shape)
    terms, weights = torch.broadcast_tensors(select_terms(vector_indices), weights)
    used = weights != 0
    counts = used.sum(-1).flatten()
    sums = partial(
        F.embedding_bag,
        terms[used].int(),
        offsets=(counts.cumsum(0) - counts).int(),
        mode="sum",
        per_sample_weights=weights[used].float(),
    )
    return lambda data: sums(data.reshape(prod(shape), -1))
