"""Classes that differ in what surrounds the object.

The surroundings are what lies outside the user's masks or, without masks, an area of one flat
colour that touches the edge, and the part of the frame in which the class's images look alike.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from deepshap.auditing.shortcuts.audited_images import AuditedImages
from deepshap.auditing.shortcuts.candidates import (
    Candidate,
    ClassDifference,
    Proposal,
    SelectedByStatistic,
    find_class_differences,
    propose_differences,
)
from deepshap.auditing.shortcuts.detectors.patches import (
    DONOR_COUNT,
    describe_colour,
    paste_patch,
    stack_patches,
)
from deepshap.auditing.shortcuts.image_statistics import (
    BLACK_LEVEL,
    BORDER_WIDTH,
    ImageBatch,
    create_border_mask,
)
from deepshap.auditing.shortcuts.image_tensors import (
    PatchStack,
    dilate_mask,
    inpaint_image,
    match_channels,
    resize_image,
)
from deepshap.auditing.shortcuts.interventions import Action, ActionText

_MAX_DONOR_SIDE = 128
_COLOUR_TOLERANCE = 0.06
_REGION_SAMPLE_SIZE = 48
_MIN_DIVERGENCE = 2.0  # in nats; the scenes of two classes differ by about 1
_MIN_REGION_FRACTION = 0.15  # of the border
_MIN_FLAT_FRACTION = 0.15  # of the edge pixels of the class's images


@dataclass(frozen=True, eq=False)
class BorderSwap(SelectedByStatistic):
    """Replaces a border of fixed shape with a member's, or with that of another class's image.

    The control takes it from the image's own side, so that the seam and the lost context are alike.
    """

    member_patches: PatchStack
    other_patches: PatchStack

    type_name = "border"

    @property
    def actions(self) -> dict[Action, ActionText]:
        return {
            "remove": ActionText("swapping it for another class's", "swapping within the class"),
            "add": ActionText("pasting it", "pasting another class's"),
        }

    def apply(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        return self._swap_surroundings(image, self.member_patches, rng, mask)

    def remove(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        return self._swap_surroundings(image, self.other_patches, rng, mask)

    def create_pair(
        self, action: Action, image: Tensor, rng: Generator, mask: Tensor | None
    ) -> list[Tensor]:
        results = [self.apply(image, rng, mask), self.remove(image, rng, mask)]
        return results if action == "add" else results[::-1]

    def _swap_surroundings(
        self, image: Tensor, patches: PatchStack, rng: Generator, mask: Tensor | None
    ) -> Tensor:
        return paste_patch(image, patches.layers[rng.integers(patches.count)])


@dataclass(frozen=True, eq=False)
class BackgroundSwap(BorderSwap):
    """Replaces what lies outside the image's object mask, or its border if it has no mask."""

    type_name = "background"
    mask_field = "background_mask"

    def _swap_surroundings(
        self, image: Tensor, patches: PatchStack, rng: Generator, mask: Tensor | None
    ) -> Tensor:
        size = image.shape[1:]
        mask = create_border_mask(size) if mask is None else resize_image(mask[None], size)[0]
        return image.lerp(super()._swap_surroundings(image, patches, rng, mask), mask)


@dataclass(frozen=True, eq=False)
class FlatBackground(BorderSwap):
    """Pastes a member's area of flat `colour`, or fills an image's own from another class's image.

    The controls fill the pasted shape from another class's image, and paste a second flat area.
    """

    colour: list[float]

    type_name = "flat_background"

    def remove(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        area = dilate_mask(_find_flat_area(image, self.colour), 1)
        return image.lerp(self._swap_surroundings(image, self.other_patches, rng, mask), area)

    def create_pair(
        self, action: Action, image: Tensor, rng: Generator, mask: Tensor | None
    ) -> list[Tensor]:
        if action == "remove":
            return super().create_pair(action, image, rng, mask)
        patch = self.member_patches.layers[rng.integers(self.member_patches.count)]
        area = resize_image(patch[-1:] / 255, image.shape[1:])
        filling = self._swap_surroundings(image, self.other_patches, rng, mask)
        return [paste_patch(image, patch), image.lerp(filling, area)]


def propose_borders(images: AuditedImages) -> Iterator[Proposal]:
    """Propose a candidate for each class whose border differs, relative to its centre."""
    differences = find_class_differences(images, "border")
    return propose_differences(
        "border", differences, _create_border_candidates, lambda d: np.abs(d.member_median).sum()
    )


def propose_backgrounds(images: AuditedImages) -> Iterator[Proposal]:
    """Propose a candidate for each class that differs outside its object masks."""

    def measure_uniformity(difference: ClassDifference) -> float:
        return -images.descriptors["background"][difference.is_member].astype(float).std(0).sum()

    has_mask = np.asarray(images.descriptors["background_mask"].any(1))
    differences = find_class_differences(images, "background", has_mask)
    return propose_differences(
        "background", differences, _create_background_candidates, measure_uniformity
    )


def _load_donors(difference: ClassDifference, is_donor: np.ndarray) -> dict[int, Tensor]:
    images = difference.images
    indices = images.sample_indices(is_donor, DONOR_COUNT)
    donors = images.map_images(images.load_pixels, indices)
    size = [min(length, _MAX_DONOR_SIDE) for length in donors[0].shape[1:]]
    return dict(zip(indices, map(partial(resize_image, size=size), donors), strict=True))


def _create_background_candidates(difference: ClassDifference) -> list[Candidate]:
    def cut_backgrounds(is_donor: np.ndarray) -> PatchStack:
        backgrounds = []
        for index, donor in _load_donors(difference, is_donor).items():
            mask = difference.images.descriptors.decode_mask("background_mask", index)
            is_object = resize_image(mask[None], donor.shape[1:])[0] < 0.6
            backgrounds.append(inpaint_image(donor, is_object))
        return stack_patches(backgrounds)

    patches = cut_backgrounds(difference.is_member), cut_backgrounds(difference.is_other)
    title = f"a background (mostly {describe_colour(patches[0].layers)})"
    swap = BackgroundSwap(*difference.selector, *patches)
    predicate = f"have {title} unlike the others'"
    return [difference.create_candidate("background", swap, title, predicate)]


def _create_border_candidates(difference: ClassDifference) -> list[Candidate]:
    members = list(_load_donors(difference, difference.is_member).values())
    others = list(_load_donors(difference, difference.is_other).values())
    colour, region = _find_flat_colour(members, others), _find_distinct_region(difference)
    candidates = []
    if colour is not None:
        areas = stack_patches(members, [_find_flat_area(member, colour) for member in members])
        # Only the others' borders, since their centres show their objects.
        is_centre = 1 - create_border_mask(others[0].shape[1:])
        fillings = stack_patches([inpaint_image(other, is_centre) for other in others])
        flat = FlatBackground(*difference.selector, areas, fillings, colour)
        title = f"a flat {describe_colour(areas.layers)} area at the edge"
        candidates.append(
            difference.create_candidate("border", flat, title, f"have {title}", "exact")
        )
    elif region is None:
        # A wider border would carry parts of the objects, which any model responds to.
        region = create_border_mask(members[0].shape[1:], BORDER_WIDTH / 2)
    if region is not None:
        patches = [stack_patches(donors, [region] * len(donors)) for donors in (members, others)]
        swap = BorderSwap(*difference.selector, *patches)
        title = f"a border (mostly {describe_colour(patches[0].layers)})"
        predicate = f"have {title} unlike the others'"
        candidates.append(difference.create_candidate("border", swap, title, predicate))
    return candidates


def _find_distinct_region(difference: ClassDifference) -> Tensor | None:
    """Find (H, W) where the members differ from the other images far more than at the centre.

    It compares Gaussians of each cell's appearance by their Kullback-Leibler divergence.
    """

    def fit_gaussians(is_eligible: np.ndarray) -> tuple[Tensor, Tensor]:
        indices = difference.images.sample_indices(is_eligible, _REGION_SAMPLE_SIZE)
        previews = difference.images.descriptors.decode_previews(indices)
        appearance = (ImageBatch(previews, previews).appearance[:, :-1] + BLACK_LEVEL).log()
        appearance = F.avg_pool2d(appearance, 3, 1, 1, count_include_pad=False)
        median = appearance.median(0).values  # since some members may be false
        return median, 1.48 * (appearance - median).abs().median(0).values + 0.03

    mean, deviation = fit_gaussians(difference.is_member)
    other_mean, other_deviation = fit_gaussians(difference.is_other)
    ratio, shift = deviation / other_deviation, (mean - other_mean) / other_deviation
    divergence = ((ratio.square() + shift.square() - 1) / 2 - ratio.log()).sum(0)
    is_centre = create_border_mask(divergence.shape, 2 * BORDER_WIDTH) == 0
    region = divergence > max(_MIN_DIVERGENCE, 2 * float(divergence[is_centre].median()))
    # The averaging above has grown it by one cell.
    eroded = scipy.ndimage.minimum_filter(region.numpy(), 3, mode="nearest")
    region = torch.from_numpy(_select_touching_edge(eroded))
    coverage = region[create_border_mask(region.shape) > 0].mean()
    return region if coverage >= _MIN_REGION_FRACTION else None


def _find_flat_colour(members: list[Tensor], others: list[Tensor]) -> list[float] | None:
    """Find a colour that covers much of the members' edges and little of the others'."""
    member_pixels, other_pixels = (
        torch.stack(donors)[..., create_border_mask(donors[0].shape[1:], 0) > 0].movedim(1, 2)
        for donors in (members, others)
    )
    colours = member_pixels.flatten(0, 1)
    colours = colours[:: max(len(colours) // 61, 1)]
    member_fraction, other_fraction = (
        # The median over images, so that a few flat images do not decide.
        (torch.cdist(pixels, colours, p=torch.inf) < _COLOUR_TOLERANCE / 3)
        .float()
        .mean(1)
        .median(0)[0]
        for pixels in (member_pixels, other_pixels)
    )
    best = (member_fraction - other_fraction).argmax()
    is_flat = member_fraction[best] >= (4 * other_fraction[best]).clamp(min=_MIN_FLAT_FRACTION)
    return colours[best].tolist() if is_flat else None


def _find_flat_area(image: Tensor, colour: list[float]) -> Tensor:
    """Find (H, W) the pixels of `colour` that are connected to the image's edge."""
    target = match_channels(torch.tensor(colour).view(-1, 1, 1), len(image))
    is_flat = (image - target).abs().amax(0).numpy() < _COLOUR_TOLERANCE
    return torch.from_numpy(_select_touching_edge(is_flat))


def _select_touching_edge(mask: np.ndarray) -> np.ndarray:
    """Return, as float32, the connected parts of a boolean mask (H, W) that touch its edge."""
    groups, _ = scipy.ndimage.label(mask)
    edge_groups = np.concatenate([groups[0], groups[-1], groups[:, 0], groups[:, -1]])
    return np.isin(groups, edge_groups[edge_groups > 0]).astype(np.float32)
