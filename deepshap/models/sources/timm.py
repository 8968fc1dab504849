"""Models from timm. The library is imported on first use, because importing it is slow."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import floor
from typing import Any

from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.normalisation import Normalisation
from deepshap.models.architecture import BuildOptions, build_model
from deepshap.models.classifier import Classifier, create_headless_error, create_unknown_model_error
from deepshap.models.label_files import order_by_index
from deepshap.models.labels import get_imagenet_labels
from deepshap.models.sources.published import (
    find_published_weights,
    get_last_matrix,
    has_published_head,
)
from deepshap.preprocessing.resize_crop import ResizeCropNormalize

_MAX_EMBEDDING_WIDTH = 2048


def list_names() -> list[str]:
    """Return timm's architectures, with and without their pretrained tags."""
    import timm

    return timm.list_models() + timm.list_pretrained()


def find_registered_name(origin: str) -> str | None:
    """Return the name in timm's registry for a bare name or a "timm/..." repository, if any."""
    name = origin.removeprefix("timm/")
    if "/" in name:
        return None
    import timm

    return name if timm.is_model(name) and (name == origin or name in _list_tags(name)) else None


def load_registered_classifier(name: str, options: BuildOptions) -> Classifier:
    """Load a model from timm's registry, without network requests once its weights are cached.

    Raises:
        DeepShapError: If the tag is unknown, or there are no weights for a classifier.
    """
    import timm

    if "." in name and name not in _list_tags(name):
        raise create_unknown_model_error(name, _list_tags(name))
    config: Any = timm.get_pretrained_cfg(name)
    arguments: dict[str, Any] = {}
    if options.checkpoint is None:
        if not (config and config.has_weights):
            raise DeepShapError(
                f"timm has no pretrained weights for {name}. Pass {format_option('weights')}."
            )
        if _has_embedding_head(config) and not options.needs_embeddings:
            raise create_headless_error(name)
        if config.hf_hub_id and (path := find_published_weights(config.hf_hub_id)):
            arguments["pretrained_cfg_overlay"] = {"file": str(path), "custom_load": False}
    if config and config.fixed_input_size:
        arguments["img_size"] = options.size
    return load_classifier(name, options, **arguments)


def load_classifier(name: str, options: BuildOptions, **arguments: Any) -> Classifier:
    """Load a model with `timm.create_model(name, **arguments)`.

    Raises:
        DeepShapError: If the model is a backbone and `options` asks for class scores.
    """
    import timm

    create = partial(timm.create_model, name, pretrained=options.checkpoint is None, **arguments)
    model = build_model(create, options.checkpoint, options.needs_embeddings)
    if is_backbone(model) and not options.needs_embeddings:
        raise create_headless_error(name.partition("@")[0])
    return _read_configuration(model, name)


def describe_module(model: Any, name: str) -> Classifier:
    """Wrap the user's timm module, with its configuration only if it has the published head."""
    config = model.pretrained_cfg
    origin = config.get("file" if config.get("source") == "local-dir" else "hf_hub_id") or ""
    classifier = _read_configuration(model, name)
    if (head := _get_head(model)) is not None and has_published_head(model, head, origin):
        return classifier
    has_user_labels = config.get("label_names") and not config.get("source")
    labels = classifier.labels if has_user_labels else None
    return replace(classifier.discard_configuration(), labels=labels)


def is_backbone(model: Any) -> bool:
    """Return whether a timm model returns embeddings, as do the heads of CLIP and DINO."""
    import timm

    config, weight = model.pretrained_cfg, get_last_matrix(_get_head(model))
    if weight is None:
        return True
    name = f"{config.get('architecture')}.{config.get('tag')}"
    published = timm.get_pretrained_cfg(name) if name in _list_tags(name) else None
    if published is None or config.get("label_names"):
        return False
    return _has_embedding_head(published) and len(weight) == published.num_classes


def _list_tags(name: str) -> list[str]:
    import timm

    return list(timm.models.get_arch_pretrained_cfgs(name.partition(".")[0]))


def _has_embedding_head(config: Any) -> bool:
    return config.num_classes <= _MAX_EMBEDDING_WIDTH and "1k" not in (config.tag or "")


def _get_head(model: Any) -> Any:
    return model.get_classifier() if hasattr(model, "get_classifier") else None


def _read_configuration(model: Any, name: str) -> Classifier:
    from timm.data import resolve_model_data_config

    config, data_config = model.pretrained_cfg, resolve_model_data_config(model)
    name = ".".join(config[key] for key in ("architecture", "tag") if config.get(key)) or name
    channel_count, height, width = data_config["input_size"]
    preprocessing = ResizeCropNormalize(
        (channel_count, height, width),
        Normalisation(tuple(data_config["mean"]), tuple(data_config["std"])),
        (floor(height / data_config["crop_pct"]), floor(width / data_config["crop_pct"])),
        data_config["crop_mode"],
        data_config["interpolation"],
    )
    classifier = Classifier(model, name, preprocessing, pretrained=preprocessing)
    if (weight := get_last_matrix(_get_head(model))) is None or is_backbone(model):
        return replace(classifier, returns="values")
    # A directory or another user's repository keeps the tag of the weights it was fine-tuned from.
    is_official = not config.get("source") or config.get("hf_hub_id", "").startswith("timm/")
    labels = get_imagenet_labels(len(weight)) if is_official else None
    if names := config.get("label_names"):
        names = order_by_index(names, len(weight)) if isinstance(names, Mapping) else names
        descriptions = config.get("label_descriptions") or {}
        labels = tuple(str(descriptions.get(label, label)) for label in names)
    classifier = replace(classifier, labels=labels, returns="logits" if is_official else None)
    is_current = classifier.has_matching_labels(len(weight))  # the head may have been replaced
    return classifier if is_current else replace(classifier, labels=None)
