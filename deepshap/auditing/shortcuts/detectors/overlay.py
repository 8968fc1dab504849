"""Marks at a fixed position, however faint, in images of any class.

In the mean of many images' edges, the scenes cancel and such a mark remains.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

import numpy as np
import scipy
import torch
from numpy.random import Generator
from torch import Tensor

from deepshap.auditing.shortcuts.audited_images import MIN_IMAGE_COUNT, AuditedImages
from deepshap.auditing.shortcuts.candidates import Candidate, Proposal, find_associated_class
from deepshap.auditing.shortcuts.descriptors import PREVIEW_SIDE, Descriptors
from deepshap.auditing.shortcuts.detectors.patches import (
    describe_colour,
    describe_position,
    paste_patch,
)
from deepshap.auditing.shortcuts.detectors.templates import compute_edges, iterate_edges
from deepshap.auditing.shortcuts.image_tensors import (
    compute_bounding_box,
    dilate_mask,
    inpaint_image,
    match_channels,
    quantise_image,
    resize_batch,
    resize_image,
)
from deepshap.auditing.shortcuts.interventions import (
    Action,
    ActionText,
    Intervention,
    Members,
    clamp_like,
    rank_positive_scores,
)
from deepshap.core.filters import apply_gaussian_blur

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 16, 512
_MIN_Z_SCORE = 4.5  # of a pixel's mean edge
_MIN_PIXEL_COUNT = 24  # of a mark's significant pixels
_MATTE_IMAGE_COUNT = 48
_MIN_OPACITY = 0.12  # below it, an estimated opacity is noise
_MAX_INVERTIBLE_OPACITY = 0.7


@dataclass(frozen=True, eq=False)
class Overlay(Intervention):
    """Composites one translucent layer over an image, or inverts that."""

    layer: Tensor  # (C + 1, H, W) uint8: premultiplied colour, then opacity
    edges: Tensor  # (6, 128, 128) of unit length
    threshold: float  # of an image's product with `edges`

    type_name = "overlay"

    @property
    def actions(self) -> dict[Action, ActionText]:
        return {"remove": ActionText("removing it"), "add": ActionText("adding it")}

    def apply(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        return paste_patch(image, self.layer)

    def remove(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        preview = match_channels(resize_batch(image[None], PREVIEW_SIDE), 3)
        if (compute_edges(preview) * self.edges).sum() <= self.threshold:
            return image
        layers = resize_image(self.layer / 255, image.shape[1:])
        colour, opacity = match_channels(layers[:-1], len(image)), layers[-1]
        restored = clamp_like((image - colour) / (1 - opacity).clamp(min=0.1), image)
        return inpaint_image(restored, dilate_mask(opacity > _MAX_INVERTIBLE_OPACITY, 1))

    def compute_scores(self, descriptors: Descriptors) -> np.ndarray:
        return _correlate_previews(self.edges[None], descriptors)[:, 0] - self.threshold

    def find_members(self, images: AuditedImages) -> Members:
        indices = rank_positive_scores(self.compute_scores(images.descriptors))
        return dict.fromkeys(indices, compute_bounding_box(self.layer[-1]))


def propose_overlay(images: AuditedImages) -> Iterator[Proposal]:
    """Propose a search of all images for the clearest mark at a fixed position."""
    if len(images) >= _MIN_SAMPLE_SIZE:
        yield Proposal("pattern", lambda: _create_candidates(images))


def _create_candidates(images: AuditedImages) -> list[Candidate]:
    edges = _find_common_edges(images)
    if edges is None:
        return []
    templates = torch.stack([edges, edges.roll((5, 7), (1, 2))]).to(images.runner.device)
    scores, chance_scores = _correlate_previews(templates, images.descriptors).T
    # The median absolute deviation, since the shifted edges still match a long line.
    threshold = 4 * 1.48 * float(np.median(np.abs(chance_scores - np.median(chance_scores))))
    if (scores > threshold).sum() < MIN_IMAGE_COUNT:
        return []
    threshold = max(threshold, 0.4 * float(np.quantile(scores[scores > threshold], 0.75)))
    is_member = scores > threshold
    if min(is_member.sum(), (~is_member).sum()) < MIN_IMAGE_COUNT:
        return []
    layer = _estimate_layer(images, images.sample_indices(is_member, _MATTE_IMAGE_COUNT), edges)
    if not layer.any():
        return []
    box = compute_bounding_box(layer[-1])
    members: Members = dict.fromkeys(rank_positive_scores(scores - threshold), box)
    is_faint = layer[-1][layer[-1] > 0].float().quantile(0.9) < 255 * _MAX_INVERTIBLE_OPACITY
    details = f"{describe_position([box])}, {describe_colour(layer[None])}"
    title = f"a {'translucent ' * bool(is_faint)}mark ({details})"
    # A layer that reaches from edge to edge is part of a frame, which the border detector names.
    is_frame = max(box[2] - box[0], box[3] - box[1]) > 0.98
    class_index, overlay = find_associated_class(images, members), Overlay(layer, edges, threshold)
    return [
        Candidate(
            "pattern",
            images,
            class_index,
            overlay,
            members,
            title,
            f"carry {title}",
            "generic" if is_frame else "exact",
        )
    ]


def _find_common_edges(images: AuditedImages) -> Tensor | None:
    """Find the strongest connected group of edges that a sample of the images shares."""
    indices = images.order[:_MAX_SAMPLE_SIZE].tolist()
    moments = torch.zeros(2, 6, PREVIEW_SIDE, PREVIEW_SIDE, device=images.runner.device)
    for edges in iterate_edges(images.descriptors, indices, images.runner.device):
        moments[0] += edges.sum(0)
        moments[1] += edges.square_().sum(0)
    mean, mean_square = moments.cpu() / len(indices)
    # Lighting and composition give smooth mean edges too, whereas a mark's are sharp.
    mean = mean - apply_gaussian_blur(mean, (3, 3))
    z_scores = (mean.square().sum(0) / mean_square.sum(0).clamp(min=0.01)).sqrt()
    z_scores = z_scores.numpy() * sqrt(2 * len(indices))
    is_significant = z_scores > max(_MIN_Z_SCORE, z_scores.max() / 4)
    groups, _ = scipy.ndimage.label(scipy.ndimage.maximum_filter(is_significant, 11))
    totals = np.bincount(groups[is_significant], z_scores[is_significant], 1)
    is_mark = is_significant & (groups == totals.argmax())
    if is_mark.sum() < _MIN_PIXEL_COUNT:
        return None
    edges = mean * dilate_mask(torch.from_numpy(is_mark), 1)
    return edges / edges.norm()


def _correlate_previews(templates: Tensor, descriptors: Descriptors) -> np.ndarray:
    batches = iterate_edges(descriptors, range(len(descriptors)), templates.device)
    return torch.cat([edges.flatten(1) @ templates.flatten(1).T for edges in batches]).cpu().numpy()


def _estimate_layer(images: AuditedImages, indices: list[int], edges: Tensor) -> Tensor:
    """Solve image = (1 − α)·scene + α·colour for α and α·colour, from the members' moments.

    The layer scales the standard deviation over images by 1 − α. The scenes' own moments under
    the mark are interpolated from its surroundings.
    """
    pixels = images.map_images(images.load_pixels, indices)
    size = [min(length, 256) for length in pixels[0].shape[1:]]
    stack = torch.stack([resize_image(image, size) for image in pixels])
    mean = stack.mean(0)
    deviation = (stack - mean).square().mean((0, 1)).sqrt()[None]
    outline = dilate_mask(edges.abs().sum(0) > 0, 2).numpy()
    region = torch.from_numpy(scipy.ndimage.binary_fill_holes(outline)).float()
    region = (resize_image(region[None], size)[0] > 0.5).float()
    scene = inpaint_image(torch.cat([mean, deviation]), region)
    # A colour from black to white needs at least this opacity to shift the mean so far.
    shift = mean - scene[:-1]
    min_opacity = shift.abs() / torch.where(shift > 0, 1 - scene[:-1], scene[:-1]).clamp(min=0.1)
    opacity = (1 - deviation / scene[-1:].clamp(min=1e-3)).maximum(min_opacity.mean(0))
    opacity = opacity.clamp(0, 1) * region
    # Sampling noise alone gives a faint layer, but one that leaves the mean unchanged.
    z_scores = shift.abs().amax(0) / deviation.clamp(min=1e-3) * sqrt(len(stack))
    opacity = opacity * (opacity > _MIN_OPACITY) * ((z_scores > 2) | (opacity > 0.5))
    colour = (mean - (1 - opacity) * scene[:-1]).clamp(min=0).minimum(opacity)
    return quantise_image(torch.cat([colour, opacity]))
