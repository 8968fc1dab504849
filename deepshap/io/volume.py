"""Decoding a volume for a 3-d model."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.io.checks import report_read_errors
from deepshap.io.formats import detect_format
from deepshap.io.image import ImageSource
from deepshap.io.read_options import ReadOptions


class StoredUnits(ReadOptions):
    """Read options that leave values in the file's own units, such as Hounsfield units."""

    @property
    def has_range(self) -> bool:
        """True, so that the file's own window is not applied."""
        return True

    def scale_values(self, values: np.ndarray, file_white: float | None = None) -> np.ndarray:
        """Return `values` unscaled, as float32."""
        return values.astype(np.float32)

    def invert_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return `pixels` unchanged."""
        return pixels


def decode_volume(source: ImageSource, options: ReadOptions) -> Tensor:
    """Read a NIfTI file, a multi-frame DICOM file or a TIFF stack.

    Returns:
        A float32 tensor (channels, *spatial), in the stored order. Time points are channels.

    Raises:
        DeepShapError: If `source` cannot be read or has fewer than three spatial axes.
    """
    if not isinstance(source, str | os.PathLike):
        raise DeepShapError(
            f"the model takes volumes, not a {type(source).__name__}. "
            "Pass the path of a scan, or a preprocessed batch (N, C, D, H, W)."
        )
    with report_read_errors(source):
        reader = detect_format(path := Path(source)).import_reader()
        voxels = reader.read_volume(path, options) if hasattr(reader, "read_volume") else None
        if voxels is None or 1 in voxels.shape[1:]:
            raise DeepShapError(
                "it has only one slice, and the model takes volumes. Pass a NIfTI file, a "
                "multi-frame DICOM file or a TIFF z-stack; dcm2niix converts a DICOM series to "
                "NIfTI."
            )
    return torch.from_numpy(voxels)
