"""Max-pooling, and max in all its other forms, which are rewritten as pooling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.deep.rules.hook import Hook, Rule, reduce_over_axes

aten = torch.ops.aten

POOLS = {  # with the number of pooled axes
    aten.max_pool2d_with_indices: 2,
    aten.adaptive_max_pool2d: 2,
    aten.max_pool3d_with_indices: 3,
    aten.adaptive_max_pool3d: 3,
}


class Pool(Hook):
    """The base of the max-pooling rules. A sample's elements are indexed in channels-last order."""

    @property
    def rank(self) -> int:
        """The number of pooled axes."""
        return POOLS[self.call.op_packet]

    def compute_maxima(self, x: Tensor) -> list[Tensor]:
        """Return each window's maximum and its flat spatial index."""
        pooled = self.call.op(**self.call.bind_operands([x.flatten(0, -self.rank - 2)]))
        return [t.unflatten(0, x.shape[: -self.rank - 1]) for t in pooled]

    def forward(self, *operands: Tensor) -> Tensor:
        return self.compute_maxima(operands[0])[0]

    def flatten_spatial(self, x: Tensor) -> Tensor:
        """Return `x` as (..., positions, channels)."""
        return x.flatten(-self.rank).mT

    def to_element_indices(self, positions: Tensor) -> Tensor:
        """Convert spatial indices (..., windows, channels) to flat indices into a sample."""
        channels = self.call.out.shape[-self.rank - 1]
        return (positions * channels + torch.arange(channels, device=positions.device)).flatten(-2)

    def scatter_multipliers(self, grad: Tensor, elements: Tensor) -> Tensor:
        """Scatter-add the multipliers in `grad` to their indices in `elements`."""
        channels, *sizes = shape = self.call["self"].shape[-self.rank - 1 :]
        total = grad.new_zeros(*grad.shape[:-1], shape.numel())
        total.scatter_add_(-1, elements.expand_as(grad), grad)
        return total.unflatten(-1, (-1, channels)).mT.unflatten(-1, sizes)


class CrossMax(Pool):
    """A window's Δy goes to the input's argmax if Δy ≥ 0, and otherwise to the reference's."""

    name, supports_mixed_precision = "max (cross)", True

    def run_and_record(self, operands: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """Record the activations, each window's maximum, and the index of its argmax."""
        out, positions = self.compute_maxima(operands[0])
        x, y = (self.flatten_spatial(t).flatten(-2) for t in (operands[0], out))
        return out, [x, y, self.to_element_indices(self.flatten_spatial(positions))]

    def count_record_elements(self) -> int:
        return self.call["self"].shape.numel() + 3 * self.call.out.shape.numel()

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        (x, y, x_argmax), (ref, ref_y, ref_argmax) = x, ref
        argmax = torch.where(y >= ref_y, x_argmax, ref_argmax)
        x_selected, ref_selected = (
            t.expand(*argmax.shape[:-1], -1).gather(-1, argmax) for t in (x, ref)
        )
        # |Δx| of the argmax is at least |Δy|, so the only undefined quotient is 0/0.
        slope = ((y - ref_y) / (x_selected - ref_selected)).nan_to_num(nan=1)
        return self.scatter_multipliers(
            slope.to(grad.dtype) * self.flatten_spatial(grad).flatten(-2), argmax
        )


RULES: dict[Any, Rule] = dict.fromkeys(POOLS, CrossMax)


def _rewrite_amax(x: Tensor, dim: list[int] | int | None = None, keepdim: bool = False) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    dims = [dim] if isinstance(dim, int) else dim

    def pool_rows(rows: Tensor) -> Tensor:
        return F.max_pool2d(rows[None, :, None], (1, rows.shape[1]))

    return reduce_over_axes(pool_rows, x, dims, keepdim)


def _rewrite_amin(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return -_rewrite_amax(-x, *args, **kwargs) if x.is_floating_point() else NotImplemented


def _create_binary_rewrite(reduce: Callable[..., Any]) -> Callable[[Tensor, Tensor], Any]:
    def rewrite_pair(a: Tensor, b: Tensor) -> Any:
        # A scalar tensor may be on the CPU, and have another dtype.
        device = b.device if a.device.type == "cpu" else a.device
        pair = (t.to(device, torch.result_type(a, b)) for t in (a, b))
        return reduce(torch.stack(torch.broadcast_tensors(*pair), -1), -1)

    return rewrite_pair


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.amax: _rewrite_amax,
    aten.max: _rewrite_amax,
    aten.amin: _rewrite_amin,
    aten.min: _rewrite_amin,
    aten.aminmax: lambda x, **kwargs: (x.amin(**kwargs), x.amax(**kwargs)),
    **dict.fromkeys([aten.maximum, aten.fmax], _create_binary_rewrite(_rewrite_amax)),
    **dict.fromkeys([aten.minimum, aten.fmin], _create_binary_rewrite(_rewrite_amin)),
}
