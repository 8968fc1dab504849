"""The reader of TIFF files: high bit depths, stacks of bands or slices, and newer codecs."""

import re
from math import prod
from pathlib import Path

import numpy as np
import tifffile

from deepshap.core.errors import DeepShapError, format_option
from deepshap.io import pillow
from deepshap.io.checks import check_channel_count, check_size, silence_decoders
from deepshap.io.decoded_image import DecodedImage, blend_on_white
from deepshap.io.read_options import ReadOptions

_COLOUR_SAMPLE_COUNTS = {
    "MINISWHITE": 1,
    "MINISBLACK": 1,
    "PALETTE": 1,
    "RGB": 3,
    "YCBCR": 3,
    "SEPARATED": 4,
}
_PILLOW_CODECS = re.compile("NONE|CCITT.*|LZW|O?JPEG|(ADOBE_)?DEFLATE|PACKBITS")
_GIS_TAGS = ("GeoKeyDirectoryTag", "ModelPixelScaleTag", "GDAL_METADATA", "GDAL_NODATA")


@silence_decoders()
def read_image(path: Path, options: ReadOptions, channel_count: int) -> DecodedImage:
    """Decode the slice that `options` select, for a model with `channel_count` channels."""
    with _open_tiff(path) as tiff:
        page, grid = tiff.pages.first, _arrange_pages(tiff, is_volume=False)
        photometric = tifffile.PHOTOMETRIC(page.photometric).name
        codec = tifffile.COMPRESSION(page.compression).name
        needs_bands = channel_count not in (1, 3) or options.bands
        has_depth = "Z" in tiff.series[0].axes and options.slice is not None
        if needs_bands and not has_depth and len(grid) == page.samplesperpixel == 1:
            grid = grid.T  # the pages are the only axis that can hold the bands
        has_colours = channel_count in (1, 3) and len(grid) == 1
        has_colours = has_colours and _has_colour_samples(page, photometric, options)
        slice_index = options.get_slice_index(grid.shape[1])
        is_ordinary = page.bitspersample <= 8 and _PILLOW_CODECS.fullmatch(codec)
        needs_gis_tags = _is_map(page) and (any(page.extrasamples) or options.window == "minmax")
        if has_colours and is_ordinary and slice_index == 0 and not needs_gis_tags:
            return pillow.read_image(path, options, channel_count)
        is_supported = photometric in _COLOUR_SAMPLE_COUNTS and page.imagedepth == 1
        if not is_supported or (photometric == "YCBCR" and codec != "JPEG"):
            raise DeepShapError(
                f"{photometric} TIFFs of shape {page.shape} are not supported. Convert it."
            )
        values = _read_samples(tiff, grid[:, [slice_index]], options)[:, 0]
        if has_colours:
            # As in every other format, 8-bit colours keep their range.
            colour_options = options if values.itemsize > 1 else ReadOptions()
            pixels = _convert_colours(values, page, photometric, colour_options)
        else:
            pixels = _select_bands(values, options, _get_file_white(page), channel_count)
        orientation = page.tags.valueof("Orientation")
    image = DecodedImage.from_array(pixels, is_windowed=options.window is not None)
    if values.itemsize == 1 and not image.is_multispectral:
        image = DecodedImage((image.to_rgb(),))
    return image.apply_orientation(orientation)


@silence_decoders()
def read_volume(path: Path, options: ReadOptions) -> np.ndarray:
    """Return all pages as (channels, slices, height, width). Time points become channels."""
    with _open_tiff(path) as tiff:
        values = _read_samples(tiff, _arrange_pages(tiff, is_volume=True), options)
        return options.scale_values(values, _get_file_white(tiff.pages.first))


def _open_tiff(path: Path) -> tifffile.TiffFile:
    """Open `path` so that a stack is one series, even if it was written one page at a time."""
    with tifffile.TiffFile(path) as tiff:
        has_separate_pages = tiff.is_shaped and len(tiff.series) == len(tiff.pages) > 1
    return tifffile.TiffFile(path, is_shaped=False if has_separate_pages else None)


def _arrange_pages(tiff: tifffile.TiffFile, is_volume: bool) -> np.ndarray:
    """Return the page indices as (channels, slices).

    Time points count as channels, as in NIfTI. Only a 2-d model's `slice=` selects a time point,
    and only in a file without a depth axis.
    """
    series, page = tiff.series[0], tiff.pages.first
    if (tiff.imagej_metadata or {}).get("images", 1) > 1 and series.kind == "generic":
        raise ValueError("some of its pages are missing")  # tifffile would return the others
    pairs = zip(series.axes, series.shape, strict=True)
    page_axes = [(axis, size) for axis, size in pairs if axis not in page.axes]
    sizes = [size for _, size in page_axes]
    check_size(page.imagewidth, page.imagelength)
    check_size(1, 1, *sizes)
    names = "TC" if is_volume or "Z" in series.axes else "C"
    channel_axes = [series.axes.index(name) for name in names if name in dict(page_axes)]
    grid = np.moveaxis(
        np.arange(prod(sizes)).reshape(sizes), channel_axes, range(len(channel_axes))
    )
    return grid.reshape(prod(sizes[axis] for axis in channel_axes), -1)


def _read_samples(tiff: tifffile.TiffFile, grid: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return the values (channels, slices, height, width) of the page indices in `grid`."""
    page = tiff.pages.first
    planes, depth, height, width, interleaved = page.shaped
    check_size(width, height, planes, depth, interleaved, grid.size)
    values = tiff.asarray(key=grid.ravel().tolist(), series=0)
    values = values.reshape(*grid.shape, planes, depth, height, width, interleaved)
    values = values.transpose(0, 2, 6, 1, 3, 4, 5).reshape(-1, grid.shape[1] * depth, height, width)
    # Where the range comes from the values, the no-data value must not take part in it.
    infers_range = options.window == "minmax" or (values.itemsize > 1 and not options.has_range)
    if infers_range and "GDAL_NODATA" in page.tags:
        nodata = float(page.tags["GDAL_NODATA"].value)
        is_missing = np.isnan(values) if np.isnan(nodata) else values == nodata
        black = values[~is_missing].min() if options.window and not is_missing.all() else 0
        values[is_missing] = black
    return values


def _get_file_white(page: tifffile.TiffPage) -> int | None:
    """Return the maximum of the stated bit depth, unless that depth is 16 bits or more."""
    if page.dtype is None or page.dtype.kind == "f":
        return None
    ome_depths = re.findall(r'SignificantBits="(\d+)"', page.description)[:1]
    whites = [2 ** int(bits) - 1 for bits in (page.bitspersample, *ome_depths)]
    for tag in ("MaxSampleValue", "SMaxSampleValue"):
        # Some programs store the brightest pixel there, which is rarely a power of two less one.
        maximum = int(np.max(page.tags.valueof(tag, 0)))
        if maximum > 255 and maximum & (maximum + 1) == 0:
            whites.append(maximum)
    return min(whites) if 0 < min(whites) < 2**16 - 1 else None


def _is_map(page: tifffile.TiffPage) -> bool:
    """Return whether a GIS wrote the page. GDAL tags a fourth band as alpha, even near infrared."""
    return any(tag in page.tags for tag in _GIS_TAGS)


def _has_colour_samples(page: tifffile.TiffPage, photometric: str, options: ReadOptions) -> bool:
    """Return whether the samples are colours with optional alpha, rather than bands to select."""
    colour_count = _COLOUR_SAMPLE_COUNTS.get(photometric, 3)
    if options.bands and max(options.bands) < page.samplesperpixel:
        return False
    # One extra sample is alpha or, beside several colours, padding that Pillow ignores too.
    return page.samplesperpixel <= colour_count + (any(page.extrasamples) or colour_count > 1)


def _convert_colours(
    values: np.ndarray, page: tifffile.TiffPage, photometric: str, options: ReadOptions
) -> np.ndarray:
    """Convert samples (C, H, W) to opaque grey or RGB pixels."""
    if photometric == "PALETTE":
        return np.asarray(page.colormap)[:, values[0]] / 65535
    colours = values[: _COLOUR_SAMPLE_COUNTS[photometric]]
    pixels = options.scale_values(colours, _get_file_white(page)).clip(0, 1)
    if photometric in ("MINISWHITE", "SEPARATED"):
        pixels = 1 - pixels
    if photometric == "SEPARATED":
        pixels = pixels[:3] * pixels[3]
    if not any(page.extrasamples) or _is_map(page):  # an extra sample of type 0 is unspecified
        return pixels
    opaque = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1
    is_premultiplied = tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples
    return blend_on_white(pixels, values[-1] / opaque, is_premultiplied)


def _select_bands(
    values: np.ndarray, options: ReadOptions, file_white: int | None, channel_count: int
) -> np.ndarray:
    """Scale all bands for a multispectral model, or the display bands for a grey or RGB one."""
    if len(values) != channel_count == values.shape[-1] > 3:  # an array saved as (H, W, C)
        values = values.transpose(2, 0, 1)
    band_count, is_multispectral = len(values), channel_count not in (1, 3)
    if is_multispectral:
        check_channel_count(band_count, channel_count)
    if band_count > 3 and values.dtype.kind in "iu" and not (file_white or options.has_range):
        raise DeepShapError(
            f"it has {band_count} bands, and does not say which value is white. Pass the number "
            f"that training divided them by, such as {format_option('white', 10000)} for "
            "Sentinel-2."
        )
    if is_multispectral:
        return options.scale_values(values, file_white)
    if options.bands or band_count != 3:
        values = values[options.get_display_bands(band_count)]
    return options.scale_values(values, file_white).clip(0, 1)
