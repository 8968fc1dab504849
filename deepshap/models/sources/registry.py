"""Choosing the library that provides a model: timm, torchvision or Hugging Face."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from deepshap.core.errors import DeepShapError
from deepshap.models.architecture import BuildOptions
from deepshap.models.classifier import Classifier, create_unknown_model_error
from deepshap.models.sources import huggingface, timm, torchvision
from deepshap.runtime.runner import unwrap_model


def load_library_model(name: str, options: BuildOptions) -> Classifier:
    """Load a model by its name in a library, its hub repository or its directory.

    A bare name that both timm and torchvision know refers to timm's model.

    Raises:
        DeepShapError: If no library knows `name`, or the model is not a classifier.
    """
    if name.startswith(("torchvision:", "torchvision/")):
        return torchvision.load_classifier(name[len("torchvision:") :], options)
    origin = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
    config_path = Path(origin, "config.json")
    if config_path.is_file():
        return _load_from_config(origin, "local-dir", config_path, options)
    if "/" in origin and (Path(origin).is_dir() or origin.startswith((".", "/", "~"))):
        raise DeepShapError(f"there is no {config_path}. Pass the directory of save_pretrained().")
    if registered_name := timm.find_registered_name(origin):
        return timm.load_registered_classifier(registered_name, options)
    if "/" in origin:
        repository, _, revision = origin.partition("@")
        config_path = Path(hf_hub_download(repository, "config.json", revision=revision or None))
        # With the commit known, cached files need no further requests.
        commit = config_path.parent.name
        return _load_from_config(f"{repository}@{commit}", "hf-hub", config_path, options)
    if name.partition(".")[0] in torchvision.list_names():
        return torchvision.load_classifier(name, options)
    raise create_unknown_model_error(name, timm.list_names() + torchvision.list_names())


def describe_module(model: Any, name: str) -> Classifier:
    """Wrap the user's model, with the configuration of a timm or Hugging Face module if it holds.

    Args:
        model: A module or a function.
        name: The name to use if the model's configuration has none.
    """
    module = unwrap_model(model)
    if hasattr(model, "__self__"):  # a method, such as forward_features, has other outputs
        return Classifier(model, name)
    if huggingface.is_transformers_model(module):
        return replace(huggingface.describe_module(module, name), model=model)
    if getattr(module, "pretrained_cfg", None):
        return replace(timm.describe_module(module, name), model=model)
    return Classifier(model, name)


def _load_from_config(
    origin: str, source: str, config_path: Path, options: BuildOptions
) -> Classifier:
    config = json.loads(config_path.read_text(encoding="utf-8"))
    if "architecture" not in config or config.get("model_type") == "timm_wrapper":
        return huggingface.load_classifier(origin, options)
    has_fixed_size = config.get("pretrained_cfg", config).get("fixed_input_size")
    image_size = options.size if has_fixed_size else None
    return timm.load_classifier(f"{source}:{origin}", options, img_size=image_size)
