"""Shapley values by their definition, from every coalition."""

from math import comb

import numpy as np
import torch

from deepshap.core.errors import DeepShapError
from deepshap.shapley.game import (
    MAX_BUDGET,
    Estimate,
    Game,
    GameEvaluator,
    run_on_cpu,
    validate_integer,
)

MAX_PLAYERS = MAX_BUDGET.bit_length() - 1


@run_on_cpu
def exact(game: Game, players: int) -> Estimate:
    """Compute exact Shapley values from all 2^players coalitions.

    Args:
        game: A function from bool coalitions (B, players) to worths (B,) or (B, T).
        players: The number of players, at most 20.

    Returns:
        The values, with standard errors of zero.

    Raises:
        DeepShapError: If `players` is out of range, or `game` returns invalid worths.
    """
    players = validate_integer(players, "players", 1)
    if players > MAX_PLAYERS:
        raise DeepShapError(
            f"exact values for {players} players take 2^{players} calls, and the limit is "
            f"{MAX_PLAYERS} players. Use Kernel SHAP, or fewer regions or features."
        )
    masks = np.arange(2**players)
    coalitions = np.stack([masks >> player & 1 == 1 for player in range(players)], axis=1)
    evaluator = GameEvaluator(game)
    worths = evaluator(coalitions)
    # A marginal contribution to s other players has the weight s!·(M − s − 1)!/M!.
    size_weights = np.array([1 / (players * comb(players - 1, size)) for size in range(players)])
    weights = torch.from_numpy(size_weights[coalitions[: len(masks) // 2].sum(1)])
    # Split at a player's bit, the table pairs each coalition without them with the one with them.
    splits = (worths.view(-1, 2, 2**player, worths.shape[1]) for player in range(players))
    values = torch.stack([weights @ split.diff(dim=1).flatten(0, 2) for split in splits])
    return evaluator.build_estimate(values, torch.zeros_like(values))
