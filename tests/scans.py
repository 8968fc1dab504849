"""DICOM and NIfTI files for the tests."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom.uid import SecondaryCaptureImageStorage

PERSON_NAME = "Secret^Patient"
DICOM_SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
NIFTI_SAMPLES = Path(nibabel.__file__).parent / "tests" / "data"


def create_dataset(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return dataset


def write_dicom(path, stored, photometric="MONOCHROME2", bits=16, **elements):
    scan = create_dataset(
        SOPClassUID=SecondaryCaptureImageStorage, PatientName=PERSON_NAME, PatientID=PERSON_NAME
    )
    if stored.itemsize <= 2:
        scan.set_pixel_data(stored, photometric, bits)
    else:  # `set_pixel_data` supports only 8 and 16 bits
        scan.set_pixel_data(np.zeros(stored.shape, np.uint16), photometric, 16)
        scan.BitsAllocated = 8 * stored.itemsize
        if stored.dtype.kind == "f":
            del scan.PixelData, scan.BitsStored, scan.HighBit, scan.PixelRepresentation
            keyword = "FloatPixelData" if stored.itemsize == 4 else "DoubleFloatPixelData"
            setattr(scan, keyword, stored.tobytes())
        else:
            scan.BitsStored, scan.HighBit, scan.PixelData = 32, 31, stored.tobytes()
    scan.update(elements)
    scan.save_as(path, enforce_file_format=True)
    return path


def write_nifti(path, voxels):
    scan = nibabel.Nifti1Image(voxels, np.eye(4))
    scan.header["descrip"] = PERSON_NAME
    nibabel.save(scan, path)
    return path
