"""The distance between sums over the default superpixels and those regions' Shapley values."""

from collections import defaultdict

import numpy as np

import deepshap
from deepshap.heatmaps.regions import by_region

GROUND_TRUTH_CALLS = 3000
STEPPED_BUDGETS, KERNEL_BUDGETS = (64, 256), (128, 192, 256)


def run_estimators(benchmark, image, target):
    """Yield the ground truth and then each method's explanation of the raw logit."""
    masker = deepshap.SuperpixelMasker(mean=benchmark.config["mean"], std=benchmark.config["std"])
    regions, blurred = masker.regions(image[0]), masker.fills(image[0])
    if not 40 <= len(regions.unique()) <= 50:
        return

    def run_kernel_shap(budget, seed=0):
        model = benchmark.compute_logits
        explainer = deepshap.KernelExplainer(model, masker, budget=budget, seed=seed)
        return explainer(image, targets=target)

    yield "Ground truth", run_kernel_shap(GROUND_TRUTH_CALLS, seed=1)
    deep = deepshap.DeepExplainer(benchmark.model, blurred)(image, targets=target)
    yield "Deep SHAP", by_region(deep, regions)
    for budget in STEPPED_BUDGETS:
        stepped = deepshap.SteppedExplainer(
            benchmark.model, blurred, budget=budget, segments=masker
        )
        yield f"Stepped, {budget} passes", stepped(image, targets=target)
    for budget in KERNEL_BUDGETS:
        yield f"Kernel SHAP, {budget} calls", run_kernel_shap(budget)


def compare_with_shapley(benchmark):
    """Yield each relative error. It includes the ground truth's, which its standard errors show."""
    relative_errors, is_covered = defaultdict(list), defaultdict(list)
    for image, target in zip(benchmark.images.split(1), benchmark.targets.tolist(), strict=True):
        for name, explanation in run_estimators(benchmark, image, target):
            if name == "Ground truth":
                expected, errors = explanation.segment_values[0], explanation.std_errors[0]
            else:
                errors = explanation.segment_values[0] - expected
                if explanation.std_errors:
                    is_covered[name] += (errors.abs() <= 1.96 * explanation.std_errors[0])[
                        0
                    ].tolist()
            relative_errors[name].append(float(errors.norm() / expected.norm()))
    for name, values in relative_errors.items():
        coverage = f", {np.mean(is_covered[name]):.0%} covered" if is_covered[name] else ""
        yield name, f"{np.mean(values):.3f} on {len(values)} images{coverage}"
