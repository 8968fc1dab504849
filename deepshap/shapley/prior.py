"""A Gaussian prior on the odd part of a game: a sum of four kinds of effect.

A coalition z is a row of zeros and ones, x = 2z − 1, and w holds each player's importance.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

_NODES, _NODE_WEIGHTS = map(torch.from_numpy, np.polynomial.legendre.leggauss(10))
_ORDER = 3  # the typical number of players in an interaction


class Coalitions:
    """Bool rows, in the representations that the covariances use."""

    def __init__(self, rows: np.ndarray) -> None:
        members = torch.from_numpy(rows)
        self.sizes = members.sum(1)
        self.x = 2 * members.double() - 1
        self.centred = _subtract_mean(self.x) / 2


def create_one_per_size(players: int) -> Coalitions:
    """Return one coalition of each size from 0 to `players`."""
    return Coalitions(np.tri(players + 1, players, -1, dtype=bool))


class Effect(Protocol):
    """One term of the prior, with its covariances in closed form."""

    def compute_covariance(self, a: Coalitions, b: Coalitions, w: Tensor) -> Tensor:
        """Return the covariance (A, B) of the worths of two sets of coalitions."""

    def compute_cross_covariance(self, z: Coalitions, w: Tensor) -> Tensor:
        """Return the covariance (Z, players) of the worths with the Shapley values."""

    def compute_value_covariance(self, w: Tensor) -> Tensor:
        """Return the covariance (players, players) of the Shapley values."""

    def compute_gradient(self, z: Coalitions, w: Tensor, cotangent: Tensor) -> Tensor:
        """Return the gradient in w of ⟨cotangent, compute_covariance(z, z, w)⟩."""


class Additive:
    """Each player adds a constant."""

    def compute_covariance(self, a: Coalitions, b: Coalitions, w: Tensor) -> Tensor:
        return a.x @ (b.x * w).T

    def compute_cross_covariance(self, z: Coalitions, w: Tensor) -> Tensor:
        return 2 * w * z.x

    def compute_value_covariance(self, w: Tensor) -> Tensor:
        return 4 * w.diag()

    def compute_gradient(self, z: Coalitions, w: Tensor, cotangent: Tensor) -> Tensor:
        return _compute_quadratic_forms(cotangent, z.x)


class Interactions:
    """Every odd set S has a term Π x_i of variance Π t_i, with t = tanh(3w/M).

    The term gives each member 2/|S| = ∫ u^(|S|−1) du over [−1, 1], an integral that vanishes for
    even sets. Under it, the sum over all sets becomes a product over players.
    """

    def compute_covariance(self, a: Coalitions, b: Coalitions, w: Tensor) -> Tensor:
        rising, falling = self._compute_exponentials(a, b, w)
        return rising.sub_(falling)

    def compute_cross_covariance(self, z: Coalitions, w: Tensor) -> Tensor:
        tx = _scale_weights(w).tanh() * z.x
        integral = torch.zeros_like(tx)
        for u, weight in zip(_NODES, _NODE_WEIGHTS, strict=True):
            factors = 1 + u * tx
            integral += weight * factors.prod(1, keepdim=True) / factors
        return tx * integral

    def compute_value_covariance(self, w: Tensor) -> Tensor:
        t = _scale_weights(w).tanh()
        uv = _NODES.outer(_NODES).view(-1, 1)
        factors = 1 + uv * t
        product = _NODE_WEIGHTS.outer(_NODE_WEIGHTS).view(-1, 1) * factors.prod(1, keepdim=True)
        ratios = t / factors
        return ((ratios * uv * product).T @ ratios).diagonal_scatter((ratios * product).sum(0))

    def compute_gradient(self, z: Coalitions, w: Tensor, cotangent: Tensor) -> Tensor:
        rising, falling = (part.mul_(cotangent) for part in self._compute_exponentials(z, z, w))
        through_scale = _scale_weights(w).tanh() * (rising.sum() - falling.sum())
        return (
            _ORDER / len(w) * (_compute_quadratic_forms(rising.add_(falling), z.x) - through_scale)
        )

    def _compute_exponentials(
        self, a: Coalitions, b: Coalitions, w: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the two terms of sinh(Σ b_i x_i x′_i) / Π cosh b_i, from a single exp."""
        growth = (a.x @ (b.x * _scale_weights(w)).T).exp_()
        scale = 0.5 / _scale_weights(w).cosh().prod()
        falling = torch.div(scale, growth)
        return growth.mul_(scale), falling


class Size:
    """A function of the coalition's size alone."""

    def compute_covariance(self, a: Coalitions, b: Coalitions, w: Tensor) -> Tensor:
        return _compute_size_kernel(len(w), -1)[:, b.sizes].index_select(0, a.sizes)

    def compute_cross_covariance(self, z: Coalitions, w: Tensor) -> Tensor:
        return (2 / len(w) * _compute_size_kernel(len(w), -1)[z.sizes, -1:]).expand_as(z.x)

    def compute_value_covariance(self, w: Tensor) -> Tensor:
        return (4 / len(w) ** 2 * _compute_size_kernel(len(w), -1)[-1, -1]).expand(len(w), len(w))

    def compute_gradient(self, z: Coalitions, w: Tensor, cotangent: Tensor) -> Tensor:
        return torch.zeros_like(w)


class SlopesBySize:
    """Each player adds an amount that depends on the coalition's size."""

    def compute_covariance(self, a: Coalitions, b: Coalitions, w: Tensor) -> Tensor:
        return self._compute_size_covariance(a, b, w).mul_(a.centred @ (b.centred * w).T)

    def compute_cross_covariance(self, z: Coalitions, w: Tensor) -> Tensor:
        size_factors = _compute_size_kernel(len(w), 1)[:, 1:-1].mean(1)
        return size_factors[z.sizes, None] * _subtract_mean(w * z.centred)

    def compute_value_covariance(self, w: Tensor) -> Tensor:
        size_factor = _compute_size_kernel(len(w), 1)[1:-1, 1:-1].mean()
        return size_factor * _subtract_mean(_subtract_mean(w.diag()).T)

    def compute_gradient(self, z: Coalitions, w: Tensor, cotangent: Tensor) -> Tensor:
        return _compute_quadratic_forms(
            self._compute_size_covariance(z, z, w).mul_(cotangent), z.centred
        )

    def _compute_size_covariance(self, a: Coalitions, b: Coalitions, w: Tensor) -> Tensor:
        return _compute_size_kernel(len(w), 1)[:, b.sizes].index_select(0, a.sizes)


EFFECTS: tuple[Effect, ...] = (Additive(), Interactions(), Size(), SlopesBySize())
_TYPICAL_VARIANCES = (0.6, 0.3, 0.05, 0.15)  # of each effect, in an image classifier's game


@dataclass(frozen=True)
class Prior:
    """The weighted sum of `EFFECTS`. Its methods are those of `Effect`, with `w` bound."""

    scales: Tensor
    w: Tensor

    @staticmethod
    @lru_cache(maxsize=32)
    def from_player_count(players: int) -> "Prior":
        """Return the prior for a typical image classifier's game, before any evaluation."""
        w, z = torch.ones(players, dtype=torch.float64), create_one_per_size(players)
        variances = torch.stack(
            [effect.compute_covariance(z, z, w).diagonal().mean() for effect in EFFECTS]
        )
        return Prior(w.new_tensor(_TYPICAL_VARIANCES) / variances, w)

    def compute_covariance(self, a: Coalitions, b: Coalitions) -> Tensor:
        return self.sum_effects([effect.compute_covariance(a, b, self.w) for effect in EFFECTS])

    def compute_cross_covariance(self, z: Coalitions) -> Tensor:
        return self.sum_effects([effect.compute_cross_covariance(z, self.w) for effect in EFFECTS])

    def compute_value_covariance(self) -> Tensor:
        return self.sum_effects([effect.compute_value_covariance(self.w) for effect in EFFECTS])

    def compute_gradient(self, z: Coalitions, cotangent: Tensor) -> Tensor:
        return self.sum_effects(
            [effect.compute_gradient(z, self.w, cotangent) for effect in EFFECTS]
        )

    def sum_effects(self, parts: list[Tensor]) -> Tensor:
        """Return the sum of `parts`, one per effect, weighted by `scales`."""
        result = torch.zeros_like(parts[0])
        for part, scale in zip(parts, self.scales.tolist(), strict=True):
            result.add_(part, alpha=scale)
        return result


@lru_cache(maxsize=4)
def _compute_size_kernel(players: int, parity: int) -> Tensor:
    """Return the odd or even part of an exponential kernel on the arcsine of the size."""
    angle = torch.from_numpy(np.arcsin(2 * np.arange(players + 1) / players - 1))
    same_sign, opposite_sign = (
        (-(angle[:, None] - other).abs() / 2).exp() for other in (angle, -angle)
    )
    return same_sign + parity * opposite_sign


def _scale_weights(w: Tensor) -> Tensor:
    return _ORDER * w / len(w)


def _subtract_mean(rows: Tensor) -> Tensor:
    return rows - rows.mean(-1, keepdim=True)


def _compute_quadratic_forms(matrix: Tensor, columns: Tensor) -> Tensor:
    """Return cᵀ·matrix·c for each column c."""
    return (matrix @ columns * columns).sum(0)
