"""Models from Hugging Face's transformers: image and video classifiers, CLIP, and backbones."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.core.normalisation import Normalisation
from deepshap.core.outputs import Returns
from deepshap.models.architecture import BuildOptions, build_model
from deepshap.models.classifier import Classifier, create_headless_error
from deepshap.models.label_files import order_by_index
from deepshap.models.labels import is_imagenet
from deepshap.models.sources.published import find_local_file, get_last_matrix, has_published_head
from deepshap.preprocessing.user_transform import ProbedTransform
from deepshap.runtime.process_state import preserve_random_state, share_override

_RETURNS_BY_PROBLEM_TYPE: dict[str | None, Returns] = {
    "single_label_classification": "logits",
    "multi_label_classification": "multilabel",
    "regression": "values",
}


def is_transformers_model(model: Any) -> bool:
    """Return whether `model` is a transformers `PreTrainedModel`, without importing the library."""
    return hasattr(model, "name_or_path") and hasattr(getattr(model, "config", None), "id2label")


def has_text_tower(model: Any) -> bool:
    """Return whether `model` compares images with texts, as CLIP and SigLIP do."""
    has_text_features = hasattr(model, "get_text_features") and hasattr(model, "logit_scale")
    return is_transformers_model(model) and has_text_features


def load_classifier(origin: str, options: BuildOptions) -> Classifier:
    """Load the model in the directory `origin`, or at "repository@commit".

    Raises:
        DeepShapError: If transformers is not installed, or the model is not a classifier.
    """
    name, arguments = _parse_origin(origin)
    try:
        import transformers
    except ImportError:
        raise DeepShapError(
            f"{name} needs Hugging Face transformers. Run: pip install transformers"
        ) from None

    with share_override("transformers logging", _suppress_logging):
        config = transformers.AutoConfig.from_pretrained(name, **arguments)
        auto_class = _select_auto_class(config, options, name)

        def create_model(num_classes: int | None = None) -> Any:
            config.num_labels = num_classes or config.num_labels
            if options.size and hasattr(config, "image_size"):
                height, width = options.size
                config.image_size = height if height == width else (height, width)
            return auto_class.from_config(config)

        if options.checkpoint is not None:
            model = build_model(create_model, options.checkpoint, is_head_optional=False)
            return _read_configuration(model, name, origin)
        with preserve_random_state():  # missing weights are initialised randomly
            model, report = auto_class.from_pretrained(
                name, config=config, output_loading_info=True, **arguments
            )
        if missing_keys := report["missing_keys"]:
            if not all(key.startswith("pooler.") for key in missing_keys):
                raise create_headless_error(name)
            model.pooler = None
        return _read_configuration(model, name, origin)


def describe_module(model: Any, name: str) -> Classifier:
    """Wrap the user's module, with the parts of its configuration that still apply to its head."""
    origin = _get_origin(model)
    classifier = _read_configuration(model, model.name_or_path or name, origin)
    if has_published_head(model, getattr(model, "classifier", None), origin):
        return classifier
    config_path = find_local_file(origin, "config.json") if origin else None
    published = json.loads(config_path.read_text(encoding="utf-8")) if config_path else {}
    id2label = {str(index): label for index, label in model.config.id2label.items()}
    problem_type = model.config.problem_type
    # The user set whatever differs from the published configuration, for the new head.
    has_published_labels = published.get("id2label") == id2label
    is_inherited = has_published_labels and published.get("problem_type") == problem_type
    return replace(
        classifier.discard_configuration(),
        labels=None if has_published_labels else classifier.labels,
        returns=None if is_inherited else _RETURNS_BY_PROBLEM_TYPE.get(problem_type),
    )


def tokenise_prompts(model: Any, prompts: list[str]) -> dict[str, Tensor]:
    """Return the arguments of `model.get_text_features` for `prompts`, prepared as in training.

    Raises:
        DeepShapError: If the model has no tokenizer, or a prompt is too long.
    """
    tokenizer = _load_tokenizer(model)
    max_length = min(model.config.text_config.max_position_embeddings, tokenizer.model_max_length)
    arguments: dict[str, Any] = {"padding": "longest", "return_attention_mask": True}
    if model.config.model_type.startswith("siglip"):
        # It was trained on lower-case text of fixed length, and pools the last position. Its
        # tokenizer's configuration says whether padding is masked.
        prompts = [prompt.lower() for prompt in prompts]
        arguments = {"padding": "max_length", "max_length": max_length}
    for prompt, token_ids in zip(prompts, tokenizer(prompts)["input_ids"], strict=True):
        if len(token_ids) > max_length:
            raise DeepShapError(
                f"the prompt {prompt!r:.40} is over {max_length} tokens. Shorten it."
            )
    tokens = tokenizer(prompts, return_tensors="pt", **arguments)
    return {key: tokens[key] for key in ("input_ids", "attention_mask") if key in tokens}


def _load_tokenizer(model: Any) -> Any:
    from transformers import AutoTokenizer

    name, arguments = _parse_origin(_get_origin(model))
    try:
        with share_override("transformers logging", _suppress_logging):
            tokenizer = AutoTokenizer.from_pretrained(name, **arguments)
    except ImportError:
        raise DeepShapError(
            f"the tokenizer of {name} needs SentencePiece. Run: pip install sentencepiece protobuf"
        ) from None
    except (OSError, ValueError, TypeError):
        tokenizer = None
    # Without tokenizer files, transformers creates one that has only special tokens.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DeepShapError(f"{name!r} has no tokenizer. Save one into the model's directory.")
    return tokenizer


def _get_origin(model: Any) -> str:
    """Return the directory or the "repository@commit" from which a module was loaded."""
    name, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
    return f"{name}@{commit}" if name and commit and not Path(name).is_dir() else name


def _parse_origin(origin: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the keyword arguments for `from_pretrained`."""
    name, _, commit = (origin, "", "") if Path(origin).is_dir() else origin.partition("@")
    return name, {"revision": commit or None, "trust_remote_code": False}


def _select_auto_class(config: Any, options: BuildOptions, name: str) -> Any:
    import transformers

    architectures = " ".join(config.architectures or ())
    if "ForVideoClassification" in architectures:
        return transformers.AutoModelForVideoClassification
    if re.search("Detection|Segmentation", architectures):
        raise DeepShapError(
            f"{name} is a {architectures}, not a classifier. Load it in Python, and pass it with "
            "a function that selects one score from its results."
        )
    if config.model_type == "siglip2":  # the fixed-resolution models have the type "siglip"
        raise DeepShapError(
            f"{name} is a NaFlex model, which takes sequences of patches instead of images. Use a "
            "fixed-resolution SigLIP 2 model, such as google/siglip2-base-patch16-224."
        )
    is_dual_encoder = hasattr(config, "text_config") and hasattr(config, "vision_config")
    if "ForImageClassification" not in architectures:
        if is_dual_encoder or options.needs_embeddings:
            return transformers.AutoModel
        if architectures and options.checkpoint is None:
            raise create_headless_error(name)
    return transformers.AutoModelForImageClassification


def _read_configuration(model: Any, name: str, origin: str) -> Classifier:
    config, head = model.config, getattr(model, "classifier", None)
    if config.model_type == "timm_wrapper":
        head = model.timm_model.get_classifier()
    weight = get_last_matrix(head)
    labels: Any = order_by_index(config.id2label, len(config.id2label))
    is_unnamed = labels == tuple(f"LABEL_{index}" for index in range(len(labels)))
    if is_unnamed or (weight is not None and len(weight) != len(labels)):
        labels = None
    returns = _RETURNS_BY_PROBLEM_TYPE.get(config.problem_type)
    if returns is None and labels and is_imagenet(labels):
        returns = "logits"
    classifier = Classifier(model, name, labels=labels, returns=returns)
    if (processor := _load_image_processor(origin) if origin else None) is None:
        return classifier
    if type(model).__name__.endswith("ForVideoClassification"):
        return replace(classifier, frame_normalisation=_measure_frame_normalisation(processor))
    preprocessing = ProbedTransform(processor)
    return replace(classifier, preprocessing=preprocessing, pretrained=preprocessing)


def _load_image_processor(origin: str) -> Any:
    from transformers import AutoImageProcessor

    name, arguments = _parse_origin(origin)
    try:
        return AutoImageProcessor.from_pretrained(name, **arguments)
    except (OSError, ValueError):  # the model was saved without one
        return None


def _measure_frame_normalisation(processor: Any) -> Normalisation:
    """Measure it on constant clips, because ViViT's processor also shifts the pixel values."""
    constant_clips = ([np.full((32, 32, 3), level, np.uint8)] for level in (0, 255))
    clips = (processor(clip, return_tensors="pt")["pixel_values"] for clip in constant_clips)
    black, white = (clip.reshape(3, -1)[:, 0].double() for clip in clips)
    std = 1 / (white - black)
    return Normalisation(tuple((-black * std).tolist()), tuple(std.tolist()))


@contextmanager
def _suppress_logging() -> Iterator[None]:
    """Silence transformers, whose report of missing weights would obscure our error message."""
    from transformers.utils import logging

    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
