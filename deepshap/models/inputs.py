"""Converting whatever a user passes as images to the model's arguments."""

import inspect
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from deepshap.core.axes import Axes, check_axes, is_image
from deepshap.core.batch import Batch, as_batch, to_dense_array
from deepshap.core.errors import DeepShapError
from deepshap.core.normalisation import Normalisation
from deepshap.io.decoded_image import DecodedImage
from deepshap.io.formats import find_images
from deepshap.io.image import ImageSource, is_image_array
from deepshap.models.classifier import Classifier
from deepshap.preprocessing.base import ImagePreprocessing, PreprocessedImage, Preprocessing
from deepshap.runtime.runner import ModelRunner


class ModelInputs(NamedTuple):
    """The inputs of one call.

    Attributes:
        data: The inputs in the user's array type, in which a predict function is called.
        batch: The inputs as one tensor per model argument.
        samples: For each model argument, the images that were read; empty if it was an array.
        axes: For each model argument, the names of its axes, if they are known.
        normalisation: The normalisation of the images, if it is known.
    """

    data: Any
    batch: Batch
    samples: tuple[list[PreprocessedImage], ...]
    axes: tuple[str | None, ...] | None
    normalisation: Normalisation | None

    @property
    def is_image(self) -> bool:
        """Whether the first argument is an image. Without named axes, it needs a channel axis."""
        shape, axes = self.batch[0].shape[1:], self.axes[0] if self.axes else None
        return is_image(shape, axes) and (axes is not None or len(shape) > 2)


def is_array(data: Any) -> bool:
    """Return whether `data` is a tensor, an array, or convertible to one like a data frame."""
    return hasattr(data, "__array__")


def is_preprocessed(data: Any) -> bool:
    """Return whether `data` is an array other than a uint8 image (H, W, C)."""
    return is_array(data) and not is_image_array(data)


def read_inputs(images: Any, classifier: Classifier, axes: Axes, references: Any) -> ModelInputs:
    """Decode, preprocess and batch `images` for `classifier`.

    Args:
        images: What `explain` accepts. A tuple holds one entry per model argument if it contains
            a preprocessed array, or if the model requires several arguments.
        classifier: The model and its preprocessing.
        axes: The user's names for the axes of an input.
        references: The user's references. An array with as many axes as they have is a batch.

    Raises:
        DeepShapError: If an image cannot be read, or the inputs do not form a batch.
    """
    has_several_arguments = isinstance(images, tuple) and (
        any(map(is_preprocessed, images)) or _requires_several_arguments(classifier.model)
    )
    arguments = images if has_several_arguments else [images]
    data, samples = zip(
        *(_read_argument(argument, classifier, references) for argument in arguments), strict=True
    )
    batch = as_batch(tuple(map(to_dense_array, data)), "images")
    normalisation = next(filter(None, map(classifier.get_normalisation, batch)), None)
    data = data if has_several_arguments else data[0]
    if (preprocessing := classifier.preprocessing) and preprocessing.axes == "HWC":
        has_input_shape = batch[0].shape[1:] == preprocessing.input_shape
        axes = axes or ("HWC" if has_input_shape or any(samples) else None)
    return ModelInputs(data, batch, samples, check_axes(axes, batch), normalisation)


def read_image(source: Any, classifier: Classifier) -> PreprocessedImage:
    """Decode and preprocess `source` for `classifier`, unless that has been done."""
    if isinstance(source, PreprocessedImage):
        return source
    return classifier.get_image_preprocessing().read(source)


def _read_argument(
    images: Any, classifier: Classifier, references: Any
) -> tuple[Any, list[PreprocessedImage]]:
    """Return the batch for one model argument, and the images that were read for it."""
    preprocessing = classifier.preprocessing
    if is_array(images):
        shape = tuple(images.shape)
        if preprocessing is None and len(getattr(references, "shape", ())) == len(shape):
            return images, []
        if not is_image_array(images):
            if (source := _convert_pixel_array(images, preprocessing)) is None:
                has_input_shape = preprocessing and shape == tuple(preprocessing.input_shape)
                return images[None] if has_input_shape or _is_chw_image(images) else images, []
            images = source
    samples = [read_image(source, classifier) for source in _iterate_sources(images, preprocessing)]
    if not samples:
        raise DeepShapError("there are no images to explain. Pass at least one.")
    if len(shapes := {tuple(sample.input.shape) for sample in samples}) > 1:
        raise DeepShapError(
            f"preprocessing gave inputs of {len(shapes)} shapes, such as {min(shapes)} and "
            f"{max(shapes)}. Make it resize them to one shape, or explain one image at a time."
        )
    return torch.stack([sample.input for sample in samples]), samples


def _is_chw_image(array: Any) -> bool:
    return len(array.shape) == 3 and array.shape[0] in (1, 3)


def _convert_pixel_array(array: Any, preprocessing: Preprocessing | None) -> ImageSource | None:
    """Return `array` as an image to preprocess if it holds pixels (C, H, W), and otherwise None.

    Pixels are bytes, as torchvision decodes them, or floats in [0, 1], as `load_image` does.

    Raises:
        DeepShapError: If `array` could also be a preprocessed input, and the results would differ.
    """
    if not (isinstance(preprocessing, ImagePreprocessing) and _is_chw_image(array)):
        return None
    pixels = as_batch(array, "images")[0].cpu()
    if pixels.dtype == torch.uint8:
        return pixels.movedim(0, -1).numpy()
    if not (pixels.is_floating_point() and pixels.min() >= 0 and pixels.max() <= 1):
        return None
    floats = pixels.float().numpy()
    source: ImageSource = np.moveaxis((floats * 255).round().astype(np.uint8), 0, -1)
    if not np.allclose(floats * 255, (floats * 255).round(), atol=1e-3):  # more than 8 bits
        source = DecodedImage.from_array(floats, is_windowed=True)
    if pixels.shape != tuple(preprocessing.input_shape):
        return source
    if np.allclose(preprocessing.read_input(source).float(), floats, atol=1 / 255):
        return None  # preprocessing changes nothing
    raise DeepShapError(
        f"images has the model's input shape {tuple(pixels.shape)} and values in [0, 1], so it "
        "could be an image or a preprocessed input. Pass an image as its path or as a PIL image; "
        "pass a preprocessed input as a batch of one, images[None]."
    )


def _iterate_sources(images: Any, preprocessing: Preprocessing | None) -> Iterator[Any]:
    is_single = isinstance(images, str | PreprocessedImage | Image.Image) or is_array(images)
    for source in images if isinstance(images, Iterable) and not is_single else [images]:
        if is_preprocessed(source):
            source = _convert_pixel_array(source, preprocessing)
            if source is None:
                raise DeepShapError(
                    "images is a list of arrays. Stack preprocessed ones into one batch; for a "
                    "model with several arguments, pass a tuple."
                )
        # Unlike `Path.is_dir`, this does not raise on a name that is too long or not permitted.
        if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112
            yield from find_images(source)
        else:
            yield source


def _requires_several_arguments(model: Any) -> bool:
    model = ModelRunner(model).model
    try:
        inspect.signature(getattr(model, "forward", model)).bind(None)
    except TypeError:
        return True
    except ValueError:  # built-in functions have no signature
        return False
    return False
