"""`deepshap.repair`, the Python entry point of a repair."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from deepshap.auditing.data.sources import open_data
from deepshap.models.classifier import Classifier
from deepshap.repairing.result import RepairResult
from deepshap.repairing.runner import run_repair
from deepshap.repairing.selection import create_config
from deepshap.runtime.device import use_cpu_by_default
from deepshap.runtime.process_state import preserve_random_state


@use_cpu_by_default()
@preserve_random_state()
def repair(
    model: Any,
    data: Any,
    *,
    findings: Any = None,
    select: int | Sequence[int] | None = None,
    probes: Mapping[str, Callable[[Any], Any]] | None = None,
    out: str | os.PathLike[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    search_budget: int | None = None,
    num_workers: int | None = None,
    **pipeline_options: Any,
) -> RepairResult:
    """Refit a copy of `model`, so that it no longer relies on a shortcut.

    Three quarters of the images, each with the shortcut removed and added, are used for the refit.
    It changes the last layer or, if most classes have too few images for that and the shortcut
    belongs to no class, the layers before it. Both models are then measured on the other quarter,
    and audited on a sample of it.

    Args:
        model: A module, a result of `load_model` or a model's name. It is not changed.
        data: At least 32 images, in any form that `audit` accepts. Where an image has no true
            class, the model's prediction takes its place.
        findings: An audit's `findings` or its findings.json, of which the strongest is removed;
            or one `Finding` or a list, of which all are.
        select: The numbers of the findings to remove instead, counted from 1 as in the report.
        probes: Functions from a PIL image to a PIL image, by name. Without `findings`, the model
            is repaired against these. A saved finding of a probe needs its function here.
        out: The directory for the checkpoint and the report. With None, nothing is written.
        masks: The objects' locations, as for `audit`. A finding of a background needs them.
        image_column: The column or key of `data` that holds the images or their paths.
        label_column: The column or key that holds the true classes.
        search_budget: The number of changed images that the new search may test.
        num_workers: The number of processes that load and change images.
        **pipeline_options: Keywords of `Pipeline`, such as `preprocess`, `labels`, `returns` and
            `seed`.

    Returns:
        A result with the repaired `model`, `measures`, and `passed`, which is false if the repair
        did not help.

    Raises:
        DeepShapError: If the model does not end in a linear layer or a 1×1 convolution, if an
            option does not fit the data or the model, or if `out` already holds a checkpoint.
    """
    config = create_config(
        findings,
        select,
        probes,
        None if out is None else Path(out),
        None if masks is None else Path(masks),
        search_budget,
        num_workers,
        pipeline_options,
    )
    with open_data(data, image_column=image_column, label_column=label_column) as source:
        result = run_repair(model, source, config)
    is_module = not isinstance(model, str | os.PathLike | Classifier)
    return replace(result, model=result.model.model) if is_module else result
