"""How many model calls do Kernel SHAP, sampling and LIME need to find the Shapley values?

After the SHAP paper's experiment: a decision tree on 10 features, and one that reads only 3 of 100.
LIME levels off, because its answer is not the Shapley values.

    python examples/error_against_calls.py      # needs scikit-learn
"""

from functools import partial

import numpy as np
from matplotlib.figure import Figure
from sklearn.tree import DecisionTreeRegressor

from deepshap import shapley

SEEDS = 5
ESTIMATORS = {
    "Kernel SHAP": shapley.kernel,
    "Kernel SHAP, the paper's regression": partial(shapley.kernel, estimator="regression"),
    "Sampling": shapley.sampling,
    "LIME": shapley.lime,
}
# Name: the features, how many of them the tree reads, and the budgets.
TREES = {
    "Dense tree: 10 features": (10, 10, (40, 80, 160, 320, 640)),
    "Sparse tree: 3 of 100 features": (100, 3, (400, 600, 1000)),
}


def create_tree_game(used_feature_count):
    """A tree's mean prediction, with absent features taken from ten background rows."""
    rows = np.random.default_rng(0).normal(size=(2000, used_feature_count))
    tree = DecisionTreeRegressor(max_depth=10, random_state=0)
    tree.fit(rows, rows.sum(1) + 3 * np.tanh(rows[:, :3].prod(1)))
    sample, background = np.ones(used_feature_count), rows[:10]

    def evaluate_game(coalitions):
        masked = np.where(coalitions.numpy()[:, None, :used_feature_count], sample, background)
        return tree.predict(masked.reshape(-1, used_feature_count)).reshape(len(masked), -1).mean(1)

    return evaluate_game


figure = Figure(figsize=(10, 4), layout="constrained")
errors = {}
for ax, (tree, (features, used_feature_count, budgets)) in zip(
    figure.subplots(1, 2), TREES.items(), strict=True
):
    game = create_tree_game(used_feature_count)
    truth = np.pad(
        shapley.exact(game, used_feature_count).values, (0, features - used_feature_count)
    )
    print(f"{tree}; relative squared error at {budgets} calls")
    for name, estimator in ESTIMATORS.items():
        estimates = np.array(
            [[estimator(game, features, n, seed=s).values for s in range(SEEDS)] for n in budgets]
        )
        errors[tree, name] = ((estimates - truth) ** 2).sum(2).mean(1) / (truth**2).sum()
        print(f"  {name:36}", *(f"{error:8.1e}" for error in errors[tree, name]))
        ax.loglog(budgets, errors[tree, name], marker="o", label=name)
    ax.set(title=tree, xlabel="Coalitions evaluated", ylabel="Relative squared error")
    ax.set_xticks(budgets, map(str, budgets))
    ax.set_xticks([], minor=True)
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
figure.savefig("error_against_calls.png")
print("Wrote error_against_calls.png")
