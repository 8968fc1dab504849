"""Shapley sampling values: each player's mean marginal contribution over random permutations."""

import numpy as np
import torch

from deepshap.shapley.coalitions import find_distinct_rows
from deepshap.shapley.enumeration import exact
from deepshap.shapley.game import (
    Estimate,
    Game,
    GameEvaluator,
    compute_t_correction,
    resolve_call_budget,
    run_on_cpu,
    validate_integer,
)


@run_on_cpu
def sampling(game: Game, players: int, budget: int | None = None, *, seed: int = 0) -> Estimate:
    """Estimate Shapley values from random permutations and their reverses.

    A permutation with its reverse takes 2·(players − 1) coalitions, and is exact for pairwise
    interactions. Standard errors need two of them, so `budget` must be at least 4·players − 2.
    The arguments, result and errors are otherwise those of `kernel`.
    """
    players = validate_integer(players, "players", 1)
    rng = np.random.default_rng(validate_integer(seed, "seed", 0))
    calls_per_order = 2 * (players - 1)
    calls = resolve_call_budget(budget, players, minimum=2 + 2 * calls_per_order)
    if calls == 2**players:
        return exact(game, players)
    order_count = (calls - 2) // calls_per_order
    ranks = rng.permuted(np.tile(np.arange(players), (order_count, 1)), axis=1)
    present = (ranks[:, None] < np.arange(players + 1)[:, None]).reshape(-1, players)
    coalitions = np.concatenate([present, ~present])
    first, inverse = find_distinct_rows(coalitions)
    evaluator = GameEvaluator(game)
    worths = evaluator(coalitions[first])[torch.from_numpy(inverse)]
    forwards, backwards = worths.view(2, order_count, players + 1, -1).diff(dim=2)
    contributions = ((forwards - backwards) / 2).take_along_dim(
        torch.from_numpy(ranks)[..., None], 1
    )
    return evaluator.build_estimate(
        contributions.mean(0),
        contributions.std(0) * compute_t_correction(order_count - 1) / order_count**0.5,
    )
