import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepshap import DeepShapError, plot
from deepshap.heatmaps.heatmap import VIEWS
from tests.images import create_explanation

AT_LAYER = {"layer": ["inner"]}
QUARTERS = torch.tensor([[0, 1], [2, 3]]).repeat_interleave(4, 0).repeat_interleave(4, 1)


@given(st.sampled_from(VIEWS), st.lists(st.integers(5, 20), min_size=2, max_size=3))
def test_every_view_keeps_the_sum(view, size):
    values = torch.randn(2, 2, 3, *size, generator=torch.Generator().manual_seed(0))
    maps = plot.heatmap(create_explanation(values, inputs=values[:, 0].abs(), patch_size=4), view)
    assert maps.shape == (2, 2, *size)
    torch.testing.assert_close(maps.flatten(2).sum(2), values.flatten(2).sum(2), atol=1e-3, rtol=0)


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (0, 1, 3, 4, 2)], ids=["first", "last"])
@pytest.mark.parametrize("input_shape", [(3, 8, 8), (8, 8, 3), (8, 8)])
@pytest.mark.parametrize(("channels", "side"), [(16, 2), (5, 4), (2, 16)])
def test_feature_map_cells_cover_their_part_of_the_input(order, input_shape, channels, side):
    values = torch.zeros(1, 1, channels, side, side)
    values[..., : side // 2, side // 2 :] = 16 / channels / (side // 2) ** 2
    explanation = create_explanation(
        values.permute(order), inputs=torch.rand(1, *input_shape), settings=AT_LAYER
    )
    torch.testing.assert_close(plot.heatmap(explanation, "raw")[0, 0], (QUARTERS == 1).float())


def test_layer_of_a_model_with_two_images_has_no_heatmap():
    values, image = torch.ones(1, 1, 4, 2, 2), torch.rand(1, 3, 8, 8)
    with_vector = create_explanation(values, inputs=(torch.rand(1, 5), image), settings=AT_LAYER)
    assert plot.heatmap(with_vector, "raw").equal(torch.full((1, 1, 8, 8), 0.25))
    with pytest.raises(DeepShapError, match="no spatial layout"):
        plot.heatmap(create_explanation(values, inputs=(image, image), settings=AT_LAYER))


def test_inputs_with_channels_last_or_none():
    values = torch.randn(1, 1, 9, 12, 3)
    assert plot.heatmap(create_explanation(values), "raw").equal(values.sum(-1))
    assert plot.heatmap(create_explanation(values[..., 0]), "raw").equal(values[..., 0])


@pytest.mark.parametrize(("prefix_count", "patch"), [(0, None), (1, None), (1, 8), (5, 8), (0, 4)])
def test_a_transformers_tokens_lie_on_their_patches(prefix_count, patch):
    values, expected = torch.zeros(1, 1, prefix_count + 4 * 6, 16), torch.zeros(32, 48)
    values[0, 0, :prefix_count], values[0, 0, prefix_count + 6 + 4], expected[8:16, 32:40] = 9, 4, 1
    tokens = create_explanation(
        values, inputs=torch.rand(1, 3, 32, 48), settings=AT_LAYER, patch_size=patch
    )
    torch.testing.assert_close(plot.heatmap(tokens, "raw")[0, 0], expected)


def test_units_that_form_no_patch_grid_have_no_heatmap():
    tokens = create_explanation(
        torch.randn(1, 1, 50, 16), inputs=torch.rand(1, 3, 32, 32), settings=AT_LAYER
    )
    with pytest.raises(DeepShapError, match="no spatial layout"):
        plot.heatmap(tokens)


def test_the_table_sums_deep_shap_values_per_region():
    values = torch.tensor([1.0, -3, 0, 2])[QUARTERS].expand(1, 1, 3, 8, 8) / 48
    rows = plot.region_table(create_explanation(values, labels={0: "cat"}), segments=(2, 2))
    assert [row["region"] for row in rows] == [1, 3, 0, 2]
    assert rows[0] == {
        **{"input": 0, "target": 0, "label": "cat", "region": 1},
        **{"value": -3, "std_error": None, "area": 0.25, "centre": (2, 6)},
    }


def test_the_table_keeps_a_region_methods_own_regions_and_errors():
    explanation = create_explanation(
        torch.zeros(1, 1, 3, 8, 8),
        segments=QUARTERS[None],
        segment_values=(torch.tensor([[1.0, -3, 0, 2]]),),
        std_errors=(torch.tensor([[0.5, 0.25, 0, 1]]),),
    )
    rows = [(row["value"], row["std_error"]) for row in plot.region_table(explanation)]
    assert rows == [(-3, 0.25), (2, 1), (1, 0.5), (0, 0)]
