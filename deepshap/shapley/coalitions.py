"""Sampling coalitions without replacement, as rows of a bool array."""

from collections.abc import Callable
from math import comb

import numpy as np
import torch
from numpy.random import Generator


def find_distinct_rows(coalitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each distinct row's first occurrence, and the inverse mapping."""
    packed = np.ascontiguousarray(np.packbits(coalitions, axis=1))
    keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def drop_duplicates(coalitions: np.ndarray) -> np.ndarray:
    """Return the distinct rows, in their original order."""
    return coalitions[np.sort(find_distinct_rows(coalitions)[0])]


def draw_distinct(draw_rows: Callable[[], np.ndarray], count: int) -> np.ndarray:
    """Call `draw_rows` until it has produced `count` distinct rows, and return those."""
    rows = drop_duplicates(draw_rows())
    while len(rows) < count:
        rows = drop_duplicates(np.concatenate([rows, draw_rows()]))
    return rows[:count]


def has_full_rank(coalitions: np.ndarray) -> bool:
    """Return whether the worths of `coalitions` determine an additive game."""
    rows = torch.from_numpy(coalitions).double()
    return int(torch.linalg.matrix_rank(rows.T @ rows, hermitian=True)) == rows.shape[1]


def canonicalise_pairs(pairs: np.ndarray) -> np.ndarray:
    """Represent each complementary pair by its coalition that contains player 0."""
    return pairs == pairs[:, :1]


def count_pairs_of_size(players: int, size: int) -> int:
    """Return the number of complementary pairs whose smaller coalition has `size` players."""
    return comb(players, size) // (2 if 2 * size == players else 1)


def sample_leverage_pairs(players: int, count: int, rng: Generator) -> np.ndarray:
    """Sample `count` complementary pairs by their leverage in Kernel SHAP, full/empty first.

    Every size has the same total leverage (Musco and Witter, 2025), so the sizes are drawn in
    round-robin order until they are exhausted. Every prefix of the result is a valid sample.
    """
    sizes = range(players // 2, 0, -1)
    available = np.array([min(count_pairs_of_size(players, size), count) for size in sizes])
    quota = np.zeros_like(available)
    while (remaining := count - 1 - quota.sum()) > 0:
        open_sizes = np.flatnonzero(quota < available)[:remaining]
        quota[open_sizes] = np.minimum(
            quota[open_sizes] + remaining // len(open_sizes), available[open_sizes]
        )

    def draw_rows(size: int, row_count: int) -> np.ndarray:
        rows = np.tile(np.arange(players) < size, (row_count, 1))
        return draw_distinct(lambda: canonicalise_pairs(rng.permuted(rows, axis=1)), row_count)

    pairs = np.concatenate([draw_rows(size, n) for size, n in zip(sizes, quota, strict=True) if n])
    rounds = np.concatenate([np.arange(n) for n in quota])
    return np.concatenate([np.ones((1, players), bool), pairs[rounds.argsort(kind="stable")]])
