"""Building a model's preprocessing from the user's options and the model's configuration."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from deepshap.core.errors import DeepShapError, check_choice, format_option
from deepshap.core.normalisation import Normalisation
from deepshap.models.architecture import find_first_convolution
from deepshap.models.classifier import Classifier
from deepshap.models.sources.user_code import OBJECT_NAME, load_user_object
from deepshap.preprocessing.base import Preprocessing
from deepshap.preprocessing.resize_crop import ResizeCropNormalize
from deepshap.preprocessing.transform_checks import Transform
from deepshap.preprocessing.user_transform import ProbedTransform
from deepshap.preprocessing.volume import ResizeVolume, VolumeTransform
from deepshap.runtime.runner import ModelRunner, unwrap_model

Numbers = float | Sequence[float]
Preprocess = Transform | str | None

MAX_SIDE = 4096
PRETRAINED = "pretrained"
_INTERPOLATIONS = [resampling.name.lower() for resampling in Image.Resampling]
_STEP_OPTIONS = ("resize", "interpolation", "mean", "std")


@dataclass(frozen=True)
class InputOptions:
    """The keywords of `load_model` that describe the model's input. `load_model` documents them.

    Raises:
        DeepShapError: If a value is invalid, or a step is set together with a transform.
    """

    preprocess: Preprocess = None
    size: int | Sequence[int] | None = None
    resize: int | None = None
    interpolation: str | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    channels: int | None = None

    def __post_init__(self) -> None:
        if self.interpolation is not None:
            check_choice("interpolation", self.interpolation, _INTERPOLATIONS)
        count = self.channels
        if count is not None and not (isinstance(count, Integral) and 0 < count <= MAX_SIDE):
            raise DeepShapError(
                f"{format_option('channels', count)} is invalid. Use 1 for grey, 3 for RGB, or the "
                "number of bands."
            )
        if self._transform and (names := self._filter_set_options(*_STEP_OPTIONS)):
            raise DeepShapError(
                f"your transform does all the preprocessing. Leave out {format_option(names[0])}."
            )

    def get_spatial_shape(self) -> tuple[int, ...] | None:
        """Return the input's spatial shape, if it is known before the model is built."""
        if self.size is not None:
            return _parse_size("size", self.size)
        return self._rgb_preprocessing.spatial_shape if self._rgb_preprocessing else None

    def build_preprocessing(self, classifier: Classifier) -> Preprocessing | None:
        """Return the preprocessing of `classifier` under these options.

        Nothing is taken from a configuration that may not hold for the classifier's weights.

        Returns:
            None if neither the options nor the classifier state one; tensors need none.

        Raises:
            DeepShapError: If the options are incomplete or do not fit the model.
        """
        if self._transform:
            preprocessing = self._wrap_transform(self._transform, classifier)
            if self.size is not None and preprocessing.spatial_shape != self.get_spatial_shape():
                raise DeepShapError(
                    f"your transform gives inputs of shape {preprocessing.input_shape}. "
                    f"Leave out {format_option('size')}."
                )
            return preprocessing
        base = classifier.preprocessing
        if self.preprocess == PRETRAINED and (base := classifier.pretrained) is None:
            raise DeepShapError(
                f"{classifier.name} has no pretrained preprocessing. "
                f"{classifier.describe_preprocessing_options()}"
            )
        if base is None and self.mean is None and self.std is None:
            return None
        has_overrides = self._filter_set_options("size", "channels", *_STEP_OPTIONS)
        # The architecture's steps are for RGB, which a checkpoint's first layer may not take.
        may_change_channels = self.preprocess is not None and isinstance(base, ResizeCropNormalize)
        if has_overrides or may_change_channels:
            return self._apply_overrides(base, classifier)
        return base

    def _filter_set_options(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    @cached_property
    def _transform(self) -> Transform | None:
        transform: Any = self.preprocess
        if transform is None or (isinstance(transform, str) and transform == PRETRAINED):
            return None
        if isinstance(transform, str) and OBJECT_NAME.fullmatch(transform):
            transform = load_user_object(transform, call_if=_is_factory)
        if not callable(transform):
            raise DeepShapError(
                f"{format_option('preprocess', transform)} is invalid. Pass a function of one "
                f"image, its name as {format_option('preprocess', 'train.py:val_transform')}, or "
                f"{format_option('preprocess', PRETRAINED)}."
            )
        return transform

    @cached_property
    def _rgb_preprocessing(self) -> ProbedTransform | None:
        with suppress(DeepShapError):  # the transform may be for other channels, or for volumes
            return ProbedTransform(self._transform) if self._transform else None
        return None

    def _wrap_transform(self, transform: Transform, classifier: Classifier) -> Preprocessing:
        channel_count, takes_volumes = _inspect_first_layer(classifier)
        if takes_volumes:
            return VolumeTransform(transform, self.channels or channel_count)
        # A transform for grey files, such as MNIST's, returns as many channels as it receives.
        rgb = self._rgb_preprocessing if self.channels in (None, 3) else None
        if rgb and (rgb.channel_count == channel_count or _can_run(classifier, rgb.input_shape)):
            return rgb
        return ProbedTransform(transform, self.channels or channel_count)

    def _apply_overrides(self, base: Preprocessing | None, classifier: Classifier) -> Preprocessing:
        """Return the steps of `base`, with those that the user has set replaced."""
        fixed_shape = self._get_fixed_spatial_shape(classifier)
        spatial_shape = fixed_shape or (base.spatial_shape if base else ())
        channel_count = self.channels or _infer_channel_count(classifier, spatial_shape)
        mean, std = self.mean, self.std
        if base and base.normalisation and len(base.normalisation.mean) == channel_count:
            mean = base.normalisation.mean if mean is None else mean
            std = base.normalisation.std if std is None else std
        if not spatial_shape or mean is None or std is None:
            values = {"size": spatial_shape or None, "mean": mean, "std": std}
            missing = [format_option(name) for name, value in values.items() if value is None]
            raise DeepShapError(
                f"the preprocessing of {classifier.name} for {channel_count}-channel images is not "
                f"fully known. Load it with {' and '.join(missing)}, as in training, or pass your "
                f"transform as {format_option('preprocess')}."
            )
        shape = (channel_count, *spatial_shape)
        normalisation = Normalisation(
            _parse_statistic("mean", mean, channel_count),
            _parse_statistic("std", std, channel_count),
        )
        # An explicit size stands for torchvision's Resize, whose default filter is bilinear.
        steps = base if isinstance(base, ResizeCropNormalize) and self.size is None else None
        interpolation = self.interpolation or (steps.interpolation if steps else "bilinear")
        if len(spatial_shape) == 3:
            if self.resize is not None:
                raise DeepShapError(
                    f"a volume is stretched to its size. Leave out {format_option('resize')}."
                )
            return ResizeVolume(shape, normalisation, interpolation)
        if self.resize is not None:
            height, width = _parse_size("resize", self.resize)[:2]
            if height < shape[1] or width < shape[2]:
                raise DeepShapError(
                    f"{format_option('resize', self.resize)} is less than the crop of "
                    f"{shape[1]}x{shape[2]}. Give {format_option('size')} too, as in training."
                )
            return ResizeCropNormalize(
                shape, normalisation, (height, width), "center", interpolation
            )
        if fixed_shape:
            return ResizeCropNormalize(
                shape, normalisation, (shape[1], shape[2]), "squash", interpolation
            )
        if steps is None:
            raise DeepShapError(
                f"{classifier.name} has its own transform. To replace it, give "
                f"{format_option('size')} too."
            )
        return replace(
            steps, input_shape=shape, normalisation=normalisation, interpolation=interpolation
        )

    def _get_fixed_spatial_shape(self, classifier: Classifier) -> tuple[int, ...]:
        """Return the spatial shape that `size` or an exported model fixes, or ()."""
        if self.size is None:
            declared: Any = classifier.declared_shape[1:]
            return declared if all(declared) else ()
        shape, (_, takes_volumes) = _parse_size("size", self.size), _inspect_first_layer(classifier)
        return shape[:1] * 3 if takes_volumes and np.size(self.size) == 1 else shape


def _is_factory(value: Any) -> bool:
    return inspect.isfunction(value) and not inspect.signature(value).parameters


def _inspect_first_layer(classifier: Classifier) -> tuple[int, bool]:
    """Return the first layer's number of input channels, and whether it takes volumes."""
    if (declared := classifier.declared_shape) and declared[0]:
        return declared[0], len(declared) == 4
    _, layer = find_first_convolution(unwrap_model(classifier.model))
    return (layer.in_channels, isinstance(layer, nn.Conv3d)) if layer else (3, False)


def _infer_channel_count(classifier: Classifier, spatial_shape: tuple[int, ...]) -> int:
    """Return the first layer's channel count, or 3 if the model rearranges its input first."""
    count, _ = _inspect_first_layer(classifier)
    if count == 3 or not spatial_shape or _can_run(classifier, (count, *spatial_shape)):
        return count
    return 3


def _can_run(classifier: Classifier, input_shape: tuple[int, ...]) -> bool:
    runner = ModelRunner(classifier.model, lambda _: torch.zeros(2, 1))
    with suppress(DeepShapError), runner.preserve_state():
        runner((torch.zeros(2, *input_shape),))
        return True
    return False


def _parse_size(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    sides = np.ravel(value)
    is_valid = sides.dtype.kind == "i" and 1 <= len(sides) <= 3
    if not is_valid or sides.min() < 1 or sides.max() > MAX_SIDE or sides.prod() > 512**3:
        raise DeepShapError(
            f"{format_option(name, value)} is invalid. Use one or two integers from 1 to "
            f"{MAX_SIDE}, or three for a volume of at most 512³ voxels."
        )
    return tuple(sides.tolist()) * (2 if len(sides) == 1 else 1)


def _parse_statistic(name: str, value: Numbers, channel_count: int) -> tuple[float, ...]:
    numbers = np.ravel(value)
    if numbers.dtype.kind not in "if" or len(numbers) not in (1, channel_count):
        raise DeepShapError(
            f"{format_option(name, value)} is invalid. Give one number, or {channel_count}: one "
            "per channel."
        )
    # A mean on the scale of 0 to 255 would silently make every input nearly constant.
    if not (abs(numbers) <= 1).all() or (name == "std" and not (numbers > 0).all()):
        raise DeepShapError(
            f"{format_option(name, value)} is invalid, because pixels run from 0 to 1. "
            "Divide by 255, or by the value of white, and keep std above 0."
        )
    return tuple(np.broadcast_to(numbers, channel_count).astype(float).tolist())
