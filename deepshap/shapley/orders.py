"""Orders in which players are revealed in a few steps, and the errors of their mean values."""

from math import lcm
from typing import NamedTuple

import numpy as np
import scipy
from numpy.random import Generator
from torch import Tensor

from deepshap.core.errors import DeepShapError, format_option
from deepshap.shapley.game import compute_t_correction

DEFAULT_BUDGET = 64
_MIN_CHAINS = 4  # two pairs, to estimate a variance
_MAX_BALANCED_PLAYERS, _MAX_BALANCED_ORDERS = 128, 32  # balancing is cubic in the players
_BALANCING_ROUNDS = 14
_POOLING_WEIGHT, _BIAS_FACTOR = 0.3, 0.3  # calibrated on image classifiers' superpixels


class ChainPlan(NamedTuple):
    """The number of steps, and the pairing of the chains. A chain follows one order."""

    players: int
    steps: int
    pairs: np.ndarray  # (P, 2) chains that take an order and its reverse


def plan_orders(budget: int | None, players: int, references: int) -> ChainPlan:
    """Divide `budget` between steps, which lower the bias, and chains, which lower the variance.

    A chain of S steps costs 2S − 1 passes, and each of the `references` starts equally many chains.

    Raises:
        DeepShapError: If `budget` is too small for the number of references.
    """
    chain_multiple = lcm(2, references)
    min_chains = max(chain_multiple, _MIN_CHAINS)
    min_steps = min(2, players)
    min_budget = min_chains * (2 * min_steps - 1)
    budget = max(DEFAULT_BUDGET, min_budget) if budget is None else budget
    if budget < min_budget:
        raise DeepShapError(
            f"{format_option('budget', budget)} is too small for {references} references. "
            f"Use at least {min_budget}{', or fewer references' * (min_chains > _MIN_CHAINS)}."
        )
    steps = min(max(min_steps, budget ** (1 / 3)), players)
    chain_count = max(min_chains, round(budget / (2 * steps - 1) / chain_multiple) * chain_multiple)
    if chain_count > references:  # then both of a pair can have the same reference
        chain_count = max(min_chains, chain_count - chain_count % (2 * references))
    while chain_count * (2 * min_steps - 1) > budget:
        chain_count -= chain_multiple
    chains: np.ndarray = np.arange(chain_count)
    if chain_count % (2 * references) == 0:
        chains = chains.reshape(-1, 2, references).swapaxes(1, 2)
    return ChainPlan(players, min(players, (budget // chain_count + 1) // 2), chains.reshape(-1, 2))


def draw_orders(plan: ChainPlan, player_indices: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the step (chains, players) that reveals each player, given each element's player."""
    sorted_steps = np.arange(plan.players) * plan.steps // plan.players
    orders = rng.permuted(np.tile(sorted_steps, (len(plan.pairs), 1)), axis=1)
    if 2 < plan.players <= _MAX_BALANCED_PLAYERS:
        _balance_orders(
            orders[:_MAX_BALANCED_ORDERS], _compute_proximity(player_indices, plan.players), rng
        )
    reveal_steps = np.empty((plan.pairs.size, plan.players), np.int64)
    reveal_steps[plan.pairs] = np.stack([orders, plan.steps - 1 - orders], 1)
    return reveal_steps


def _compute_proximity(player_indices: np.ndarray, players: int) -> np.ndarray:
    """Return a Gaussian of the distance between every two players, in typical region widths."""
    labels = np.atleast_1d(player_indices.squeeze())
    centres = np.array(scipy.ndimage.center_of_mass(np.ones(labels.shape), labels, range(players)))
    centres /= (labels.size / players) ** (1 / labels.ndim)
    return np.exp(-((centres[:, None] - centres) ** 2).sum(-1) / 2) - np.eye(players)


def _balance_orders(orders: np.ndarray, proximity: np.ndarray, rng: Generator) -> None:
    """Reassign players to steps, in place, to lower the bias and the variance.

    Neighbours interact most, and an interaction is split as in the Shapley value only across
    steps, so neighbours get different steps. An order with its reverse is exact for pairwise
    interactions. Of three players it undercredits the middle one, so that position is rotated.
    """
    players, steps = orders.shape[1], orders.max() + 1
    root_proximity, off_diagonal = proximity**0.5, 1 - np.eye(players)
    triples = sum(
        np.moveaxis(root_proximity[:, :, None] * root_proximity[:, None] * off_diagonal, 0, axis)
        for axis in range(3)
    )
    excess, total_excess = _compute_excess_share(steps), np.zeros_like(triples)
    for order in orders:
        for round_index in range(_BALANCING_ROUNDS):
            in_step = np.eye(steps)[order]
            first_sums, other_sums = (
                in_step.T @ t @ in_step for t in (total_excess, total_excess.swapaxes(0, 1))
            )
            imbalance = np.einsum("ibc,abc->ia", first_sums, excess)
            imbalance += 2 * np.einsum("ibc,bac->ia", other_sums, excess)
            cost = _standardise_rows(proximity @ in_step) + _standardise_rows(imbalance)
            # The costs assume that the other players are fixed, so later rounds move a third.
            movable = rng.permutation(players)[: max(2, players // 3) if round_index else players]
            order[movable] = order[movable][
                scipy.optimize.linear_sum_assignment(cost[movable][:, order[movable]])[1]
            ]
        total_excess += triples * excess[np.ix_(order, order, order)]


def _compute_excess_share(steps: int) -> np.ndarray:
    """Return by three players' steps the first one's share of their interaction, minus 1/3."""
    reveal_steps = np.indices([steps] * 3)
    completing = [reveal_steps == last for last in (reveal_steps.max(0), reveal_steps.min(0))]
    return np.mean([flags[0] / flags.sum(0) for flags in completing], 0) - 1 / 3


def _standardise_rows(cost: np.ndarray) -> np.ndarray:
    centred = cost - cost.mean(1, keepdims=True)
    return centred / (centred.std() + 1e-9)


def estimate_errors(plan: ChainPlan, region_sums: Tensor) -> Tensor:
    """Return the standard errors (T, players) of the mean of `region_sums` (chains, T, players)."""
    variance = region_sums[plan.pairs].mean(1).var(0) / len(plan.pairs)
    # A few pairs give a noisy variance. Pooling about triples its degrees of freedom.
    variance = variance.lerp(variance.mean(-1, keepdim=True), _POOLING_WEIGHT) * region_sums.any(0)
    # The variance omits the bias within steps. It grows with the players per step, and with
    # their interactions, which are also what makes single orders differ.
    squared_bias = _BIAS_FACTOR * (1 / plan.steps - 1 / plan.players) * region_sums.var(0)
    return (variance * compute_t_correction(3 * (len(plan.pairs) - 1)) ** 2 + squared_bias).sqrt()
