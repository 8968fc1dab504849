import nibabel
import numpy as np
import pytest
import tifffile
import torch
from monai import transforms as mt

from deepshap import DeepShapError
from deepshap.core.normalisation import Normalisation
from deepshap.io.read_options import ReadOptions
from deepshap.preprocessing.volume import ResizeVolume, VolumeTransform
from tests.images import create_image
from tests.scans import DICOM_SAMPLES, NIFTI_SAMPLES, write_dicom, write_nifti

VOXELS = np.random.default_rng(0).integers(0, 4096, (6, 8, 10), np.uint16)
NORMALISATION = Normalisation((0.5,), (0.5,))
BRAIN = NIFTI_SAMPLES / "anatomical.nii"


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.nii.gz", write_nifti), ("a.dcm", write_dicom), ("a.tif", tifffile.imwrite)],
)
def test_a_volume_is_resized_as_torch_does(name, write, tmp_path):
    write(tmp_path / name, VOXELS)
    preprocessing = ResizeVolume((1, 4, 5, 6), NORMALISATION, read_options=ReadOptions(white=4095))
    voxels = torch.from_numpy(VOXELS / 4095).float()[None, None]
    expected = torch.nn.functional.interpolate(voxels, (4, 5, 6), mode="trilinear")[0] * 2 - 1
    sample = preprocessing.read(tmp_path / name)
    torch.testing.assert_close(sample.input, expected)
    assert sample.thumbnail.name == name and sample.thumbnail.frame is None


def test_a_fourth_axis_holds_the_channels():
    path, identity = NIFTI_SAMPLES / "example4d.nii.gz", Normalisation((0.0,), (1.0,))
    expected = np.moveaxis(nibabel.load(path).get_fdata(), -1, 0) / 1000
    preprocessing = ResizeVolume(expected.shape, identity, read_options=ReadOptions(white=1000))
    np.testing.assert_allclose(preprocessing.read(path).input, expected, 1e-6)
    with pytest.raises(DeepShapError, match="takes 1 channels, and it has 2"):
        ResizeVolume((1, 8, 8, 8), identity, read_options=ReadOptions(white=1000)).read(path)


LOAD = mt.LoadImage(ensure_channel_first=True)
SCALE = mt.ScaleIntensityRange(0, 20_000, 0, 1, clip=True)
STEPS = mt.Compose([SCALE, mt.Orientation("RAS"), mt.Resize((8, 9, 10))])  # the file is LAS


@pytest.mark.parametrize(
    "transform",
    [
        STEPS,
        mt.Compose([mt.EnsureChannelFirst(), STEPS]),
        mt.Compose([LOAD, STEPS]),
        mt.Compose([mt.LoadImaged("image", ensure_channel_first=True), mt.Lambdad("image", STEPS)]),
        mt.Compose([mt.LoadImaged("ct", ensure_channel_first=True), mt.Lambdad("ct", STEPS)]),
        mt.Lambdad("img", STEPS),
        lambda path: STEPS(LOAD(path)),
    ],
    ids=[
        "of a tensor",
        "of one without channels",
        "of a path",
        "of a dict",
        "of another key",
        "of a dict of tensors",
        "function of a path",
    ],
)
def test_a_monai_transform_gives_what_it_gave_in_training(transform):
    preprocessing = VolumeTransform(transform)
    assert preprocessing.input_shape == (1, 8, 9, 10)
    actual = preprocessing.read(BRAIN).input
    assert type(actual) is torch.Tensor
    torch.testing.assert_close(actual, STEPS(LOAD(BRAIN)).as_tensor())


def test_a_plain_function_gets_the_files_own_units(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", VOXELS, RescaleSlope=2, RescaleIntercept=-1024)
    unchanged = VolumeTransform(lambda voxels: voxels)
    np.testing.assert_array_equal(unchanged.read(path).input[0], VOXELS * 2.0 - 1024)
    windowed = (
        unchanged.with_read_options(ReadOptions(window=(-1024 + 4096, 8192))).read(path).input[0]
    )
    np.testing.assert_allclose(windowed, VOXELS / 4096, atol=1e-6)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (mt.Compose([mt.RandFlip(0.01), STEPS]), "augmentation"),
        (lambda voxels: voxels[0], r"shape \(32, 32, 32\)"),
    ],
)
def test_a_bad_function_is_refused(transform, message):
    with pytest.raises(DeepShapError, match=message):
        VolumeTransform(transform)


@pytest.mark.parametrize("source", [DICOM_SAMPLES / "MR_small.dcm", create_image()])
def test_a_single_slice_is_not_a_volume(source):
    with pytest.raises(DeepShapError, match="model takes volumes"):
        ResizeVolume((1, 4, 4, 4), NORMALISATION).read(source)
