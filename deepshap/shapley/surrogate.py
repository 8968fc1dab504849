"""LIME: a linear model of the game, fitted near the full coalition."""

import numpy as np
import torch

from deepshap.shapley.coalitions import draw_distinct, has_full_rank
from deepshap.shapley.game import (
    Estimate,
    Game,
    GameEvaluator,
    resolve_call_budget,
    run_on_cpu,
    validate_integer,
)

_KERNEL_WIDTH = 0.25  # of LIME's exponential kernel on the cosine distance, as used for images


@run_on_cpu
def lime(game: Game, players: int, budget: int | None = None, *, seed: int = 0) -> Estimate:
    """Fit LIME by weighted least squares on uniform coalitions, with no penalty or selection.

    The slopes are Shapley values only in an additive game, need not add up in any other, and have
    no standard errors. `budget` must be at least players + 1. The arguments, result and errors are
    otherwise those of `kernel`.
    """
    players = validate_integer(players, "players", 1)
    rng = np.random.default_rng(validate_integer(seed, "seed", 0))
    calls = resolve_call_budget(budget, players, minimum=players + 1)

    def draw_rows() -> np.ndarray:
        rows = rng.integers(2, size=(calls, players), dtype=bool)
        return np.concatenate([np.ones((1, players), bool), rows])

    while not has_full_rank(~(coalitions := draw_distinct(draw_rows, calls))):
        pass
    evaluator = GameEvaluator(game)
    worths = evaluator(coalitions)
    members = torch.from_numpy(coalitions).double()
    distance = 1 - members.mean(1, keepdim=True).sqrt()
    root_weight = (-((distance / _KERNEL_WIDTH) ** 2) / 4).exp()
    design = torch.cat([members, torch.ones_like(distance)], dim=1)
    fit = torch.linalg.lstsq(design * root_weight, worths * root_weight, driver="gels")
    return evaluator.build_estimate(fit.solution[:players], None)
