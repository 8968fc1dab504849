"""The interface of a masker, and the construction of masked inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from deepshap.core.batch import Batch, as_batch, to_dense_array
from deepshap.core.errors import DeepShapError


class Masker(ABC):
    """Splits an input into regions, and defines what replaces an absent one.

    A subclass implements `regions` and `fills`. Both get one input, without a batch axis.
    """

    feature_names: tuple[str, ...] | None = None
    axes: str | None = None  # as the user named them

    @abstractmethod
    def regions(self, sample: Tensor) -> Tensor:
        """Return each element's region index, in a shape that broadcasts to that of `sample`."""

    @abstractmethod
    def fills(self, sample: Tensor) -> Tensor:
        """Return K replacements (K, *sample shape), over which the model's outputs are averaged."""

    def get_channel_axis(self, sample: Tensor) -> int | None:
        """Return the axis that a region map omits if the regions are constant along it."""
        return 0 if sample.ndim > 2 else None

    def select_input(self, index: int) -> "Masker":
        """Return the masker for the input at `index`, if each input has its own regions."""
        return self

    def get_settings(self) -> dict[str, Any]:
        """Return JSON-serialisable entries for the explanation's `settings`."""
        return {}


class Masking:
    """One input with its regions and fills, from which masked inputs are built.

    The players are the regions that differ from at least one fill. The other regions cannot change
    the output, so they get exactly zero and cost no model calls.

    Args:
        masker: Supplies the regions and, by default, the fills.
        sample: One input, without a batch axis.
        fills: A batch that replaces the masker's fills.

    Attributes:
        regions: Each position's region index, without the channel axis if all channels share it.
        players: The number of players.
        player_indices: Each element's player index, in a shape that broadcasts to the sample's.
    """

    def __init__(self, masker: Masker, sample: Tensor, fills: Tensor | None = None) -> None:
        labels = renumber_labels(masker.regions(sample)).to(sample.device)
        labels = labels.view(*[1] * (sample.ndim - labels.ndim), *labels.shape)
        self.regions = self._element_regions = labels.expand_as(sample)
        if (axis := masker.get_channel_axis(sample)) is not None and labels.shape[axis] == 1:
            self.regions = self._element_regions.select(axis, 0)
        fills = masker.fills(sample) if fills is None else broadcast_background(fills, sample)
        self.fills = fills.to(sample.device)
        self._sample = sample.to(self.fills.dtype)
        self._region_sizes = self._element_regions.flatten().bincount().cpu()
        is_different = (self.fills != self._sample).any(0)
        differing = self._element_regions[is_different].bincount().nonzero()[:, 0].cpu()
        # A game needs at least one player.
        self._player_regions = differing if len(differing) else differing.new_zeros(1)
        self.players = len(self._player_regions)
        player_indices = self.expand_to_regions(torch.arange(self.players, device="cpu")).to(
            sample.device
        )
        self.player_indices = player_indices[labels]

    def convert_tensors(self, convert: Callable[[Batch], Batch]) -> "Masking":
        """Return a masking that builds inputs with the device and dtype that `convert` gives."""
        if not self.fills.is_floating_point():  # GPUs lack kernels for some unsigned types
            return self
        converted = copy(self)
        converted._sample, converted.fills = convert((self._sample, self.fills))
        converted.player_indices = self.player_indices.to(converted.fills.device)
        return converted

    def build_inputs(self, coalitions: Tensor, fill_indices: Tensor) -> Tensor:
        """Return masked inputs (B, *sample shape) for B coalitions, each with one of the fills."""
        fills = self.fills[fill_indices] if len(self.fills) > 1 else self.fills
        players = self.player_indices.reshape(1, -1).expand(len(coalitions), -1)
        flags = coalitions.to(fills if fills.is_floating_point() else fills.device)
        is_present = flags.gather(1, players).view(-1, *self.player_indices.shape)
        if fills.is_floating_point():
            return fills.lerp(self._sample, is_present)  # exact at 0 and 1; faster than `where`
        # Older torch has no `where` for unsigned types, whose values int64 holds.
        return self._sample.long().where(is_present.bool(), fills.long()).to(fills.dtype)

    def expand_to_regions(self, player_values: Tensor) -> Tensor:
        """Convert (..., players) to (..., regions), with zero for regions that are not players."""
        result = player_values.new_zeros(*player_values.shape[:-1], len(self._region_sizes))
        return result.index_copy(-1, self._player_regions, player_values)

    def spread_over_elements(self, region_values: Tensor) -> Tensor:
        """Convert (T, regions) to (T, *sample shape), dividing each value among its elements."""
        return (region_values / self._region_sizes)[:, self._element_regions.cpu()]


def renumber_labels(labels: Tensor) -> Tensor:
    """Map `labels` to consecutive integers from 0, in their order."""
    labels = labels.long()
    if labels.min() < 0 or labels.max() >= labels.numel():
        return labels.unique(return_inverse=True)[1]
    return ((labels.flatten().bincount() > 0).cumsum(0) - 1)[labels]  # much faster than sorting


def to_validated_tensor(data: Any, name: str) -> Tensor:
    """Return a tensor copy of a number, nested list, array, tensor or data frame.

    Raises:
        DeepShapError: If `data` is empty or not finite and numeric. The message calls it `name`.
    """
    data = to_dense_array(data)
    if not hasattr(data, "__array__"):
        try:
            data = torch.tensor(data, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            raise DeepShapError(
                f"{name} must be numbers, not {' '.join(repr(data).split()):.60}. "
                "Pass a tensor or an array."
            ) from None
    shape = tuple(data.shape)
    return as_batch(data if shape else data.reshape(1), name)[0].reshape(shape).clone()


def broadcast_background(background: Tensor, sample: Tensor) -> Tensor:
    """Return `background` as (K, *sample shape), in the sample's dtype unless that truncates it.

    Raises:
        DeepShapError: If it is neither a scalar, nor one sample, nor a batch of samples.
    """
    if background.shape not in ((), sample.shape) and background.shape[1:] != sample.shape:
        raise DeepShapError(
            f"the background has shape {tuple(background.shape)}, but an input has shape "
            f"{tuple(sample.shape)}. Pass a batch of samples that are shaped like the inputs."
        )
    converted = background.to(sample.dtype)
    if not sample.is_floating_point() and not converted.to(background.dtype).equal(background):
        converted = background.double()
    return converted if converted.ndim > sample.ndim else converted.expand(1, *sample.shape)
