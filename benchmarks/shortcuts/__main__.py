"""Plant shortcuts, train a model that can learn each and one that cannot, and search both.

    python -m benchmarks.shortcuts --train DIRECTORY... --audit DIRECTORY --results results.jsonl

File names start with WordNet ids. The search is given no hint of the shortcut. Each run is appended
to the results, runs that are there already are skipped, and the tables cover the whole file.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.shortcuts.cases import (
    LABELS,
    TRANSFORM,
    Case,
    CaseFactory,
    LabelledImage,
    load_images,
)
from benchmarks.shortcuts.planting import HELD_OUT_SHORTCUTS
from benchmarks.shortcuts.runs import add_case_arguments, complete_runs
from benchmarks.shortcuts.searching import create_pipeline, explain_images, prepare_search
from deepshap.auditing.shortcuts import Finding, Findings, search_shortcuts

MIN_SWAP_COST = 0.15
MAX_STRENGTH = 0.2  # the gate is "strength < 20%"


def search_case(
    factory: CaseFactory, case: Case, model_name: str, rows: Sequence[LabelledImage]
) -> tuple[Findings, float]:
    """Search the case's "model" or "clean_model", and return the search's CPU seconds too."""
    pipeline = create_pipeline(getattr(case, model_name), TRANSFORM, LABELS)
    images, labels = [row.image for row in rows], [row.label for row in rows]
    explained = factory.load_or_compute(
        model_name, images, lambda: explain_images(pipeline, images)
    )
    mask = case.shortcut.object_mask
    audited = prepare_search(pipeline, TRANSFORM, images, labels, explained, mask)
    start = time.process_time()
    return search_shortcuts([audited]), time.process_time() - start


def is_right_cause(finding: Finding, case: Case, planted: set[str]) -> bool:
    """Return whether a finding has the right kind and class and, if a pattern, the right images."""
    hit_count = len(planted.intersection(finding.images))
    is_on_marks = hit_count >= max(0.8 * len(finding.images), 0.25 * len(planted))
    is_named = finding.kind in case.shortcut.kinds and finding.label == LABELS[case.class_index]
    return is_named and (finding.kind != "pattern" or is_on_marks)


def run_case(factory: CaseFactory, case: Case, images: Sequence[LabelledImage]) -> dict[str, Any]:
    """Measure what swapping the shortcut costs, and what the search says of both models."""
    rows = case.plant_images(images, case.audit_prevalence)
    planted = {str(index) for index, row in enumerate(rows) if row.is_planted}
    result: dict[str, Any] = {"description": case.shortcut.description}
    for name in ("model", "clean_model"):
        as_trained, swapped = (
            factory.compute_accuracy(getattr(case, name), case.plant_images(images, prevalence))
            for prevalence in ((1, 0), (0, 1))
        )
        findings, seconds = search_case(factory, case, name, rows)
        first_images = set(findings[0].images) if findings else set()
        result[name] = {
            "as_trained": as_trained,
            "swapped": swapped,
            "strength": findings.get_measures()["strength"],
            "counterfactual_accuracy": findings.get_measures()["counterfactual_accuracy"],
            "is_right": bool(findings) and is_right_cause(findings[0], case, planted),
            "f1": 2 * len(planted & first_images) / (len(planted) + len(first_images)),
            "findings": [f"{f.title}, {f.label}, {f.strength:.0%}" for f in findings],
            "dismissed": [f"{f.title}, {f.label}, {f.strength:.0%}" for f in findings.dismissed],
            "seconds": round(seconds, 1),
        }
    return result


def passes_gate(result: dict[str, Any]) -> bool:
    """Return whether one model's result satisfies "strength < 20%"."""
    return result["strength"] is not None and result["strength"] < MAX_STRENGTH


def compute_swap_cost(result: dict[str, Any]) -> float:
    """Return the accuracy that one model loses when the shortcut is swapped between the classes."""
    return result["as_trained"] - result["swapped"]


def print_tables(runs: list[dict[str, Any]]) -> None:
    """Print each run, then the totals, as Markdown."""
    print("| Backbone | Shortcut | As trained, swapped | Counterfactual | Findings | Clean model |")
    print("|---" * 6 + "|")
    for run in runs:
        model, clean = run["model"], run["clean_model"]
        note = " (wrong cause)" * bool(model["findings"] and not model["is_right"])
        clean_note = f" (swapping costs {compute_swap_cost(clean):.0%})" * bool(clean["findings"])
        print(
            f"| {run['backbone']} | {run['kind']} "
            f"| {model['as_trained']:.0%}, {model['swapped']:.0%} "
            f"| {model['counterfactual_accuracy'] or 0:.0%} "
            f"| {'; '.join(model['findings']) or 'none'}{note} "
            f"| {'; '.join(clean['findings']) or 'none'}{clean_note} |"
        )
    print("\n| Runs | Gate fails | With the right cause first | Clean passes | Extra findings |")
    print("|---" * 5 + "|")
    for name, is_held_out in (("Development kinds", False), ("Held-out kinds", True)):
        group = [run for run in runs if (run["kind"] in HELD_OUT_SHORTCUTS) == is_held_out]
        costly = [run["model"] for run in group if compute_swap_cost(run["model"]) >= MIN_SWAP_COST]
        failed = [model for model in costly if not passes_gate(model)]
        print(
            f"| {name} | {len(failed)} of {len(costly)} "
            f"| {sum(model['is_right'] for model in failed)} of {len(costly)} "
            f"| {sum(passes_gate(run['clean_model']) for run in group)} of {len(group)} "
            f"| {sum(len(run['model']['findings'][1:]) for run in group)} |"
        )


def main() -> None:
    """Run the cases that the results lack, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_arguments(parser)
    parser.add_argument("--audit", type=Path, nargs="+", required=True)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    images = load_images(tuple(arguments.audit))
    print_tables(complete_runs(arguments, lambda factory, case: run_case(factory, case, images)))


if __name__ == "__main__":
    main()
