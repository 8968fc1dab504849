"""Experimental design: the coalitions that minimise the posterior variance of the values."""

from functools import lru_cache

import numpy as np
import torch
from numpy.random import Generator

from deepshap.shapley import regression
from deepshap.shapley.coalitions import has_full_rank, sample_leverage_pairs
from deepshap.shapley.prior import Coalitions, Prior, create_one_per_size

_CANDIDATES = 4096
_MAX_PIVOTS = 1024  # selection is quadratic in the pivots; later pairs are random
_MAX_PLAYERS = 128  # with more, selection is slow and barely better than random pairs


def select_pairs(players: int, count: int, rng: Generator) -> np.ndarray:
    """Return `count` complementary pairs, full/empty first. Every prefix is a valid design."""
    if players <= _MAX_PLAYERS:
        pairs = _compute_design(players, count)[:, rng.permutation(players)]
        if has_full_rank(pairs[: 2 * players]):
            return pairs
    return regression.select_pairs(players, count, rng)


@lru_cache(maxsize=_MAX_PLAYERS)  # the number of superpixels differs from image to image
def _compute_design(players: int, count: int) -> np.ndarray:
    """Return a design that does not depend on the game, so that it can be cached and permuted."""
    rng = np.random.default_rng(0)
    pairs = sample_leverage_pairs(players, min(max(count, _CANDIDATES), 2 ** (players - 1)), rng)
    pivots = _select_pivots(pairs[:_CANDIDATES], min(count, _MAX_PIVOTS), rng)
    return np.concatenate([pairs[pivots], np.delete(pairs, pivots, axis=0)])[:count]


def _select_pivots(candidates: np.ndarray, count: int, rng: Generator) -> list[int]:
    """Run a pivoted Cholesky whose next pivot is the pair that most lowers the values' variance."""
    z = Coalitions(candidates)
    prior, sizes = (
        Prior.from_player_count(candidates.shape[1]),
        create_one_per_size(candidates.shape[1]),
    )
    cross_covariance, variance = (
        prior.compute_cross_covariance(z),
        prior.compute_covariance(sizes, sizes).diagonal()[z.sizes],
    )
    factor = cross_covariance.new_empty(count, len(candidates))
    # Symmetry makes many ties, which rounding would break differently from machine to machine.
    tie_breaker = torch.from_numpy(1 + 1e-4 * rng.random(len(candidates)))
    pivots = [0]
    for step in range(count - 1):
        pivot = pivots[-1]
        column = prior.compute_covariance(z, Coalitions(candidates[pivot : pivot + 1]))[:, 0]
        deviation = variance[pivot].sqrt()
        factor[step] = (column - factor[:step, pivot] @ factor[:step]) / deviation
        cross_covariance.addr_(factor[step], cross_covariance[pivot] / deviation, alpha=-1)
        variance = (variance - factor[step] ** 2).clamp_min(1e-12)
        tie_breaker[pivot] = torch.nan
        gains = cross_covariance.norm(dim=1) ** 2 / variance * tie_breaker
        pivots.append(int(gains.nan_to_num(-1).argmax()))
    return pivots
