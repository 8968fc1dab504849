"""Models from torchvision. The library is imported on first use, because importing it is slow."""

import re
from functools import partial
from typing import Any

from torch import nn

from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.normalisation import Normalisation
from deepshap.models.architecture import BuildOptions, build_model
from deepshap.models.classifier import Classifier, create_headless_error, create_unknown_model_error
from deepshap.preprocessing.resize_crop import ResizeCropNormalize


def list_names() -> list[str]:
    """Return torchvision's classification architectures."""
    from torchvision import models

    return models.list_models(models)


def has_transform_input(name: str) -> bool:
    """Return whether `name` refers to a torchvision model with a `transform_input` argument."""
    # timm, which takes precedence for a bare name, has an inception_v3 too.
    pattern = r"((torchvision[:/])?googlenet|torchvision[:/]inception_v3)(\.\w+)?"
    return re.fullmatch(pattern, name) is not None


def load_classifier(name: str, options: BuildOptions) -> Classifier:
    """Load "architecture" or "architecture.WEIGHTS_TAG".

    Raises:
        DeepShapError: If the name is unknown, or a needed `transform_input` is not stated.
    """
    from torchvision import models

    architecture, _, tag = name.partition(".")
    if architecture not in list_names():
        raise create_unknown_model_error(architecture, list_names())
    tags = models.get_model_weights(architecture).__members__
    if (weights := tags.get(tag or "DEFAULT")) is None:
        raise create_unknown_model_error(name, [f"{architecture}.{tag}" for tag in tags])
    name = f"torchvision:{architecture}.{weights.name}"
    if not (weights.meta["categories"] or options.needs_embeddings):
        raise create_headless_error(name)

    arguments: dict[str, Any] = {}
    if options.checkpoint is None:
        arguments["weights"] = weights
    elif has_transform_input(name):
        if not isinstance(options.transform_input, bool):
            raise DeepShapError(
                f"a checkpoint of {architecture} does not record whether the model rescales its "
                f"input. Set {format_option('transform_input')} to true if training started from "
                "torchvision's pretrained weights, and to false if it started from random weights."
            )
        arguments["transform_input"] = options.transform_input
        arguments["aux_logits"] = any("aux" in key.lower() for key in options.checkpoint.tensors)
        arguments["init_weights"] = False
        name += " with transform_input" if options.transform_input else ""
    elif architecture.startswith("vit_"):
        arguments["image_size"] = (options.size or weights.meta["min_size"])[0]
    create = partial(models.get_model, architecture, **arguments)
    model = build_model(create, options.checkpoint, options.needs_embeddings)
    last_name, last_layer = list(model.named_modules())[-1]
    if options.needs_embeddings and isinstance(last_layer, nn.Linear):
        model.set_submodule(last_name, nn.Identity())

    preset = weights.transforms()
    preprocessing = ResizeCropNormalize(
        (3, *preset.crop_size * 2),
        Normalisation(tuple(preset.mean), tuple(preset.std)),
        (preset.resize_size[0],) * 2,
        "center",
        preset.interpolation.value,
    )
    labels = tuple(weights.meta["categories"] or ()) or None
    return Classifier(model, name, preprocessing, labels, "logits", pretrained=preprocessing)
