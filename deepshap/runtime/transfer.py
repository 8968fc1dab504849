"""Copying large results from a device to the CPU."""

import torch
from torch import Tensor

_STAGING_BYTES = 2**26  # torch caches pinned memory for the life of the process


def copy_to_cpu(tensor: Tensor, out: Tensor | None = None) -> Tensor:
    """Copy `tensor` (rows, ...) into `out`, or into a new CPU tensor.

    A GPU writes to pinned memory several times faster, and all CPU threads then share the page
    faults of the second copy.
    """
    out = torch.empty_like(tensor, device="cpu") if out is None else out
    if not tensor.is_cuda or tensor.nbytes < 2**22:
        return out.copy_(tensor)
    row_count = max(1, _STAGING_BYTES // tensor[0].nbytes)
    for source, destination in zip(tensor.split(row_count), out.split(row_count), strict=True):
        destination.copy_(torch.empty_like(source, device="cpu", pin_memory=True).copy_(source))
    return out
