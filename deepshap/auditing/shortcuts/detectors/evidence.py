"""A class's strongest evidence, cut out in the shape of its heatmap.

It covers marks that differ in every image, such as pen strokes. Only pasting is tested, since
hiding the strongest evidence lowers the score of any model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np
import scipy
import torch
from numpy.random import Generator
from torch import Tensor

from deepshap.auditing.shortcuts.audited_images import MIN_IMAGE_COUNT, AuditedImages
from deepshap.auditing.shortcuts.candidates import Candidate, Proposal
from deepshap.auditing.shortcuts.descriptors import Descriptors
from deepshap.auditing.shortcuts.detectors.patches import (
    COLOUR_NAMES,
    DONOR_COUNT,
    Patches,
    cut_patches,
    describe_position,
    measure_colour_frequencies,
)
from deepshap.auditing.shortcuts.image_tensors import (
    compute_bounding_box,
    inpaint_image,
    resize_image,
)
from deepshap.auditing.shortcuts.interventions import Action, ActionText, Members
from deepshap.core.explanation.thumbnail import Box

_COLOUR_SAMPLE_SIZE = 48
# Of an image's evidence: to count towards its class's colour, and then to make it a member.
# A pen stroke is much thinner than its heatmap.
_MIN_COLOUR_FRACTION, _MIN_MEMBER_FRACTION = 0.04, 0.01
_MIN_COLOUR_EXCESS = 0.35  # how much more often the class's evidence has a colour than other images


@dataclass(frozen=True, eq=False)
class EvidencePatches(Patches):
    """Pastes the evidence for the class `label`. Removing it needs the image's evidence mask.

    If `colour` is set, only the images whose evidence has that colour are members.
    """

    label: str
    colour: str | None

    type_name = "evidence"
    mask_field = "evidence_mask"

    @property
    def actions(self) -> dict[Action, ActionText]:
        return {"add": ActionText("pasting it", "pasting another area")}

    def can_perform(self, action: Action) -> bool:
        return True

    def remove(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return image
        return inpaint_image(image, resize_image(mask[None], image.shape[1:])[0])

    def compute_scores(self, descriptors: Descriptors) -> np.ndarray:
        return np.zeros(len(descriptors))  # evidence depends on the model, not only on the pixels

    def find_members(self, images: AuditedImages) -> Members:
        targets = np.unique(images.descriptors["target"]).tolist()
        matches = [target for target in targets if images.get_label(target) == self.label]
        return _locate_evidence(images, matches[0], self.colour) if matches else {}


def propose_evidence(images: AuditedImages) -> Iterator[Proposal]:
    """Propose each class's evidence, the most concentrated first."""
    for class_index in rank_explained_classes(images):
        yield Proposal("pattern", partial(_create_candidates, images, class_index))


def rank_explained_classes(images: AuditedImages) -> list[int]:
    """List the classes that have enough heatmaps, those with the most concentrated ones first."""
    targets = images.descriptors["target"]
    counts = np.bincount(targets)
    means = np.bincount(targets, images.descriptors["concentration"]) / counts.clip(1)
    ranking = np.argsort(-means, kind="stable").tolist()
    return [class_index for class_index in ranking if counts[class_index] >= MIN_IMAGE_COUNT]


def rank_by_evidence(images: AuditedImages, is_eligible: np.ndarray) -> list[int]:
    """List the eligible images that have evidence, those where it is most concentrated first."""
    concentration = images.descriptors["concentration"]
    indices = np.flatnonzero(is_eligible & (concentration > 0))
    return indices[np.argsort(-concentration[indices], kind="stable")].tolist()


def _select_own_images(images: AuditedImages, class_index: int) -> np.ndarray:
    descriptors = images.descriptors
    is_explained = (descriptors["target"] == class_index) & (descriptors["concentration"] > 0)
    return is_explained & (images.predictions == class_index)


def _measure_colours(descriptors: Descriptors, index: int, mask_index: int) -> np.ndarray:
    """Return the fraction of each of `COLOUR_NAMES` in one image, within another's evidence."""
    (preview,) = descriptors.decode_previews([index])
    mask = descriptors.decode_mask("evidence_mask", mask_index)[None]
    return measure_colour_frequencies(preview[:, resize_image(mask, preview.shape[1:])[0] > 0.5])


def _find_shared_colour(images: AuditedImages, class_index: int) -> str | None:
    """Find a colour that is in much of a class's evidence, and rare there in other images."""
    own_indices = images.sample_indices(
        _select_own_images(images, class_index), _COLOUR_SAMPLE_SIZE
    )
    other_indices = images.sample_indices(images.predictions != class_index, _COLOUR_SAMPLE_SIZE)
    if min(len(own_indices), len(other_indices)) < MIN_IMAGE_COUNT:
        return None

    def measure_rates(indices: list[int]) -> np.ndarray:
        fractions = list(
            map(partial(_measure_colours, images.descriptors), indices, cycle(own_indices))
        )
        return (np.stack(fractions) >= _MIN_COLOUR_FRACTION).mean(0)

    rates = measure_rates(own_indices)
    excess = (rates - measure_rates(other_indices)) * (rates >= MIN_IMAGE_COUNT / len(own_indices))
    return COLOUR_NAMES[excess.argmax()] if excess.max() >= _MIN_COLOUR_EXCESS else None


def _locate_evidence(images: AuditedImages, class_index: int, colour: str | None) -> Members:
    descriptors = images.descriptors
    return {
        index: _locate_largest_region(descriptors.decode_mask("evidence_mask", index))
        for index in rank_by_evidence(images, _select_own_images(images, class_index))
        if colour is None
        or _measure_colours(descriptors, index, index)[COLOUR_NAMES.index(colour)]
        >= _MIN_MEMBER_FRACTION
    }


def _locate_largest_region(mask: Tensor) -> Box:
    regions, _ = scipy.ndimage.label(mask.numpy())
    largest = np.bincount(regions[regions > 0], minlength=1).argmax()
    return compute_bounding_box(torch.from_numpy(regions == largest))


def _create_candidates(images: AuditedImages, class_index: int) -> list[Candidate]:
    colour = _find_shared_colour(images, class_index)
    members = _locate_evidence(images, class_index, colour)
    if len(members) < MIN_IMAGE_COUNT:
        return []
    donors = images.sample_indices(np.isin(np.arange(len(images)), list(members)), DONOR_COUNT)
    masks = {index: images.descriptors.decode_mask("evidence_mask", index) for index in donors}
    position = describe_position(list(filter(None, members.values())))
    title = f"a small region ({position}, {f'partly {colour}' if colour else 'varying colour'})"
    intervention = EvidencePatches(
        *cut_patches(images, masks), images.get_label(class_index), colour
    )
    predicate = f"have their strongest evidence in {title}"
    return [
        Candidate(
            "pattern", images, class_index, intervention, members, title, predicate, "generic"
        )
    ]
