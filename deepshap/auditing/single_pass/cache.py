"""The cache rule.

A record is reused only if the input tensors, the weights and the options have the same digests,
and if a forward pass reproduces its outputs. The forward pass detects every change to the model's
code, configuration or hooks, and the tensor every change to the file or the transform.
"""

import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepshap.auditing.config import AuditConfig
from deepshap.auditing.data.ground_truth import GroundTruth
from deepshap.auditing.model_context import CLASSIFIER_OPTIONS, ModelContext
from deepshap.auditing.results.digests import (
    compute_digest,
    compute_tensor_digest,
    compute_weights_digest,
    is_same_signature,
)
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.results.value_files import has_value_files
from deepshap.auditing.shortcuts import DESCRIPTOR_VERSION
from deepshap.auditing.single_pass.loading import LoadedImage
from deepshap.explainers.base import VERSION

_UNVERIFIABLE = "<code>"


class RecordCache:
    """The records of earlier runs, and the digest of this run's settings.

    Attributes:
        records: The stored records by name, whether or not they are still valid.
        settings_digest: Equal for all ranks that run the same job.
    """

    def __init__(
        self,
        contexts: Sequence[ModelContext],
        config: AuditConfig,
        records: Mapping[str, ImageRecord],
    ) -> None:
        self.records = records
        self._config = config
        settings = [_describe_settings(context, config.pipeline_options) for context in contexts]
        explanation = _describe_value(vars(config.explanation))
        self.settings_digest = compute_digest(VERSION, DESCRIPTOR_VERSION, explanation, settings)
        # An option such as rules= changes the values but not the outputs, so it disables reuse.
        self._salt = uuid.uuid4().hex if _UNVERIFIABLE in repr(settings) else ""

    def compute_key(self, image: LoadedImage, ground_truth: GroundTruth | None) -> str:
        """Return the cache key of `image`, whose true class matters only if it is a target."""
        inputs = [(x.digest, x.crop, x.coverages_digest) for x in image.inputs]
        against = ground_truth if self._config.explanation.against_true else None
        return compute_digest(self.settings_digest, self._salt, inputs, against)

    def find_candidate(self, image: LoadedImage, cache_key: str) -> ImageRecord | None:
        """Return the stored record of `image` if only the forward pass remains to be checked."""
        record = self.records.get(image.sample.name)
        return record if record and record.cache_key == cache_key else None

    def has_valid_files(self, image: LoadedImage, record: ImageRecord) -> bool:
        """Return whether the saved files of `record` are complete and show the current image."""
        assert self._config.out is not None
        is_current = record.has_current_files and record.file_digest == image.file_digest
        return is_current and has_value_files(self._config.out, record)


def is_reproduced(stored: ImageRecord, current: ImageRecord) -> bool:
    """Return whether the forward pass of this run gave the stored outputs and classes."""
    stored_classes, classes = ([p.classes for p in r.predictions] for r in (stored, current))
    return stored_classes == classes and all(
        map(is_same_signature, stored.output_signatures, current.output_signatures)
    )


def _describe_settings(context: ModelContext, options: Mapping[str, Any]) -> object:
    """Describe what a model's attributions depend on, apart from its inputs and its code."""
    options = {name: value for name, value in options.items() if name not in CLASSIFIER_OPTIONS}
    if (references := context.pipeline.get_user_references(context.example)) is not None:
        options["references"] = references
    classifier = context.classifier
    return (
        compute_weights_digest(context.module),
        (classifier.name, classifier.labels, classifier.returns, context.normalisation),
        _describe_value(options),
    )


def _describe_value(value: Any) -> object:
    """Return plain data whose `repr` identifies `value` in any process."""
    if isinstance(value, Tensor | np.ndarray | Image.Image):
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        return compute_tensor_digest(tensor)
    if isinstance(value, Mapping):
        entries = ((str(key), item) for key, item in value.items() if item is not None)
        return {key: _describe_value(item) for key, item in sorted(entries, key=lambda e: e[0])}
    if isinstance(value, list | tuple):
        return list(map(_describe_value, value))
    if value is None or isinstance(value, str | int | float | np.number | os.PathLike):
        return value
    return _UNVERIFIABLE
