"""A resumable loop over backbones and kinds of shortcut, whose results are a JSON Lines file."""

import argparse
import json
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.shortcuts.cases import BACKBONES, KINDS, Case, CaseFactory

Run = dict[str, Any]


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `complete_runs` reads, except --device."""
    parser.add_argument("--train", type=Path, nargs="+", required=True)
    parser.add_argument("--results", type=Path, required=True, help="a JSON Lines file")
    parser.add_argument("--kinds", nargs="*", choices=KINDS, default=list(KINDS))
    parser.add_argument("--backbones", nargs="*", choices=BACKBONES, default=["mobilenetv3"])
    parser.add_argument("--repeats", type=int, nargs="+", default=[0], help="each draws new cases")
    parser.add_argument("--cache", type=Path, help="a directory for features and heatmaps")


def complete_runs(
    arguments: argparse.Namespace, run_case: Callable[[CaseFactory, Case], Run]
) -> list[Run]:
    """Run the cases that the results file lacks, append them, and return all of its runs."""
    arguments.results.touch()
    runs = list(map(json.loads, arguments.results.read_text().splitlines()))
    completed = {(run["backbone"], run["kind"], run["repeat"]) for run in runs}
    for backbone in arguments.backbones:
        factory = CaseFactory(backbone, arguments.train, arguments.device, arguments.cache)
        for repeat, kind in product(arguments.repeats, arguments.kinds):
            if (backbone, kind, repeat) not in completed:
                run = {"backbone": backbone, "kind": kind, "repeat": repeat}
                runs.append(run | run_case(factory, factory.create_case(kind, repeat)))
                with arguments.results.open("a") as file:
                    print(json.dumps(runs[-1]), file=file)
    return runs
