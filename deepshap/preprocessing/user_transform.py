"""A user's own image transform, whose crop and normalisation are measured."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from deepshap.core.errors import DeepShapError, format_exception
from deepshap.core.explanation.thumbnail import FULL_IMAGE_BOX, Box, to_relative_box
from deepshap.core.normalisation import Normalisation
from deepshap.io.decoded_image import DecodedImage, convert_to_grey
from deepshap.io.image import ImageSource, decode_image
from deepshap.preprocessing import probes
from deepshap.preprocessing.base import (
    THUMBNAIL_SIZE,
    ImagePreprocessing,
    PreprocessedImage,
    create_test_image,
    create_thumbnail,
    describe_normalisation,
    get_file_name,
)
from deepshap.preprocessing.resize_crop import ResizeCropNormalize
from deepshap.preprocessing.transform_checks import (
    Transform,
    check_deterministic,
    get_transform_name,
    is_from_library,
)
from deepshap.runtime.runner import ModelRunner

MAX_ASPECT_RATIO = 500  # transforms scale the short side up first, which makes a thin strip huge
_COMPARISON_SIZE = 12  # finer detail depends on the resampling filter
_MAX_PREVIEW_SIZE = 60  # enough samples to average white noise to within the tolerance


class ProbedTransform(ImagePreprocessing):
    """Preprocessing by the user's transform.

    The measured crop is verified on every image. Where it does not hold, heatmaps are drawn on the
    model input instead of on the original image.

    Args:
        transform: A function of a Pillow image or of a (C, H, W) tensor in [0, 1], or an
            albumentations transform. It returns one input, as (C, H, W) or (H, W, C).
        channel_count: The number of channels of the images that `transform` receives.

    Raises:
        DeepShapError: If `transform` fails, is random, or does not return one image.
    """

    def __init__(self, transform: Transform, channel_count: int = 3) -> None:
        self._name, self._file_channel_count = get_transform_name(transform), channel_count
        self._measured_crops: dict[tuple[int, int], Box | None] = {}
        self._is_albumentations = is_from_library(transform, "albumentations")
        # Every call advances the private generator of an albumentations transform.
        self._transform = deepcopy(transform) if self._is_albumentations else transform
        self._argument_type: Literal["image", "tensor"] = "image"
        test_image = create_test_image(probes.PROBE_SIZE)
        with ModelRunner(transform).preserve_state():
            if channel_count not in (1, 3) or self._needs_tensor(test_image):
                self._argument_type = "tensor"
            self.input_shape = tuple(self._call_transform(test_image).shape)
            self.axes = "CHW" if self.input_shape[0] in (1, 3, channel_count) else "HWC"
            check_deterministic(transform, lambda: self._run_transform(test_image), repeat_count=16)
            self._bgr = channel_count == self.channel_count == 3 and probes.is_bgr(
                self._run_transform
            )
            self.normalisation = probes.measure_normalisation(self._run_transform, self._bgr)
        expects_bytes = self.normalisation and min(self.normalisation.std) > 10
        if self._argument_type == "tensor" and expects_bytes:
            raise DeepShapError(
                "preprocess seems to expect values of 0 to 255 or more, but gets them from 0 to 1. "
                "Make it multiply them first, or take a PIL image."
            )

    def decode_source(self, source: ImageSource) -> DecodedImage:
        """See `ImagePreprocessing.decode_source`."""
        return decode_image(source, self.read_options, self._file_channel_count)

    def read(self, source: ImageSource, thumbnail_size: int = THUMBNAIL_SIZE) -> PreprocessedImage:
        """See `Preprocessing.read`."""
        image, name = self.decode_source(source), get_file_name(source)
        output = self._preprocess_image(image, name)
        if crop := self._find_matching_crop(output, image, channel_count=1):
            thumbnail = create_thumbnail(image, crop, name, self.read_options, thumbnail_size)
        else:
            input_image = DecodedImage.from_array(self._to_pixels(output))
            thumbnail = create_thumbnail(
                input_image, FULL_IMAGE_BOX, name, self.read_options, thumbnail_size
            )
            thumbnail = replace(thumbnail, frame=None, size=image.size)
        return PreprocessedImage(output.movedim(0, self.axes.index("C")), thumbnail)

    def read_input(self, source: ImageSource) -> Tensor:
        """See `Preprocessing.read_input`."""
        output = self._preprocess_image(self.decode_source(source), get_file_name(source))
        return output.movedim(0, self.axes.index("C"))

    def locate_crop(self, size: tuple[int, int]) -> Box | None:
        """See `ImagePreprocessing.locate_crop`."""
        if probes.is_validated_size(size) and self._equivalent_steps:
            return self._equivalent_steps.locate_crop(size)
        return self._get_measured_crop(size)

    @cached_property
    def _equivalent_steps(self) -> ResizeCropNormalize | None:
        """Most images of a data set have a new size, and measuring each would triple its cost."""
        shape = (self.channel_count, *self.spatial_shape)
        if self.normalisation is None:
            return None
        return probes.find_equivalent_steps(self._run_transform, self.normalisation, shape)

    def _get_measured_crop(self, size: tuple[int, int]) -> Box | None:
        if size not in self._measured_crops:
            self._measured_crops[size] = self._measure_crop(size)
        return self._measured_crops[size]

    def _find_matching_crop(
        self, output: Tensor, image: DecodedImage, channel_count: int
    ) -> Box | None:
        """Return the crop of `image` that `output` shows. A failed prediction is measured."""
        for get_crop in (self.locate_crop, self._get_measured_crop):
            crop = get_crop(image.size)
            if crop and self._matches_crop(output, image, crop, channel_count):
                return crop
        return None

    def _describe_steps(self) -> list[str]:
        shape = "x".join(map(str, self.input_shape))
        return [self._name, f"measured: {shape}", describe_normalisation(self.normalisation)]

    def _needs_tensor(self, image: DecodedImage) -> bool:
        """Return whether the transform raises on a Pillow image, but accepts a tensor."""
        for argument_type in () if self._is_albumentations else ("image", "tensor"):
            try:
                self._transform(self._create_argument(image, argument_type))
            except Exception:
                continue
            return argument_type == "tensor"
        return False

    def _create_argument(self, image: DecodedImage, argument_type: str) -> Any:
        channel_count = self._file_channel_count
        if argument_type == "tensor":
            return image.to_channel_count(channel_count).to_tensor(channel_count)
        return image.to_rgb().convert("L") if channel_count == 1 else image.to_rgb()

    def _call_transform(self, image: DecodedImage) -> Tensor:
        """Return the transform's result for `image` as one CPU tensor with three axes."""
        argument = self._create_argument(image, self._argument_type)
        try:
            if self._is_albumentations:
                return self._validate_output(_call_albumentations(self._transform, argument))
            return self._validate_output(self._transform(argument))
        except DeepShapError:
            raise
        except Exception as error:
            expected = "one RGB PIL image into a tensor of shape (3, H, W), (1, H, W) or (H, W, 3)"
            if self._file_channel_count not in (1, 3):
                expected = f"a tensor of shape ({self._file_channel_count}, H, W) into another"
            raise DeepShapError(
                f"preprocess failed ({format_exception(error)}). It must turn {expected}."
            ) from error

    def _validate_output(self, output: Any) -> Tensor:
        if isinstance(output, Mapping):  # from a Hugging Face processor, or albumentations
            output = output["pixel_values" if "pixel_values" in output else "image"]
        is_batch = isinstance(output, list | tuple) or getattr(output, "ndim", 0) == 4
        if is_batch and len(output) in (5, 10):
            raise DeepShapError(
                f"preprocess returns {len(output)} crops of one image. Move FiveCrop or TenCrop "
                'into the model, as in "Five or ten crops" in docs/how-to/recipes.md, to get one '
                "heatmap on the whole image."
            )
        if is_batch and len(output) == 1:
            output = output[0]
        if isinstance(output, np.ndarray):
            output = torch.from_numpy(output.copy())
        if not isinstance(output, Tensor):
            raise TypeError(f"it returned a {type(output).__name__}")
        channel_counts = {1, 3, self._file_channel_count}
        if output.ndim != 3 or not channel_counts & {output.shape[0], output.shape[-1]}:
            raise ValueError(f"it returned shape {tuple(output.shape)}")
        return output.detach().as_subclass(Tensor).cpu()

    def _run_transform(self, image: DecodedImage) -> Tensor:
        """Return the transform's result as (C, H, W)."""
        return self._call_transform(image).movedim(self.axes.index("C"), 0)

    def _preprocess_image(self, image: DecodedImage, name: str) -> Tensor:
        """Return the model input as (C, H, W), at the full bit depth of `image`."""
        width, height = image.size
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise DeepShapError(
                f"{name or 'the image'} is {width} × {height}, beyond the aspect ratio of "
                f"{MAX_ASPECT_RATIO} to 1 that a preprocess function is given. Crop it first."
            )
        output = self._run_transform(image)
        if not image.is_float or image.is_windowed or self._argument_type == "tensor":
            return output
        # The transform received only 8 bits, so its measured steps are repeated on the floats.
        channel_count = len(output)
        crop = self._find_matching_crop(output, image, channel_count)
        if not (crop and self.normalisation):
            raise DeepShapError(
                f"{name or 'the image'} has more than 8 bits per channel, which preprocess would "
                "lose. Pass a transform that takes a (3, H, W) tensor in [0, 1]."
            )
        output = output.float().clone()
        content, box = _remove_padding(output, crop, image.size)
        size = (content.shape[2], content.shape[1])
        resized = image.to_channel_count(channel_count).map_layers(
            lambda layer: layer.resize(size, Image.Resampling.BILINEAR, box)
        )
        content[:] = self.normalisation.normalise_pixels(resized.to_tensor(channel_count)[None])[0]
        return output

    def _measure_crop(self, size: tuple[int, int]) -> Box | None:
        if self.normalisation is None:
            return None
        scale = max(size) / probes.PROBE_SIZE[0]
        if scale > 3 and min(size) > 128 * scale:
            # Full-size ramps are slow, and unnecessary if two smaller sizes give the same crop.
            small, medium = (
                self.locate_crop((round(size[0] / divisor), round(size[1] / divisor)))
                for divisor in (scale, scale / 1.5)
            )
            if small and medium and np.allclose(small, medium, atol=probes.GREY_LEVEL):
                return medium
        return probes.measure_crop(self._run_transform, self.normalisation, size)

    def _to_pixels(self, output: Tensor) -> np.ndarray:
        normalisation = self.normalisation or replace(
            Normalisation.from_range(output), bgr=self._bgr
        )
        return normalisation.restore_pixels(output[None])[0].float().numpy()

    def _matches_crop(
        self, output: Tensor, image: DecodedImage, crop: Box, channel_count: int
    ) -> bool:
        """Return whether `output` shows `crop` of `image`, compared in `channel_count` channels."""
        content, box = _remove_padding(output, crop, image.size)
        if not content.numel():
            return False
        height, width = (min(side, _MAX_PREVIEW_SIZE) for side in content.shape[1:])
        preview = image.create_preview((width, height), box).to_channel_count(channel_count)
        expected = adaptive_avg_pool2d(preview.to_tensor(), _COMPARISON_SIZE).numpy()
        actual = self._to_pixels(adaptive_avg_pool2d(content.float(), _COMPARISON_SIZE))
        actual = convert_to_grey(actual) if channel_count == 1 else actual
        return bool(abs(actual - expected).mean() < probes.PIXEL_TOLERANCE)


def _remove_padding(output: Tensor, crop: Box, image_size: tuple[int, int]) -> tuple[Tensor, Box]:
    """Return a view of `output` (C, H, W) without padding, and its box in the image's pixels."""
    output_size = output.shape[:0:-1]
    start, end = np.clip(to_relative_box(FULL_IMAGE_BOX, crop), 0, 1).reshape(2, 2) * output_size
    # A pixel that is more than a quarter padding counts as padding.
    edges = np.array([np.ceil(start - 0.25), np.floor(end + 0.25)]).astype(int)
    crop_start, crop_end = np.reshape(crop, (2, 2))
    box = (crop_start + edges / output_size * (crop_end - crop_start)).clip(0, 1) * image_size
    (left, top), (right, bottom) = edges
    return output[:, top:bottom, left:right], tuple(box.ravel().tolist())


def _call_albumentations(transform: Any, argument: Tensor | Image.Image) -> Any:
    """Pass `argument` as an array (H, W, C), and return the result with its channels first."""
    image = (
        argument.movedim(0, -1).contiguous().numpy() if isinstance(argument, Tensor) else argument
    )
    output = transform(image=np.array(image))["image"]
    return output if torch.is_tensor(output) else np.moveaxis(np.atleast_3d(output), -1, 0)
