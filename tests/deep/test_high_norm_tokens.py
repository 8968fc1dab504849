"""A token with a high norm gets its exact contribution, like any other."""

import pytest
import torch
import torch.nn.functional as F

from deepshap import DeepExplainer

HEAD = torch.tensor([1.0, -1.0, 0.5, 0.0, 0.0, -0.5, 0.0, 0.0])


def score_tokens(image):
    """Each row of the image is a token. The score is a mean, to which attention adds nothing."""
    tokens = F.layer_norm(image[:, 0], (8,))
    return (tokens + 0 * (tokens @ tokens.mT).softmax(-1) @ tokens).mean(1) @ HEAD[:, None]


@pytest.mark.parametrize("other_evidence", [0, 1])
def test_each_token_of_an_additive_model_gets_its_occlusion_effect(other_evidence):
    ref = torch.randn(1, 1, 64, 8, generator=torch.Generator().manual_seed(0))
    x = ref.clone()
    x[..., 30:50, :] += other_evidence * HEAD
    x[..., 5, :], ref[..., 9, :] = 20 * HEAD, 20 * HEAD
    occluded = ref.where(torch.eye(64, dtype=torch.bool)[:, None, :, None], x)
    expected = (score_tokens(x) - score_tokens(occluded))[:, 0]
    assert expected[5] > 0.01 and expected[9] < -0.01
    actual = DeepExplainer(score_tokens, ref)(x).values[0, 0, 0].sum(-1)
    torch.testing.assert_close(actual, expected)
