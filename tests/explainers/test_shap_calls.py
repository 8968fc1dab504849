"""A program written for shap's DeepExplainer gets the same kinds of result."""

import numpy as np
import pytest
import shap
import torch
from torch import nn

import deepshap


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]], ids=["tensor", "list of one"])
def test_data_ranks_and_lists_are_as_in_shap(wrap):
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
    background, rows = wrap(torch.randn(6, 4)), wrap(torch.randn(2, 4))
    (actual, actual_ranks), (expected, expected_ranks) = (
        package.DeepExplainer(model, data=background).shap_values(
            rows, ranked_outputs=2, check_additivity=False
        )
        for package in (deepshap, shap)
    )
    assert type(actual) is type(expected) and actual_ranks.equal(expected_ranks)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
