"""How long the black-box explainers take.

python -m benchmarks.estimators.speed overhead IMAGES      # per model call, and the solve's share
python -m benchmarks.estimators.speed large IMAGES         # 500 players and 20,000 calls
python -m benchmarks.estimators.speed equal-error IMAGES   # against shap and captum
"""

import argparse
import resource
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import shap
import timm
import torch
from captum.attr import KernelShap
from scipy.stats import gmean

import deepshap
from benchmarks.estimators import error
from benchmarks.estimators.games import MOBILENET, RESNET, create_image_games

FULL_SIZE = ((MOBILENET[0], 224, 32_768), 7, 56)
BATCH = 32  # the peers' best on this model
SEEDS = 2


def measure_seconds(job):
    start = perf_counter()
    job()
    return perf_counter() - start


def create_nonadditive_game(players):
    """A cheap game with interactions of every order."""
    weights = torch.randn(players, 32) / players**0.5
    return lambda coalitions: ((2 * coalitions.float() - 1) @ weights + 1).tanh().sum(1)


def measure_overhead(game):
    image = game.images[0].permute(2, 0, 1)[None].contiguous()
    model = timm.create_model(RESNET[0], pretrained=True).eval()
    batch = image.repeat(4, 1, 1, 1)
    with torch.no_grad():
        row = min(measure_seconds(lambda: model(batch)) for _ in range(10)) / len(batch)
    print(f"ResNet-18 at 224 px: {row * 1e3:.1f} ms a call, {1024 * row:.1f} s for 1,024")
    for note in ("with the design", "design known"):
        seconds = measure_seconds(
            lambda: deepshap.shapley.kernel(create_nonadditive_game(50), 50, 1024)
        )
        print(f"solve, {note}: {seconds:.2f} s, {seconds / 1024 / row:.1%} of the model")
    explainer = deepshap.KernelExplainer(model, deepshap.SuperpixelMasker(50), budget=1024)
    seconds = measure_seconds(lambda: explainer(image))
    print(
        f"whole explanation: {seconds:.1f} s, {seconds / 1024 / row:.0%} of the bare model's time"
    )

    print("Microseconds per call around a model that costs next to nothing:")
    rows, vector_model = torch.randn(4, 50), create_nonadditive_game(50)
    cases = {
        "image": (lambda x: x[:, 0, ::32, ::32].mean((1, 2)).sin(), image, (7, 7)),
        "50 features": (vector_model, rows, None),
    }
    for case, (function, inputs, grid) in cases.items():
        masker = deepshap.SuperpixelMasker(grid) if grid else deepshap.FeatureMasker(0)
        explainers = {
            "kernel": deepshap.KernelExplainer(function, masker),
            "regression": deepshap.KernelExplainer(function, masker, estimator="regression"),
            "sampling": deepshap.SamplingExplainer(function, masker),
            "lime": deepshap.LimeExplainer(function, masker),
        }
        for name, explainer in explainers.items():
            seconds = min(measure_seconds(partial(explainer, inputs)) for _ in range(2))
            print(f"  {case}, {name}: {seconds / len(inputs) / 1024 * 1e6:.0f}")
    peer = shap.KernelExplainer(lambda x: vector_model(torch.tensor(x)).numpy(), np.zeros((1, 50)))
    seconds = measure_seconds(
        lambda: peer.shap_values(rows.numpy(), nsamples=1024, l1_reg=0, silent=True)
    )
    print(f"  50 features, shap: {seconds / len(rows) / 1024 * 1e6:.0f}")


def measure_large_game(_):
    def get_peak_megabytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    game, before = create_nonadditive_game(500), get_peak_megabytes()
    for calls in (20_000, 80_000):
        seconds = measure_seconds(lambda calls=calls: deepshap.shapley.kernel(game, 500, calls))
        growth = get_peak_megabytes() - before
        print(f"500 players, {calls:,} calls: {seconds:.1f} s, {growth:.0f} MB more")


def find_matching_budgets(game):
    """The calls at which each peer matches deepshap's error on the logits at 1,024."""

    def compute_error(name, calls):
        runs = [
            error.score_method(game, name, error.METHODS[name], calls, seed, game.cache)
            for seed in range(SEEDS)
        ]
        return gmean([run.error[:3] for run in runs], axis=None)

    goal, needed = compute_error(error.DEEPSHAP, 1024), {}
    for name in ("shap, l1_reg=0", "captum"):
        budgets = [2048, 4096]
        while compute_error(name, budgets[-1]) > goal:
            budgets.append(2 * budgets[-1])
        errors = [compute_error(name, calls) for calls in budgets[:-3:-1]]
        needed[name] = round(
            np.exp(np.interp(np.log(goal), np.log(errors), np.log(budgets[:-3:-1])))
        )
    print(f"calls for a relative squared error of {goal / 1000:.3f}: {needed}", flush=True)
    return needed.values()


@torch.no_grad()
def measure_equal_error(game):
    shap_calls, captum_calls = find_matching_budgets(game)
    model = timm.create_model(game.model, pretrained=True).eval()
    sharp, blurred = (image.permute(2, 0, 1)[None].contiguous() for image in game.images)
    target = int(model(sharp).argmax())

    def score_coalitions(coalitions):
        chunks = torch.from_numpy(coalitions > 0).split(BATCH)
        scores = [model(sharp.where(members[:, None, game.labels], blurred)) for members in chunks]
        return torch.cat(scores)[:, target].numpy()

    def run_shap():
        explainer = shap.KernelExplainer(score_coalitions, np.zeros((1, game.players)))
        explainer.shap_values(np.ones(game.players), nsamples=shap_calls, l1_reg=0)

    def run_captum():
        options = {"n_samples": captum_calls, "perturbations_per_eval": BATCH}
        KernelShap(model).attribute(sharp, blurred, target, None, game.labels, **options)

    masker = deepshap.SuperpixelMasker(game.labels, blurred)
    explainer = deepshap.KernelExplainer(model, masker, budget=1024)
    deepshap.shapley.design._compute_design.cache_clear()
    deepshap_seconds = measure_seconds(lambda: explainer(sharp))
    print(f"deepshap: {deepshap_seconds:.1f} s")
    for name, peer in (("shap", run_shap), ("captum", run_captum)):
        seconds = measure_seconds(peer)
        print(f"{name}: {seconds:.1f} s, {seconds / deepshap_seconds:.1f}x")


if __name__ == "__main__":
    parts = {
        "overhead": measure_overhead,
        "large": measure_large_game,
        "equal-error": measure_equal_error,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("image_directory", type=Path, help="a directory of ImageNet images")
    parser.add_argument("--cache", type=Path, default=Path("out/estimators"))
    args = parser.parse_args()
    parts[args.part](*create_image_games([FULL_SIZE], args.image_directory, args.cache))
