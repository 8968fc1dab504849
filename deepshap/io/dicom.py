"""The reader of DICOM files. It uses only the pixels and the elements that describe them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, get_decoder, pixel_array
from pydicom.uid import ImplicitVRLittleEndian, JPEGExtended12Bit

from deepshap.core.errors import DeepShapError
from deepshap.io.checks import check_size, hide_header_data
from deepshap.io.decoded_image import DecodedImage
from deepshap.io.read_options import ReadOptions, describe_window_remedy

_FUNCTIONAL_GROUPS = (
    "PixelValueTransformationSequence",
    "FrameVOILUTSequence",
    "FrameContentSequence",
    "PlanePositionSequence",
)
_WINDOW_ELEMENTS = ("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence")


@hide_header_data("DICOM")
def read_image(path: Path, options: ReadOptions, channel_count: int) -> DecodedImage:
    """Decode the slice that `options` select, as a viewer shows it."""
    dataset = _open_dataset(path)
    grid = _arrange_frames(dataset)
    if grid.shape[1] == 1 and channel_count in (1, 3):  # a time series of one slice
        grid = grid.T
    pixels = _read_frames(dataset, grid[:, [options.get_slice_index(grid.shape[1])]], options)[:, 0]
    if len(grid) > 1 and channel_count in (1, 3):
        pixels = pixels[options.get_display_bands(len(pixels))]
    pixels = pixels.clip(0, 1) if len(pixels) in (1, 3) else pixels
    return DecodedImage.from_array(pixels, is_windowed=True)


@hide_header_data("DICOM")
def read_volume(path: Path, options: ReadOptions) -> np.ndarray:
    """Return all frames as (channels, slices, rows, columns). Time points become channels."""
    dataset = _open_dataset(path)
    return _read_frames(dataset, _arrange_frames(dataset), options)


def _open_dataset(path: Path) -> Dataset:
    """Read the header, and refuse a file whose pixels cannot or must not be decoded."""
    dataset = pydicom.dcmread(path, force=True, defer_size="1 MB")
    if not any(f"{prefix}PixelData" in dataset for prefix in ("", "Float", "DoubleFloat")):
        raise DeepShapError("it holds no DICOM image, or is truncated. Pass a scan.")
    check_size(dataset.Columns, dataset.Rows, _count_frames(dataset), dataset.SamplesPerPixel)
    if dataset.get("BurnedInAnnotation") == "YES":
        raise DeepShapError(
            "its header says that patient data is written in its pixels (BurnedInAnnotation), "
            "which results would show. De-identify it first."
        )
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian).value
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise DeepShapError(
            "its DICOM compression is not supported. Export it uncompressed."
        ) from None
    # pydicom lists Pillow as a decoder of this syntax, but Pillow fails on 12 bits.
    needs_libjpeg = syntax == JPEGExtended12Bit and dataset.BitsStored > 8
    if not decoder.is_available or (needs_libjpeg and "pylibjpeg" not in decoder.available_plugins):
        raise DeepShapError(
            f"its compression, {syntax.name}, needs a decoder. Run: pip install 'pylibjpeg[all]'"
        )
    return dataset


def _count_frames(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _get_frame_elements(dataset: Dataset, frame_index: int) -> Dataset:
    """Merge the elements that describe one frame; enhanced files hold them in functional groups."""
    groups = [
        *dataset.get("SharedFunctionalGroupsSequence", ()),
        *dataset.get("PerFrameFunctionalGroupsSequence", [])[frame_index : frame_index + 1],
    ]
    items = [
        item for group in groups for name in _FUNCTIONAL_GROUPS for item in group.get(name, ())
    ]
    if not items:
        return dataset
    elements = Dataset()
    for source in (dataset.group_dataset(0x0028), *items):  # group 0028 describes the pixels
        elements.update({element.tag: element for element in source})
    return elements


def _arrange_frames(dataset: Dataset) -> np.ndarray:
    """Return the frame indices as (time points, slices), with the slices in their stored order.

    Frames at the same position, such as time points, echoes or b-values, share a column.
    """
    indices = range(_count_frames(dataset))
    if not dataset.get("PerFrameFunctionalGroupsSequence"):
        return np.array([indices])
    frames = [_get_frame_elements(dataset, index) for index in indices]
    times = [frame.get("TemporalPositionIndex") or 0 for frame in frames]
    stored_counts: dict[int, int] = defaultdict(int)
    columns = defaultdict(list)
    for index in sorted(indices, key=times.__getitem__):
        frame, time = frames[index], times[index]
        stored_counts[time] += 1
        position = tuple(frame.get("ImagePositionPatient") or ())
        columns[position or frame.get("InStackPositionNumber") or stored_counts[time]].append(index)
    if len({len(column) for column in columns.values()}) > 1:
        raise DeepShapError(
            "its slices have different numbers of time points. Convert it to NIfTI with dcm2niix."
        )
    return np.array(list(columns.values())).T


def _read_frames(dataset: Dataset, grid: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return the pixels (channels, slices, rows, columns) of the frame indices in `grid`."""
    indices = grid.ravel().tolist()
    # pydicom seeks each listed index from the start of a compressed file, which is quadratic.
    if len(indices) == _count_frames(dataset) > 1:
        decoded = pixel_array(dataset)
        stored = [decoded[index] for index in indices]
    else:
        stored = [pixel_array(dataset, index=index) for index in indices]
    if dataset.PhotometricInterpretation.startswith("MONOCHROME"):
        frames = [_get_frame_elements(dataset, index) for index in indices]
        pixels = _scale_grey_frames(stored, frames, options)[..., None]
        if dataset.PhotometricInterpretation == "MONOCHROME1":
            pixels = options.invert_pixels(pixels)
    else:
        bits = dataset.BitsStored
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            stored = [apply_color_lut(frame, dataset)[..., :3] for frame in stored]
            bits = dataset.RedPaletteColorLookupTableDescriptor[2]
        pixels = ReadOptions(white=options.white).scale_values(np.stack(stored), 2**bits - 1)
    pixels = np.moveaxis(pixels.reshape(*grid.shape, *pixels.shape[1:]), -1, 1)
    return pixels.reshape(-1, *pixels.shape[2:])


def _scale_grey_frames(
    stored: list[np.ndarray], frames: list[Dataset], options: ReadOptions
) -> np.ndarray:
    """Apply each frame's rescale, then one range to all, so that equal values get equal pixels."""
    pairs = list(zip(stored, frames, strict=True))
    windows = [[frame.get(name) for name in _WINDOW_ELEMENTS] for frame in frames]
    if not options.has_range and any(map(_has_window, frames)):
        if any(window != windows[0] for window in windows):
            raise DeepShapError(f"its frames have different windows. {describe_window_remedy()}.")
        return np.stack([_apply_window(_apply_modality(*pair), pair[1]) for pair in pairs])
    values = np.stack([_apply_modality(*pair) for pair in pairs])
    # A depth of 16 or 32 bits is the size of the storage, and says nothing about the range.
    bits, file_white = frames[0].get("BitsStored") or 16, None
    if tables := frames[0].get("ModalityLUTSequence"):
        file_white = 2 ** tables[0].LUTDescriptor[2] - 1
    elif values.dtype.kind != "f" and bits < 16:
        file_white = 2 ** (bits - frames[0].get("PixelRepresentation", 0)) - 1
    return options.scale_values(values, file_white)


def _has_window(frame: Dataset) -> bool:
    has_linear_window = frame.get("WindowWidth") and frame.get("WindowCenter") is not None
    return bool(frame.get("VOILUTSequence") or has_linear_window)


def _apply_modality(stored: np.ndarray, frame: Dataset) -> np.ndarray:
    """Convert stored values to the modality's units. An empty slope or intercept is neutral."""
    if tables := frame.get("ModalityLUTSequence"):
        return _apply_lookup_table(stored, tables[0])
    slope, intercept = frame.get("RescaleSlope") or 1, frame.get("RescaleIntercept") or 0
    if (slope, intercept) == (1, 0):
        return stored
    return (stored * np.float64(slope) + np.float64(intercept)).astype(np.float32)


def _apply_window(values: np.ndarray, frame: Dataset) -> np.ndarray:
    """Apply the first window or VOI table, by the formulas of DICOM PS3.3 C.11.2.1.

    pydicom's own functions fail on float pixel data and on empty elements.
    """
    if tables := frame.get("VOILUTSequence"):
        white = 2 ** tables[0].LUTDescriptor[2] - 1
        return np.divide(_apply_lookup_table(values, tables[0]), white, dtype=np.float32)
    centre, width = (float(np.ravel(frame.get(name))[0]) for name in _WINDOW_ELEMENTS[:2])
    function = frame.get("VOILUTFunction") or "LINEAR"
    # LINEAR is defined for widths from 1, where it is a threshold that only suits integers.
    if function == "LINEAR" and (width > 1 or (width == 1 and values.dtype.kind != "f")):
        centre, width = centre - 0.5, max(width - 1, 1e-6)
    pixels = np.subtract(values, centre, dtype=np.float32) / np.float32(width)
    if function == "SIGMOID":
        return (np.tanh(2 * pixels) + 1) / 2
    return (pixels + np.float32(0.5)).clip(0, 1)


def _apply_lookup_table(values: np.ndarray, table: Any) -> np.ndarray:
    entry_count, first_value, _ = table.LUTDescriptor
    if first_value >= 2**15 and (values.dtype.kind == "i" or values.min() < 0):
        first_value -= 2**16  # a negative value that was written as unsigned
    entries = table.LUTData
    if isinstance(entries, bytes):
        byte_order = ">" if table.original_encoding[1] is False else "<"
        is_8_bit = len(entries) < 2 * (entry_count or 2**16)
        entries = np.frombuffer(entries, "u1" if is_8_bit else f"{byte_order}u2")
    indices = np.rint(values).astype(np.int64) - first_value
    return np.array(entries, np.uint16, ndmin=1)[: entry_count or None].take(indices, mode="clip")
