import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from deepshap.heatmaps.smoothing import smooth_heatmaps

sides = st.integers(1, 40)


@given(sides, sides, st.floats(0, 1), st.none() | st.integers(1, 16))
def test_the_sum_is_kept_and_a_flat_map_stays_flat(rows, columns, width, patch):
    maps = torch.stack([torch.randn(rows, columns), torch.ones(rows, columns)]).double()
    smoothed = smooth_heatmaps(maps, "HW", width, patch)
    torch.testing.assert_close(smoothed.sum((1, 2)), maps.sum((1, 2)))
    torch.testing.assert_close(smoothed[1], maps[1])


def test_smoothing_equals_four_gaussians_with_mirrored_edges():
    heatmap = torch.randn(32, 50, dtype=torch.float64)
    mixed = sum(
        s * ndimage.gaussian_filter(heatmap.numpy(), s, truncate=8) for s in (0.5, 1.5, 4.5, 13.5)
    )
    torch.testing.assert_close(
        smooth_heatmaps(heatmap, width=4.5 / 40), torch.from_numpy(mixed) / 20
    )


def test_values_that_cancel_within_a_patch_vanish():
    heatmap = torch.zeros(32, 32)
    heatmap[0, 0], heatmap[15, 15] = 100, -100
    assert smooth_heatmaps(heatmap).abs().max() > 1
    assert smooth_heatmaps(heatmap, patch_size=16).abs().max() < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64])
def test_narrow_types_are_smoothed_in_float32(dtype):
    heatmap = torch.randint(100, (9, 9))
    torch.testing.assert_close(
        smooth_heatmaps(heatmap.to(dtype), width=0.1), smooth_heatmaps(heatmap.float(), width=0.1)
    )
