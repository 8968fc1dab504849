"""The detectors. Each is a function from `AuditedImages` to proposals, the likeliest first.

To add one, write a module with its `Intervention`, and list it in both tuples below.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from deepshap.auditing.shortcuts.audited_images import AuditedImages
from deepshap.auditing.shortcuts.candidates import Proposal
from deepshap.auditing.shortcuts.detectors.background import (
    BackgroundSwap,
    BorderSwap,
    FlatBackground,
    propose_backgrounds,
    propose_borders,
)
from deepshap.auditing.shortcuts.detectors.colour import CastProbe, SaturationProbe
from deepshap.auditing.shortcuts.detectors.compression import CompressionProbe
from deepshap.auditing.shortcuts.detectors.evidence import EvidencePatches, propose_evidence
from deepshap.auditing.shortcuts.detectors.exposure import BrightnessProbe, ContrastProbe
from deepshap.auditing.shortcuts.detectors.marks import Mark, propose_marks
from deepshap.auditing.shortcuts.detectors.noise import NoiseProbe
from deepshap.auditing.shortcuts.detectors.overlay import Overlay, propose_overlay
from deepshap.auditing.shortcuts.detectors.probes import LossyProbe, ReversibleProbe
from deepshap.auditing.shortcuts.detectors.sharpness import BlurProbe, ResolutionProbe
from deepshap.auditing.shortcuts.detectors.spectrum import (
    Residual,
    SpectrumProbe,
    propose_residuals,
)
from deepshap.auditing.shortcuts.detectors.user_probe import UserProbe
from deepshap.auditing.shortcuts.detectors.vignetting import VignettingProbe
from deepshap.auditing.shortcuts.interventions import Intervention

_PROBES: tuple[type[LossyProbe | ReversibleProbe], ...] = (
    CastProbe,
    SaturationProbe,
    BrightnessProbe,
    ContrastProbe,
    VignettingProbe,
    BlurProbe,
    ResolutionProbe,
    NoiseProbe,
    CompressionProbe,
    SpectrumProbe,
)
DETECTORS: tuple[Callable[[AuditedImages], Iterator[Proposal]], ...] = (
    propose_overlay,
    propose_marks,
    propose_evidence,
    propose_borders,
    propose_backgrounds,
    *(probe.propose_candidates for probe in _PROBES),
    propose_residuals,
)
_INTERVENTION_TYPES: tuple[type[Intervention], ...] = (
    Overlay,
    Mark,
    EvidencePatches,
    BorderSwap,
    FlatBackground,
    BackgroundSwap,
    Residual,
    UserProbe,
    *_PROBES,
)


def load_intervention(data: Mapping[str, Any]) -> Intervention:
    """Create an intervention from the result of its `to_json`.

    Raises:
        KeyError: If `data["type"]` names no intervention.
    """
    return {cls.type_name: cls for cls in _INTERVENTION_TYPES}[data["type"]].from_json(data)
