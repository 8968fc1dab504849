"""`deepshap explain`, `audit` and `compare`: from the options' values to an exit status."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from deepshap.auditing.config import (
    SHARED_SCALE,
    AuditConfig,
    ExplanationOptions,
    create_search_options,
)
from deepshap.auditing.data.sources import open_data
from deepshap.auditing.distributed import is_rank_zero
from deepshap.auditing.requirements import parse_requirements
from deepshap.auditing.runner import run_audit
from deepshap.cli import console, options
from deepshap.cli.model_options import ModelOptions
from deepshap.cli.options import select_values
from deepshap.core.errors import DeepShapError
from deepshap.models.sources.user_code import load_user_object
from deepshap.plot import HeatmapStyle

FAILED_REQUIREMENT_STATUS = 3


def run_audit_command(
    paths: Sequence[Path], models: Sequence[ModelOptions], values: Mapping[str, Any], is_audit: bool
) -> int:
    """Run one of the three commands, print its summary and return its exit status."""
    config = _create_config(paths, len(models), values, is_audit)
    with open_data(paths, **select_values(values, options.DATA_OPTIONS)) as source:
        classifiers = [model.load_classifier() for model in models]
        if is_rank_zero():
            console.print_settings(classifiers, config.pipeline_options)
        result = run_audit(classifiers, source, config)
    if not is_rank_zero():
        return 0  # after a failure, torchrun would stop rank 0 before it has printed
    console.print_result(result)
    if result.passed:
        return 0
    return FAILED_REQUIREMENT_STATUS if config.requirements else 1


def parse_style(values: Mapping[str, Any]) -> HeatmapStyle:
    """Return the style that --vmax, --cmap and --alpha describe. A shared vmax is not yet known."""
    try:
        vmax = None if values["vmax"] in (None, SHARED_SCALE) else float(values["vmax"])
    except ValueError:
        raise DeepShapError(
            f"cannot parse --vmax {values['vmax']!r}. Write a number, or {SHARED_SCALE}."
        ) from None
    return HeatmapStyle(vmax, values["cmap"], values["alpha"])


def load_probes(names: Sequence[str] | None) -> dict[str, Any]:
    """Load the function of each --probe, under the name of that function."""
    probes = {name.rpartition(":")[2]: load_user_object(name) for name in names or ()}
    if len(probes) < len(set(names or ())):
        raise DeepShapError("two --probe functions have the same name. Rename one of them.")
    return probes


def _create_config(
    paths: Sequence[Path], model_count: int, values: Mapping[str, Any], is_audit: bool
) -> AuditConfig:
    explanation = select_values(values, options.EXPLANATION_OPTIONS)
    explanation["targets"] = explanation.pop("target", None) or None
    explanation["score"] = values["score"] and values["score"].replace("-", "_")
    search = None
    if is_audit:
        search = create_search_options(
            load_probes(values["probe"]),
            values["findings"],
            values["search_budget"],
            values["seed"],
        )
    data_directory = paths[0] if paths[0].is_dir() else paths[0].parent
    return AuditConfig(
        model_count=model_count,
        out=values["out"],
        explanation=ExplanationOptions(**explanation),
        pipeline_options=select_values(values, options.PIPELINE_OPTIONS),
        search=search,
        masks=values["masks"],
        requirements=parse_requirements(values["require"]),
        mistakes=bool(values["mistakes"]),
        save_values=not is_audit or bool(values["save_values"]),
        style=parse_style(values),
        has_shared_scale=values["vmax"] == SHARED_SCALE,
        num_workers=values["num_workers"],
        explain_arguments=list(_format_explain_arguments(values)),
        data_name=_shorten_path(str(data_directory)) if len(paths) == 1 else "",
    )


def _format_explain_arguments(values: Mapping[str, Any]) -> Iterator[str]:
    """Yield the arguments that determine an image's values and figure."""
    for option in (
        options.MODEL,
        *options.MODEL_OPTIONS,
        *options.PIPELINE_OPTIONS,
        *options.EXPLANATION_OPTIONS,
        *options.STYLE_OPTIONS,
    ):
        value = values[option.name]
        if value is True:
            yield option.flag
        elif value is not None:
            for item in value if isinstance(value, list) else [value]:
                yield from (option.flag, _shorten_path(str(item)))


def _shorten_path(text: str) -> str:
    """Replace an absolute path by its last component, since the report is passed on."""
    return Path(text).name if os.path.isabs(text) else text  # noqa: PTH117
