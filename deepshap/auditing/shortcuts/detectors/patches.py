"""Regions that are cut from some images and pasted into others, and how they are described."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from deepshap.auditing.shortcuts.audited_images import AuditedImages
from deepshap.auditing.shortcuts.image_tensors import (
    PatchStack,
    convert_to_pil,
    match_channels,
    quantise_image,
    resize_image,
    shift_by_half,
)
from deepshap.auditing.shortcuts.interventions import Action, Intervention
from deepshap.core.explanation.thumbnail import Box

DONOR_COUNT = 12

_MAX_PATCH_SIDE = 224
_POSITIONS = (
    ("top left", "top", "top right"),
    ("left", "centre", "right"),
    ("bottom left", "bottom", "bottom right"),
)
# Each name, with the hue in degrees at which it ends.
_HUES = {
    "red": 15,
    "orange": 45,
    "yellow": 70,
    "green": 160,
    "cyan": 200,
    "blue": 255,
    "purple": 293,
    "magenta": 340,
}
COLOUR_NAMES = (*_HUES, "black", "grey", "white", "brown")


@dataclass(frozen=True, eq=False)
class Patches(Intervention):
    """Pastes one of several regions where its donor had it.

    The control pastes the same shape, filled from another part of the same donor.
    """

    patches: PatchStack
    control_patches: PatchStack

    def apply(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        return paste_patch(image, self.patches.layers[rng.integers(self.patches.count)])

    def create_pair(
        self, action: Action, image: Tensor, rng: Generator, mask: Tensor | None
    ) -> list[Tensor]:
        donor = rng.integers(self.patches.count)
        stacks = (self.patches, self.control_patches)
        return [paste_patch(image, stack.layers[donor]) for stack in stacks]


def cut_patches(images: AuditedImages, masks: dict[int, Tensor]) -> tuple[PatchStack, PatchStack]:
    """Cut the fields of `Patches` from the images that `masks` has an entry for."""
    donors = images.map_images(images.load_pixels, masks)
    size = [min(length, _MAX_PATCH_SIDE) for length in donors[0].shape[1:]]
    donors, regions = [resize_image(donor, size) for donor in donors], list(masks.values())
    return stack_patches(donors, regions), stack_patches(list(map(shift_by_half, donors)), regions)


def stack_patches(donors: Sequence[Tensor], masks: Sequence[Tensor] = ()) -> PatchStack:
    """Cut a mask of any size (H, W) from each of some images of equal size, or take them whole."""
    layers = []
    for donor, mask in zip(donors, masks or [torch.ones(1, 1)] * len(donors), strict=True):
        opacity = resize_image(mask[None], donor.shape[1:])
        layers.append(quantise_image(torch.cat([donor * opacity, opacity])))
    return PatchStack.from_layers(torch.stack(layers))


def paste_patch(image: Tensor, patch: Tensor) -> Tensor:
    """Composite uint8 (C + 1, H, W) premultiplied colour and opacity over `image`."""
    layers = resize_image(patch / 255, image.shape[1:])
    return torch.addcmul(match_channels(layers[:-1], len(image)), image, 1 - layers[-1])


def describe_position(boxes: Sequence[Box]) -> str:
    """Name the part of the image where most of the boxes' centres lie."""
    cells = (np.reshape(boxes, (-1, 2, 2)).mean(1) * 3).astype(int).clip(0, 2)
    counts = np.bincount(cells[:, 1] * 3 + cells[:, 0])
    row, column = divmod(int(counts.argmax()), 3)
    return _POSITIONS[row][column] if counts.max() >= 0.6 * len(boxes) else "varying position"


def describe_colour(patches: Tensor, control_patches: Tensor | None = None) -> str:
    """Name the colour that is most frequent in `patches`, relative to `control_patches`."""
    frequencies = _count_colours(patches)
    if control_patches is not None:
        frequencies -= _count_colours(control_patches)
    return COLOUR_NAMES[int(frequencies.argmax())]


def _count_colours(patches: Tensor) -> np.ndarray:
    layers = patches[..., ::3, ::3].transpose(0, 1).flatten(1).float()
    layers = layers[:, layers[-1] >= layers[-1].max() / 2]
    return measure_colour_frequencies(layers[:-1] / layers[-1].clamp(min=1))


def measure_colour_frequencies(pixels: Tensor) -> np.ndarray:
    """Return the fraction of `pixels` (C, count) that has each of `COLOUR_NAMES`."""
    colours = match_channels(pixels[:, None], 3)
    hue, saturation, value = np.asarray(convert_to_pil(colours).convert("HSV"))[0].T / 255
    codes = np.searchsorted(list(_HUES.values()), hue * 360) % len(_HUES)
    codes[(codes == COLOUR_NAMES.index("orange")) & (value < 0.6)] = COLOUR_NAMES.index("brown")
    is_neutral = (saturation < 0.25) | (saturation * value < 0.15)
    codes[is_neutral] = len(_HUES) + np.searchsorted([0.33, 0.75], value[is_neutral])
    return np.bincount(codes, minlength=len(COLOUR_NAMES)) / len(codes)
