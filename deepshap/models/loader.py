"""Resolving a model's name or object, and the user's options, to a `Classifier`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from deepshap.core.errors import DeepShapError, format_exception, format_option
from deepshap.core.outputs import Returns, check_returns
from deepshap.io.read_options import ReadOptions
from deepshap.models import similarity_heads
from deepshap.models.architecture import BuildOptions
from deepshap.models.checkpoint import is_torchscript_file, read_checkpoint
from deepshap.models.classifier import Classifier
from deepshap.models.input_options import PRETRAINED, InputOptions, Numbers, Preprocess
from deepshap.models.label_files import Labels, read_labels
from deepshap.models.labels import format_labels
from deepshap.models.sources import exported, huggingface
from deepshap.models.sources.factory import RANDOM_WEIGHTS, load_factory_model
from deepshap.models.sources.registry import describe_module, load_library_model
from deepshap.models.sources.torchvision import has_transform_input
from deepshap.models.sources.user_code import OBJECT_NAME
from deepshap.runtime.device import use_cpu_by_default, use_user_default_device
from deepshap.runtime.runner import Output, unwrap_model

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")


@use_cpu_by_default()
def load_model(
    name: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    weights_key: str | None = None,
    transform_input: bool | None = None,
    labels: Labels | None = None,
    returns: Returns | None = None,
    output: Output = None,
    preprocess: Preprocess = None,
    size: int | Sequence[int] | None = None,
    resize: int | None = None,
    interpolation: str | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channels: int | None = None,
    white: float | None = None,
    window: Sequence[float] | Literal["minmax"] | None = None,
    bands: Sequence[int] | None = None,
    slice: int | Literal["middle"] | None = None,
    prompt: str | None = None,
    similar_to: similarity_heads.Images | None = None,
    device: str | torch.device | None = None,
) -> Classifier:
    """Load a model by name, to pass to `deepshap.explain` or `deepshap.audit`.

    A checkpoint does not record its preprocessing, so state it with `preprocess`, or with `size`,
    `mean` and `std`.

    Args:
        name: A timm name, "torchvision:NAME", a Hugging Face name or directory, a factory as
            "file.py:function" or "package.module:function", or a .pt2, TorchScript or .onnx file.
        weights: A checkpoint to load into the model, or "random" for an untrained factory.
        weights_key: The entry to use if the checkpoint holds several copies of the weights.
        transform_input: For a checkpoint of torchvision's GoogLeNet or Inception v3, the value
            that the model had in training: True if training started from the pretrained weights.
        labels: The class names: a list, a dict, a file, the training directory, or "imagenet".
        returns: What the outputs are: "logits", "multilabel", "probabilities" or "values".
        output: A key, index or function that selects the scores from the model's return value.
        preprocess: The evaluation transform, its name as "file.py:object", or "pretrained" for the
            architecture's published preprocessing.
        size: The input's side, or its height and width. Images are stretched to it.
        resize: Scale the shorter side to this length, and crop `size` from the centre instead.
        interpolation: The resampling filter, such as "bilinear" or "bicubic".
        mean: Subtracted from pixel values in [0, 1]; one number, or one per channel.
        std: Divides the pixel values after `mean` is subtracted.
        channels: The number of input channels, if it is not that of the first convolution.
        white: The stored value that is white, in files of more than 8 bits.
        window: The centre and width of a scan's range from black to white, or "minmax".
        bands: The indices of a multispectral file's red, green and blue bands.
        slice: The slice of a volume that a two-dimensional model receives.
        prompt: For CLIP and SigLIP, a template in which each label replaces {}.
        similar_to: One image or several. The outputs become the cosine similarities between their
            embeddings and the input's.
        device: The device to which the model is moved.

    Returns:
        The model in evaluation mode, with its preprocessing and labels.

    Raises:
        DeepShapError: If the model or the checkpoint cannot be loaded, or an option does not fit.
    """
    check_returns(returns)
    input_options = InputOptions(preprocess, size, resize, interpolation, mean, std, channels)
    read_options = ReadOptions(white=white, window=window, bands=bands, slice=slice)
    checkpoint = None
    if weights is not None and weights != RANDOM_WEIGHTS:
        checkpoint = read_checkpoint(Path(weights), weights_key)
    elif weights_key is not None:
        raise DeepShapError(
            f"{format_option('weights_key')} selects an entry of a checkpoint. "
            f"Pass {format_option('weights')} too."
        )
    if transform_input is not None and not (checkpoint and has_transform_input(os.fspath(name))):
        raise DeepShapError(
            f"{format_option('transform_input')} applies only to checkpoints of "
            "torchvision:googlenet and torchvision:inception_v3. Leave it out."
        )
    class_order = checkpoint.class_order if checkpoint else str
    names = None if labels is None else read_labels(labels, class_order)
    saved_names = checkpoint.labels if checkpoint else None
    if saved_names and names and names != saved_names and sorted(names) == sorted(saved_names):
        raise DeepShapError(
            f"{weights} lists the same classes in another order: {format_labels(saved_names, 6)}. "
            f"Leave out {format_option('labels')} to use that order."
        )
    options = BuildOptions(
        checkpoint, input_options.get_spatial_shape(), similar_to is not None, transform_input
    )
    classifier = _load_by_name(os.fspath(name), options, weights == RANDOM_WEIGHTS, device)
    classifier = _apply_user_options(
        classifier, input_options, read_options, names, returns, output, prompt, similar_to
    )
    is_unchanged = classifier.preprocessing is classifier.pretrained and not (names or output)
    if classifier.preprocessing is not None and not is_unchanged:
        # One forward pass shows immediately whether the size, labels and output fit the model.
        example = torch.zeros(1, *classifier.input_shape)
        classifier.validate_label_count(classifier.count_outputs(example))
    return classifier


def load_for_inspection(name: str, **options: Any) -> Classifier:
    """Load a model for listing its layers, which needs an input shape but no weights or scaling.

    Args:
        name: As for `load_model`.
        **options: Keyword arguments of `load_model`.
    """
    if OBJECT_NAME.fullmatch(name):
        options.setdefault("weights", RANDOM_WEIGHTS)
    classifier = load_model(name, **options)
    size, has_pretrained = options.get("size"), classifier.pretrained is not None
    has_fixed_shape = bool(classifier.declared_shape) and all(classifier.declared_shape)
    if classifier.preprocessing or not (size or has_pretrained or has_fixed_shape):
        return classifier
    preprocess = PRETRAINED if has_pretrained else None
    input_options = InputOptions(preprocess, size, mean=0, std=1, channels=options.get("channels"))
    return replace(classifier, preprocessing=input_options.build_preprocessing(classifier))


def resolve_classifier(
    model: Any,
    preprocess: Preprocess = None,
    labels: Labels | None = None,
    returns: Returns | None = None,
    output: Output = None,
    reader: ReadOptions | None = None,
    similar_to: similarity_heads.Images | None = None,
) -> Classifier:
    """Resolve a name, module, function or `Classifier` to a `Classifier` with the user's options.

    `reader` holds the read options, and the other arguments are those of `load_model`. A
    `Classifier` that is passed without options is returned as it is.

    Raises:
        DeepShapError: If the model cannot be loaded, or an option does not fit it.
    """
    check_returns(returns)
    input_options = InputOptions(preprocess)
    if isinstance(model, str | os.PathLike):
        options = BuildOptions(None, input_options.get_spatial_shape(), similar_to is not None)
        model = _load_by_name(os.fspath(model), options)
    elif not isinstance(model, Classifier):
        model = describe_module(model, getattr(model, "__name__", type(model).__name__))
    elif all(value is None for value in (preprocess, labels, returns, output, reader, similar_to)):
        return model
    names = None if labels is None else read_labels(labels, model.class_order)
    return _apply_user_options(
        model, input_options, reader, names, returns, output, None, similar_to
    )


def _apply_user_options(
    classifier: Classifier,
    input_options: InputOptions,
    read_options: ReadOptions | None,
    labels: tuple[str, ...] | None,
    returns: Returns | None,
    output: Output,
    prompt: str | None,
    similar_to: similarity_heads.Images | None,
) -> Classifier:
    """Override the model's own configuration with each option that the user passed."""
    classifier = _apply_preprocessing(classifier, input_options, read_options)
    if output is not None:
        # The configuration describes the logits, which a function may transform in any way.
        declared_returns = None if callable(output) else classifier.returns
        classifier = replace(classifier, output=output, returns=declared_returns)
    if similar_to is not None:
        classifier = similarity_heads.create_similarity_classifier(classifier, similar_to)
    elif huggingface.has_text_tower(unwrap_model(classifier.model)):
        classifier = similarity_heads.create_zero_shot_classifier(classifier, labels, prompt)
        prompt = None
    elif isinstance(classifier.model, similarity_heads.CosineHead):
        if labels and labels != classifier.labels:
            raise DeepShapError(
                f"the outputs of {classifier.name} were fixed when it was loaded. "
                f"Leave out {format_option('labels')}."
            )
    elif output is not None and labels is None and classifier.labels and classifier.preprocessing:
        output_count = classifier.count_outputs(torch.zeros(1, *classifier.input_shape))
        if not classifier.has_matching_labels(output_count):  # they name another output's classes
            classifier = replace(classifier, labels=None)
    if prompt is not None:
        raise DeepShapError(
            f"a prompt applies only to CLIP and SigLIP. Leave out {format_option('prompt')}."
        )
    labels, returns = labels or classifier.labels, returns or classifier.returns
    return replace(classifier, labels=labels, returns=returns)


def _apply_preprocessing(
    classifier: Classifier, input_options: InputOptions, read_options: ReadOptions | None
) -> Classifier:
    if read_options in (None, ReadOptions()):  # keep those that the model was loaded with
        previous = classifier.preprocessing
        read_options = previous.read_options if previous else classifier.pending_read_options
    if (preprocessing := input_options.build_preprocessing(classifier)) is None:
        return replace(classifier, preprocessing=None, pending_read_options=read_options)
    if read_options and read_options != preprocessing.read_options:
        preprocessing = preprocessing.with_read_options(read_options)
    return replace(classifier, preprocessing=preprocessing, pending_read_options=None)


def _load_by_name(
    name: str, options: BuildOptions, allows_random_weights: bool = False, device: Any = None
) -> Classifier:
    """Return the named model with its weights, in evaluation mode and on `device`."""
    checkpoint, is_factory = options.checkpoint, OBJECT_NAME.fullmatch(name) is not None
    if allows_random_weights and not is_factory:
        raise DeepShapError(
            f"{format_option('weights', RANDOM_WEIGHTS)} applies only to a factory, "
            "file.py:function. Leave it out."
        )
    if device is None and not is_factory:  # a factory chooses the device itself
        with use_user_default_device():
            device = torch.get_default_device()
    try:
        if is_factory:
            classifier = load_factory_model(name, checkpoint, allows_random_weights)
        else:
            classifier = _load_file_or_library_model(name, options, device)
    except DeepShapError:
        raise
    except Exception as error:
        raise DeepShapError(
            f"cannot load the model {name} ({format_exception(error)}). "
            "Check its name, its files and, for a first download, the network."
        ) from error
    if checkpoint is not None:
        classifier = classifier if is_factory else classifier.discard_configuration()
        classifier = replace(
            classifier,
            name=f"{classifier.name} ({checkpoint.format_name()})",
            labels=checkpoint.labels or classifier.labels,
            class_order=checkpoint.class_order,
        )
    module = unwrap_model(classifier.model)
    for layer in module.modules():  # an exported module refuses eval()
        layer.training = False
    try:
        module.to(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DeepShapError(
            f"cannot move the model to {device} ({format_exception(error)}). "
            f"Try {format_option('device', 'cpu')}."
        ) from None
    return replace(classifier, is_loaded_by_name=True)


def _load_file_or_library_model(name: str, options: BuildOptions, device: Any) -> Classifier:
    path, suffix = Path(name), Path(name).suffix.lower()
    if suffix == ".pt2":
        classifier = exported.load_pt2(path, device)
    elif suffix == ".onnx":
        classifier = exported.load_onnx(path)
    elif is_torchscript_file(path):
        classifier = Classifier(torch.jit.load(path, map_location=device), path.name)
    elif suffix in _CHECKPOINT_SUFFIXES:
        raise DeepShapError(
            f"{name} is a checkpoint, not an architecture. Pass the architecture as the model, "
            f"with {format_option('weights', name)}."
        )
    elif suffix == ".py":
        raise DeepShapError(f"name the object that builds the model, as in {name}:function.")
    else:
        return load_library_model(name, options)
    if options.checkpoint is not None:
        options.checkpoint.load_into(unwrap_model(classifier.model))
    return classifier
