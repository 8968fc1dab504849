"""From a scan to the input (C, D, H, W) of a 3-d model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError, check_choice, format_exception, format_option
from deepshap.core.explanation.thumbnail import FULL_IMAGE_BOX
from deepshap.core.normalisation import Normalisation, to_pixels
from deepshap.io.checks import check_channel_count, report_read_errors
from deepshap.io.decoded_image import DecodedImage
from deepshap.io.formats import NIFTI
from deepshap.io.image import ImageSource
from deepshap.io.read_options import ReadOptions
from deepshap.io.volume import StoredUnits, decode_volume
from deepshap.preprocessing.base import (
    THUMBNAIL_SIZE,
    PreprocessedImage,
    Preprocessing,
    create_thumbnail,
    describe_normalisation,
    get_file_name,
)
from deepshap.preprocessing.transform_checks import (
    Transform,
    check_deterministic,
    get_transform_name,
    is_from_library,
)
from deepshap.runtime.runner import ModelRunner

_TORCH_MODES = {"bilinear": "trilinear", "nearest": "nearest", "box": "area"}  # by Pillow's names
_TEST_VOLUME_SHAPE = (32, 32, 32)


class _VolumePreprocessing(Preprocessing):
    axes = "CDHW"

    def read(self, source: ImageSource, thumbnail_size: int = THUMBNAIL_SIZE) -> PreprocessedImage:
        """See `Preprocessing.read`. The thumbnail is the middle slice of the model input."""
        model_input = self.read_input(source)
        voxels = to_pixels(model_input[None], self.normalisation)[0].mean(0)
        image = DecodedImage.from_array(voxels[len(voxels) // 2][None].numpy())
        name = get_file_name(source)
        thumbnail = create_thumbnail(image, FULL_IMAGE_BOX, name, self.read_options, thumbnail_size)
        return PreprocessedImage(model_input, replace(thumbnail, frame=None, size=None))


@dataclass(frozen=True)
class ResizeVolume(_VolumePreprocessing):
    """Stretch a volume as `torch.nn.functional.interpolate` does, and normalise it.

    Args:
        input_shape: The shape (C, D, H, W) of a model input.
        normalisation: The mean and standard deviation, for voxels in [0, 1].
        interpolation: "bilinear", "nearest" or "box".
        read_options: How files are decoded.
    """

    input_shape: tuple[int, ...]
    normalisation: Normalisation
    interpolation: str = "bilinear"
    read_options: ReadOptions = field(default_factory=ReadOptions)

    def __post_init__(self) -> None:
        check_choice("interpolation", self.interpolation, _TORCH_MODES)

    def read_input(self, source: ImageSource) -> Tensor:
        """See `Preprocessing.read_input`."""
        voxels = decode_volume(source, self.read_options)
        if len(voxels) > 1:
            with report_read_errors(source):
                check_channel_count(len(voxels), self.channel_count)
        mode = _TORCH_MODES[self.interpolation]
        resized = torch.nn.functional.interpolate(voxels[None], self.spatial_shape, mode=mode)
        return self.normalisation.normalise_pixels(resized.expand(1, *self.input_shape))[
            0
        ].contiguous()

    def _describe_steps(self) -> list[str]:
        size = "x".join(map(str, self.spatial_shape))
        resize = f"stretch to {size} ({_TORCH_MODES[self.interpolation]})"
        return [resize, describe_normalisation(self.normalisation)]


class VolumeTransform(_VolumePreprocessing):
    """Preprocessing by the user's transform of volumes. Heatmaps are drawn on its result.

    Args:
        transform: A function of a tensor (C, *spatial) or of a path, alone or as {"image": ...}.
            The tensor is in the file's own units, unless the read options set a range. A MONAI
            transform receives what its first step takes; its tensor comes from MONAI's
            `LoadImage`, so it has the axes and voxel spacing that it had in training.
        channel_count: The number of channels of the volumes that `transform` receives.

    Raises:
        DeepShapError: If `transform` fails, is random, or does not return one volume.
    """

    normalisation = None

    def __init__(self, transform: Transform, channel_count: int = 1) -> None:
        self._transform, errors = transform, []
        # Values on every scale up to that of a CT scan, so that any window keeps some of them.
        noise = np.random.default_rng(0).normal(size=(channel_count, *_TEST_VOLUME_SHAPE))
        voxels = np.sinh(3 * noise).astype(np.float32)
        with ModelRunner(transform).preserve_state():
            for self._key, self._argument_type in _list_call_conventions(transform):
                try:
                    self.input_shape = tuple(self._run_on_voxels(voxels).shape)
                    break
                except DeepShapError as error:
                    errors.append(error)
            else:
                raise errors[0]
            check_deterministic(transform, lambda: self._run_on_voxels(voxels), repeat_count=4)

    def read_input(self, source: ImageSource) -> Tensor:
        """See `Preprocessing.read_input`."""
        has_range, takes_tensor = self.read_options.has_range, self._argument_type == "tensor"
        if has_range and not takes_tensor:
            raise DeepShapError(
                f"preprocess reads the files itself. Leave out {format_option('white')} and "
                f"{format_option('window')}."
            )
        # A transform that reads the file itself is still subject to the limits and checks here.
        voxels = decode_volume(source, self.read_options if has_range else StoredUnits())
        try:
            return self._run_transform(voxels if takes_tensor else source)
        except DeepShapError:  # its message could quote patient data from the header
            raise DeepShapError(
                f"preprocess failed on {source}. Call it on that file to see why."
            ) from None

    def _describe_steps(self) -> list[str]:
        return [f"{get_transform_name(self._transform)}: {'x'.join(map(str, self.input_shape))}"]

    def _run_on_voxels(self, voxels: np.ndarray) -> Tensor:
        if self._argument_type == "tensor":
            return self._run_transform(torch.tensor(voxels))
        with TemporaryDirectory() as directory:
            path = Path(directory, "probe.nii")
            NIFTI.import_reader().write_volume(path, voxels)
            return self._run_transform(path).clone()  # the result may map the file

    def _run_transform(self, scan: Any) -> Tensor:
        try:
            if self._argument_type != "tensor":
                scan = str(scan) if self._argument_type == "path" else _load_with_monai(scan)
            output = self._transform({self._key: scan} if self._key else scan)
            output = output[self._key] if isinstance(output, Mapping) else output
            output = torch.as_tensor(output).detach().as_subclass(Tensor).cpu()
            if output.ndim != 4:
                raise ValueError(f"it returned shape {tuple(output.shape)}")
        except Exception as error:
            raise DeepShapError(
                f"preprocess failed ({format_exception(error)}). It must turn a scan's path, or "
                "its tensor (C, D, H, W), into a tensor (C, D, H, W)."
            ) from error
        return output.float()


def _list_call_conventions(transform: Any) -> list[tuple[str | None, str]]:
    """Return the (dictionary key, argument type) pairs that `transform` may expect, in order."""
    step = transform
    while is_from_library(step, "monai") and getattr(step, "transforms", None):
        step = step.transforms[0]
    if is_from_library(step, "monai"):  # the step declares its convention
        is_loader = any(base.__name__.startswith("LoadImage") for base in type(step).__mro__)
        return [(getattr(step, "keys", [None])[0], "path" if is_loader else "monai")]
    tensor_type = "monai" if is_from_library(transform, "monai") else "tensor"
    return list(product((None, "image"), (tensor_type, "path")))


def _load_with_monai(path: Any) -> Tensor:
    from monai.transforms import LoadImage

    scan = LoadImage(ensure_channel_first=True)(path)
    scan.meta["original_channel_dim"] = 0  # makes a second EnsureChannelFirst a no-op
    return scan
