import nibabel
import numpy as np

from deepshap import load_image
from deepshap.io.volume import StoredUnits, decode_volume
from tests.scans import NIFTI_SAMPLES


def test_a_slice_equals_nibabels():
    path = NIFTI_SAMPLES / "anatomical.nii"
    expected = (nibabel.load(path).get_fdata()[:, :, 7] / 30_000).clip(0, 1)
    np.testing.assert_allclose(load_image(path, slice=7, white=30_000)[0], expected, 1e-6)


def test_the_fourth_axis_becomes_channels():
    path = NIFTI_SAMPLES / "example4d.nii.gz"
    expected = np.moveaxis(nibabel.load(path).get_fdata(), -1, 0)
    np.testing.assert_array_equal(decode_volume(path, StoredUnits()), expected)
