"""Conversion of one loaded sample to one model's input. It runs in DataLoader workers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast

import torch
from PIL import Image
from torch import Tensor

from deepshap.auditing.data.samples import LoadedSample
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation.thumbnail import Box, Thumbnail
from deepshap.core.normalisation import Normalisation
from deepshap.io.decoded_image import DecodedImage
from deepshap.preprocessing.base import ImagePreprocessing, Preprocessing


class ModelInput(NamedTuple):
    """One model's input, and what is known about the image that it was made from."""

    tensor: Tensor
    decoded: DecodedImage | None = None
    crop: Box | None = None  # the part of `decoded` that `tensor` shows
    thumbnail: Thumbnail | None = None

    def get_source_image(self) -> Image.Image | None:
        """Return the image before the transform, unless Pillow cannot hold it losslessly."""
        return None if self.decoded is None or self.decoded.is_float else self.decoded.to_rgb()


@dataclass(frozen=True)
class InputReader:
    """Reads inputs for one model. It does not hold the model, so workers can receive it."""

    preprocessing: Preprocessing | None
    axes: str
    normalisation: Normalisation | None
    is_data_transform: bool  # `preprocessing` wraps the transform that made the data's tensors

    def read(self, sample: LoadedSample, thumbnail_size: int | None = None) -> ModelInput:
        """Preprocess `sample`. A tensor that the data yields is used unchanged.

        Args:
            sample: A file, an image or a tensor.
            thumbnail_size: The longer side of the `Thumbnail`, or None if none is needed.

        Raises:
            DeepShapError: If the file cannot be decoded or preprocessed.
        """
        image, preprocessing = self._get_image(sample), self.preprocessing
        if image is None:
            assert isinstance(sample.image, Tensor)
            return ModelInput(sample.image)
        if preprocessing is None:
            raise DeepShapError(
                "the item is an image, but the first items were tensors. Yield one type only."
            )
        tensor = cast(Tensor, sample.image) if isinstance(image, DecodedImage) else None
        if not isinstance(preprocessing, ImagePreprocessing):  # a volume
            tensor, thumbnail = preprocessing.read(image, thumbnail_size or 1)
            return ModelInput(tensor, thumbnail=thumbnail if thumbnail_size else None)
        decoded = preprocessing.decode_source(image)
        if thumbnail_size is None:
            tensor = preprocessing.read_input(decoded) if tensor is None else tensor
            return ModelInput(tensor, decoded, preprocessing.locate_crop(decoded.size))
        own_tensor, thumbnail = preprocessing.read(decoded, thumbnail_size)
        thumbnail = replace(thumbnail, name=image.name if isinstance(image, Path) else "")
        tensor = own_tensor if tensor is None else tensor
        return ModelInput(tensor, decoded, thumbnail.crop_in_original, thumbnail)

    def read_source_image(self, sample: LoadedSample) -> Image.Image:
        """Return the 8-bit RGB image from which `read` makes the input of `sample`."""
        assert isinstance(self.preprocessing, ImagePreprocessing)
        if (image := self._get_image(sample)) is None:
            raise DeepShapError(
                "the Dataset's transform does not reproduce one of its items. "
                "Use a deterministic evaluation transform."
            )
        return self.preprocessing.decode_source(image).to_rgb()

    def transform_image(self, image: Image.Image) -> Tensor:
        """Return the model's input for a result of `read_source_image`, or a changed copy."""
        assert self.preprocessing is not None
        return self.preprocessing.read_input(DecodedImage((image,)))

    def _get_image(self, sample: LoadedSample) -> Path | Image.Image | DecodedImage | None:
        """Return what can be preprocessed: a `DecodedImage` if `sample` already has its tensor."""
        image = sample.image
        if not isinstance(image, Tensor):
            return image
        if self.preprocessing and image.dtype == torch.uint8 and image.ndim == 3:
            pixels = image.movedim(0, -1) if len(image) in (1, 3, 4) else image
            return Image.fromarray(pixels.squeeze(-1).numpy())
        if self.preprocessing and self.is_data_transform and sample.original is not None:
            return DecodedImage((sample.original.convert("RGB"),))
        return None
