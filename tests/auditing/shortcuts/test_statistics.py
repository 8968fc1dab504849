import numpy as np
import pytest
import scipy.stats

from deepshap.auditing.shortcuts.statistics import (
    estimate_mean,
    estimate_paired_difference,
    estimate_proportion,
)


@pytest.mark.parametrize(("counts", "deviations"), [((3, 30), (5, 0.1)), ((12, 12), (1, 2))])
def test_the_interval_of_two_samples_is_welchs(counts, deviations):
    rng = np.random.default_rng(0)
    first, second = (rng.normal(1, d, n) for n, d in zip(counts, deviations, strict=True))
    expected = scipy.stats.ttest_ind(first / 2, -second / 2, equal_var=False).confidence_interval()
    assert estimate_mean([first, second])[1:] == pytest.approx(expected)


@pytest.mark.parametrize(("success_count", "count"), [(0, 5), (3, 12), (30, 30)])
def test_the_interval_of_a_proportion_is_wilsons(success_count, count):
    expected = scipy.stats.binomtest(success_count, count).proportion_ci(method="wilson")
    assert estimate_proportion(success_count, count)[1:] == pytest.approx(expected, abs=1e-4)


def test_the_interval_of_a_change_in_accuracy_covers_it():
    samples = np.random.default_rng(0).choice([-1, 0, 1], (1000, 24), p=[0.3, 0.65, 0.05])
    estimates = map(estimate_paired_difference, samples)
    assert np.mean([low <= -0.25 <= high for _, low, high in estimates]) > 0.93
