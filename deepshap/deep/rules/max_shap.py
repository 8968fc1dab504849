"""Max SHAP, the SHAP paper's exact rule for max-pooling."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from deepshap.deep.rules.maxpool import Pool

_CHUNK_ELEMENTS = 300_000  # a dozen tensors of this size fit in the CPU cache


class ShapleyMax(Pool):
    """Each window's exact Shapley values, by sorting.

    The maximum is an integral over levels t of "is anything above t?". Above the floor
    max min(x, ref), that is a game of the a elements with x > t and the b with ref > t: each of
    the a gains (a−1)!·b!/(a+b)!, and each of the b loses (b−1)!·a!/(a+b)!.
    """

    name, copies = "max (Shapley)", 1

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        return self.flatten_spatial(operands[0])

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        positions, padding = self._windows
        chunk_size = max(
            1, _CHUNK_ELEMENTS // (grad.shape[1:3].numel() * len(positions) * x.shape[-1])
        )
        slopes = torch.cat(
            [
                _compute_slopes(*(t[..., chunk, :].masked_fill_(pad, -torch.inf) for t in (x, ref)))
                for chunk, pad in zip(
                    positions.split(chunk_size, 1), padding.split(chunk_size, 1), strict=True
                )
            ],
            -2,
        )
        multipliers = (slopes * self.flatten_spatial(grad).unsqueeze(-3)).flatten(-3, -2)
        return self.scatter_multipliers(
            multipliers.flatten(-2), self.to_element_indices(positions.view(-1, 1))
        )

    @cached_property
    def _windows(self) -> tuple[Tensor, Tensor]:
        """The flat spatial indices (members, windows), and a mask of those that are padding."""
        source = self.call["self"]
        positions = torch.zeros(1, 1, dtype=torch.long, device=source.device)
        is_inside = positions == 0
        for axis in range(-self.rank, 0):
            size = source.shape[axis]
            coordinates, is_valid = self._compute_axis_windows(
                axis, size, self.call.out.shape[axis]
            )
            coordinates = coordinates.clamp(0, size - 1)
            positions = (positions[:, None, :, None] * size + coordinates[:, None]).flatten(2)
            is_inside = (is_inside[:, None, :, None] & is_valid[:, None]).flatten(2)
            positions, is_inside = positions.flatten(0, 1), is_inside.flatten(0, 1)
        return positions, ~is_inside[..., None]

    def _compute_axis_windows(self, axis: int, size: int, count: int) -> tuple[Tensor, Tensor]:
        arange = partial(torch.arange, device=self.call.out.device)
        window = arange(count)
        if "kernel_size" not in self.call.args:  # adaptive
            start, stop = window * size // count, -(-(window + 1) * size // count)
            coordinates = start + arange(int((stop - start).max()))[:, None]
            return coordinates, coordinates < stop
        kernel, stride, padding, dilation = (
            ((self.call[name] or self.call["kernel_size"]) * self.rank)[axis]
            if name == "stride"
            else (self.call[name] * self.rank)[axis]
            for name in ("kernel_size", "stride", "padding", "dilation")
        )
        coordinates = window * stride - padding + arange(kernel)[:, None] * dilation
        return coordinates, (coordinates >= 0) & (coordinates < size)


def _compute_slopes(x: Tensor, ref: Tensor, axis: int = -3) -> Tensor:
    """Return each member's Shapley value divided by its Δx. Windows lie along `axis`."""
    delta = (x - ref).nan_to_num_(0)
    low, high = torch.minimum(x, ref), torch.maximum(x, ref)
    floor = low.amax(axis, keepdim=True)
    levels, order = high.clamp_(min=floor).sort(axis, descending=True)
    sorted_delta = delta.gather(axis, order).to(torch.promote_types(x.dtype, torch.float32))
    above = (levels - floor).sign_().to(sorted_delta.dtype)
    rises = sorted_delta.sign().clamp_(min=0).mul_(above)
    a, b = rises.cumsum(axis), (above - rises).cumsum(axis)
    # a!·b!/(a+b)! grows by one factor as each member joins.
    factors = torch.lerp(b, a, rises).div_((a + b).clamp_(min=1)).mul_(above).add_(1 - above)
    odds = factors.cumprod(axis)
    weight = odds * -levels.diff(dim=axis, append=floor)
    gain, loss = ((weight / n.clamp(min=1)).flip(axis).cumsum(axis).flip(axis) for n in (a, b))
    slopes = torch.lerp(loss, gain, rises).div_(sorted_delta.abs()).nan_to_num_(0, 0, 0)
    slopes = torch.empty_like(slopes).scatter_(axis, order, slopes)
    # A member with x = ref = floor has Δx = 0, and takes the limit of its slope.
    is_at_floor = 1 - (delta.abs() + (floor - low)).sign_()
    limit = odds.narrow(axis, -1, 1) / (above.sum(axis, keepdim=True) + 1)
    slopes.addcmul_(is_at_floor, limit / is_at_floor.sum(axis, True).clamp_(min=1))
    return slopes.to(x.dtype)
