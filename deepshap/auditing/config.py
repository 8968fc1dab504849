"""The options of a run, validated once at the boundary."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deepshap.auditing.requirements import Requirement
from deepshap.auditing.results.measures import COLUMN_OF_MEASURE
from deepshap.auditing.shortcuts import MEASURES as SEARCH_MEASURES
from deepshap.auditing.shortcuts import SearchOptions, load_findings
from deepshap.core.errors import DeepShapError, check_choice, format_option
from deepshap.core.outputs import Score
from deepshap.heatmaps.heatmap import VIEWS
from deepshap.plot import HeatmapStyle

SHARED_SCALE = "shared"  # a value of vmax=
_CLASS_MEASURES = (*COLUMN_OF_MEASURE, "images")
_MEASURES = (*_CLASS_MEASURES, "failed", "failed_masks", "worst_group_accuracy", *SEARCH_MEASURES)


@dataclass(frozen=True)
class ExplanationOptions:
    """What is explained and measured for each image. All fields are part of the cache key."""

    targets: Any = None  # a class or a list of classes, by name or index
    top_k: int = 1
    against: int | str | None = None
    against_true: bool = False
    score: Score | None = None
    view: str = "smooth"
    evaluate: bool = False

    def __post_init__(self) -> None:
        check_choice("view", self.view, VIEWS)
        if self.against_true and self.against is not None:
            raise DeepShapError(
                f"{format_option('against')} and {format_option('against_true', True)} were both "
                "given. Omit one of them."
            )


@dataclass(frozen=True)
class AuditConfig:
    """Everything about a run except its data and its models. See `deepshap.audit`."""

    model_count: int
    out: Path | None
    explanation: ExplanationOptions
    pipeline_options: Mapping[str, Any]  # keywords of `Pipeline`
    search: SearchOptions | None  # None for `deepshap explain`
    masks: Path | None = None
    requirements: Sequence[Requirement] = ()
    mistakes: bool = False
    save_values: bool = False
    style: HeatmapStyle = field(default_factory=HeatmapStyle)
    has_shared_scale: bool = False
    num_workers: int | None = None
    explain_arguments: Sequence[str] | None = None  # for the report, see AuditResult
    data_name: str = ""

    def __post_init__(self) -> None:
        if self.model_count not in (1, 2):
            raise DeepShapError(
                f"model is a list of {self.model_count} models. Pass one model, or a list of two."
            )
        if self.save_values and self.out is None:
            raise DeepShapError("save_values=True needs a directory, but out=None. Set out=.")
        if not isinstance(self.num_workers or 0, int) or (self.num_workers or 0) < 0:
            raise DeepShapError(
                f"{format_option('num_workers', self.num_workers)} is invalid. "
                "Use an integer of 0 or more."
            )
        for requirement in self.requirements:
            if remedy := self._find_remedy(requirement):
                raise DeepShapError(f"this run does not measure {requirement.text!r}. {remedy}")

    def _find_remedy(self, requirement: Requirement) -> str | None:
        """Return what to change if the run cannot compute the measure of `requirement`."""
        measure = requirement.measure
        if measure not in _MEASURES:
            similar = difflib.get_close_matches(measure, _MEASURES, 1)
            return f"Did you mean {similar[0]}?" if similar else f"Use {', '.join(_MEASURES)}."
        if measure in ("inside", "area", "pointing", "background_strength") and not self.masks:
            return f"Add {format_option('masks')}."
        if measure == "faithfulness" and not self.explanation.evaluate:
            return f"Add {format_option('evaluate', True)}."
        if self.model_count == 1 and (measure == "agreement" or requirement.model is not None):
            return "Compare two models."
        if measure in SEARCH_MEASURES and self.search is None:
            return "Use deepshap audit."
        if requirement.label and measure not in _CLASS_MEASURES:
            return "Omit the class."
        return None


def create_search_options(
    probes: Mapping[str, Any] | None, findings: Any, budget: int | None, seed: int | None
) -> SearchOptions:
    """Build the search's options from the user's keywords, loading any findings to replay."""
    replayed = () if findings is None else load_findings(findings)
    return SearchOptions(probes=probes or {}, findings=replayed, budget=budget, seed=seed or 0)
