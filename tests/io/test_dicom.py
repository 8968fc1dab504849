import numpy as np
import pydicom
import pytest

from deepshap import DeepShapError, load_image
from deepshap.io.read_options import ReadOptions
from deepshap.io.volume import StoredUnits, decode_volume
from tests.scans import DICOM_SAMPLES, create_dataset, write_dicom

STORED = np.uint16([[0, 864, 964, 1064, 1263, 4000]])
HOUNSFIELD = {"RescaleSlope": 1, "RescaleIntercept": -1024}
SOFT_TISSUE = {"WindowCenter": 40, "WindowWidth": 400}
WINDOWED = (
    np.array([[0, 0, 100, 200, 399, 399]]) / 399
)  # by the standard's formula, PS3.3 C.11.2.1.2


def load_grey(path, **options):
    return load_image(path, **options)[0].numpy()


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        (HOUNSFIELD | SOFT_TISSUE, WINDOWED),
        (HOUNSFIELD | {"WindowCenter": [40, -600], "WindowWidth": [400, 1500]}, WINDOWED),
        (HOUNSFIELD | SOFT_TISSUE | {"photometric": "MONOCHROME1"}, 1 - WINDOWED),
        (
            HOUNSFIELD | SOFT_TISSUE | {"VOILUTFunction": "SIGMOID"},
            1 / (1 + np.exp(-4 * (STORED - 1064.0) / 400)),
        ),
        ({"bits": 12}, STORED / 4095),
        ({"bits": 12, "RescaleSlope": 1, "RescaleIntercept": 0}, STORED / 4095),
        ({"bits": 12, "photometric": "MONOCHROME1"}, 1 - STORED / 4095),
    ],
)
def test_dicom_is_shown_as_its_header_says(elements, expected, tmp_path):
    path = write_dicom(tmp_path / "no-suffix", STORED, **elements)
    np.testing.assert_allclose(load_grey(path), expected, atol=1e-6)


def test_a_lookup_table_replaces_a_window(tmp_path):
    table = create_dataset()
    table.add_new("LUTDescriptor", "US", [3, 864, 12])
    table.add_new("LUTData", "US", [0, 1, 4095])
    path = write_dicom(tmp_path / "a.dcm", STORED, VOILUTSequence=[table])
    np.testing.assert_allclose(load_grey(path), [[0, 0, 1, 1, 1, 1]])


def test_each_frame_of_an_enhanced_file_has_its_own_rescale(tmp_path):
    path = write_dicom(
        tmp_path / "a.dcm",
        np.stack([STORED, STORED * 2]),
        SharedFunctionalGroupsSequence=[
            create_dataset(FrameVOILUTSequence=[create_dataset(**SOFT_TISSUE)])
        ],
        PerFrameFunctionalGroupsSequence=[
            create_dataset(
                PixelValueTransformationSequence=[
                    create_dataset(**HOUNSFIELD | {"RescaleSlope": s})
                ]
            )
            for s in (1, 0.5)
        ],
    )
    for index in (0, -1, "middle"):
        np.testing.assert_allclose(load_grey(path, slice=index), WINDOWED, atol=1e-6)
    for index in (None, 2):
        with pytest.raises(DeepShapError, match=r"2 slices.*slice=1"):
            load_grey(path, slice=index)


def test_the_users_window_is_in_hounsfield_units_and_overrides_the_files():
    path = DICOM_SAMPLES / "CT_small.dcm"
    with pytest.raises(DeepShapError, match=r"from -896 to 1167.*window=\(40, 400\)"):
        load_grey(path)
    units = pydicom.dcmread(path).pixel_array - 1024.0
    np.testing.assert_allclose(
        load_grey(path, window=(40, 400)), ((units + 160) / 400).clip(0, 1), 1e-6
    )
    stored = pydicom.dcmread(path := DICOM_SAMPLES / "MR_small.dcm").pixel_array
    stretched = (stored - stored.min()) / np.ptp(stored)
    np.testing.assert_allclose(load_grey(path, window="minmax"), stretched, 1e-6)


@pytest.mark.parametrize("encoding", ["RLE", "bigendian", "implicit", "jp2klossless"])
def test_every_encoding_of_a_scan_gives_the_same_pixels(encoding):
    expected = load_grey(DICOM_SAMPLES / "MR_small.dcm")
    np.testing.assert_array_equal(load_grey(DICOM_SAMPLES / f"MR_small_{encoding}.dcm"), expected)


@pytest.mark.parametrize("name", ["rle", "rle_16bit", "rle_32bit", "dcmtk_+eb+cy+np"])
def test_colour_dicom_starts_with_its_red_bar(name):
    image = load_image(DICOM_SAMPLES / f"SC_rgb_{name}.dcm")
    np.testing.assert_allclose(image[:, 4, 50], [1, 0, 0], atol=0.05)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
@pytest.mark.parametrize("seed", range(4))
def test_windows_agree_with_pydicom(function, seed, tmp_path):
    random = np.random.default_rng(seed)
    stored = random.integers(0, 4096, (16, 16), np.uint16)
    centre, width = int(random.integers(4096)), [1, 2, 300, 5000][seed]
    window = {"WindowCenter": centre, "WindowWidth": width, "VOILUTFunction": function}
    path = write_dicom(tmp_path / "a.dcm", stored, bits=12, **window)
    with np.errstate(over="ignore"):
        expected = pydicom.pixels.apply_voi_lut(stored, pydicom.dcmread(path)) / 4095
    np.testing.assert_allclose(load_grey(path), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float_parametric_map_is_windowed(dtype, tmp_path):
    values = np.array([[-0.5, 0, 0.25, 1, 3]], dtype)
    window = create_dataset(WindowCenter=0.5, WindowWidth=1)
    groups = [create_dataset(FrameVOILUTSequence=[window])]
    path = write_dicom(tmp_path / "a.dcm", values, SharedFunctionalGroupsSequence=groups)
    np.testing.assert_allclose(load_grey(path), [[0, 0, 0.25, 1, 1]])


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ({"RescaleSlope": None, "RescaleIntercept": -1024} | SOFT_TISSUE, WINDOWED),
        ({"RescaleIntercept": -1024} | SOFT_TISSUE, WINDOWED),
        ({"RescaleSlope": None, "RescaleIntercept": None, "bits": 12}, STORED / 4095),
        ({"RescaleSlope": 1, "RescaleIntercept": None, "bits": 12}, STORED / 4095),
        ({"WindowCenter": None, "WindowWidth": 400, "bits": 12}, STORED / 4095),
        (HOUNSFIELD | SOFT_TISSUE | {"VOILUTFunction": ""}, WINDOWED),
    ],
)
def test_empty_elements_are_neutral(elements, expected, tmp_path):
    path = write_dicom(tmp_path / "a.dcm", STORED, **elements)
    np.testing.assert_allclose(load_grey(path), expected, atol=1e-6)


@pytest.mark.parametrize("value_representation", ["US", "OW"])
@pytest.mark.parametrize("descriptor", [("SS", [4096, -2048, 16]), ("US", [4096, 63488, 16])])
def test_a_modality_table_of_signed_values_is_applied(descriptor, value_representation, tmp_path):
    entries = np.random.default_rng(0).integers(0, 2**16, 4096, np.uint16)
    table = create_dataset()
    table.add_new("LUTDescriptor", *descriptor)
    data = entries.tolist() if value_representation == "US" else entries.tobytes()
    table.add_new("LUTData", value_representation, data)
    stored = np.int16([[-2048, -1, 0, 2047]])
    path = write_dicom(tmp_path / "a.dcm", stored, bits=12, ModalityLUTSequence=[table])
    np.testing.assert_allclose(load_grey(path), entries[stored + 2048] / 65535, atol=1e-6)


@pytest.mark.parametrize("maximum", [4000, 1_000_000])
def test_32_bit_values_need_a_range(maximum, tmp_path):
    path = write_dicom(tmp_path / "a.dcm", np.uint32([[0, maximum // 2, maximum]]))
    with pytest.raises(DeepShapError, match="white="):
        load_grey(path)
    np.testing.assert_allclose(load_grey(path, white=maximum), [[0, 0.5, 1]])


def test_equal_voxels_stay_equal_under_per_frame_windows(tmp_path):
    windows = [create_dataset(WindowCenter=centre, WindowWidth=400) for centre in (900, 1100)]
    groups = [create_dataset(FrameVOILUTSequence=[window]) for window in windows]
    frames = np.stack([STORED.reshape(2, 3)] * 2)
    path = write_dicom(tmp_path / "a.dcm", frames, PerFrameFunctionalGroupsSequence=groups)
    with pytest.raises(DeepShapError, match=r"different windows.*window="):
        decode_volume(path, ReadOptions())
    actual = decode_volume(path, ReadOptions(window=(2000, 4000)))
    np.testing.assert_allclose(actual[0], frames / 4000, atol=1e-6)


SERIES = np.random.default_rng(0).integers(0, 4096, (2, 3, 4, 5), np.uint16)  # (T, Z, H, W)


def write_series(path, order, elements):
    """Write the frames of `SERIES` at the (time, depth) pairs in `order`."""
    groups = []
    for time, depth in order:
        content = {"TemporalPositionIndex": time + 1, "InStackPositionNumber": depth + 1}
        content = create_dataset(**{key: content[key] for key in content if key in elements})
        groups.append(create_dataset(FrameContentSequence=[content]))
        if "ImagePositionPatient" in elements:
            groups[-1].PlanePositionSequence = [create_dataset(ImagePositionPatient=[0, 0, depth])]
    frames = np.stack([SERIES[index] for index in order])
    return write_dicom(path, frames, bits=12, PerFrameFunctionalGroupsSequence=groups)


@pytest.mark.parametrize(
    "elements",
    [
        ["TemporalPositionIndex"],
        ["TemporalPositionIndex", "InStackPositionNumber"],
        ["InStackPositionNumber"],
        ["ImagePositionPatient"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("major_axis", [0, 1])
def test_time_points_become_channels(elements, major_axis, tmp_path):
    order = sorted(np.ndindex(2, 3), key=lambda index: index[major_axis])
    path = write_series(tmp_path / "a.dcm", order, elements)
    np.testing.assert_array_equal(decode_volume(path, StoredUnits()), SERIES)
    with pytest.raises(DeepShapError, match=r"2 bands or time points.*bands="):
        load_grey(path, slice=2)
    np.testing.assert_allclose(load_grey(path, slice=2, bands=[1]), SERIES[1, 2] / 4095, atol=1e-6)


def test_a_time_series_of_one_slice_is_not_a_volume(tmp_path):
    path = write_series(tmp_path / "a.dcm", [(0, 0), (1, 0)], ["TemporalPositionIndex"])
    with pytest.raises(DeepShapError, match="only one slice"):
        decode_volume(path, StoredUnits())
    np.testing.assert_allclose(load_grey(path, slice=1), SERIES[1, 0] / 4095, atol=1e-6)


def test_an_incomplete_time_series_is_refused(tmp_path):
    path = write_series(tmp_path / "a.dcm", list(np.ndindex(2, 3))[:-1], ["TemporalPositionIndex"])
    with pytest.raises(DeepShapError, match="different numbers of time points"):
        decode_volume(path, StoredUnits())


def test_jpeg_2000_whose_sign_differs_from_the_header_is_decoded():
    stored = pydicom.dcmread(path := DICOM_SAMPLES / "J2K_pixelrep_mismatch.dcm").pixel_array
    expected = (stored - stored.min()) / np.ptp(stored)
    np.testing.assert_allclose(load_grey(path, window="minmax"), expected, atol=1e-6)
