"""Marks that recur pixel for pixel at any position, such as logos and tags."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from deepshap.auditing.progress import create_progress_bar
from deepshap.auditing.shortcuts.audited_images import MIN_IMAGE_COUNT, AuditedImages
from deepshap.auditing.shortcuts.candidates import Candidate, Proposal, find_associated_class
from deepshap.auditing.shortcuts.descriptors import PREVIEW_SIDE, Descriptors
from deepshap.auditing.shortcuts.detectors.evidence import rank_by_evidence, rank_explained_classes
from deepshap.auditing.shortcuts.detectors.patches import (
    DONOR_COUNT,
    Patches,
    cut_patches,
    describe_colour,
    describe_position,
)
from deepshap.auditing.shortcuts.detectors.templates import (
    SAMPLE_SIZE,
    Match,
    Template,
    compute_edges,
    discover_templates,
    iterate_edges,
)
from deepshap.auditing.shortcuts.image_tensors import (
    create_box_mask,
    inpaint_image,
    match_channels,
    resize_batch,
    shift_by_half,
)
from deepshap.auditing.shortcuts.interventions import Action, ActionText, Members

_DISCOVERY_COST = 50  # discovery in one class takes about as long as testing so many images
_POSES_PER_UNIT_COST = 64  # and so many poses are matched in the time of one test
_PREVIEW_COST = 4  # in poses, of decoding a preview and transforming its edges
# Until a mark is proven, it is sought only in so many images of its class, and as many of any.
_SEARCHED_IMAGE_COUNT = 256
_MAX_TEMPLATE_COUNT = 2  # per class


@dataclass(frozen=True, eq=False)
class Mark(Patches):
    """Pastes a mark, and hides it wherever its template matches."""

    edges: Tensor
    pose_count: int
    threshold: float

    type_name = "mark"

    @cached_property
    def _template(self) -> Template:
        return Template(self.edges, self.pose_count, self.threshold)

    @property
    def actions(self) -> dict[Action, ActionText]:
        return {
            "remove": ActionText("hiding it", "hiding another area"),
            "add": ActionText("pasting it", "pasting another area"),
        }

    def remove(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        match, mask = self._locate_mark(image)
        return inpaint_image(image, mask) if match.score > self.threshold else image

    def create_pair(
        self, action: Action, image: Tensor, rng: Generator, mask: Tensor | None
    ) -> list[Tensor]:
        if action == "add":
            return super().create_pair(action, image, rng, mask)
        _, mask = self._locate_mark(image)
        return [inpaint_image(image, mask), inpaint_image(image, shift_by_half(mask) * (1 - mask))]

    def compute_scores(self, descriptors: Descriptors) -> np.ndarray:
        batches = map(self._template.match, iterate_edges(descriptors, range(len(descriptors))))
        return np.array([match.score for batch in batches for match in batch]) - self.threshold

    def find_members(self, images: AuditedImages) -> Members:
        return _find_members(self._template, images, range(len(images)))

    def _locate_mark(self, image: Tensor) -> tuple[Match, Tensor]:
        preview = match_channels(resize_batch(image[None], PREVIEW_SIDE), 3)
        (match,) = self._template.match(compute_edges(preview))
        return match, create_box_mask(self._template.get_box(match), image.shape[1:])


def propose_marks(images: AuditedImages) -> Iterator[Proposal]:
    """Propose a search around each class's strongest evidence, or else around all images'."""
    known_templates: list[Template] = []
    targets = images.descriptors["target"]

    def create_candidates(class_index: int | None) -> list[Candidate]:
        is_eligible = np.ones(len(images), bool) if class_index is None else targets == class_index
        indices = rank_by_evidence(images, is_eligible)[: 4 * SAMPLE_SIZE]
        if len(indices) < MIN_IMAGE_COUNT:
            return []
        previews = images.descriptors.decode_previews(indices)
        peaks = torch.from_numpy(images.descriptors["peak"][indices].astype(np.float32))
        templates = discover_templates(previews, peaks, known_templates, _MAX_TEMPLATE_COUNT)
        known_templates.extend(templates)
        sample = None
        if len(images) > 2 * _SEARCHED_IMAGE_COUNT:
            own_indices = images.sample_indices(is_eligible, _SEARCHED_IMAGE_COUNT)
            random_indices = images.order[:_SEARCHED_IMAGE_COUNT].tolist()
            sample = sorted({*indices, *own_indices, *random_indices})
        return [c for template in templates if (c := _create_candidate(images, template, sample))]

    explained_classes = rank_explained_classes(images)
    classes: list[int | None] = [*explained_classes]
    if np.isin(targets, explained_classes).mean() < 0.5:
        classes.insert(0, None)
    for class_index in classes:
        yield Proposal("pattern", partial(create_candidates, class_index), _DISCOVERY_COST)


def _find_members(template: Template, images: AuditedImages, indices: Sequence[int]) -> Members:
    matches: list[Match] = []
    is_shown = images.show_progress and len(indices) > 4 * _SEARCHED_IMAGE_COUNT
    with create_progress_bar("Matching a mark", len(indices), is_shown) as bar:
        for edges in iterate_edges(images.descriptors, indices, images.runner.device):
            matches += template.match(edges)
            bar.update(len(edges))
    ranking = sorted(zip(indices, matches, strict=True), key=lambda item: -item[1].score)
    return {i: template.get_box(match) for i, match in ranking if match.score > template.threshold}


def _create_candidate(
    images: AuditedImages, template: Template, sample: Sequence[int] | None
) -> Candidate | None:
    members = _find_members(template, images, sample or range(len(images)))
    boxes = {index: box for index, box in members.items() if box}
    if len(boxes) < MIN_IMAGE_COUNT:
        return None
    # From the clearer half, where a match is least likely to be false.
    is_clear = np.isin(np.arange(len(images)), list(boxes)[: max(len(boxes) // 2, DONOR_COUNT)])
    donors = images.sample_indices(is_clear, DONOR_COUNT)
    size = (PREVIEW_SIDE, PREVIEW_SIDE)
    patches = cut_patches(images, {index: create_box_mask(boxes[index], size) for index in donors})
    mark = Mark(*patches, template.edges, template.pose_count, template.threshold)
    colour = describe_colour(*(stack.layers for stack in patches))
    title = f"a mark ({describe_position(list(boxes.values()))}, {colour})"
    class_index = find_associated_class(images, members, sample)
    return Candidate(
        "pattern",
        images,
        class_index,
        mark,
        members,
        title,
        f"carry {title}",
        "exact",
        search_cost=(_PREVIEW_COST + template.pose_count) / _POSES_PER_UNIT_COST,
        sample=sample,
    )
