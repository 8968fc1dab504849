"""An audit and the repair after it, both with default settings."""

import argparse
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

import deepshap


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --device and --num-workers."""
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--num-workers", type=int, default=0, help="their CPU time is not counted")


def audit_and_repair(
    model: nn.Module, data: Any, keep_failed: bool = False, **options: Any
) -> tuple[nn.Module, dict]:
    """Return the model that a user ends up with, and a description of the run.

    That is the original model if the audit finds nothing, or if the repair reports a failure and
    `keep_failed` is false.
    """
    with TemporaryDirectory() as out:
        audit, audit_times = _time_call(deepshap.audit, model, data, out=f"{out}/audit", **options)
        if not audit.findings:
            return model, {"finding": "none", "held_out": [], "time_ratios": None}
        options |= {"findings": f"{out}/audit/findings.json", "out": f"{out}/repaired"}
        result, repair_times = _time_call(deepshap.repair, model, data, **options)
    return result.model if result.passed or keep_failed else model, {
        "finding": audit.findings[0].title + " (repair failed)" * (not result.passed),
        "sentence": result.sentence,
        "held_out": result.held_out,
        "penalty": result.penalty,
        "time_ratios": [a / b for a, b in zip(repair_times, audit_times, strict=True)],
    }


def format_time_ratios(run: dict) -> str:
    """Format the repair's wall-clock time and CPU time, as multiples of the audit's."""
    return "{:.2f}, {:.2f}".format(*run["time_ratios"]) if run["time_ratios"] else ""


def _time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, list[float]]:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    result = function(*args, **kwargs)
    return result, [time.perf_counter() - wall_start, time.process_time() - cpu_start]
