"""The Shapley values of a Gaussian process that is fitted to the game.

Credit for the idea: ShaplEIG in shapiq, an adaptive process; and OddSHAP, for fitting the odd part.
"""

import numpy as np
import torch
from torch import Tensor

from deepshap.shapley import regression
from deepshap.shapley.game import compute_t_correction
from deepshap.shapley.prior import EFFECTS, Coalitions, Prior

_EXACT_PAIRS = 2048  # conditioning is cubic in the pairs, so later ones are processed in blocks
_BLOCK = 512
_FIT_PAIRS, _FIT_ROUNDS = 512, 4
_LOG_W_STD = 0.7  # prior standard deviation of log w
_ERROR_FACTOR = 1.2  # real games, especially of probabilities, are less smooth than the prior
_JITTER = 1e-10


def solve_values(pairs: np.ndarray, odd: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values and standard errors (players, T) for the game's `odd` part (pairs, T)."""
    values, errors = regression.solve_values(pairs, odd)
    count, players = pairs.shape
    unsampled_fraction = 1 - count / 2 ** (players - 1)
    # The regression is exact on all pairs, and on nearly all it is more accurate than blocks.
    if unsampled_fraction <= (0.05 if count > _EXACT_PAIRS else 0):
        return values, errors
    residual = odd - (torch.from_numpy(pairs).double() - 0.5) @ values
    nonadditivity = (residual.norm(dim=0) / odd.norm(dim=0)) ** 2 * count / (count - players)
    fit_count = min(max(_FIT_PAIRS, 2 * players), _EXACT_PAIRS)
    # An additive game fits to rounding, and keeps the regression's exact answer.
    for output in (nonadditivity > 1e-12).nonzero()[:, 0]:
        worths = odd[:, output].contiguous()
        prior = _fit_prior(
            Coalitions(pairs[:fit_count]), worths[:fit_count], float(nonadditivity[output])
        )
        mean, variance = _compute_posterior(prior, pairs, worths)
        values[:, output] = mean + (2 * worths[0] - mean.sum()) / players
        errors[:, output] = (
            _ERROR_FACTOR * compute_t_correction(count - players) * variance.clamp_min(0).sqrt()
        )
    return values, errors


def _fit_prior(z: Coalitions, worths: Tensor, nonadditivity: float) -> Prior:
    """Maximise the marginal likelihood: MacKay's fixed point for the scales, damped steps for w.

    The scales start near `nonadditivity`, the nonadditive fraction of the variance.
    """
    default = Prior.from_player_count(z.x.shape[1])
    start = default.scales.clone()
    start[1:] *= min(1, 100 * nonadditivity)
    prior = Prior(start, default.w)
    if not worths.any():
        return prior
    curvature = len(worths) / len(prior.w) / 2 + _LOG_W_STD**-2
    for _ in range(_FIT_ROUNDS):
        parts = [effect.compute_covariance(z, z, prior.w) for effect in EFFECTS]
        inverse = torch.cholesky_inverse(
            _factorise_covariance(prior.sum_effects(parts))
        ).T.contiguous()
        alpha = inverse @ worths
        alpha /= (alpha @ worths / len(worths)).sqrt()  # only the scales' ratios matter
        scale_factors = torch.stack(
            [alpha @ k @ alpha / inverse.view(-1).dot(k.view(-1)) for k in parts]
        )
        cotangent = inverse.addr_(alpha, alpha, beta=-1)
        gradient = (
            prior.w * prior.compute_gradient(z, cotangent) / 2 - prior.w.log() / _LOG_W_STD**2
        )
        step = ((gradient - gradient.mean()) / curvature).tanh()
        scales = prior.scales * scale_factors
        prior = Prior(
            (scales / scales.max()).clamp_min(_JITTER), prior.w * (step - step.mean()).exp()
        )
    return prior


def _compute_posterior(prior: Prior, pairs: np.ndarray, worths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of each Shapley value, given the `worths` of the `pairs`."""
    first = Coalitions(pairs[:_EXACT_PAIRS])
    factor = _factorise_covariance(prior.compute_covariance(first, first))
    cross = _whiten_columns(factor, prior.compute_cross_covariance(first))
    whitened = _whiten_columns(factor, worths[:_EXACT_PAIRS, None])
    mean = (cross.T @ whitened)[:, 0]
    covariance = prior.compute_value_covariance() - cross.T @ cross
    scale = whitened.square().mean()
    if len(pairs) <= _EXACT_PAIRS:
        return mean, scale * covariance.diagonal()

    # Blocks count as independent given the first pairs and the values (Tresp's committee machine),
    # so each adds its own precision, along axes on which the current posterior is standard normal.
    deviations, axes = torch.linalg.eigh(covariance)
    is_uncertain = deviations > 1e-6 * deviations[-1].abs()
    deviations, axes = deviations[is_uncertain].sqrt(), axes[:, is_uncertain]
    precision, information = torch.ones_like(deviations).diag(), torch.zeros_like(deviations)
    for start in range(_EXACT_PAIRS, len(pairs), _BLOCK):
        block = Coalitions(pairs[start : start + _BLOCK])
        coupling = _whiten_columns(factor, prior.compute_covariance(first, block))
        slopes = (prior.compute_cross_covariance(block) - coupling.T @ cross) @ axes / deviations
        noise = _factorise_covariance(
            prior.compute_covariance(block, block), coupling.T @ coupling + slopes @ slopes.T
        )
        innovation = worths[start : start + _BLOCK, None] - coupling.T @ whitened
        slopes = _whiten_columns(noise, slopes)
        precision += slopes.T @ slopes
        information += slopes.T @ _whiten_columns(noise, innovation)[:, 0]
    gain = torch.linalg.solve(precision, axes * deviations, left=False)
    return mean + gain @ information, scale * (gain * axes * deviations).sum(1)


def _factorise_covariance(covariance: Tensor, explained: Tensor | None = None) -> Tensor:
    """Return the Cholesky factor of covariance − explained. This overwrites `covariance`."""
    covariance.diagonal().mul_(1 + _JITTER)
    return torch.linalg.cholesky(covariance if explained is None else covariance.sub_(explained))


def _whiten_columns(factor: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, columns, upper=False)
