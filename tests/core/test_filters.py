import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from deepshap.core.filters import apply_gaussian_blur

sigmas = st.just(0.0) | st.floats(0.1, 30)


@given(st.lists(st.tuples(st.integers(1, 40), sigmas), min_size=1, max_size=3))
def test_the_blur_equals_scipys_filter_with_mirrored_edges(axes):
    shape, widths = zip(*axes, strict=True)
    data = torch.randn(2, *shape, dtype=torch.float64)
    expected = ndimage.gaussian_filter(data.numpy(), (0, *widths), truncate=8)
    torch.testing.assert_close(apply_gaussian_blur(data, widths), torch.from_numpy(expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64])
def test_narrow_types_are_blurred_in_float32(dtype):
    data = torch.randint(100, (9, 9))
    torch.testing.assert_close(
        apply_gaussian_blur(data.to(dtype), [2]), apply_gaussian_blur(data.float(), [2])
    )
