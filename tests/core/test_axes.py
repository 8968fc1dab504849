import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepshap import DeepShapError
from deepshap.core.axes import check_axes, infer_axes, move_channels_first, restore_channel_axis


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((30,), "F"),
        ((2, 500), "FF"),
        ((28, 28), "HW"),
        ((13, 64, 64), "CHW"),
        ((64, 64, 3), "HWC"),
        ((1, 48, 64, 64), "CDHW"),
        ((4, 48, 64, 64), "CDHW"),
        ((48, 64, 64, 1), "DHWC"),
        ((2, 3, 64, 64), "TCHW"),
        ((16, 3, 64, 64), "TCHW"),
        ((16, 1, 64, 64), "TCHW"),
        ((4, 64, 64, 3), "THWC"),
    ],
)
def test_common_shapes_need_no_name(shape, axes):
    assert infer_axes(shape) == axes


@pytest.mark.parametrize("shape", [(3, 3, 64, 64), (1, 3, 64, 64), (12, 13, 64, 64), (4, 4, 9, 9)])
def test_an_ambiguous_shape_is_refused_with_the_remedy(shape):
    with pytest.raises(DeepShapError, match='axes="TCHW"'):
        infer_axes(shape)


@pytest.mark.parametrize("axes", ["TCHW", "ntchw", "BTCHW", (None, "TCHW")])
def test_a_name_goes_to_the_argument_that_it_fits(axes):
    assert check_axes(axes, [torch.ones(1, 5), torch.ones(1, 3, 3, 8, 8)]) == (None, "TCHW")


@pytest.mark.parametrize("axes", ["CHW", "TDHW", "CCHW", "TCWH", "FCHW", "", 4, ("TCHW", "F")])
def test_a_name_that_does_not_fit_is_refused(axes):
    with pytest.raises(DeepShapError, match="axes"):
        check_axes(axes, [torch.ones(1, 3, 3, 8, 8)])


@given(st.sampled_from(["HW", "CHW", "HWC", "THW", "TCHW", "CTHW", "THWC", "CHWD"]))
def test_channels_move_to_the_front_and_back(axes):
    sizes = dict(zip("CTDHW", range(2, 7), strict=True))
    batch = torch.randn(7, *(sizes[letter] for letter in axes))
    moved = move_channels_first(batch, axes)
    assert moved.shape == (7, 2 if "C" in axes else 1, *(sizes[a] for a in axes if a != "C"))
    assert restore_channel_axis(moved, axes).equal(batch)
