"""Games whose Shapley values are known."""

from itertools import permutations
from math import factorial

import numpy as np
import torch


class DividendGame:
    """A sum of unanimity games. The members of each get equal shares of its dividend."""

    def __init__(self, players, seed=0, largest=6):
        random = np.random.default_rng(seed)
        sizes = random.integers(1, min(largest, players) + 1, (4 * players, 1))
        interactions = random.random((4 * players, players)).argsort(1) < sizes
        self.interactions = torch.from_numpy(np.concatenate([np.eye(players), interactions]))
        self.dividends = torch.from_numpy(random.normal(size=5 * players))
        self.values = self.dividends / self.interactions.sum(1) @ self.interactions
        self.evaluated = []

    def __call__(self, coalitions):
        self.evaluated += map(tuple, coalitions.tolist())
        return 3 + ((~coalitions).double() @ self.interactions.T == 0).double() @ self.dividends

    def compute_error(self, estimate):
        return float((estimate.values - self.values).square().sum() / self.values.square().sum())


def create_table_game(table):
    """The game whose worth is table[mask], where bit i of the mask keeps player i."""
    return lambda coalitions: table[coalitions.long() @ 2 ** torch.arange(coalitions.shape[1])]


def compute_values_by_definition(table, players):
    """Each player's mean marginal contribution over all permutations."""
    values = torch.zeros(players, *table.shape[1:]).double()
    for order in permutations(range(players)):
        mask = 0
        for player in order:
            values[player] += table[mask | 1 << player] - table[mask]
            mask |= 1 << player
    return values / factorial(players)
