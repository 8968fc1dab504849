"""Audit and repair the shortcut benchmark's models, and measure them with the planting functions.

    python -m benchmarks.repair --train DIRECTORY... --repair DIRECTORY... \
        --evaluate DIRECTORY... --results results.jsonl

File names start with WordNet ids. The models are measured on the images of --evaluate and on those
that the repair held out. Each run is appended to the results, runs that are there already are
skipped, and the tables cover the whole file.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.repair.measuring import add_device_arguments, audit_and_repair, format_time_ratios
from benchmarks.shortcuts.cases import LABELS, TRANSFORM, Case, CaseFactory, load_images
from benchmarks.shortcuts.runs import Run, add_case_arguments, complete_runs

MIN_GAP = 0.15  # a fraction of a smaller gap to the clean model is mostly sampling error
CROP_COUNT = 2


def run_case(factory: CaseFactory, case: Case, arguments: argparse.Namespace) -> Run:
    """Repair one case, and measure the original, the repaired and the clean model."""
    rows = case.plant_images(load_images(tuple(arguments.repair)), case.audit_prevalence)
    repaired, run = audit_and_repair(
        case.model,
        [(row.image, row.label) for row in rows],
        preprocess=TRANSFORM,
        labels=LABELS,
        returns="logits",
        num_workers=arguments.num_workers,
    )
    held_out, crops = (
        set(map(int, run["held_out"])),
        load_images(tuple(arguments.repair), CROP_COUNT),
    )
    images = load_images(tuple(arguments.evaluate), CROP_COUNT)
    images = images + [row for index, row in enumerate(crops) if index // CROP_COUNT in held_out]
    plain, planted = (
        factory.compute_features([row.image for row in case.plant_images(images, prevalence)])
        for prevalence in ((0, 0), (1, 1))
    )
    labels = torch.tensor([row.label for row in images])
    is_own = (labels == case.class_index)[:, None]
    variants = {
        "as_trained": planted.where(is_own, plain),
        "swapped": plain.where(is_own, planted),
        "shortcut_free": plain,
    }
    for name, model in (("before", case.model), ("after", repaired), ("clean", case.clean_model)):
        run[name] = {
            variant: (model[1](x.to(factory.device)).argmax(1).cpu() == labels)
            .float()
            .mean()
            .item()
            for variant, x in variants.items()
        }
    return run


def compute_recovery(run: Run) -> float | None:
    """Compute the recovered fraction of the gap in swapped accuracy, unless the gap is small."""
    before, after, clean = (run[name]["swapped"] for name in ("before", "after", "clean"))
    return (after - before) / (clean - before) if clean - before >= MIN_GAP else None


def print_tables(runs: list[Run]) -> None:
    """Print each run, then the totals, as Markdown."""
    print("Accuracies are as trained, swapped, and without the shortcut.\n")
    print("| Backbone | Shortcut | Finding | Before | Repaired | Clean model | Recovered | Time |")
    print("|---" * 8 + "|")
    for run in runs:
        recovery = compute_recovery(run)
        cells = (
            *(run[name] for name in ("backbone", "kind", "finding")),
            *(", ".join(f"{x:.0%}" for x in run[n].values()) for n in ("before", "after", "clean")),
            "small gap" if recovery is None else f"{recovery:.0%}",
            format_time_ratios(run),
        )
        print(f"| {' | '.join(cells)} |")
    recoveries = [value for value in map(compute_recovery, runs) if value is not None]
    ratios = [run["time_ratios"] for run in runs if run["time_ratios"]]
    if recoveries and ratios:
        changes = [run["after"]["shortcut_free"] - run["before"]["shortcut_free"] for run in runs]
        wall, cpu = map(median, zip(*ratios, strict=True))
        print(
            "\n| Median recovered | At least 60% recovered | Worst change without the shortcut "
            "| Median time: wall clock, CPU |\n|---|---|---|---|\n"
            f"| {median(recoveries):.0%} "
            f"| {sum(value >= 0.6 for value in recoveries)} of {len(recoveries)} "
            f"| {100 * min(changes):+.1f} points | {wall:.2f}, {cpu:.2f} |"
        )


def main() -> None:
    """Run the cases that the results lack, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_arguments(parser)
    for name in ("--repair", "--evaluate"):
        parser.add_argument(name, type=Path, nargs="+", required=True)
    add_device_arguments(parser)
    arguments = parser.parse_args()
    print_tables(complete_runs(arguments, partial(run_case, arguments=arguments)))


if __name__ == "__main__":
    main()
