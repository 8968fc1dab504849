"""Classifiers whose outputs are cosine similarities between an image and texts or other images."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from deepshap.core.errors import DeepShapError, format_option
from deepshap.io.formats import find_images
from deepshap.io.image import ImageSource
from deepshap.models.classifier import Classifier
from deepshap.models.sources import huggingface, timm
from deepshap.runtime.runner import ModelRunner, Output

Images = ImageSource | Iterable[ImageSource]

_MAX_ANCHOR_COUNT = 25_000  # texts or images: more than ImageNet-21k has classes
_TEXT_BATCH_SIZE = 32


class ImageEncoder(nn.Module):
    """Computes an image's embedding: the input of the model's head, or else its whole output.

    Args:
        model: A module or a function.
        output: Selects the embedding from the model's return value instead.
    """

    def __init__(self, model: Any, output: Output = None) -> None:
        super().__init__()
        self.model, self._output = ModelRunner(model).model, output
        self._skips_head = hasattr(self.model, "pretrained_cfg") and not timm.is_backbone(
            self.model
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return embeddings of shape (batch_size, width)."""
        model, output = self.model, self._output
        if output is not None:
            embeddings = output(model(images)) if callable(output) else model(images)[output]
        elif huggingface.has_text_tower(model):
            embeddings = _get_pooled_output(model.get_image_features(pixel_values=images))
        elif huggingface.is_transformers_model(model):
            embeddings = _get_pooled_output(model.base_model(images))
        elif self._skips_head:
            embeddings = model.forward_head(model.forward_features(images), pre_logits=True)
        else:
            embeddings = model(images)
        return embeddings.flatten(1)


class CosineHead(nn.Module):
    """Computes `scale * cos(encoder(image), anchor) + bias` for each row of `anchors`."""

    def __init__(
        self, encoder: ImageEncoder, anchors: Tensor, scale: float = 1, bias: float = 0
    ) -> None:
        super().__init__()
        self.encoder, self.bias = encoder, bias
        self.anchors: Tensor
        self.register_buffer("anchors", scale * normalize(anchors, dim=1))

    def forward(self, images: Tensor) -> Tensor:
        """Return scores of shape (batch_size, anchor_count)."""
        embeddings = normalize(self.encoder(images), dim=1)
        return nn.functional.linear(embeddings, self.anchors.to(embeddings)) + self.bias


def create_zero_shot_classifier(
    classifier: Classifier, labels: Sequence[str] | None, prompt: str | None
) -> Classifier:
    """Turn a model with a text tower, such as CLIP or SigLIP, into a classifier of `labels`.

    Args:
        classifier: The model with both towers.
        labels: One text per class.
        prompt: A template in which each label replaces {}. By default the label is the prompt.

    Raises:
        DeepShapError: If there are no labels or too many, or `prompt` lacks {}.
    """
    if not labels:
        raise DeepShapError(
            f"{classifier.name} compares images with texts. "
            f"Pass the texts as {format_option('labels')}."
        )
    prompt = "{}" if prompt is None else prompt
    if "{}" not in prompt:
        raise DeepShapError(
            f"{format_option('prompt', prompt)} has no placeholder for the label. "
            'Include {}, as in "a photo of a {}".'
        )
    _validate_anchor_count(len(labels), "labels")
    runner = ModelRunner(classifier.model)
    model: Any = runner.module
    tokens = huggingface.tokenise_prompts(model, [prompt.replace("{}", name) for name in labels])
    with runner.preserve_state():
        batches = (
            {key: value[rows].to(model.device) for key, value in tokens.items()}
            for rows in torch.arange(len(labels), device="cpu").split(_TEXT_BATCH_SIZE)
        )
        anchors = torch.cat([_get_pooled_output(model.get_text_features(**b)) for b in batches])
        scale = float(model.logit_scale.exp())
    if classifier.is_loaded_by_name:  # no caller holds the model, so its text tower can be freed
        del model.text_model
    encoder = ImageEncoder(model)
    classifier = replace(classifier, labels=tuple(labels))
    if hasattr(model, "logit_bias"):  # SigLIP scores each text independently
        head = CosineHead(encoder, anchors, scale, model.logit_bias.item())
        return replace(classifier, model=head, returns="multilabel")
    if len(labels) == 1:  # a softmax over one logit is always 1
        return replace(classifier, model=CosineHead(encoder, anchors), returns="values")
    return replace(classifier, model=CosineHead(encoder, anchors, scale), returns="logits")


def create_similarity_classifier(classifier: Classifier, images: Images) -> Classifier:
    """Return a model with one output per image of `images`: its cosine similarity to the input.

    Raises:
        DeepShapError: If there are no images or too many, or one cannot be read.
    """
    names, sources = _list_named_images(images)
    preprocessing = classifier.get_image_preprocessing()
    encoder = ImageEncoder(classifier.model, classifier.output)
    runner = ModelRunner(encoder)
    with runner.preserve_state():
        embeddings = [runner((preprocessing.read_input(source)[None],)) for source in sources]
    (anchors,) = runner.copy_to_model((torch.cat(embeddings),))
    labels = tuple(f"like {name}" for name in names)
    head = CosineHead(encoder, anchors)
    return replace(classifier, model=head, labels=labels, returns="values", output=None)


def _list_named_images(images: Any) -> tuple[list[str], list[Any]]:
    """Expand directories, and return a distinct name for each image beside the images."""
    is_single = isinstance(images, str | np.ndarray) or not isinstance(images, Iterable)
    sources: list[Any] = []
    for source in [images] if is_single else images:
        is_directory = isinstance(source, str | os.PathLike) and Path(source).is_dir()
        sources += find_images(source) if is_directory else [source]
    if not sources:
        raise DeepShapError(
            f"{format_option('similar_to')} has no images. Pass an image, or a directory of images."
        )
    _validate_anchor_count(len(sources), "images to compare with")
    paths = [
        os.fspath(source) if isinstance(source, str | os.PathLike) else f"image {number}"
        for number, source in enumerate(sources, start=1)
    ]
    names = [Path(path).name for path in paths]
    return names if len(set(names)) == len(names) else paths, sources


def _get_pooled_output(output: Any) -> Tensor:
    """Return the one vector per sample in the output of a Hugging Face encoder."""
    if isinstance(output, Tensor):
        return output
    pooled = getattr(output, "pooler_output", None)
    return output.last_hidden_state[:, 0] if pooled is None else pooled  # the class token


def _validate_anchor_count(count: int, description: str) -> None:
    if count > _MAX_ANCHOR_COUNT:
        raise DeepShapError(
            f"there are {count:,} {description}. Pass at most {_MAX_ANCHOR_COUNT:,}."
        )
