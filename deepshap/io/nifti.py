"""The reader of NIfTI files. Voxels keep their stored order, as in nibabel and MONAI."""

import gzip
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from deepshap.core.errors import DeepShapError
from deepshap.io.checks import check_size, hide_header_data
from deepshap.io.decoded_image import DecodedImage
from deepshap.io.read_options import ReadOptions


def read_image(path: Path, options: ReadOptions, channel_count: int) -> DecodedImage:
    """Decode the slice of the third axis that `options` select. Later axes become channels."""
    pixels = _read_voxels(path, options, is_volume=False)
    pixels = pixels.clip(0, 1) if len(pixels) in (1, 3) else pixels
    return DecodedImage.from_array(pixels, is_windowed=True)


def read_volume(path: Path, options: ReadOptions) -> np.ndarray:
    """Return all voxels as (channels, x, y, z). The axes after the third become channels."""
    return _read_voxels(path, options, is_volume=True)


def write_volume(path: Path, voxels: np.ndarray) -> None:
    """Save `voxels` of shape (channels, x, y, z) with an identity affine."""
    values = voxels[0] if len(voxels) == 1 else np.moveaxis(voxels, 0, -1)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), path)


@hide_header_data("NIfTI")
def _read_voxels(path: Path, options: ReadOptions, is_volume: bool) -> np.ndarray:
    image_class: Any = type(nibabel.load(path))
    is_compressed = path.suffix.lower() == ".gz"
    with (gzip.open if is_compressed else open)(path, "rb") as file:
        proxy = image_class.from_stream(file).dataobj
        shape = (*proxy.shape, 1, 1)
        check_size(*shape)
        if proxy.dtype.kind not in "iuf":
            raise DeepShapError("its voxels are not real numbers. Save one number per voxel.")
        if is_volume or len(proxy.shape) < 3:
            values = np.asarray(proxy).reshape(*shape[: 3 if is_volume else 2], -1)
        else:
            values = proxy[:, :, options.get_slice_index(shape[2])].reshape(*shape[:2], -1)
        while is_compressed and file.read(2**24):  # gzip verifies its checksum only at the end
            pass
    return np.moveaxis(options.scale_values(values), -1, 0)
