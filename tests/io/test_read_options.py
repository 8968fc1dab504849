import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from deepshap import DeepShapError, load_image
from deepshap.io.read_options import ReadOptions
from tests.io.test_image import create_png_chunk

SAMPLES_12_BIT = np.random.default_rng(0).integers(0, 4096, (6, 7), np.uint16)


def write_png(path, samples, bits=None):
    data = imagecodecs.png_encode(samples)
    depth_chunk = create_png_chunk(b"sBIT", bytes([bits])) if bits else b""
    path.write_bytes(data[:33] + depth_chunk + data[33:])


def write_pgm(path, samples, white=65535):
    path.write_bytes(b"P5\n# camera\n7 6\n%d\n" % white + samples.astype(">u2").tobytes())


def write_jp2(path, samples, bits=16):
    path.write_bytes(imagecodecs.jpeg2k_encode(samples, bitspersample=bits, reversible=True))


def assert_grey(image, expected):
    torch.testing.assert_close(image, torch.from_numpy(expected).float().expand(3, -1, -1))


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_pgm(path, SAMPLES_12_BIT, 4095),
        lambda path: write_jp2(path, SAMPLES_12_BIT, 12),
        lambda path: tifffile.imwrite(path, SAMPLES_12_BIT, extratags=[(281, "H", 1, 4095)]),
        lambda path: tifffile.imwrite(
            path, SAMPLES_12_BIT, ome=True, metadata={"SignificantBits": 12}
        ),
    ],
    ids=["maxval", "JPEG 2000", "MaxSampleValue", "OME"],
)
def test_a_stated_bit_depth_sets_white(write, tmp_path):
    write(tmp_path / "a")
    assert_grey(load_image(tmp_path / "a"), SAMPLES_12_BIT / 4095)


@pytest.mark.parametrize(
    "write",
    [
        write_png,
        lambda path, samples: write_png(path, samples, bits=12),  # sBIT does not set the scale
        write_pgm,
        write_jp2,
        tifffile.imwrite,
        lambda path, samples: tifffile.imwrite(path, samples.astype(np.int16)),
        lambda path, samples: tifffile.imwrite(path, samples, extratags=[(281, "H", 1, 4000)]),
    ],
)
def test_dark_16_bit_data_of_no_stated_depth_needs_white(write, tmp_path):
    write(tmp_path / "a", SAMPLES_12_BIT)
    with pytest.raises(DeepShapError, match="white=4095 if it holds 12-bit data"):
        load_image(tmp_path / "a")
    assert_grey(load_image(tmp_path / "a", white=4095), SAMPLES_12_BIT / 4095)


def test_signed_16_bits_are_white_at_their_own_largest_value(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.int16([[0, 16384, 32767]]))
    assert_grey(load_image(tmp_path / "a.tif"), np.array([[0, 16384, 32767]]) / 32767)


def test_black_needs_no_white():
    assert not load_image(Image.fromarray(SAMPLES_12_BIT * 0)).any()


@pytest.mark.parametrize("options", [{"white": 4095}, {"window": (40, 400)}])
def test_8_bit_images_keep_their_brightness(options):
    assert_grey(load_image(np.uint8([[0, 51, 255]]), **options), np.array([[0, 0.2, 1]]))


def test_minmax_stretches_an_8_bit_image():
    assert_grey(load_image(np.uint8([[10, 20, 60]]), window="minmax"), np.array([[0, 0.2, 1]]))


@given(st.integers(-1000, 1000), st.integers(1, 4000))
def test_a_window_runs_from_black_to_white_around_its_centre(centre, width):
    values = centre + width * np.array([-3, -0.5, 0, 0.25, 0.5, 3])
    pixels = ReadOptions(window=[centre, width]).scale_values(values)
    np.testing.assert_allclose(pixels, [0, 0, 0.5, 0.75, 1, 1], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        *({"white": white} for white in (0, -1, "4095", np.nan, [1, 2], True)),
        *({"window": window} for window in (40, (40, 0), "lung", (1, 2, 3), [[1], 2])),
        *({"bands": bands} for bands in ((1, 2), (-1, 0, 1), (0.5, 1, 2), "rgb")),
        *({"slice": index} for index in (1.5, "top")),
        {"white": 4095, "window": "minmax"},
    ],
    ids=str,
)
def test_an_invalid_option_is_refused_by_name(options):
    with pytest.raises(DeepShapError, match=f"{next(iter(options))}="):
        ReadOptions(**options)


def test_options_are_equal_whatever_their_container_type():
    options = ReadOptions(window=[-600, 1500], bands=np.array([3, 2, 1]))
    assert {options} == {ReadOptions(window=(-600.0, 1500.0), bands=(3, 2, 1))}
    assert options.format_phrases() == ["window -600 1500", "bands 3 2 1"]
