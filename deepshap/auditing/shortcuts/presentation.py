"""From tested candidates to findings as a reader gets them: sentences, boxes and example images."""

import io
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from deepshap.auditing.shortcuts.audited_images import AuditedImages
from deepshap.auditing.shortcuts.candidates import Candidate
from deepshap.auditing.shortcuts.duplicates import TestedCandidate
from deepshap.auditing.shortcuts.findings import (
    MODEL_TAGS,
    Coverage,
    Finding,
    Reliance,
    format_estimate,
    is_near_miss,
    select_strongest,
)
from deepshap.auditing.shortcuts.image_tensors import convert_to_pil
from deepshap.auditing.shortcuts.trials import Trial, estimate_strength_difference
from deepshap.core.explanation.thumbnail import Box

_TILE_COUNT, _TILE_SIDE, _TILE_SPACING = 8, 112, 4
_MAX_LISTED_NEAR_MISSES = 3


def create_finding(tested: TestedCandidate) -> Finding:
    """Create the finding that reports a tested candidate, whether it is proven or not."""
    candidate, names = tested.candidate, tested.candidate.images.model.names
    models = tuple(_summarise_trial(trial) if trial else None for trial in tested.trials)
    leans_more = None
    if len(trials := list(filter(None, tested.trials))) > 1:
        difference = estimate_strength_difference(*trials)
        leans_more = 0 if difference.low > 0 else 1 if difference.high < 0 else None
    is_kept = bool(tested.proven_models) or candidate.is_replayed
    strip, strip_caption = _draw_strip(candidate) if is_kept or is_near_miss(models) else (b"", "")
    indices = list(candidate.members)
    if not is_kept and candidate.class_index is not None:
        # Hundreds of dismissed candidates must not each list a large part of the data set.
        predictions = candidate.images.predictions
        indices = [index for index in indices if predictions[index] == candidate.class_index]
    return Finding(
        kind=candidate.kind,
        label=candidate.label,
        title=candidate.title,
        sentence=_describe_members(candidate) + _describe_effects(candidate, models, leans_more),
        images=tuple(names[index] for index in indices),
        boxes={
            names[index]: _map_box_to_source(box, candidate.images.descriptors["crop"][index])
            for index, box in candidate.members.items()
            if box and is_kept
        },
        models=models,
        leans_more=leans_more,
        action_texts=candidate.intervention.actions,
        replayed=candidate.is_replayed,
        intervention=candidate.intervention if is_kept else None,
        strip=strip,
        strip_caption=strip_caption,
    )


def describe_search(
    images: AuditedImages, coverage: Sequence[Coverage], near_misses: Sequence[Finding]
) -> str:
    """Say what was searched, what nearly became a finding, and what was not tested."""
    searched = (
        ", ".join(row.kind for row in coverage if not row.reason) or "marks at a fixed position"
    )
    tested_count = sum(row.tested_count for row in coverage)
    sentences = [
        f"Searched {len(images):,} images for shortcuts of these kinds: {searched}.",
        f"Tested {tested_count:,} candidate{'s' * (tested_count != 1)} on the model.",
    ]
    if not tested_count and all(row.reason for row in coverage):
        sentences = []
    if near_misses:
        listed = "; ".join(
            f"{finding.title} in {finding.label or 'all classes'}, "
            + format_estimate(select_strongest(finding.models).strength)
            for finding in near_misses[:_MAX_LISTED_NEAR_MISSES]
        )
        hidden_count = len(near_misses) - _MAX_LISTED_NEAR_MISSES
        sentences.append(f"Near misses: {listed}{f'; {hidden_count} more' * (hidden_count > 0)}.")
    kinds_by_reason = defaultdict(list)
    for row in coverage:
        if row.reason and (row.candidate_count or row.kind != "probe"):
            kinds_by_reason[row.reason].append(row.kind)
    for reason, kinds in kinds_by_reason.items():
        sentences.append(f"Not searched: {', '.join(kinds)} ({reason}).")
    unsearched_count = int((~np.isin(images.predictions, [*images.classes, -1])).sum())
    if images.classes and unsearched_count:
        sentences.append(f"{unsearched_count:,} images are in classes too small to be searched.")
    return " ".join(sentences)


def _summarise_trial(trial: Trial) -> Reliance:
    images, class_index = trial.images, trial.class_index
    return Reliance(
        strength=trial.strength,
        proven=trial.is_proven,
        score_unit="log-odds" if images.model.output_spec.has_probabilities else "value",
        score_gap=None if class_index is None else images.get_score_gap(class_index).value,
        effects={action: rows.summarise_effects() for action, rows in trial.outcomes.items()},
    )


def _map_box_to_source(box: Box, crop: np.ndarray) -> Box:
    start, end = crop.astype(float).reshape(2, 2)
    corners = start + np.reshape(box, (2, 2)) * (end - start)
    left, top, right, bottom = corners.clip(0, 1).round(4).ravel().tolist()
    return left, top, right, bottom


def _describe_members(candidate: Candidate) -> str:
    images, count = candidate.images, len(candidate.members)
    if not count:
        subject = candidate.title[:1].upper() + candidate.title[1:]
        return f"{subject}{' is in none of these images' * (candidate.kind != 'probe')}"
    is_own = images.predictions == candidate.class_index
    prefix = "At least " if candidate.sample else ""
    if candidate.class_index is None or not (own_count := (is_own & candidate.is_member).sum()):
        return f"{prefix}{count:,} of the {len(images):,} images {candidate.predicate}"
    group = f"{is_own.sum():,} images {images.describe_class(candidate.class_index)}"
    sentence = f"{prefix}{own_count:,} of the {group} {candidate.predicate}"
    if other_count := count - own_count:
        sentence += f", as {'do' if other_count > 1 else 'does'} {other_count:,} more"
    return sentence


def _describe_effects(
    candidate: Candidate, models: Sequence[Reliance | None], leans_more: int | None
) -> str:
    model, clauses = select_strongest(models), []
    for action, (effect, *controls) in model.effects.items():
        change = candidate.intervention.actions[action].change
        counts = f"{effect.flip_count} of {effect.image_count}"
        if candidate.class_index is None:
            clause = f"{change} changes the prediction for {counts} images without it"
            if effect.accuracy_change:
                clause += f" and their accuracy by {100 * effect.accuracy_change.mean:+z.0f} points"
        else:
            subjects = "tested" if action == "remove" else f"other images to {candidate.label}"
            clause = f"{change} flips {counts} {subjects}"
            clause += "".join(f" (control: {control.flip_count})" for control in controls)
        clauses.append(clause)
    text = ", and ".join(clauses)
    if len(models) == 1:
        verdict = "Its strength is" if model.proven else "That is no clear effect: strength"
        return f"; {text}. {verdict} {format_estimate(model.strength)}."
    tagged = list(zip(MODEL_TAGS, models, strict=True))
    strengths = ", ".join(f"{tag} {other.strength.mean:z.0%}" for tag, other in tagged if other)
    subject = "Neither model clearly" if leans_more is None else f"Model {MODEL_TAGS[leans_more]}"
    return (
        f"; in model {MODEL_TAGS[models.index(model)]}, {text}. "
        f"{subject} relies on it more ({strengths})."
    )


def _draw_strip(candidate: Candidate) -> tuple[bytes, str]:
    """Draw members from the clearest to the least clear, so that the strip does not flatter."""
    images, members = candidate.images, list(candidate.members)
    if members:
        ranks = np.unique(np.linspace(0, len(members) - 1, _TILE_COUNT).round().astype(int))
        indices = [members[rank] for rank in ranks]
        tiles = list(map(convert_to_pil, images.map_images(images.load_pixels, indices)))
        caption = f"{len(tiles)} of its {len(members):,} images, the clearest on the left"
    else:
        indices, rng = images.order[:_TILE_COUNT].tolist(), np.random.default_rng(images.seed)
        sources = map(images.load_source_pixels, indices)
        tiles = [convert_to_pil(candidate.intervention.apply(source, rng)) for source in sources]
        caption = f"{len(tiles)} images after it was applied"
    pitch = _TILE_SIDE + _TILE_SPACING
    strip = Image.new("RGB", (len(tiles) * pitch - _TILE_SPACING, _TILE_SIDE), "white")
    for position, (index, tile) in enumerate(zip(indices, tiles, strict=True)):
        tile = ImageOps.contain(tile.convert("RGB"), (_TILE_SIDE, _TILE_SIDE))
        if box := candidate.members.get(index):
            corners = np.multiply(box, np.tile(np.subtract(tile.size, 1), 2))
            for margin, colour in ((2, "black"), (1, "white")):  # visible on any image
                outline = corners + margin * np.array([-1, -1, 1, 1])
                ImageDraw.Draw(tile).rectangle(outline.tolist(), outline=colour)
        strip.paste(tile, (position * pitch + (_TILE_SIDE - tile.width) // 2, 0))
    file = io.BytesIO()
    strip.save(file, "jpeg", quality=88)
    return file.getvalue(), caption
