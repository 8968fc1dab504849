"""Which shortcuts a repair removes, and which images it fits and measures on."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deepshap.auditing.config import AuditConfig, ExplanationOptions, create_search_options
from deepshap.auditing.results.output_directory import FINDINGS_FILE
from deepshap.auditing.shortcuts import Finding, Findings, Intervention, load_findings
from deepshap.auditing.shortcuts.detectors.user_probe import ProbeFunction, UserProbe
from deepshap.core.errors import DeepShapError, format_option
from deepshap.models.labels import find_class

REPAIR_KEY = "repair"  # in the findings.json of a repair

_HELD_OUT_PERIOD = 4  # one image in so many is held out


class Shortcut(NamedTuple):
    """A finding or a user's probe that is to be removed."""

    title: str
    label: str | None  # its class, or None if it occurs in all classes
    intervention: Intervention

    def find_class_index(self, labels: Sequence[str] | None, class_count: int) -> int | None:
        """Return the index of the shortcut's class, if it has one that the model knows."""
        names = tuple(labels or (f"class {index}" for index in range(class_count)))
        if self.label is None:
            return None
        return names.index(self.label) if self.label in names else find_class(self.label, names)

    def find_test(self, findings: Findings | None) -> Finding | None:
        """Return the result of an audit's test of this shortcut, if it could be tested."""
        tests = (*findings.found, *findings.dismissed) if findings is not None else ()
        matches = [finding for finding in tests if finding.title == self.title]
        if isinstance(self.intervention, UserProbe):
            return next(iter(matches), None)
        matches = sorted(matches, key=lambda finding: finding.label != self.label)
        return next((finding for finding in matches if finding.replayed), None)


def create_config(
    findings: Any,
    select: int | Sequence[int] | None,
    probes: Mapping[str, ProbeFunction] | None,
    out: Path | None,
    masks: Path | None,
    search_budget: int | None,
    num_workers: int | None,
    pipeline_options: Mapping[str, Any],
) -> AuditConfig:
    """Validate the keywords of `repair`, and configure the audit that tests what it removes.

    Raises:
        DeepShapError: If a keyword is invalid, or `out` holds an audit.
    """
    if findings is None and (select is not None or not probes):
        raise DeepShapError(
            f"there is nothing to repair. Pass {format_option('findings')} with the findings.json "
            "of an audit, or a probe alone."
        )
    selected = None if findings is None else _select_findings(findings, select)
    if out is not None and _has_audit(out):
        raise DeepShapError(
            f"the repair's report would replace the audit in {out}. "
            f"Set {format_option('out')} to another directory."
        )
    has_background = any(f.kind == "background" for f in selected or ())
    if has_background and masks is None:
        raise DeepShapError(
            "a finding of a background cannot be removed without the objects' locations. "
            f"Pass {format_option('masks')} as for the audit."
        )
    search = create_search_options(probes, selected, search_budget, pipeline_options.get("seed"))
    search = replace(search, detects_in_last_model=True)
    return AuditConfig(
        2, out, ExplanationOptions(), pipeline_options, search, masks, num_workers=num_workers
    )


def _has_audit(directory: Path) -> bool:
    try:
        return REPAIR_KEY not in json.loads((directory / FINDINGS_FILE).read_bytes())
    except (OSError, ValueError, TypeError):  # an audit refuses such a file too, if there is one
        return False


def _select_findings(source: Any, select: int | Sequence[int] | None) -> tuple[Finding, ...]:
    findings = load_findings(source)
    if not findings:
        raise DeepShapError(
            f"{format_option('findings')} holds no proven finding, so there is nothing to repair."
        )
    if select is None:
        return findings[:1] if isinstance(source, str | os.PathLike | Findings) else findings
    numbers: list[Any] = list(select) if isinstance(select, list | tuple | range) else [select]
    if not numbers or not all(
        isinstance(n, Integral) and 0 < int(n) <= len(findings) for n in numbers
    ):
        raise DeepShapError(
            f"{format_option('select', select)} does not number a finding. "
            f"Use 1 to {len(findings)}, as in the audit's report."
        )
    return tuple(findings[number - 1] for number in dict.fromkeys(numbers))


def create_shortcuts(
    findings: Sequence[Finding], probes: Mapping[str, ProbeFunction]
) -> list[Shortcut]:
    """Return a shortcut for each finding or, if there is none, for each probe.

    Raises:
        DeepShapError: If a finding holds no intervention.
    """
    shortcuts = []
    for finding in findings:
        intervention = finding.as_transform().intervention
        if isinstance(intervention, UserProbe) and intervention.name in probes:
            intervention = replace(intervention, function=probes[intervention.name])
        shortcuts.append(Shortcut(finding.title, finding.label, intervention))
    return shortcuts or [
        Shortcut(f"the probe {name}", None, UserProbe(name, function))
        for name, function in probes.items()
    ]


def split_images(strata: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices to fit on, sorted by stratum, and the ascending held-out indices."""
    order = np.random.default_rng(seed).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    is_held_out = np.arange(len(order)) % _HELD_OUT_PERIOD == _HELD_OUT_PERIOD // 2
    return order[~is_held_out], np.sort(order[is_held_out])
