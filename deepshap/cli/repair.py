"""`deepshap repair`: from the options' values to an exit status."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from deepshap.auditing.data.sources import open_data
from deepshap.auditing.distributed import is_rank_zero
from deepshap.auditing.shortcuts import Estimate
from deepshap.auditing.shortcuts.findings import format_estimate
from deepshap.cli import console, options
from deepshap.cli.audit import FAILED_REQUIREMENT_STATUS, load_probes
from deepshap.cli.model_options import ModelOptions
from deepshap.cli.options import select_values
from deepshap.cli.terminal import print_line, print_table
from deepshap.models.sources.factory import RANDOM_WEIGHTS
from deepshap.repairing.result import TITLES, RepairResult
from deepshap.repairing.runner import run_repair
from deepshap.repairing.selection import create_config


def run_repair_command(
    paths: Sequence[Path], model: ModelOptions, values: Mapping[str, Any]
) -> int:
    """Repair `model`, print the measures before and after, and return the exit status."""
    config = create_config(
        values["findings"],
        values["select"] or None,
        load_probes(values["probe"]),
        values["out"],
        values["masks"],
        values["search_budget"],
        values["num_workers"],
        select_values(values, options.PIPELINE_OPTIONS),
    )
    weights = model.keywords.get("weights", RANDOM_WEIGHTS)
    checkpoint = None if weights == RANDOM_WEIGHTS else Path(weights)
    with open_data(paths, **select_values(values, options.DATA_OPTIONS)) as source:
        classifier = model.load_classifier()
        console.print_settings([classifier], config.pipeline_options)
        result = run_repair(
            classifier, source, config, checkpoint, model.keywords.get("weights_key")
        )
    if not is_rank_zero():
        return 0
    _print_result(result)
    return 0 if result.passed else FAILED_REQUIREMENT_STATUS


def _print_result(result: RepairResult) -> None:
    rows = []
    for name, row in result.table.items():
        cells = [format_estimate(Estimate(*e)) if e else "not measured" for e in row.estimates]
        title = f"{row.title} {row.description}" if name.startswith("strength") else row.title
        rows.append({"95% intervals in brackets": title} | dict(zip(TITLES, cells, strict=True)))
    print_line()
    print_table(rows)
    print_line()
    print_line(result.sentence)
    print_line(f"Checkpoint: {result.checkpoint or 'not written'}. Report: {result.report}")
