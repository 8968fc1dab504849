import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepshap import DeepShapError, metrics
from tests.images import create_explanation


@given(st.integers(0, 99), st.floats(1e-6, 1e6))
def test_agreement_is_the_correlation_at_any_scale(seed, scale):
    a, b = torch.randn(2, 1, 6, 9, generator=torch.Generator().manual_seed(seed))
    expected = np.corrcoef(a.flatten(), b.flatten())[0, 1]
    assert metrics.agreement(a, b * scale, smoothing=0).item() == pytest.approx(expected, abs=1e-5)


def test_agreement_of_opposite_coarser_and_flat_maps():
    heatmap = torch.zeros(1, 32, 32)
    heatmap[:, :8, :8] = 1
    assert metrics.agreement(heatmap, -heatmap).item() == pytest.approx(-1)
    assert metrics.agreement(heatmap, heatmap[:, ::2, ::2]) > 0.99
    assert metrics.agreement(heatmap, torch.ones(1, 32, 32)) == 0


def test_agreement_sums_an_explanation_over_channels():
    values = torch.randn(2, 1, 3, 8, 8)
    explanation = create_explanation(
        values, inputs=torch.rand(2, 3, 8, 8), targets=torch.zeros(2, 1, dtype=torch.long)
    )
    torch.testing.assert_close(metrics.agreement(explanation, values.sum((1, 2))), torch.ones(2, 1))
    with pytest.raises(DeepShapError, match="cannot be compared"):
        metrics.agreement(explanation, explanation[0])
