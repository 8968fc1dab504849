"""Estimates with 95% intervals."""

from collections.abc import Mapping, Sequence
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
import scipy

_Z = 1.96
# Shared out among the samples' sums of squares. An effect that acts on few images may be absent
# from a small sample, whose interval would otherwise have no width.
_PRIOR_SUM_OF_SQUARES = 1.5


class Estimate(NamedTuple):
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float

    def to_json(self, name: str) -> dict[str, Any]:
        """Return the keys `name` and `name`_interval."""
        return {name: self.mean, f"{name}_interval": [self.low, self.high]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], name: str) -> "Estimate":
        """Read the keys that `to_json` writes."""
        return cls(*map(float, (data[name], *data[f"{name}_interval"])))


def estimate_mean(
    samples: Sequence[np.ndarray], prior_sum_of_squares: float = 0, relative_error: float = 0
) -> Estimate:
    """Estimate the average of the means of independent samples, with Welch's interval.

    Args:
        samples: Arrays of at least two values each.
        prior_sum_of_squares: Added to each sample's sum of squared deviations.
        relative_error: The relative standard error of a factor that all values share.
    """
    mean = float(np.mean([sample.mean() for sample in samples]))
    counts = np.array([len(sample) for sample in samples])
    squares = np.array([sample.var() for sample in samples]) * counts + prior_sum_of_squares
    variances = squares / (counts - 1) / counts / len(samples) ** 2
    variance = variances.sum() + (mean * relative_error) ** 2
    if not variances.any():
        return Estimate(mean, mean, mean)
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    margin = sqrt(variance) * float(scipy.special.stdtrit(degrees_of_freedom, 0.975))
    return Estimate(mean, mean - margin, mean + margin)


def estimate_strength(samples: Sequence[np.ndarray], relative_error: float = 0) -> Estimate:
    """Estimate a strength from each action's effects, given as fractions of the score gap."""
    return estimate_mean(samples, _PRIOR_SUM_OF_SQUARES / len(samples), relative_error)


def estimate_proportion(success_count: int, count: int) -> Estimate:
    """Estimate a proportion, with Wilson's interval."""
    centre = (success_count + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * sqrt(success_count * (count - success_count) / count + _Z**2 / 4)
    margin /= count + _Z**2
    return Estimate(success_count / count, max(centre - margin, 0.0), min(centre + margin, 1.0))


def estimate_paired_difference(changes: np.ndarray) -> Estimate:
    """Estimate the mean of changes by −1, 0 or 1, with Agresti and Min's interval."""
    gains, losses = (float((changes == sign).sum()) + 0.5 for sign in (1, -1))
    count = len(changes) + 2
    centre = (gains - losses) / count
    margin = _Z * sqrt(gains + losses - (gains - losses) ** 2 / count) / count
    return Estimate(float(changes.mean()), max(centre - margin, -1.0), min(centre + margin, 1.0))
