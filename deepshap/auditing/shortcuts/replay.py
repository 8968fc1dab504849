"""Saved findings as candidates, to be tested on another model or data set."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

from deepshap.auditing.shortcuts.audited_images import AuditedImages
from deepshap.auditing.shortcuts.candidates import Candidate
from deepshap.auditing.shortcuts.detectors import DETECTORS
from deepshap.auditing.shortcuts.detectors.user_probe import ProbeFunction, UserProbe
from deepshap.auditing.shortcuts.findings import Finding
from deepshap.models.labels import find_class

_MAX_PROPOSAL_COUNT = 16


def create_replay_candidate(
    images: AuditedImages, finding: Finding, probes: Mapping[str, ProbeFunction]
) -> Candidate | None:
    """Create the candidate that tests `finding` on `images`.

    If the model lacks the finding's class, the candidate tests the effect on accuracy.

    Args:
        images: The images of one model.
        finding: A finding of an earlier audit.
        probes: The user's probes, since a file holds only their names.

    Returns:
        None if the finding has no intervention, and these images do not give rise to one.
    """
    class_index, intervention = _find_class_index(images, finding.label), finding.intervention
    if intervention is None:
        return _detect_again(images, finding)
    if isinstance(intervention, UserProbe) and intervention.name in probes:
        intervention = replace(intervention, function=probes[intervention.name])
    members, predicate = intervention.find_members(images), f"match {finding.title}"
    return Candidate(
        finding.kind,
        images,
        class_index,
        intervention,
        members,
        finding.title,
        predicate,
        is_replayed=True,
    )


def _find_class_index(images: AuditedImages, label: str | None) -> int | None:
    labels = [images.get_label(index) for index in range(images.class_count)]
    if label is None:
        return None
    return labels.index(label) if label in labels else find_class(label, tuple(labels))


def _detect_again(images: AuditedImages, finding: Finding) -> Candidate | None:
    """Replay a finding of deepshap 0.2, which saved no intervention, by its kind and class."""
    proposals = (proposal for detector in DETECTORS for proposal in detector(images))
    for proposal in islice((p for p in proposals if p.kind == finding.kind), _MAX_PROPOSAL_COUNT):
        for candidate in proposal.create_candidates():
            if candidate.label == finding.label:
                return replace(candidate, is_replayed=True)
    return None
