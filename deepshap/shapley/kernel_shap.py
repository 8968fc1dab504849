"""Kernel SHAP: select pairs of coalitions, evaluate them, and solve for the values."""

import warnings
from numbers import Real

import numpy as np
import torch

from deepshap.core.errors import DeepShapError, check_choice
from deepshap.shapley import design, gaussian_process, regression
from deepshap.shapley.enumeration import exact
from deepshap.shapley.game import (
    Estimate,
    Game,
    GameEvaluator,
    resolve_call_budget,
    run_on_cpu,
    validate_integer,
)

_ESTIMATORS = {
    "process": (design.select_pairs, gaussian_process.solve_values),
    "regression": (regression.select_pairs, regression.solve_values),
}
_MAX_PROCESS_PLAYERS = 1000  # its fit needs two pairs per player, and takes at most 2,048


@run_on_cpu
def kernel(
    game: Game,
    players: int,
    budget: int | None = None,
    *,
    estimator: str | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimate Shapley values by Kernel SHAP. They are exact if `budget` covers every coalition.

    Args:
        game: A function from bool coalitions (B, players) to worths (B,) or (B, T).
        players: The number of players.
        budget: The maximum number of coalitions, at least 2·players + 2. The default is 512, or 8
            per player if that is more.
        estimator: "process", a Gaussian process and the default up to 1,000 players, or
            "regression", the SHAP paper's least squares, which is faster and less accurate.
        tolerance: Stop once each output's standard errors are within this fraction of its largest
            value. A warning is issued if the budget ends first.
        seed: Seeds the choice of coalitions.

    Returns:
        The values, their standard errors, and the number of coalitions evaluated.

    Raises:
        DeepShapError: If an argument is invalid, or `game` returns invalid worths.
    """
    players = validate_integer(players, "players", 1)
    rng = np.random.default_rng(validate_integer(seed, "seed", 0))
    if estimator is None:
        estimator = "process" if players <= _MAX_PROCESS_PLAYERS else "regression"
    check_choice("estimator", estimator, _ESTIMATORS)
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < 1):
        raise DeepShapError(f"tolerance={tolerance!r} is invalid. Use a fraction such as 0.02.")
    calls = resolve_call_budget(budget, players, minimum=2 * players + 2)
    stages = [calls // 2] if tolerance is None else _plan_stages(2 * players + 16, calls // 2)
    if calls == 2**players and len(stages) == 1:
        return exact(game, players)

    select_pairs, solve_values = _ESTIMATORS[estimator]
    pairs, evaluator, odd_parts = select_pairs(players, calls // 2, rng), GameEvaluator(game), []
    for start, stop in zip([0, *stages], stages, strict=False):
        # Shapley values depend only on the odd part of a game, (v(z) − v(1 − z))/2.
        worths, complement_worths = evaluator(
            np.concatenate([pairs[start:stop], ~pairs[start:stop]])
        ).chunk(2)
        odd_parts.append((worths - complement_worths) / 2)
        values, errors = solve_values(pairs[:stop], torch.cat(odd_parts))
        if tolerance is None or (errors.amax(0) <= tolerance * values.abs().amax(0)).all():
            break
    else:
        warnings.warn(
            f"{calls} calls did not reach a tolerance of {tolerance}. Raise the budget.",
            stacklevel=2,
        )
    return evaluator.build_estimate(values, errors)


def _plan_stages(first: int, last: int) -> list[int]:
    """Return pair counts that grow by 50%, so that all solves cost little more than the last."""
    return [first, *_plan_stages(first * 3 // 2, last)] if first < last else [last]
