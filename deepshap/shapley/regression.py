"""The SHAP paper's estimator: least squares under the Shapley kernel, on complementary pairs."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from deepshap.shapley.coalitions import count_pairs_of_size, has_full_rank, sample_leverage_pairs


def select_pairs(players: int, count: int, rng: Generator) -> np.ndarray:
    """Return `count` complementary pairs, of which the first players + 1 determine the values."""
    while not has_full_rank((pairs := sample_leverage_pairs(players, count, rng))[: players + 1]):
        pass
    return pairs


def solve_values(pairs: np.ndarray, odd: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values and standard errors (players, T) for the game's `odd` part (pairs, T)."""
    players, total = pairs.shape[1], 2 * odd[0]
    sizes = pairs[1:].sum(1)
    sizes = np.minimum(sizes, players - sizes)
    size_counts = np.bincount(sizes)
    sampled_fraction = np.array(
        [int(n) / count_pairs_of_size(players, size) for size, n in enumerate(size_counts)]
    )
    # The pairs drawn of a size share the kernel's weight on all pairs of that size.
    mass = np.where(2 * sizes == players, 1, 2) / (sizes * (players - sizes))
    root_weight = torch.from_numpy(np.sqrt(mass / size_counts[sizes]))[:, None]

    # Centring removes the constraint that the values add up to the total.
    members = torch.from_numpy(pairs[1:]).double()
    size_fraction = members.mean(1, keepdim=True)
    design = (members - size_fraction) * root_weight
    target = (odd[1:] - (size_fraction - 0.5) * total) * root_weight
    influence = torch.linalg.solve(design.T @ design + 1 / players, design.T)
    centred = influence @ target

    # Jackknife errors, to which a size that was drawn in full adds nothing.
    leverage = (design * influence.T).sum(1, keepdim=True)
    jackknife_residuals = (target - design @ centred) / (1 - leverage).clamp_min(1e-6)
    variance = influence**2 @ (
        jackknife_residuals**2 * torch.from_numpy(1 - sampled_fraction[sizes])[:, None]
    )
    return centred + total / players, variance.sqrt()
