import pickle

import albumentations
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from deepshap import DeepShapError
from deepshap.core.normalisation import Normalisation
from deepshap.io.read_options import ReadOptions
from deepshap.preprocessing.resize_crop import ResizeCropNormalize
from deepshap.preprocessing.user_transform import ProbedTransform
from tests.images import MEAN, PREPROCESS, STD, create_image

CENTRE_CROP = ResizeCropNormalize(
    (3, 32, 32), Normalisation(MEAN, STD), (36, 36), "center", "bilinear"
)


@pytest.mark.parametrize("preprocessing", [CENTRE_CROP, ProbedTransform(PREPROCESS)])
def test_16_bits_reach_the_model(preprocessing):
    faint = Image.fromarray(np.full((40, 40), 100, np.uint16))
    pixels = (
        preprocessing.with_read_options(ReadOptions(white=65535)).read(faint).input[0] * STD[0]
        + MEAN[0]
    )
    torch.testing.assert_close(pixels, torch.full((32, 32), 100 / 65535))


@pytest.mark.parametrize(
    "transform",
    [
        PREPROCESS,
        v2.Compose([v2.Resize(36), v2.CenterCrop(32), v2.Normalize(MEAN, STD), torch.clone]),
    ],
    ids=["of images", "of tensors"],
)
@pytest.mark.parametrize("size", [(144, 72), (72, 108), (2400, 1800)])
def test_a_functions_crop_and_normalisation_are_measured(transform, size):
    preprocessing = ProbedTransform(transform)
    np.testing.assert_allclose([*preprocessing.normalisation], (MEAN, STD), atol=1e-6)
    expected = CENTRE_CROP.read(create_image(*size)).thumbnail.crop
    np.testing.assert_allclose(
        preprocessing.read(create_image(*size)).thumbnail.crop, expected, atol=0.005
    )


def test_a_crop_off_the_centre_is_found():
    preprocessing = ProbedTransform(
        lambda image: transforms.ToTensor()(image.crop((20, 0, 70, 40)))
    )
    crop = preprocessing.read(create_image(100, 60)).thumbnail.crop
    np.testing.assert_allclose(crop, (0.2, 0, 0.7, 2 / 3), atol=0.005)


def test_a_function_that_moves_pixels_is_drawn_on_its_own_result():
    sample = ProbedTransform(lambda image: transforms.ToTensor()(image).flip(2)).read(
        create_image()
    )
    assert sample.thumbnail.frame is None
    np.testing.assert_array_equal(sample.thumbnail.pixels, np.asarray(create_image())[:, ::-1])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (transforms.Compose([transforms.RandomHorizontalFlip(), PREPROCESS]), "augmentation"),
        (transforms.Compose([transforms.RandomVerticalFlip(), PREPROCESS]), "augmentation"),
        (transforms.Compose([transforms.ColorJitter(hue=0.1), PREPROCESS]), "augmentation"),
        (transforms.Compose([transforms.RandomGrayscale(0.02), PREPROCESS]), "augmentation"),
        (albumentations.Compose([albumentations.HorizontalFlip(p=0.001)]), "augmentation"),
        (albumentations.Compose([albumentations.RandomCrop(32, 32)]), "augmentation"),
        (lambda image: np.array(image)[..., :2], r"shape \(512, 512, 2\)"),
        (transforms.FiveCrop(32), "5 crops.*Five or ten crops"),
        (lambda image: torch.stack(transforms.TenCrop(16)(PREPROCESS(image))), "10 crops"),
        (lambda image: image.float() / 255, "0 to 255"),
        (lambda image: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_function_is_refused(transform, message):
    with pytest.raises(DeepShapError, match=message):
        ProbedTransform(transform)


@pytest.mark.parametrize("size", [(451, 300), (64, 64), (500, 333), (97, 203)])
def test_a_function_that_crops_nothing_leaves_no_margin(size):
    preprocessing = ProbedTransform(
        transforms.Compose([transforms.Resize((64, 64)), transforms.ToTensor()])
    )
    assert preprocessing.read(create_image(*size)).thumbnail.crop == (0, 0, 1, 1)


def test_a_crop_of_fixed_size_is_found_in_a_large_image():
    preprocessing = ProbedTransform(transforms.Compose([transforms.CenterCrop(400), PREPROCESS]))
    half = 400 * 32 / 36 / 2
    expected = 0.5 + np.array([-half, -half, half, half]) / ((2000, 1600) * 2)
    actual = preprocessing.read(create_image(2000, 1600)).thumbnail.crop_in_original
    np.testing.assert_allclose(actual, expected, atol=0.005)


@pytest.mark.parametrize("last_steps", [[albumentations.ToTensorV2()], []], ids=["tensor", "array"])
def test_albumentations_gives_its_own_result(last_steps):
    steps = [
        albumentations.SmallestMaxSize(36),
        albumentations.CenterCrop(32, 32),
        albumentations.Normalize(MEAN, STD),
    ]
    transform = albumentations.Compose(steps + last_steps)
    state = transform.py_random.getstate()
    preprocessing = ProbedTransform(transform)
    sample = preprocessing.read(create_image())
    assert transform.py_random.getstate() == state
    expected = albumentations.Compose(steps)(image=np.array(create_image()))["image"]
    np.testing.assert_array_equal(sample.input.movedim(0, -1), expected)
    assert preprocessing.normalisation.is_equivalent(Normalisation(MEAN, STD))
    np.testing.assert_allclose(
        sample.thumbnail.crop, CENTRE_CROP.read(create_image()).thumbnail.crop, atol=0.005
    )


def test_a_bgr_transform_keeps_the_images_colours():
    caffe_mean = torch.tensor([104.0, 117, 123]).view(3, 1, 1)
    preprocessing = ProbedTransform(
        lambda image: transforms.PILToTensor()(image).flip(0) - caffe_mean
    )
    sample = preprocessing.read(create_image())
    np.testing.assert_array_equal(sample.thumbnail.pixels, create_image())
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1)
    assert preprocessing.normalisation.normalise_pixels(red).flatten().round().tolist() == [
        -104,
        -117,
        255 - 123,
    ]
    undone = preprocessing.normalisation.restore_pixels(sample.input[None])[0]
    torch.testing.assert_close(undone, transforms.ToTensor()(create_image()))


def test_a_bgr_transform_of_unknown_scale_keeps_them_too():
    def standardise_image(image):
        bgr = transforms.ToTensor()(image).flip(0)
        return (bgr - bgr.mean()) / (bgr.std() + 1e-6)

    image = create_image()
    image.paste("black", (0, 0, 1, 1)), image.paste("white", (1, 0, 2, 1))
    thumbnail_pixels = ProbedTransform(standardise_image).read(image).thumbnail.pixels
    np.testing.assert_array_equal(thumbnail_pixels, image)


def pad_to_square(fill, centring=(0.5, 0.5)):
    def transform_image(image):
        return transforms.ToTensor()(ImageOps.pad(image, (64, 64), color=fill, centering=centring))

    return transform_image


def pad_before_resizing(mode):
    def transform_image(image):
        margins = [(max(image.size) - side) // 2 for side in image.size]
        steps = [transforms.Pad(margins, padding_mode=mode), transforms.Resize((64, 64))]
        return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])(
            image
        )

    return transform_image


LETTERBOX = albumentations.Compose(
    [
        albumentations.LongestMaxSize(64),
        albumentations.PadIfNeeded(64, 64),
        albumentations.Normalize(),
    ]
)


@pytest.mark.parametrize(
    ("transform", "centring"),
    [
        *((pad_to_square(fill), 0.5) for fill in ("black", "white", (114, 114, 114), "blue")),
        (pad_to_square("black", (0, 0)), 0),
        *((pad_before_resizing(mode), 0.5) for mode in ("constant", "edge", "reflect")),
        (LETTERBOX, 0.5),
    ],
)
def test_the_crop_of_a_padding_transform_extends_beyond_the_image(transform, centring):
    preprocessing = ProbedTransform(transform)
    for size in [(160, 120), (120, 160), (128, 128), (256, 96), (64, 256)]:
        extent = max(size) / np.array(size)
        start = (1 - extent) * centring
        actual = preprocessing.read(create_image(*size)).thumbnail.crop_in_original
        half_pixel = extent.max() / 64 / 2
        np.testing.assert_allclose(actual, [*start, *(start + extent)], atol=half_pixel)


def test_16_bits_reach_the_model_through_a_padding_transform():
    preprocessing = ProbedTransform(pad_to_square("white")).with_read_options(ReadOptions(65535))
    expected = torch.ones(3, 64, 64)
    expected[:, 16:48] = 100 / 65535
    actual = preprocessing.read_input(Image.fromarray(np.full((40, 80), 100, np.uint16)))
    torch.testing.assert_close(actual, expected)


def test_a_channels_last_result_keeps_its_layout():
    preprocessing = ProbedTransform(lambda image: PREPROCESS(image).permute(1, 2, 0).numpy())
    assert (preprocessing.axes, preprocessing.input_shape) == ("HWC", (32, 32, 3))
    assert preprocessing.normalisation.is_equivalent(Normalisation(MEAN, STD))
    sample = preprocessing.read(create_image())
    assert sample.input.equal(PREPROCESS(create_image()).permute(1, 2, 0))
    np.testing.assert_allclose(sample.thumbnail.crop, CENTRE_CROP.locate_crop((90, 60)), atol=0.005)


PROBED = ProbedTransform(PREPROCESS)


@given(st.integers(16, 700), st.integers(16, 700), st.sampled_from([1, 64, 400]))
def test_every_route_gives_the_transforms_own_result(width, height, thumbnail_size):
    image = create_image(width, height)
    expected = PREPROCESS(image)
    for preprocessing in (PROBED, CENTRE_CROP):
        sample = preprocessing.read(image, thumbnail_size)
        assert sample.input.equal(expected) and preprocessing.read_input(image).equal(expected)
        assert preprocessing.read_input(preprocessing.decode_source(image)).equal(expected)
        assert max(sample.thumbnail.pixels.shape[:2]) <= thumbnail_size
        expected_crop = CENTRE_CROP.locate_crop(image.size)
        np.testing.assert_allclose(sample.thumbnail.crop_in_original, expected_crop, atol=0.005)


@pytest.mark.parametrize(
    ("steps", "resize", "mode"),
    [
        ([transforms.Resize(256), transforms.CenterCrop(224)], 256, "center"),
        ([transforms.Resize(36), transforms.CenterCrop(32)], 36, "center"),
        ([transforms.Resize((256, 256)), transforms.CenterCrop(224)], 256, "squash"),
        ([lambda image: ImageOps.pad(image, (224, 224))], 224, "border"),
    ],
)
def test_a_new_image_size_costs_no_further_call_of_a_standard_transform(steps, resize, mode):
    sizes, transform = [], transforms.Compose([*steps, transforms.ToTensor()])
    preprocessing = ProbedTransform(lambda image: sizes.append(image.size) or transform(image))
    preprocessing.read(create_image(300, 200))
    sizes.clear()
    new_sizes = [(500, 375), (333, 500), (120, 87), (640, 213), (2400, 1600)]
    for size in new_sizes:
        scale = resize / {"center": min(size), "border": max(size), "squash": np.array(size)}[mode]
        half = preprocessing.input_shape[1] / scale / np.array(size) / 2
        actual = preprocessing.read(create_image(*size)).thumbnail.crop_in_original
        rounding = 1.5 * max(1, *(2 * half)) / resize  # of the resized sides and of the offset
        np.testing.assert_allclose(actual, [*(0.5 - half), *(0.5 + half)], atol=rounding)
    assert sizes == new_sizes


def test_a_size_that_a_transform_treats_differently_is_measured():
    def transform_image(image):
        image = image.crop((0, 0, 150, 120)) if image.size == (300, 240) else image
        return transforms.ToTensor()(image.resize((64, 64)))

    crop = ProbedTransform(transform_image).read(create_image(300, 240)).thumbnail.crop_in_original
    np.testing.assert_allclose(crop, (0, 0, 0.5, 0.5), atol=0.005)


def test_the_crop_is_verified_on_white_noise():
    noise = np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)
    transform = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor()])
    assert ProbedTransform(transform).read(noise).thumbnail.crop_in_original == (0, 0, 1, 1)


def test_a_crop_that_depends_on_the_content_is_not_trusted():
    def crop_black_border(image):
        return transforms.ToTensor()(image.crop(image.getbbox()).resize((32, 32)))

    image = ImageOps.expand(create_image(), (60, 0, 0, 40))
    assert ProbedTransform(crop_black_border).read(image).thumbnail.frame is None


def test_a_transform_cannot_modify_the_users_image():
    def shrink_inplace(image):
        image.thumbnail((16, 16))
        return transforms.ToTensor()(image)

    ProbedTransform(shrink_inplace).read(image := create_image())
    assert image == create_image()


@pytest.mark.parametrize("preprocessing", [CENTRE_CROP, PROBED, ProbedTransform(LETTERBOX)])
def test_preprocessing_works_in_worker_processes(preprocessing, tmp_path):
    paths = [tmp_path / f"{seed}.png" for seed in range(3)]
    for seed, path in enumerate(paths):
        create_image(seed=seed).save(path)
    unpickled = pickle.loads(pickle.dumps(preprocessing))  # as for a spawned worker
    loader = DataLoader(paths, batch_size=None, num_workers=1, collate_fn=unpickled.read)
    for path, sample in zip(paths, loader, strict=True):
        assert sample.input.equal(preprocessing.read_input(path))
        assert sample.thumbnail.name == path.name
