"""Error against calls, for Kernel SHAP here and in shap, captum and shapiq.

    python -m benchmarks.estimators.error IMAGES --tables GAMES --shapiq PYTHON --figure PNG

Every result is cached, so a run can be stopped and resumed.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

from benchmarks.estimators import methods
from benchmarks.estimators.games import HELD_OUT, TUNING, TableGame, create_image_games

DEEPSHAP = "deepshap"
METHODS = {
    "captum": methods.run_captum,
    "shap, default": methods.run_shap,
    "shap, l1_reg=0": partial(methods.run_shap, l1_reg=0),
    "deepshap, regression": partial(methods.run_deepshap, estimator="regression"),
    DEEPSHAP: partial(methods.run_deepshap, estimator="process"),
}
SHAPIQ = ("LeverageSHAP", "OddSHAP", "RegressionMSR")


def score_method(game, name, method, budget, seed, cache):
    """One row per output: the relative squared error, and how many intervals hold the truth."""
    path = cache / game.name / f"{name}-{budget}-{seed}.npy"
    if not path.exists():
        values, errors = method(game, budget, seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, [values, values * np.nan if errors is None else errors])
    values, errors = np.load(path)
    truth = game.true_value_estimates.mean(0)
    truth_variance = ((game.true_value_estimates[0] - game.true_value_estimates[1]) ** 2).mean(
        1, keepdims=True
    ) / 4
    squared_errors, size = (values - truth) ** 2, (truth**2).mean(1)
    covered = np.where(
        np.isnan(errors), np.nan, squared_errors <= 1.96**2 * (errors**2 + truth_variance)
    )
    return pd.DataFrame(
        {
            "games": "exact tables" if isinstance(game, TableGame) else "images",
            "game": game.name,
            "players": game.players,
            "method": name,
            "calls": budget,
            "score": ["logit"] * 3 + ["probability"],
            "error": 1000 * squared_errors.mean(1) / size,
            "truth's error": 1000 * truth_variance[:, 0] / size,
            "covered": covered.mean(1),
        }
    )


def print_report(rows):
    format_table = partial(pd.DataFrame.to_string, float_format="{:.3g}".format)
    print("Relative squared error × 1000, geometric mean")
    print(format_table(rows.pivot_table("error", ["games", "method"], "calls", gmean)))
    print("\nError as a multiple of ours; shap at its better setting for each game and budget")
    errors = rows.pivot_table("error", ["games", "game", "calls"], "method", gmean)
    errors["shap, better"] = errors[["shap, default", "shap, l1_reg=0"]].min(axis=1)
    ratios = errors.div(errors.pop(DEEPSHAP), axis=0)
    for level in ("game", "games"):
        print(format_table(ratios.groupby(level).agg(gmean)))
    print("\nShare of 95% intervals that hold the truth")
    print(format_table(rows.pivot_table("covered", ["games", "method"], ["score", "calls"])))
    print("\nThe truth's own error, which is part of every error above")
    print(
        format_table(
            rows[rows.games == "images"].pivot_table("truth's error", "game", aggfunc=gmean)
        )
    )


def draw_figure(rows, path):
    figure = Figure(figsize=(10.5, 4), layout="constrained")
    panels = rows.groupby("games")
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for ax, (_, panel) in zip(axes, panels, strict=True):
        errors = panel.pivot_table("error", "calls", "method", gmean) / 1000
        for name, marker in zip(rows.method.unique(), "sv^DP<Xo", strict=False):
            style = {"color": "black", "linewidth": 2.5} if name == DEEPSHAP else {"linewidth": 1.2}
            ax.loglog(errors.index, errors[name], marker=marker, markersize=5, label=name, **style)
        players = " to ".join(map(str, sorted({panel.players.min(), panel.players.max()})))
        ax.set(title=f"{players} superpixels, {panel.game.nunique()} games", xlabel="Model calls")
        ax.set_xticks(errors.index, map(str, errors.index))
        ax.set_xticks([], minor=True)
        ax.grid(alpha=0.25)
    axes[0].set_ylabel("Relative squared error")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image_directory", type=Path, help="a directory of ImageNet images")
    parser.add_argument("--tables", type=Path, help="a directory of fully tabulated games")
    parser.add_argument("--shapiq", help="a Python that has shapiq, xgboost and lightgbm")
    parser.add_argument("--cache", type=Path, default=Path("out/estimators"))
    parser.add_argument("--budgets", type=int, nargs="+", default=[256, 512, 1024])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tuning", action="store_true", help="use the games kept for tuning")
    parser.add_argument("--figure", type=Path)
    args = parser.parse_args()

    games = [TableGame(path) for path in sorted(args.tables.glob("*.npz"))] if args.tables else []
    games += create_image_games(
        TUNING if args.tuning else HELD_OUT, args.image_directory, args.cache
    )
    peers = {
        f"shapiq, {name}": partial(methods.run_shapiq, method=name, python=args.shapiq)
        for name in (SHAPIQ if args.shapiq else ())
    }
    rows = pd.concat(
        score_method(game, name, method, budget, seed, args.cache)
        for game in games
        for name, method in (peers | METHODS).items()
        for budget in args.budgets
        for seed in range(args.seeds)
    )
    print_report(rows)
    if args.figure:
        draw_figure(rows, args.figure)


if __name__ == "__main__":
    main()
