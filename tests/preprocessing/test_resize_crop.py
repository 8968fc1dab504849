import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from timm.data import create_transform
from torchvision import transforms
from torchvision.transforms import InterpolationMode

from deepshap.core.normalisation import Normalisation
from deepshap.preprocessing.resize_crop import ResizeCropNormalize
from tests.images import MEAN, STD, create_image

IDENTITY = Normalisation((0.0,), (1.0,))
CENTRE_CROP = ResizeCropNormalize(
    (3, 32, 32), Normalisation(MEAN, STD), (36, 36), "center", "bilinear"
)
sides = st.integers(8, 300)


@given(
    sides,
    sides,
    st.sampled_from([(32, 32), (24, 40)]),
    st.sampled_from([0.875, 1.0, 1.15]),
    st.sampled_from(["center", "squash", "border"]),
)
@example(300, 9, (32, 32), 0.875, "border")
def test_the_input_is_identical_to_timms(width, height, size, crop_fraction, mode):
    resize = (int(size[0] / crop_fraction), int(size[1] / crop_fraction))
    preprocessing = ResizeCropNormalize(
        (3, *size), Normalisation(MEAN, STD), resize, mode, "bicubic"
    )
    transform = create_transform(
        (3, *size),
        interpolation="bicubic",
        mean=MEAN,
        std=STD,
        crop_pct=crop_fraction,
        crop_mode=mode,
    )
    # timm before 1.1 forgets the interpolation for the centre of an oblong size.
    transform.transforms[0].interpolation = InterpolationMode.BICUBIC
    assert preprocessing.read(create_image(width, height)).input.equal(
        transform(create_image(width, height))
    )


@pytest.mark.parametrize("size", [(1, 1), (1, 60_000), (5000, 2), (4000, 3000)])
def test_any_shape_gives_an_input_and_a_small_thumbnail(size):
    sample = CENTRE_CROP.read(Image.new("RGB", size, (255, 0, 51)))
    expected = (torch.tensor([1, 0, 0.2]) - torch.tensor(MEAN)) / torch.tensor(STD)
    torch.testing.assert_close(sample.input, expected.view(3, 1, 1).expand(3, 32, 32))
    assert max(sample.thumbnail.pixels.shape[:2]) <= 400


def test_a_panorama_is_shown_around_its_crop():
    thumbnail = CENTRE_CROP.read(create_image(3600, 360)).thumbnail
    np.testing.assert_allclose(
        thumbnail.frame, np.divide((1400, 0, 2200, 360), (3600, 360) * 2), 1e-3
    )
    np.testing.assert_allclose(thumbnail.crop, (0.3, 1 / 18, 0.7, 17 / 18), atol=0.002)


def test_a_grey_model_gets_pillows_grey():
    preprocessing = ResizeCropNormalize((1, 60, 90), IDENTITY, (60, 90), "squash", "bilinear")
    assert preprocessing.read(create_image()).input.equal(
        transforms.ToTensor()(create_image().convert("L"))
    )


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize("convert", [np.array, lambda image: torch.from_numpy(np.array(image))])
def test_a_uint8_array_is_an_image(mode, convert):
    image = create_image().convert(mode)
    assert CENTRE_CROP.read(convert(image)).input.equal(CENTRE_CROP.read(image).input)


def test_a_thumbnail_records_the_upright_size_of_its_image(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    create_image(900, 600).save(tmp_path / "a.jpg", exif=exif)
    assert CENTRE_CROP.read(tmp_path / "a.jpg").thumbnail.size == (600, 900)
