"""`deepshap.audit`, the Python entry point of an audit."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from deepshap.auditing.config import (
    SHARED_SCALE,
    AuditConfig,
    ExplanationOptions,
    create_search_options,
)
from deepshap.auditing.data.sources import open_data
from deepshap.auditing.requirements import parse_requirements
from deepshap.auditing.results.result import AuditResult
from deepshap.auditing.runner import run_audit
from deepshap.core.outputs import Score
from deepshap.plot import HeatmapStyle
from deepshap.runtime.device import use_cpu_by_default
from deepshap.runtime.process_state import preserve_random_state


@use_cpu_by_default()
@preserve_random_state()
def audit(
    model: Any,
    data: Any,
    *,
    out: str | os.PathLike[str] | None = "deepshap-out",
    require: str | Sequence[str] = (),
    masks: str | os.PathLike[str] | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_by: str | Sequence[str] = (),
    probes: Mapping[str, Callable[[Any], Any]] | None = None,
    findings: Any = None,
    search_budget: int | None = None,
    mistakes: bool = False,
    targets: Any = None,
    top_k: int = 1,
    against: int | str | None = None,
    against_true: bool = False,
    score: Score | None = None,
    evaluate: bool = False,
    save_values: bool = False,
    view: str = "smooth",
    vmax: float | Literal["shared"] | None = None,
    cmap: Any = None,
    alpha: float | None = None,
    num_workers: int | None = None,
    **pipeline_options: Any,
) -> AuditResult:
    """Explain every image of a data set, search for shortcuts, and write a report.

    A repeated call reuses the results of every image whose input tensor and outputs are unchanged.

    Args:
        model: Anything that `explain` accepts, or a list of two models to compare.
        data: A directory, a list of files and directories, a CSV file, a DataFrame, a Hugging
            Face data set, a `Dataset` or a `DataLoader`.
        out: The output directory. With None, nothing is written and nothing is cached.
        require: Conditions such as "accuracy >= 0.9", on which the result's `passed` depends.
        masks: A directory of mask images or of annotation files, or a COCO JSON file.
        image_column: The column or key of `data` that holds the images or their paths.
        label_column: The column or key that holds the true classes.
        group_by: Columns or keys, such as "site", for each value of which the accuracy is reported.
        probes: Functions from a PIL image to a PIL image, by name. Each is tested like a
            built-in shortcut.
        findings: Findings to test again: a findings.json file, or those of an earlier result.
        search_budget: The number of changed images on which each model may be run by the search.
        mistakes: Whether to show only the misclassified images. The accuracy and the search
            still use all images.
        targets: The classes to explain, by name or index. The default is the prediction.
        top_k: The number of most probable classes to explain if `targets` is None.
        against: A class whose score is subtracted from that of each target.
        against_true: Whether to contrast each prediction with the image's true class.
        score: The explained quantity, as in `explain`.
        evaluate: Whether to measure each heatmap's faithfulness.
        save_values: Whether to write each image's values (.npz) and figure (.png) as well.
        view: "smooth", "raw" or "regions".
        vmax: The limit of the colour scale, or "shared" for one limit that is computed from all
            images. By default each image has its own.
        cmap: A Matplotlib colormap or its name.
        alpha: The opacity of the heatmaps, from 0 to 1.
        num_workers: The number of processes that load images. The default is that of a
            `DataLoader`, 0 for a `Dataset` whose files are unknown, and otherwise automatic.
        **pipeline_options: Keywords of `Pipeline`, such as `preprocess`, `labels`, `returns`,
            `method`, `references` and `seed`.

    Returns:
        A result with `passed`, `measures`, `findings`, `rows` and `report`.

    Raises:
        DeepShapError: If an option is invalid or does not fit the data or the model, or if `out`
            cannot be written. An unreadable image raises no error, but fails the audit.
    """
    models = list(model) if isinstance(model, list | tuple) else [model]
    if hasattr(targets, "tolist"):
        targets = targets.tolist()
    config = AuditConfig(
        model_count=len(models),
        out=None if out is None else Path(out),
        explanation=ExplanationOptions(
            targets, top_k, against, against_true, score, view, evaluate
        ),
        pipeline_options=pipeline_options,
        search=create_search_options(probes, findings, search_budget, pipeline_options.get("seed")),
        masks=None if masks is None else Path(masks),
        requirements=parse_requirements(require),
        mistakes=mistakes,
        save_values=save_values,
        style=HeatmapStyle(None if vmax == SHARED_SCALE else vmax, cmap, alpha),  # type: ignore[arg-type]
        has_shared_scale=vmax == SHARED_SCALE,
        num_workers=num_workers,
    )
    with open_data(
        data, image_column=image_column, label_column=label_column, group_by=group_by
    ) as source:
        return run_audit(models, source, config)
