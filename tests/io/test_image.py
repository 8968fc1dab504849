import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image, ImageOps

from deepshap import DeepShapError, load_image
from tests.images import create_image, to_pixel_tensor

SAMPLES_16_BIT = np.random.default_rng(0).integers(0, 2**16, (6, 7, 4), np.uint16)
SCALED = torch.from_numpy(SAMPLES_16_BIT / 65535).permute(2, 0, 1).float()


def assert_near(actual, expected, mean_error=0.0):
    assert actual.shape == expected.shape and actual.dtype == torch.float32
    assert (actual - expected).abs().mean() <= mean_error + 1e-7


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def create_png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def create_png_header(width, height):
    header = create_png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + create_png_chunk(b"IDAT", b"")


@pytest.mark.parametrize(
    ("mode", "options", "error"),
    [
        ("RGB", {"format": "JPEG", "progressive": True, "quality": 95}, 0.01),
        ("CMYK", {"format": "JPEG", "quality": 95}, 0.01),
        ("CMYK", {"format": "TIFF", "compression": "tiff_lzw"}, 0),
        ("RGB", {"format": "WEBP", "lossless": True}, 0),
        ("RGB", {"format": "AVIF", "quality": 95}, 0.02),
        ("RGB", {"format": "BMP"}, 0),
        ("P", {"format": "GIF"}, 0),
        ("P", {"format": "PNG"}, 0),
        ("L", {"format": "PNG"}, 0),
        ("1", {"format": "PNG"}, 0),
        ("1", {"format": "TIFF", "compression": "group4"}, 0),
    ],
)
def test_the_contents_decide_the_format_not_the_name(mode, options, error, tmp_path):
    image = create_image().convert(mode)
    image.save(tmp_path / "Größe 猫.JPG", **options)
    assert_near(load_image(tmp_path / "Größe 猫.JPG"), to_pixel_tensor(image), error)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, suffix, tmp_path):
    stored = create_image()
    stored.info["exif"] = create_exif(orientation).tobytes()
    stored.save(path := tmp_path / f"a.{suffix}", exif=create_exif(orientation))
    expected = to_pixel_tensor(ImageOps.exif_transpose(stored))
    assert_near(load_image(path), expected, 0.03)
    with Image.open(path) as opened:
        assert_near(load_image(opened), expected, 0.03)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_corrupt_exif_is_ignored(suffix, tmp_path):
    create_image().save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0garbled data", dpi=(72, 72))
    assert_near(load_image(tmp_path / f"a.{suffix}"), to_pixel_tensor(create_image()), 0.03)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_parts_are_white(mode, tmp_path):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (0, 0, 0, 255))
    image.convert(mode).save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png").tolist() == [[[1, 0]]] * 3


def test_an_animation_gives_its_first_frame(tmp_path):
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "a.gif", append_images=[blue], save_all=True)
    assert_near(load_image(tmp_path / "a.gif"), to_pixel_tensor(red))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("band_count", [1, 2, 3, 4])
def test_16_bits_are_kept(band_count, suffix, tmp_path):
    path, samples = (
        tmp_path / f"a.{suffix}",
        np.ascontiguousarray(SAMPLES_16_BIT[..., :band_count].squeeze()),
    )
    colour_count = 1 if band_count < 3 else 3
    if suffix == "png":
        path.write_bytes(imagecodecs.png_encode(samples))
    else:
        photometric, extra_samples = (
            "rgb" if colour_count == 3 else "minisblack",
            ["unassalpha"] * (band_count - colour_count),
        )
        tifffile.imwrite(
            path, samples, photometric=photometric, extrasamples=extra_samples, compression="lzw"
        )
    alpha = SCALED[colour_count] if band_count > colour_count else 1
    assert_near(load_image(path), (SCALED[:colour_count] * alpha + 1 - alpha).expand(3, -1, -1))


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (SAMPLES_16_BIT[..., 0], {"photometric": "miniswhite"}, 1 - SCALED[:1]),
        (SAMPLES_16_BIT[..., 0], {"byteorder": ">", "bigtiff": True}, SCALED[:1]),
        (SAMPLES_16_BIT[..., 0], {"extratags": [(274, "H", 1, 6)]}, SCALED[:1].rot90(-1, (1, 2))),
        (
            SAMPLES_16_BIT.transpose(2, 0, 1)[:3],
            {"photometric": "rgb", "planarconfig": "separate"},
            SCALED[:3],
        ),
        (SAMPLES_16_BIT, {"photometric": "separated"}, (1 - SCALED[:3]) * (1 - SCALED[3])),
        (SCALED[0].numpy(), {}, SCALED[:1]),
    ],
)
def test_16_bit_tiffs_are_read_in_every_layout(samples, options, expected, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    assert_near(load_image(tmp_path / "a.tif"), expected.expand(3, -1, -1))


def test_a_16_bit_pillow_image_is_not_clipped():
    assert_near(load_image(Image.fromarray(SAMPLES_16_BIT[..., 0])), SCALED[:1].expand(3, -1, -1))


def test_values_with_no_known_white_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float32([[-1000, 3000]]))
    with pytest.raises(DeepShapError, match="from -1000 to 3000"):
        load_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jpg", b"", "empty"),
        ("a.jpg", b"<html>Not found</html>", "not an image"),
        ("a.jpg", b"\0\0\0\x18ftypheic" + bytes(50), "HEIC images are not supported"),
        ("a.HEIC", b"anything", "HEIC"),
        ("a.nef", b"II*\0", "camera RAW"),
        ("a.tif", b"II*\0\xff\xff", "damaged"),
        (
            "a.png",
            create_png_header(16_000, 16_000),
            "250 million pixels, and it has 16000 × 16000",
        ),
        ("a.png", create_png_header(99_000, 99_000), "250 million pixels"),
        (
            "a.png",
            create_png_header(16_320, 12_240),
            "damaged",
        ),  # a phone's largest passes the limit
    ],
    ids=range(9),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_unreadable_files_get_one_line_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(DeepShapError, match=f"cannot read .*{name}: .*{message}"):
        load_image(tmp_path / name)
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_truncated_file_is_refused(suffix, tmp_path):
    create_image(300, 200).save(path := tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(DeepShapError, match="damaged"):
        load_image(path)
