"""One model of a run, combined with the transform and the class names of the data."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from deepshap.auditing.data.ground_truth import GroundTruthResolver
from deepshap.auditing.data.samples import DataSource
from deepshap.auditing.shortcuts import estimate_normalisation
from deepshap.auditing.single_pass.input_reader import InputReader, ModelInput
from deepshap.core.axes import infer_axes
from deepshap.core.errors import DeepShapError
from deepshap.models.classifier import Classifier
from deepshap.models.loader import resolve_classifier
from deepshap.pipeline.pipeline import Pipeline
from deepshap.runtime.runner import unwrap_model

CLASSIFIER_OPTIONS = ("preprocess", "labels", "returns", "output")
_NORMALISATION_SAMPLE_COUNT = 16


class ModelContext:
    """A model that is ready for the images of one data source.

    Args:
        model: Anything that `Pipeline` accepts.
        source: The data.
        options: Keywords of `Pipeline`.
        is_ground_truth_optional: Whether classes that do not fit the model are ignored.

    Attributes:
        example: A batch of one input that has the right shape and depends on no image.
        normalisation: That of the preprocessing or, if it is unknown, an estimate.
        has_source_images: Whether the inputs come from 8-bit images that can be transformed again.

    Raises:
        DeepShapError: If an option is invalid, or the data's classes do not fit the model.
    """

    def __init__(
        self,
        model: Any,
        source: DataSource,
        options: Mapping[str, Any],
        is_ground_truth_optional: bool = False,
    ) -> None:
        classifier = _create_classifier(model, source, options)
        self.example = _create_example(classifier, source)
        self.output_count = classifier.count_outputs(self.example)
        classifier.validate_label_count(self.output_count)
        self.ground_truth = GroundTruthResolver(
            source,
            classifier.labels,
            self.output_count,
            classifier.returns,
            is_ground_truth_optional,
        )
        self.pipeline = Pipeline(
            replace(classifier, labels=self.ground_truth.labels),
            **{name: value for name, value in options.items() if name not in CLASSIFIER_OPTIONS},
        )
        self.classifier = self.pipeline.classifier
        self.module = unwrap_model(self.classifier.model)
        self.device = next((p.device for p in self.module.parameters()), torch.device("cpu"))

        preprocessing = self.classifier.preprocessing
        is_data_transform = source.transform is not None and options.get("preprocess") is None
        axes = options.get("axes")
        if preprocessing and (source.example is None or is_data_transform):
            axes = axes or preprocessing.axes
        self.reader = InputReader(
            preprocessing,
            axes=infer_axes(self.example.shape[1:], axes),
            normalisation=self.classifier.get_normalisation(self.example),
            is_data_transform=is_data_transform,
        )
        input_count = 1 if self.reader.normalisation else _NORMALISATION_SAMPLE_COUNT
        inputs = list(islice(self._read_inputs(source), input_count))
        self.has_source_images = bool(inputs) and inputs[0].get_source_image() is not None
        tensors = [x.tensor[None] for x in inputs if x.tensor.shape == self.example.shape[1:]]
        self.normalisation = self.reader.normalisation or estimate_normalisation(
            torch.cat(tensors or [self.example]), self.reader.axes
        )

    def _read_inputs(self, source: DataSource) -> Iterator[ModelInput]:
        for sample in source.samples[: 2 * _NORMALISATION_SAMPLE_COUNT]:
            with suppress(DeepShapError):  # the run itself reports unreadable images
                yield self.reader.read(source.load(sample))


def _create_classifier(model: Any, source: DataSource, options: Mapping[str, Any]) -> Classifier:
    """Return the classifier, with the data's transform unless `options` name another."""
    classifier = resolve_classifier(
        model, **{name: options.get(name) for name in CLASSIFIER_OPTIONS}
    )
    if source.transform is not None and options.get("preprocess") is None:
        classifier = replace(classifier, preprocessing=None)
        # The data's tensors remain usable if their transform cannot be analysed.
        with suppress(DeepShapError):
            classifier = resolve_classifier(classifier, source.transform)
    return classifier


def _create_example(classifier: Classifier, source: DataSource) -> Tensor:
    like = torch.empty(classifier.input_shape) if source.example is None else source.example
    return torch.linspace(0, 1, like.numel()).view(1, *like.shape).to(like)
