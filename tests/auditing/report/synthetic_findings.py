"""Findings that are built directly, without a search."""

import io

from PIL import Image

from deepshap.auditing.shortcuts import Coverage, Estimate, Finding, Findings, Reliance
from deepshap.auditing.shortcuts.findings import KINDS
from deepshap.auditing.shortcuts.interventions import ActionText
from deepshap.auditing.shortcuts.trials import Effect


def create_finding(*strengths, images=(), title="an orange mark", label="cat"):
    """Return a finding with one strength per model, which is proven from 30% on."""
    effect = Effect(40, Estimate(-12.5, -14.25, -10.75), 31, Estimate(-0.75, -0.9, -0.6))
    effects, strip = {"remove": (effect, effect)}, io.BytesIO()
    Image.new("RGB", (924, 112), "orange").save(strip, "jpeg")
    estimates = [Estimate(strength, strength - 0.08, strength + 0.08) for strength in strengths]
    return Finding(
        kind="pattern",
        label=label,
        title=title,
        sentence=f"{len(images)} images have {title}.",
        images=tuple(images),
        boxes={},
        models=tuple(Reliance(e, e.mean >= 0.3, "log-odds", 5, effects) for e in estimates),
        leans_more=None,
        action_texts={"remove": ActionText("hiding it", "hiding another area")},
        strip=strip.getvalue(),
        strip_caption="8 of its images",
    )


def create_findings(*candidates, untested_count=0, reason="", counterfactual=(0.25,)):
    """Return the result of a search. With `reason`, no kind of shortcut was searched."""
    coverage = {kind: Coverage(kind, 0, 0, reason) for kind in KINDS}
    coverage["pattern"] = Coverage(
        "pattern", len(candidates) + untested_count, len(candidates), reason
    )
    coverage["background"] = Coverage("background", 0, 0, "needs masks")
    return Findings(
        found=tuple(candidate for candidate in candidates if candidate.proven),
        dismissed=tuple(candidate for candidate in candidates if not candidate.proven),
        sentence="The sentence about the search.",
        coverage=tuple(coverage.values()),
        counterfactual_accuracy=tuple(Estimate(a, a - 0.1, a + 0.1) for a in counterfactual),
    )
