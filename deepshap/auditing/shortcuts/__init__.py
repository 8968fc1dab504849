"""The search for shortcuts: what a class's images share, and proof that the model uses it.

While images are explained, `describe_batch` stores a descriptor of each. From these, `detectors`
propose candidates, each with an `Intervention`. `trials` applies that to images and calls the model
again, `duplicates` keeps one candidate per cause, and `search_shortcuts` returns the `Findings`.
"""

from deepshap.auditing.shortcuts.audited_images import AuditedImages, AuditedModel
from deepshap.auditing.shortcuts.descriptors import (
    DESCRIPTOR_VERSION,
    crop_source_tile,
    describe_batch,
    estimate_normalisation,
)
from deepshap.auditing.shortcuts.detectors import load_intervention
from deepshap.auditing.shortcuts.findings import (
    MEASURES,
    Coverage,
    Finding,
    Findings,
    Reliance,
    load_findings,
)
from deepshap.auditing.shortcuts.interventions import Intervention
from deepshap.auditing.shortcuts.search import SearchOptions, search_shortcuts
from deepshap.auditing.shortcuts.statistics import Estimate

__all__ = [
    "DESCRIPTOR_VERSION",
    "MEASURES",
    "AuditedImages",
    "AuditedModel",
    "Coverage",
    "Estimate",
    "Finding",
    "Findings",
    "Intervention",
    "Reliance",
    "SearchOptions",
    "crop_source_tile",
    "describe_batch",
    "estimate_normalisation",
    "load_findings",
    "load_intervention",
    "search_shortcuts",
]
