import numpy as np
import pytest
import tifffile
import torch

from deepshap import DeepShapError, load_image
from deepshap.core.normalisation import Normalisation
from deepshap.io.read_options import ReadOptions
from deepshap.io.volume import StoredUnits, decode_volume
from deepshap.preprocessing.resize_crop import ResizeCropNormalize
from deepshap.preprocessing.user_transform import ProbedTransform
from tests.images import create_image, to_pixel_tensor

BANDS = np.random.default_rng(0).integers(0, 12_000, (13, 16, 20), np.uint16)
SENTINEL = ReadOptions(white=10_000, bands=(3, 2, 1))


def create_identity(channel_count, read_options=SENTINEL):
    normalisation = Normalisation((0.0,), (1.0,))
    return ResizeCropNormalize(
        (channel_count, 16, 20), normalisation, (16, 20), "squash", "bilinear", read_options
    )


@pytest.mark.parametrize("codec", ["jpeg2000", "webp", "jpegxl", "png", "zstd", "lzma"])
def test_every_lossless_codec_gives_the_same_input(codec, tmp_path):
    options = {"jpeg2000": {"reversible": True}, "webp": {"lossless": True}}.get(codec)
    tifffile.imwrite(
        tmp_path / "a.tif", np.asarray(create_image()), compression=codec, compressionargs=options
    )
    assert (
        create_identity(3)
        .read(tmp_path / "a.tif")
        .input.equal(create_identity(3).read(create_image()).input)
    )


def test_a_palette_survives_a_codec_that_pillow_lacks(tmp_path):
    image = create_image().convert("P")
    colours = np.resize(np.uint16(image.getpalette()), (256, 3)).T * 257
    tifffile.imwrite(tmp_path / "a.tif", np.asarray(image), colormap=colours, compression="png")
    assert load_image(tmp_path / "a.tif").equal(to_pixel_tensor(image))


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize("flavour", ["imagej", "ome"])
def test_a_stack_of_three_channels_is_a_colour_image(flavour, scale, tmp_path):
    channels = np.asarray(create_image()).transpose(2, 0, 1) * scale
    stack = np.stack([channels, channels[::-1]])
    tifffile.imwrite(tmp_path / "a.tif", stack, metadata={"axes": "ZCYX"}, **{flavour: True})
    torch.testing.assert_close(
        load_image(tmp_path / "a.tif", slice=0), to_pixel_tensor(create_image())
    )
    torch.testing.assert_close(
        load_image(tmp_path / "a.tif", slice=1), to_pixel_tensor(create_image()).flip(0)
    )


def test_slice_selects_a_page(tmp_path):
    create_image().save(tmp_path / "a.tif", append_images=[create_image(seed=1)] * 2, save_all=True)
    assert load_image(tmp_path / "a.tif", slice=0).equal(to_pixel_tensor(create_image()))
    assert load_image(tmp_path / "a.tif", slice=2).equal(to_pixel_tensor(create_image(seed=1)))


BANDS_LAST = BANDS.transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (BANDS_LAST, {"photometric": "minisblack", "planarconfig": "contig"}),  # as GDAL writes it
        (BANDS, {"photometric": "minisblack", "planarconfig": "separate"}),
        (BANDS_LAST, {"photometric": "rgb", "planarconfig": "contig", "extrasamples": [0] * 10}),
        (BANDS, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (BANDS, {}),
        (BANDS_LAST, {}),
    ],
)
def test_13_bands_reach_the_model_however_they_are_stored(stored, options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    sample = create_identity(13).read(tmp_path / "a.tif")
    np.testing.assert_allclose(sample.input, BANDS / 10_000, atol=1e-6)
    for displayed, band in zip(sample.thumbnail.pixels.unbind(2), BANDS[[3, 2, 1]], strict=True):
        assert np.corrcoef(displayed.flatten(), band.ravel())[0, 1] > 0.99


def test_an_rgb_model_receives_the_selected_bands(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS_LAST, planarconfig="contig")
    with pytest.raises(DeepShapError, match=r"13 bands.*bands=\(3, 2, 1\)"):
        load_image(path, white=10_000)
    expected = (BANDS[[3, 2, 1]] / 10_000).clip(0, 1)
    np.testing.assert_allclose(load_image(path, white=10_000, bands=(3, 2, 1)), expected, 1e-6)


def test_bands_override_the_files_own_colours(tmp_path):
    create_image().save(tmp_path / "a.tif")
    assert load_image(tmp_path / "a.tif", bands=(2, 1, 0)).equal(
        to_pixel_tensor(create_image()).flip(0)
    )


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_fourth_band_is_not_alpha_for_a_four_channel_model(suffix, tmp_path):
    image = create_image(20, 16)
    image.putalpha(create_image(20, 16, seed=1).convert("L"))
    image.save(tmp_path / f"a.{suffix}")
    actual = create_identity(4, ReadOptions()).read(tmp_path / f"a.{suffix}").input
    np.testing.assert_allclose(actual.movedim(0, -1), np.asarray(image) / 255, atol=1e-6)


def test_a_function_of_13_bands_is_measured(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", BANDS)
    mean = torch.linspace(0.1, 0.3, 13).view(-1, 1, 1)
    preprocessing = ProbedTransform(lambda bands: (bands - mean) / 0.5, channel_count=13)
    np.testing.assert_allclose(preprocessing.normalisation.mean, mean.flatten(), atol=1e-5)
    sample = preprocessing.with_read_options(SENTINEL).read(tmp_path / "a.tif")
    np.testing.assert_allclose(sample.input, (BANDS / 10_000 - mean.numpy()) / 0.5, atol=1e-5)
    assert sample.thumbnail.crop_in_original == (0, 0, 1, 1)


@pytest.mark.parametrize(
    ("channel_count", "read_options", "message"),
    [
        (13, ReadOptions(), "white=10000"),
        (12, SENTINEL, "takes 12 channels, and it has 13"),
        (13, ReadOptions(white=10_000, bands=(13, 2, 1)), "from 0 to 12"),
    ],
)
def test_bands_that_do_not_fit_are_refused(channel_count, read_options, message, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", BANDS * 5)
    with pytest.raises(DeepShapError, match=f"cannot read .*{message}"):
        create_identity(channel_count, read_options).read(tmp_path / "a.tif")


def test_a_truncated_or_oversized_stack_is_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS_LAST, planarconfig="contig")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(DeepShapError, match="damaged"):
        create_identity(13).read(path)
    tifffile.imwrite(path, BANDS_LAST, planarconfig="contig", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for side in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[side].overwrite(10_000)
    with pytest.raises(DeepShapError, match="1,000 million values"):
        create_identity(13).read(path)


def test_a_truncated_imagej_stack_is_not_read_as_its_first_channel(tmp_path, caplog):
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS[:3] * 5, imagej=True)
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(DeepShapError, match="damaged"):
        load_image(path)
    assert not caplog.records


SERIES = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 7), np.uint8)  # (T, Z, H, W)


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {}, {"metadata": None}])
def test_a_z_stack_needs_a_slice(options, tmp_path):
    tifffile.imwrite(
        path := tmp_path / "a.tif", SERIES[0], **{"metadata": {"axes": "ZYX"}} | options
    )
    with pytest.raises(DeepShapError, match=r"5 slices.*slice=2"):
        load_image(path)
    np.testing.assert_allclose(load_image(path, slice="middle")[0], SERIES[0, 2] / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("flavour", "axes"), [("imagej", "TZYX"), ("ome", "TZYX"), ("ome", "ZTYX")]
)
def test_time_points_become_channels(flavour, axes, tmp_path):
    stored = SERIES if axes == "TZYX" else SERIES.swapaxes(0, 1)
    tifffile.imwrite(path := tmp_path / "a.tif", stored, metadata={"axes": axes}, **{flavour: True})
    np.testing.assert_array_equal(decode_volume(path, StoredUnits()), SERIES)
    with pytest.raises(DeepShapError, match="2 bands or time points"):
        load_image(path, slice=3)
    actual = load_image(path, slice=3, bands=[1])[0]
    np.testing.assert_allclose(actual, SERIES[1, 3] / 255, atol=1e-6)


def test_a_time_lapse_is_not_a_volume(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", SERIES[0], ome=True, metadata={"axes": "TYX"})
    with pytest.raises(DeepShapError, match="only one slice"):
        decode_volume(path, StoredUnits())
    np.testing.assert_allclose(load_image(path, slice=4)[0], SERIES[0, 4] / 255, atol=1e-6)


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_the_fourth_band_of_a_geotiff_is_not_blended(scale, tmp_path):
    stored = np.dstack([create_image(), create_image(seed=1).convert("L")]) * scale
    geo_keys = (34735, "H", 4, (1, 1, 0, 0))
    options = {"photometric": "rgb", "extrasamples": ["unassalpha"], "extratags": [geo_keys]}
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    torch.testing.assert_close(load_image(tmp_path / "a.tif"), to_pixel_tensor(create_image()))


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [
        (np.int16, -9999),
        (np.uint16, 65535),
        (np.uint8, 255),
        (np.float32, np.nan),
        (np.float32, -3.4028234663852886e38),
    ],
)
def test_the_no_data_value_does_not_enter_the_range(dtype, nodata, tmp_path):
    stored = np.array([[nodata, 100, 150, 200]], dtype)
    tifffile.imwrite(path := tmp_path / "a.tif", stored, extratags=[(42113, "s", 0, str(nodata))])
    np.testing.assert_allclose(load_image(path, window="minmax")[0], [[0, 0, 0.5, 1]], atol=1e-6)
    if dtype != np.uint8:
        with pytest.raises(DeepShapError, match="200"):
            load_image(path)


def test_no_data_reaches_the_model_as_stored_but_does_not_flatten_the_thumbnail(tmp_path):
    stored = BANDS.astype(np.int16) // 10
    stored[:, :4] = -9999
    tifffile.imwrite(tmp_path / "a.tif", stored, extratags=[(42113, "s", 0, "-9999")])
    sample = create_identity(13).read(tmp_path / "a.tif")
    np.testing.assert_allclose(sample.input, stored / 10_000, atol=1e-6)
    assert sample.thumbnail.pixels[4:].aminmax() == (0, 255)


def test_a_stack_written_one_page_at_a_time_is_one_volume(tmp_path):
    for page in SERIES[0]:
        tifffile.imwrite(path := tmp_path / "a.tif", page, append=True)
    with pytest.raises(DeepShapError, match="5 slices"):
        load_image(path)
    np.testing.assert_array_equal(decode_volume(path, StoredUnits()), SERIES[:1])


def test_all_slices_of_an_8_bit_stack_are_scaled_alike(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.stack([SERIES[0, 0]] * 2))
    assert load_image(path, slice=0, window=(40, 400)).equal(
        load_image(path, slice=1, window=(40, 400))
    )
