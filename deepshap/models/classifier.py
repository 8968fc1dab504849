"""A model together with its preprocessing, its labels and the meaning of its outputs."""

import difflib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.normalisation import Normalisation
from deepshap.core.outputs import Returns
from deepshap.io.read_options import ReadOptions
from deepshap.models.architecture import find_first_convolution
from deepshap.models.label_files import ClassOrder
from deepshap.models.labels import format_labels
from deepshap.preprocessing.base import Preprocessing
from deepshap.runtime.runner import ModelRunner, Output, unwrap_model

_MIN_PATCH_SIZE = 8  # ConvNeXt's and Swin's stems also cut patches, of 4 pixels, but merge them


@dataclass(frozen=True, repr=False)
class Classifier:
    """A model with everything that is needed to apply it to image files and name its outputs.

    Attributes:
        model: A module, or a function from a batch to scores.
        name: How messages and results refer to the model.
        preprocessing: The steps from a file to an input, including the read options, if known.
        labels: The class names in output order, if known.
        returns: What the outputs are, as the user or the model's configuration states it.
        output: Selects the scores from the model's return value.
        class_order: The sort key with which training numbered the class directories.
        pretrained: The architecture's published preprocessing, which need not suit these weights.
        declared_shape: The shape of one input as an export fixes it, with None for a free axis.
        frame_normalisation: The normalisation of a video model, which accepts only tensors.
        pending_read_options: Read options that are kept here until there is a preprocessing.
        is_loaded_by_name: Whether deepshap built the model, and therefore owns it.
        is_black_box: Whether the model runs outside torch, so that only its outputs are observable.
    """

    model: Any
    name: str
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None
    returns: Returns | None = None
    output: Output = None
    class_order: ClassOrder = str
    pretrained: Preprocessing | None = None
    declared_shape: tuple[int | None, ...] = ()
    frame_normalisation: Normalisation | None = None
    pending_read_options: ReadOptions | None = None
    is_loaded_by_name: bool = False
    is_black_box: bool = False

    def __post_init__(self) -> None:
        # The name is saved with every result, which must not reveal the user's directories.
        if Path(self.name.removeprefix("local-dir:")).is_absolute():
            object.__setattr__(self, "name", Path(self.name).name)

    def __repr__(self) -> str:
        steps = self.preprocessing.describe() if self.preprocessing else "preprocessing unknown"
        return f"<Classifier {self.name}: {steps}>"

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one preprocessed input, usually (C, H, W)."""
        return self.get_image_preprocessing().input_shape

    @property
    def patch_size(self) -> int | None:
        """The side of a vision transformer's patches in pixels, or None for other models."""
        _, stem = find_first_convolution(unwrap_model(self.model))
        if isinstance(stem, nn.Conv2d) and stem.kernel_size == stem.stride:
            return stem.stride[0] if stem.stride[0] >= _MIN_PATCH_SIZE else None
        return None

    def discard_configuration(self) -> "Classifier":
        """Return a copy without the settings that were published for other weights."""
        return replace(
            self, preprocessing=None, frame_normalisation=None, labels=None, returns=None
        )

    def get_image_preprocessing(self) -> Preprocessing:
        """Return the preprocessing.

        Raises:
            DeepShapError: If it is unknown, or if the model takes video.
        """
        if self.preprocessing is not None:
            return self.preprocessing
        if self.frame_normalisation:
            raise DeepShapError(
                f"{self.name} takes video. Explain it from Python, with a batch of clips from its "
                "processor: (N, frames, 3, H, W)."
            )
        raise DeepShapError(
            f"the preprocessing of {self.name} is unknown. {self.describe_preprocessing_options()}"
        )

    def describe_preprocessing_options(self) -> str:
        """Return a sentence that lists the ways to state this model's preprocessing."""
        example = format_option("preprocess", "train.py:val_transform")
        remedies = [f"Pass your evaluation transform, as in {example}"]
        if self.pretrained:
            option = format_option("preprocess", "pretrained")
            remedies.append(f"{option} if it was: {self.pretrained.describe()}")
        if self.is_loaded_by_name:
            size, mean, std = map(format_option, ("size", "mean", "std"))
            remedies.append(f"load the model with {size}, {mean} and {std} together")
        return "; or ".join(remedies) + "."

    def get_normalisation(self, batch: Tensor) -> Normalisation | None:
        """Return the preprocessing's normalisation, if `batch` can be a result of it."""
        if self.preprocessing is None:
            return self.frame_normalisation if batch.ndim == 5 else None
        shape = self.preprocessing.input_shape
        is_compatible = batch.ndim == len(shape) + 1 and batch.shape[1] == shape[0]
        return self.preprocessing.normalisation if is_compatible else None

    def count_outputs(self, batch: Tensor) -> int:
        """Run the model on `batch`, and return the number of scores per input."""
        runner = ModelRunner(self.model, self.output)
        with runner.preserve_state():
            return runner((batch,)).shape[1]

    def has_matching_labels(self, output_count: int) -> bool:
        """Return whether there are no labels, one per output, or two for a single logit."""
        if self.labels is None or len(self.labels) == output_count:
            return True
        return (output_count, len(self.labels)) == (1, 2) and self.returns != "values"

    def validate_label_count(self, output_count: int) -> None:
        """Raise `DeepShapError` unless the labels fit a model with `output_count` outputs."""
        if self.labels and not self.has_matching_labels(output_count):
            raise DeepShapError(
                f"there are {len(self.labels)} labels, but the model has {output_count} outputs. "
                "Pass one label per output, in output order; these were read as "
                f"{format_labels(self.labels, 3)}."
            )


def create_headless_error(name: str) -> DeepShapError:
    """Return the error for a model that was expected to have a trained classification head."""
    return DeepShapError(
        f"{name} is a backbone without a trained classifier. Choose a fine-tuned model, or load it "
        f"with {format_option('similar_to', 'other.jpg')} to explain why two images are similar."
    )


def create_unknown_model_error(name: str, known_names: list[str]) -> DeepShapError:
    """Return the error for an unknown model, suggesting similar entries of `known_names`."""
    if suggestions := difflib.get_close_matches(name, set(known_names)):
        return DeepShapError(f"unknown model {name!r}. Did you mean {' or '.join(suggestions)}?")
    return DeepShapError(
        f"unknown model {name!r}. Use a timm name, torchvision:NAME, a Hugging Face name or "
        "directory, file.py:function, or a .pt2, TorchScript or .onnx file."
    )
