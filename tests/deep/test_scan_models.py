"""Models for scans pool by rank, and get tensor subclasses. The signal's position is known."""

import pytest
import torch
from torch import nn

from deepshap import DeepExplainer

POOLS = {
    "top-k": lambda y: y.topk(9).values.mean(-1),
    "sort": lambda y: y.sort(descending=True).values[..., :9].mean(-1),
    "k-th value": lambda y: y.kthvalue(y.shape[-1] - 8).values,
}


def create_noise(*shape):
    return 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + shape[0]))


def compute_share_inside(values, region):
    return float(values[region].abs().sum() / values.abs().sum())


@pytest.mark.parametrize("name", POOLS)
def test_pooling_by_rank_credits_a_planted_lesion(name):
    def pool_scores(x):
        return POOLS[name](nn.functional.avg_pool2d(x, 2).flatten(2))

    x, region = create_noise(1, 1, 32, 32), (..., slice(6, 14), slice(20, 28))
    x[region] += 1
    explanation = DeepExplainer(pool_scores, create_noise(4, 1, 32, 32))(x)
    assert compute_share_inside(explanation.values, region) > 0.9
    assert abs(explanation.residual) < 1e-5


def test_a_median_credits_the_majority_that_raised_it():
    x, region = create_noise(1, 1, 20, 20), (..., slice(0, 13), slice(None))
    x[region] += 1
    explanation = DeepExplainer(
        lambda x: x.flatten(2).median(2).values, create_noise(4, 1, 20, 20)
    )(x)
    assert compute_share_inside(explanation.values, region) > 0.9


def test_the_mean_of_sorted_values_is_explained_as_the_plain_mean():
    x, references = torch.randn(2, 7), torch.randn(3, 7)
    explanation = DeepExplainer(lambda x: x.sort().values.mean(1), references)(x)
    torch.testing.assert_close(explanation.values[:, 0], (x - references.mean(0)) / 7)


def test_the_largest_of_several_that_rise_gets_its_shapley_value():
    x = torch.tensor([[5.0, 4.0, 0.0]])
    explanation = DeepExplainer(lambda x: x.topk(1).values, 0 * x)(x)
    assert explanation.values.flatten().tolist() == pytest.approx([3, 2, 0])


def test_a_monai_densenet_on_meta_tensors_finds_a_planted_cube():
    monai = pytest.importorskip("monai")
    torch.manual_seed(0)
    sizes = {"init_features": 4, "growth_rate": 4, "block_config": (1, 1)}
    model = monai.networks.nets.DenseNet(3, 1, 2, **sizes).eval()
    references, region = (
        create_noise(1, 1, 16, 16, 16),
        (..., slice(2, 6), slice(8, 12), slice(5, 9)),
    )
    x = references.clone()
    x[region] += 3
    explanation = DeepExplainer(model, monai.data.MetaTensor(references))(monai.data.MetaTensor(x))
    assert type(explanation.values) is torch.Tensor
    assert compute_share_inside(explanation.values, region) == pytest.approx(1)
    torch.testing.assert_close(explanation.values, DeepExplainer(model, references)(x).values)
