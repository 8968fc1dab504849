import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from deepshap import DeepShapError
from deepshap.heatmaps.mask_decoding import decode_mask, decode_mask_array


def save_and_decode(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return decode_mask(Image.open(buffer), "mask")


def create_palette_image(palette):
    """Return one row with each index of `palette` once."""
    image = Image.fromarray(np.array([list(palette)], np.uint8)).convert("P")
    image.putpalette([level for index in range(256) for level in palette.get(index, (0, 0, 0))])
    return image


@pytest.mark.parametrize(
    ("mode", "colour", "file_format"),
    [
        ("1", 1, "PNG"),
        ("L", 1, "PNG"),
        ("L", 255, "JPEG"),
        ("P", 3, "PNG"),
        ("I;16", 256, "PNG"),
        ("F", 0.75, "TIFF"),
        ("RGB", (0, 0, 1), "BMP"),
        ("RGBA", (0, 0, 0, 255), "PNG"),
        ("RGBA", (255, 0, 0, 100), "PNG"),
    ],
)
def test_a_mask_image_is_read_however_it_was_saved(mode, colour, file_format):
    image = Image.new(mode, (48, 32))
    image.paste(Image.new(mode, (36, 27), colour), (5, 3))
    expected = np.zeros((32, 48), bool)
    expected[3:30, 5:41] = True
    np.testing.assert_equal(save_and_decode(image, file_format, bits=8), expected)


BLACK, WHITE, RED, VOID = (0, 0, 0), (255, 255, 255), (128, 0, 0), (224, 224, 192)


@pytest.mark.parametrize(
    ("palette", "expected"),
    [
        ({0: WHITE, 1: BLACK}, [1, 0]),
        ({0: RED, 1: BLACK}, [1, 0]),
        ({0: WHITE, 1: RED}, [0, 1]),
        ({0: BLACK, 255: WHITE}, [0, 1]),
        ({0: BLACK, 1: RED, 255: VOID}, [0, 1, 0]),
        ({0: BLACK, 1: RED, 255: WHITE}, [0, 1, 0]),
        ({0: BLACK, 255: VOID}, [0, 0]),
        ({0: WHITE, 1: (51, 51, 51), 2: BLACK}, [1, 0, 0]),
    ],
)
def test_a_palette_mask_has_a_black_background_and_no_void(palette, expected):
    np.testing.assert_equal(save_and_decode(create_palette_image(palette))[0], expected)


def test_the_void_colour_is_outside_after_conversion_to_rgb():
    image = create_palette_image({0: BLACK, 1: RED, 255: VOID}).convert("RGB")
    np.testing.assert_equal(save_and_decode(image)[0], [0, 1, 0])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 1], [0, 1]),
        ([0, 255], [0, 1]),
        ([0, 51], [0, 1]),  # a class index; as a faint soft mask, it would mark nothing
        ([0, 1, 2, 80], [0, 1, 1, 1]),
        ([0, 15, 255], [0, 1, 0]),
        ([0, 51, 255], [0, 0, 1]),
        ([0, 3, 127, 128, 250, 255], [0, 0, 0, 1, 1, 1]),
        ([0, 0], [0, 0]),
        ([1, 1], [1, 1]),
    ],
)
def test_files_and_arrays_of_any_type_agree(values, expected):
    np.testing.assert_equal(save_and_decode(Image.fromarray(np.uint8([values])))[0], expected)
    for dtype in (np.uint8, np.int64, np.float32):
        np.testing.assert_equal(decode_mask_array(np.array(values, dtype), "mask"), expected)


def test_probabilities_are_inside_from_one_half():
    np.testing.assert_equal(decode_mask_array(np.array([0.1, 0.2, 0.5, 1]), "mask"), [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("values", "message"), [([1, 2, 3], "trimap != 2"), ([0, 51, 204], "classes or probabilities")]
)
def test_ambiguous_values_are_refused(values, message):
    with pytest.raises(DeepShapError, match=message):
        save_and_decode(Image.fromarray(np.uint8([values])))
    for dtype in (np.int64, np.float32):
        with pytest.raises(DeepShapError, match=message):
            decode_mask_array(np.array(values, dtype), "mask")


@pytest.mark.parametrize("levels", [[0, 96, 255], [96, 124, 255], [0, 17, 156, 255]])
def test_large_class_indices_beside_void_are_not_read_as_a_soft_mask(levels):
    with pytest.raises(DeepShapError, match="classes or probabilities"):
        decode_mask_array(np.array(levels, np.uint8), "mask")


def test_a_map_of_many_instances_is_not_cut_at_128():
    instances = np.arange(1, 197, dtype=np.uint8).reshape(14, 14)
    values = np.kron(instances, np.pad(np.ones((4, 4), np.uint8), 1))
    with pytest.raises(DeepShapError, match="0 to 196, which may be classes"):
        decode_mask_array(values, "mask")


@pytest.mark.parametrize("radius", [0.3, 1, 4, 20])
def test_a_blurred_mask_is_inside_from_128(radius):
    image = Image.new("L", (256, 256))
    ImageDraw.Draw(image).ellipse((40, 60, 200, 220), 255)
    image = image.resize((200, 200)).filter(ImageFilter.GaussianBlur(radius))
    np.testing.assert_equal(save_and_decode(image), np.asarray(image) >= 128)
