"""Discovery and matching of marks that recur pixel for pixel, by their edges.

Averaged over aligned images, a mark's edges remain and the scenes' cancel (Dekel et al., "On the
effectiveness of visible watermarks", 2017). The average is a template, which then finds the mark in
every image, also where it is not the strongest evidence. All lengths are pixels of the previews.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import cos, sin
from typing import NamedTuple

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.auditing.shortcuts.audited_images import MIN_IMAGE_COUNT
from deepshap.auditing.shortcuts.descriptors import PREVIEW_SIDE, Descriptors
from deepshap.core.explanation.thumbnail import Box
from deepshap.core.filters import apply_gaussian_blur

SAMPLE_SIZE = 32  # images from which a template is estimated

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 4, 128
_MAX_COPY_CORRELATION = 0.95  # of the edges of two images that are not copies of one
_SEED_SIDE, _SEARCH_SIDE, _MAX_TEMPLATE_SIDE = 32, 56, 80
_SEED_COUNT = 12
_EDGE_FLOOR = 0.02  # a slope well above this counts in full, whatever its contrast
_MIN_SCORE_RATIO, _MIN_CLARITY = 1.5, 1.75  # any match, and the median one, over chance matches
_SEED_CLARITY = 2.3  # chance alignments of photographs reach about 2
# The poses in which a mark is sought: maps from its template's coordinates to an image's.
_WARPS = torch.tensor(
    [
        [[scale * cos(tilt), -scale * sin(tilt)], [scale * sin(tilt), scale * cos(tilt)]]
        for scale in (1, 0.88, 1.14, 0.77, 1.3)
        for tilt in (0, -0.17, 0.17)
    ],
    dtype=torch.float32,
    device="cpu",
)


class Match(NamedTuple):
    """The position and pose at which a template fits an image best."""

    score: float
    chance_score: float  # the best score elsewhere in the same image
    x: int
    y: int
    pose: int


Matches = dict[int, Match]  # by the index of their image


def compute_edges(previews: Tensor) -> Tensor:
    """Compute (N, 6, H, W) the directions in which the colours of previews change (Sobel)."""
    padded = F.pad(previews, (1, 1, 1, 1), mode="replicate")
    rows = (padded[..., :-2] + padded[..., 2:]).add_(padded[..., 1:-1], alpha=4)
    columns = (padded[:, :, :-2] + padded[:, :, 2:]).add_(padded[:, :, 1:-1], alpha=4)
    slopes = previews.new_empty(len(previews), 6, *previews.shape[2:])
    torch.sub(rows[:, :, 2:], rows[:, :, :-2], out=slopes[:, :3])
    torch.sub(columns[..., 2:], columns[..., :-2], out=slopes[:, 3:])
    return slopes.div_(_compute_power(slopes).sqrt_().add_(12 * _EDGE_FLOOR))


def iterate_edges(
    descriptors: Descriptors, indices: Sequence[int], device: torch.device | None = None
) -> Iterator[Tensor]:
    """Yield the edges of some images' previews in batches, computed on `device`."""
    batch_size = _CPU_BATCH_SIZE if device is None or device.type == "cpu" else _GPU_BATCH_SIZE
    for start in range(0, len(indices), batch_size):
        previews = descriptors.decode_previews(indices[start : start + batch_size])
        yield compute_edges(previews.to(device))


@dataclass(frozen=True, eq=False)
class Template:
    """The edges of a mark."""

    edges: Tensor  # (6, h, w)
    pose_count: int  # how many of `_WARPS` are tried
    threshold: float = 0.0  # the score above which an image carries the mark
    clarity: float = 0.0  # the median match's score over a chance match's

    def match(self, edges: Tensor) -> list[Match]:
        """Find the best position and pose in each image's edges (N, 6, 128, 128)."""
        return self.match_spectra(torch.fft.rfft2(edges))

    def match_spectra(self, spectra: Tensor) -> list[Match]:
        """Do the same as `match`, from the Fourier transforms of the edges."""
        pose_scores = torch.stack(
            [
                _correlate_spectra(pose[None], spectra)[0]
                for pose in self._spectra.to(spectra.device)
            ]
        )
        scores = pose_scores.amax(0)
        best_scores, positions = scores.flatten(1).max(1)
        y, x = positions // PREVIEW_SIDE, positions % PREVIEW_SIDE
        poses = pose_scores[:, torch.arange(len(y), device=y.device), y, x].argmax(0)
        steps = torch.arange(PREVIEW_SIDE, device=y.device)
        is_near_row, is_near_column = (
            (steps - centres[:, None] + length // 2 + 1) % PREVIEW_SIDE < length + 2
            for centres, length in zip((y, x), self.edges.shape[1:], strict=True)
        )
        is_near = is_near_row[:, :, None] & is_near_column[:, None]
        chance_scores = scores.masked_fill(is_near, 0).amax((1, 2))
        fields = (best_scores, chance_scores, x, y, poses)
        return list(map(Match, *(field.tolist() for field in fields)))

    def get_box(self, match: Match) -> Box:
        """Return the box of a match, in fractions of the image."""
        half_size = np.abs(_WARPS[match.pose].numpy()) @ self.edges.shape[:0:-1] / 2 + 1
        centre = np.array([match.x, match.y])
        corners = np.concatenate([centre - half_size, centre + half_size]) / PREVIEW_SIDE
        left, top, right, bottom = corners.clip(0, 1).tolist()
        return left, top, right, bottom

    @cached_property
    def _spectra(self) -> Tensor:
        height, width = self.edges.shape[1:]
        posed = torch.stack(
            [
                _sample_square(self.edges, width // 2, height // 2, PREVIEW_SIDE, warp)
                for warp in _WARPS[: self.pose_count].inverse()
            ]
        )
        posed = F.normalize(posed.flatten(1)).view_as(posed)
        return torch.fft.rfft2(torch.fft.ifftshift(posed, (2, 3))).conj_physical()


def discover_templates(
    previews: Tensor, peaks: Tensor, known_templates: Sequence[Template], max_count: int
) -> list[Template]:
    """Discover marks that recur near the strongest evidence of some images.

    Args:
        previews: (N, 3, 128, 128), of which the first SAMPLE_SIZE distinct ones are used.
        peaks: (N, 2) x and y of each image's strongest evidence, in fractions of the image.
        known_templates: Marks whose images are left out.
        max_count: The largest number of templates to return.
    """
    # Copies of one image would agree on all of it, and not only on its mark.
    coarse_edges = F.normalize(compute_edges(F.avg_pool2d(previews, 2)).flatten(1))
    is_copy = ((coarse_edges @ coarse_edges.T).tril(-1) > _MAX_COPY_CORRELATION).any(1)
    edges = compute_edges(previews[~is_copy][:SAMPLE_SIZE])
    centres = (peaks[~is_copy][:SAMPLE_SIZE] * PREVIEW_SIDE).long()
    templates: list[Template] = []
    excluded = list(known_templates)
    while len(templates) < max_count:
        while excluded and len(edges):
            template = excluded.pop()
            is_kept = torch.tensor([m.score <= template.threshold for m in template.match(edges)])
            edges, centres = edges[is_kept], centres[is_kept]
        if len(edges) < MIN_IMAGE_COUNT or not (discovered := _discover_template(edges, centres)):
            break
        templates.append(discovered)
        excluded.append(discovered)
    return templates


def _discover_template(edges: Tensor, centres: Tensor) -> Template | None:
    spectra = torch.fft.rfft2(edges)
    seeds = _align_windows(edges, centres)
    template, matches = _refine_template(edges, spectra, seeds, 1)
    # Any few windows match their own average, so a mark must match others too, or very clearly.
    if template is None or (matches.keys() <= seeds.keys() and template.clarity < _SEED_CLARITY):
        return None
    template, fixed_matches = _refine_template(edges, spectra, matches, 1)
    # Other sizes and tilts are slow to match, so they are kept only if they find more images.
    if len(fixed_matches) < 0.9 * len(edges):
        posed = _refine_template(edges, spectra, matches, len(_WARPS))
        if len(posed[1]) > 1.15 * len(fixed_matches):
            template, fixed_matches = posed
    # So few images always match their own average.
    is_trivial = len(fixed_matches) == MIN_IMAGE_COUNT < len(edges)
    return template if template and template.clarity >= _MIN_CLARITY and not is_trivial else None


def _refine_template(
    edges: Tensor, spectra: Tensor, matches: Matches, pose_count: int
) -> tuple[Template | None, Matches]:
    """Estimate the template that `matches` agree on, and find its matches unless they are few."""
    squares = [
        _sample_square(edges[index], match.x, match.y, _MAX_TEMPLATE_SIDE, _WARPS[match.pose])
        for index, match in matches.items()
    ]
    if (mark := _crop_mark(_compute_consensus(torch.stack(squares)))) is None:
        return None, {}
    template = Template(mark, pose_count)
    results = [m for batch in spectra.split(_CPU_BATCH_SIZE) for m in template.match_spectra(batch)]
    chance_score = max(float(np.median([match.chance_score for match in results])), 1e-3)
    # The images that the template was estimated from match it better than new ones will.
    typical_score = float(np.median(sorted(m.score for m in results)[-3 * len(matches) // 2 :]))
    threshold = max(_MIN_SCORE_RATIO * chance_score, (chance_score + typical_score) / 2)
    matches = {index: match for index, match in enumerate(results) if match.score > threshold}
    if len(matches) < MIN_IMAGE_COUNT:
        return None, {}
    clarity = float(np.median([match.score for match in matches.values()])) / chance_score
    return Template(mark, pose_count, threshold, clarity), matches


def _align_windows(edges: Tensor, centres: Tensor) -> Matches:
    """Find the few windows near `centres` that agree best once they are shifted onto each other."""
    regions = torch.stack(
        [
            _sample_square(image, x, y, _SEARCH_SIDE, _WARPS[0])
            for image, (x, y) in zip(edges, centres.tolist(), strict=True)
        ]
    )
    spectra, shift_count = torch.fft.rfft2(regions), _SEARCH_SIDE - _SEED_SIDE + 1
    windows = regions.unfold(2, _SEED_SIDE, 1).unfold(3, _SEED_SIDE, 1)
    gaussian = torch.signal.windows.gaussian(_SEED_SIDE, std=_SEED_SIDE / 3)
    weights = gaussian[:, None] * gaussian
    seeds = windows[:_SEED_COUNT, :, shift_count // 2, shift_count // 2] * weights
    match_count = min(max(len(edges) // 5, MIN_IMAGE_COUNT), 8)
    for _ in range(3):
        scores = _correlate_spectra(
            torch.fft.rfft2(seeds, regions.shape[2:]).conj_physical(), spectra
        )
        best_scores, shifts = scores[..., :shift_count, :shift_count].flatten(2).max(2)
        indices = best_scores.topk(match_count).indices
        shifts = shifts.gather(1, indices)
        tops, lefts = shifts // shift_count, shifts % shift_count
        seeds = _compute_consensus(windows[indices, :, tops, lefts]) * weights
    best = seeds.square().sum((1, 2, 3)).argmax()
    offsets = torch.stack([lefts[best], tops[best]], 1) - shift_count // 2
    positions = (centres[indices[best]] + offsets).tolist()
    return {
        index: Match(0, 0, x, y, pose=0)
        for index, (x, y) in zip(indices[best].tolist(), positions, strict=True)
    }


def _compute_consensus(squares: Tensor) -> Tensor:
    """Average aligned edges (..., count, 6, h, w), attenuated where they disagree."""
    count, mean = squares.shape[-4], squares.mean(-4)
    agreement = _compute_power(mean) / _compute_power(squares).mean(-4).clamp(min=1e-9)
    return mean * ((count * agreement - 1) / (count - 1)).clamp(min=0)  # chance gives 1 / count


def _crop_mark(consensus: Tensor) -> Tensor | None:
    """Crop a consensus to its strongest connected group of edges."""
    power = apply_gaussian_blur(_compute_power(consensus)[0], (2, 2)).numpy()
    is_strong = power > power.max() / 4
    groups, group_count = scipy.ndimage.label(scipy.ndimage.maximum_filter(is_strong, 9))
    if not group_count:
        return None
    strongest = np.bincount(groups[is_strong], power[is_strong]).argmax()
    (slices,) = scipy.ndimage.find_objects((is_strong & (groups == strongest)).astype(int))
    return consensus[:, *slices].contiguous()


def _correlate_spectra(template_spectra: Tensor, image_spectra: Tensor) -> Tensor:
    """Return (templates, images, H, W) the product of each pair at every shift.

    `template_spectra` are conjugated.
    """
    total = template_spectra[:, None, 0] * image_spectra[:, 0]
    for channel in range(1, image_spectra.shape[1]):  # one at a time, to stay within the cache
        total.addcmul_(template_spectra[:, None, channel], image_spectra[:, channel])
    return torch.fft.irfft2(total)


def _sample_square(image: Tensor, x: int, y: int, side: int, warp: Tensor) -> Tensor:
    """Sample the square around (x, y) through a (2, 2) warp. It is 0 outside the image."""
    steps = torch.arange(side) - side // 2.0
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    points = offsets @ warp.T + torch.tensor([x, y])
    grid = (2 * points + 1) / torch.tensor(image.shape[:0:-1]) - 1
    return F.grid_sample(image[None], grid[None], align_corners=False)[0]


def _compute_power(slopes: Tensor) -> Tensor:
    return (slopes * slopes).sum(-3, keepdim=True)
