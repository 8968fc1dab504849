import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from skimage import data
from torch.testing import assert_close

from deepshap import DeepShapError, SuperpixelMasker
from deepshap.core.normalisation import Normalisation
from deepshap.maskers import Masking


def test_superpixels_are_found_on_the_true_colours():
    image = torch.from_numpy(data.coffee()[::4, ::4]).permute(2, 0, 1).double() / 256
    mean, std = torch.tensor([[0.5, 0.25, 0.125], [0.125, 1, 0.25]]).view(2, 3, 1, 1)
    regions = SuperpixelMasker(20, mean=mean, std=std).regions((image - mean) / std)
    assert regions.equal(SuperpixelMasker(20).regions(image))


@pytest.mark.parametrize(
    "shape", [(40, 40), (1, 40, 40), (3, 40, 40), (5, 40, 40), (1, 12, 12, 12)]
)
@pytest.mark.parametrize("create_image", [torch.rand, torch.zeros])
def test_about_the_asked_number_of_regions_is_found_even_in_noise(shape, create_image):
    regions = SuperpixelMasker(27).regions(create_image(shape))
    assert regions.shape == (shape if len(shape) == 2 else shape[1:])
    assert 18 <= regions.max() < 40 and regions.flatten().bincount().all()


def test_regions_follow_an_edge():
    image = torch.zeros(1, 40, 40)
    image[:, :, 13:] = 1
    regions = SuperpixelMasker(16).regions(image)
    assert not set(regions[:, :13].flatten().tolist()) & set(regions[:, 13:].flatten().tolist())


def test_a_grid_covers_sides_that_it_does_not_divide():
    regions = SuperpixelMasker((2, 2)).regions(torch.rand(1, 2, 5))
    assert regions.tolist() == [[0, 0, 0, 1, 1], [2, 2, 2, 3, 3]]


def test_a_label_map_is_renumbered_in_order():
    regions = SuperpixelMasker(np.array([[7, 7], [-1, 90]])).regions(torch.rand(3, 2, 2))
    assert regions.tolist() == [[1, 1], [0, 2]]


def test_blur_is_gaussian_within_each_channel():
    image = torch.rand(3, 48, 36).double()
    blurred = gaussian_filter(image.numpy(), (0, 4, 3), truncate=8)
    assert_close(SuperpixelMasker(fill="blur").fills(image)[0].numpy(), blurred)


def test_a_large_volumes_regions_follow_an_edge():
    volume = torch.zeros(1, 66, 66, 66)
    volume[..., 22:] = 1
    regions = SuperpixelMasker(8).regions(volume)
    assert regions.shape == (66, 66, 66)
    assert not torch.isin(regions[..., :22].unique(), regions[..., 22:].unique()).any()


@pytest.mark.parametrize("axes", ["TCHW", "CTHW", "THWC"])
def test_frames_share_no_region_and_no_blur(axes):
    video = torch.rand(3, 3, 16, 16) + torch.arange(3.0).view(3, 1, 1, 1)
    order = ["TCHW".index(letter) for letter in axes]
    masking = Masking(SuperpixelMasker(12, axes=axes), video.permute(order))
    assert masking.regions.shape == (3, 16, 16)
    assert sum(len(frame.unique()) for frame in masking.regions) == masking.players
    frame_fills = torch.cat([SuperpixelMasker().fills(frame) for frame in video])
    assert_close(masking.fills[0], frame_fills.permute(order))


def test_each_input_may_have_its_own_label_map():
    masker, image = SuperpixelMasker(np.array([[[0, 5]], [[9, 2]]])), torch.rand(3, 1, 2)
    assert masker.select_input(1).regions(image).tolist() == [[1, 0]]
    with pytest.raises(DeepShapError, match="input 2"):
        masker.select_input(2).regions(image)


def test_a_constant_fill_is_red_first_for_a_model_that_takes_blue_first():
    masker = SuperpixelMasker(fill=(1, 0, 0), normalisation=Normalisation((0,), (1,), bgr=True))
    assert masker.fills(torch.rand(3, 8, 8))[0, :, 0, 0].tolist() == [0, 0, 1]


def test_flat_fills():
    image = torch.rand(3, 8, 8)
    mean = SuperpixelMasker(fill="mean").fills(image)
    assert_close(mean[0, :, 5, 5], image.mean((1, 2)))
    black = SuperpixelMasker(fill=0, mean=(0.5, 0.25, 0), std=0.25).fills(image)
    assert black[0, :, 5, 5].tolist() == [-2, -1, 0]


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint16]
)
@pytest.mark.parametrize("fill", ["blur", "mean", 300])
def test_unmasked_pixels_reach_the_model_bit_for_bit(dtype, fill):
    image = (torch.rand(1, 8, 8) * 60_000).to(dtype)
    masking = Masking(SuperpixelMasker((1, 2), fill), image)
    masked = masking.build_inputs(torch.tensor([[True, False]]), torch.tensor([0]))[0]
    assert masked.dtype == dtype and masked[..., 4:].double().min() > 255
    assert masked[..., :4].equal(image[..., :4])
    assert masked[..., 4:].equal(masking.fills[0, ..., 4:])


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"segments": 0}, (3, 8, 8), "positive count"),
        ({"segments": np.full((8, 8), 0.5)}, (3, 8, 8), "integer labels"),
        ({"segments": np.zeros((4, 4), int)}, (3, 8, 8), "label map has shape"),
        ({"segments": (9, 2)}, (3, 8, 8), "does not fit"),
        ({"fill": "grey"}, (3, 8, 8), "fill=.grey. is unknown"),
        ({"fill": (0, 1)}, (3, 8, 8), "2 numbers"),
        ({"fill": torch.zeros(2, 3, 4, 4)}, (3, 8, 8), "background has shape"),
        ({"fill": torch.nan}, (3, 8, 8), "NaN"),
        ({"std": 0}, (3, 8, 8), "positive numbers"),
        ({}, (3, 3, 8, 8), 'axes="TCHW"'),
        ({"axes": "TCHW"}, (3, 8, 8), "Name each axis"),
        ({}, (8,), "FeatureMasker"),
    ],
)
def test_bad_input_is_named(options, shape, message):
    with pytest.raises(DeepShapError, match=message):
        Masking(SuperpixelMasker(**options), torch.rand(shape))
