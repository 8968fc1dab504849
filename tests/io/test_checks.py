"""Size limits and read errors of scans, whose messages must not contain patient data."""

import gzip
import sys
import traceback

import nibabel
import numpy as np
import pytest

from deepshap import DeepShapError, load_image
from tests.scans import DICOM_SAMPLES, NIFTI_SAMPLES, PERSON_NAME, write_dicom, write_nifti

STORED = np.uint16([[0, 864, 964, 1064, 1263, 4000]])


def get_error_message(path):
    with pytest.raises(DeepShapError) as caught:
        load_image(path, slice=0, window="minmax")
    assert "\n" not in str(caught.value)
    assert PERSON_NAME not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.dcm", "a.nii", "a.nii.gz"])
@pytest.mark.parametrize("fraction", [0.02, 0.2, 0.6])
def test_a_truncated_scan_is_refused(name, fraction, tmp_path):
    noise = np.random.default_rng(0).integers(0, 999, (32, 32), np.uint16)
    path = (write_dicom if name == "a.dcm" else write_nifti)(tmp_path / name, noise)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert "damaged" in get_error_message(path) or "truncated" in get_error_message(path)


def test_a_librarys_error_is_not_quoted(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", STORED)
    path.write_bytes(
        path.read_bytes().replace(b"\x0c\0MONOCHROME2 ", b"\x0e\0" + PERSON_NAME.encode())
    )
    assert "damaged DICOM" in get_error_message(path)


def test_a_scan_with_the_patients_name_in_its_pixels_is_refused(tmp_path):
    assert "De-identify" in get_error_message(
        write_dicom(tmp_path / "a", STORED, BurnedInAnnotation="YES")
    )


def test_an_oversized_scan_is_refused_from_its_header(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", STORED, Rows=2000, Columns=2000, NumberOfFrames=300)
    assert "1,000 million values, and it has 1,200 million" in get_error_message(path)
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 300))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    assert "1,000 million values" in get_error_message(tmp_path / "a.nii")


@pytest.mark.parametrize(
    ("package", "path"),
    [("pydicom", DICOM_SAMPLES / "MR_small.dcm"), ("nibabel", NIFTI_SAMPLES / "anatomical.nii")],
)
def test_a_missing_library_is_named(package, path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert get_error_message(path).endswith(f"Run: pip install {package}")


def test_a_changed_byte_in_a_compressed_scan_is_detected(tmp_path):
    uncompressed = write_nifti(tmp_path / "a.nii", np.zeros((32, 32, 99), np.uint16)).read_bytes()
    compressed = bytearray(gzip.compress(uncompressed, compresslevel=0))
    compressed[1000] = 1
    (tmp_path / "a.nii.gz").write_bytes(compressed)
    assert "damaged" in get_error_message(tmp_path / "a.nii.gz")


@pytest.mark.filterwarnings("error")
def test_a_librarys_warnings_about_a_header_are_not_shown(caplog):
    assert load_image(DICOM_SAMPLES / "MR_small_padded.dcm").shape == (3, 64, 64)
    assert not caplog.records
