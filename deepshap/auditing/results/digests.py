"""Digests and output signatures, by which a rerun verifies that a record is still valid."""

import hashlib
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

_SIGNATURE_LENGTH = 8
# Relative. Outputs differ by about 1e-6 between batches of different size or composition.
_SIGNATURE_TOLERANCE = 1e-4


def compute_digest(*parts: object) -> str:
    """Return a digest of the `repr` of `parts`, which must not hold arrays or addresses."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode(errors="backslashreplace"))


def compute_tensor_digest(tensor: Tensor) -> str:
    """Return a digest of the shape, dtype and values of `tensor`."""
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    data = dense.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return compute_digest(tuple(tensor.shape), tensor.dtype, xxhash.xxh3_128_hexdigest(data))


def compute_weights_digest(module: nn.Module) -> str:
    """Return a digest of the parameters and buffers of `module`."""
    entries = module.state_dict().items()
    return compute_digest(
        [(key, compute_tensor_digest(value)) for key, value in entries if isinstance(value, Tensor)]
    )


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, which the records of version 0.2.0 hold too."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_path_digest(path: str | Path) -> str:
    """Return a digest that identifies a directory without disclosing its path."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(path))


def compute_output_signatures(outputs: Tensor) -> list[list[float]]:
    """Project each row of `outputs` (N, output_count) on a few fixed random directions.

    Unlike a digest, a signature tolerates rounding, and it is small even for 1,000 classes.
    """
    return (outputs.double() @ _create_projection(outputs.shape[1])).tolist()


def is_same_signature(first: Sequence[float], second: Sequence[float]) -> bool:
    """Return whether two signatures come from outputs that are equal up to rounding."""
    tolerance = _SIGNATURE_TOLERANCE * max(map(abs, first))
    return all(abs(a - b) <= tolerance for a, b in zip(first, second, strict=True))


@cache
def _create_projection(output_count: int) -> Tensor:
    shape = (output_count, _SIGNATURE_LENGTH)
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape))
