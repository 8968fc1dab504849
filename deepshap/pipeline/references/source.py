"""Resolving the `references` option to the batches that inputs are compared with."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepshap.core.batch import as_batch, to_dense_array
from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.methods import MAX_REFERENCES, REFERENCE_KINDS
from deepshap.core.references import References
from deepshap.io.formats import find_images
from deepshap.models.classifier import Classifier
from deepshap.models.inputs import ModelInputs, is_array
from deepshap.pipeline.methods import MethodOptions
from deepshap.pipeline.references.generator import ReferenceGenerator

_Source = str | Path | Tensor  # a named kind, a directory of images, or a batch


class ReferenceSource:
    """Builds and caches the references of one pipeline.

    Args:
        references: One source for all of the model's arguments, or a tuple with one for each.
        max_references: The number of images to draw from a directory, "all", or None.
        classifier: Preprocesses the images, and scores the neutral references.
        options: Supplies the seed and the batch size.

    Raises:
        DeepShapError: If `references` or `max_references` is invalid.
    """

    def __init__(
        self, references: Any, max_references: Any, classifier: Classifier, options: MethodOptions
    ) -> None:
        self.user_value = references
        items = references if isinstance(references, tuple) else [references]
        self._sources = [_parse_source(item) for item in items]
        self._max_count = _parse_max_references(max_references)
        self._classifier, self._seed = classifier, options.seed
        self._generator = ReferenceGenerator(classifier, options.seed, options.batch_size)
        self._directory_batches: dict[Path, Tensor] = {}

    def format_sources(self) -> str:
        """Name the source for a result's settings, which must not hold an absolute path."""
        return " and ".join(dict.fromkeys(map(_describe_source, self._sources)))

    def build_references(self, inputs: ModelInputs, neutral_count: int) -> References:
        """Return the references for `inputs`, with `neutral_count` images if they are "neutral".

        Raises:
            DeepShapError: If the source does not suit the inputs.
        """
        argument_count = len(inputs.batch)
        if len(self._sources) not in (1, argument_count):
            raise DeepShapError(
                f"references has {len(self._sources)} parts for {argument_count} model arguments. "
                "Pass a tuple with one for each, or stack the references into one batch."
            )
        if all(isinstance(source, Tensor) for source in self._sources):
            batches = [self._get_source(index) for index in range(argument_count)]
            return References(as_batch(batches, "references"))
        if argument_count > 1:  # the model cannot score one argument without the others
            parts = [self._build_argument(inputs, index, 0) for index in range(argument_count)]
            return _zip_arguments(parts)
        may_be_stale = self._generator.has_neutral_references
        references = self._build_argument(inputs, 0, neutral_count)
        if may_be_stale:
            references = replace(
                references, refresh=partial(self._refresh_references, inputs, neutral_count)
            )
        return self.add_other_outputs(references, inputs)

    def add_other_outputs(self, references: References, inputs: ModelInputs) -> References:
        """Attach the model's outputs on synthetic images, unless `returns` is declared.

        They show the outputs' range. Logits can lie between 0 and 1 by chance, and those of
        neutral references do by design.
        """
        if self._classifier.returns is None and inputs.is_image and len(inputs.batch) == 1:
            with suppress(DeepShapError):  # the model need not accept synthetic images
                outputs = self._generator.get_synthetic_outputs(inputs)
                return replace(references, other_outputs=outputs)
        return references

    def load_user_references(self, argument_index: int, like: Tensor) -> Tensor | None:
        """Return an argument's batch or directory of references, or None for a named kind."""
        source = self._get_source(argument_index)
        if not isinstance(source, Path):
            return source if isinstance(source, Tensor) else None
        if source not in self._directory_batches:
            self._directory_batches[source] = self._read_directory(source)
        batch = self._directory_batches[source]
        return batch.to(like) if like.is_floating_point() else batch

    def _get_source(self, argument_index: int) -> _Source:
        return self._sources[argument_index if len(self._sources) > 1 else 0]

    def _build_argument(self, inputs: ModelInputs, index: int, neutral_count: int) -> References:
        if (batch := self.load_user_references(index, inputs.batch[index])) is not None:
            return References((batch,))
        kind = str(self._get_source(index))
        return self._generator.generate_references(kind, inputs, index, neutral_count)

    def _refresh_references(self, inputs: ModelInputs, neutral_count: int) -> References:
        self._generator.clear_if_stale()
        return self.build_references(inputs, neutral_count)

    def _read_directory(self, directory: Path) -> Tensor:
        paths = find_images(directory)
        order = np.random.default_rng(self._seed).permutation(len(paths))
        paths = [paths[index] for index in np.sort(order[: self._max_count])]
        preprocessing = self._classifier.get_image_preprocessing()
        images = [preprocessing.read_input(path) for path in paths]
        for path, image in zip(paths, images, strict=True):
            if image.shape != images[0].shape:
                raise DeepShapError(
                    f"the references have different shapes after preprocessing: {paths[0].name} "
                    f"has {tuple(images[0].shape)} and {path.name} has {tuple(image.shape)}. Make "
                    f"{format_option('preprocess')} resize every image to one size."
                )
        return torch.stack(images)


def _parse_source(value: Any) -> _Source:
    if is_array(value):
        return as_batch(to_dense_array(value), "references")[0]
    if value is None or value in REFERENCE_KINDS:
        return value or REFERENCE_KINDS[0]
    if isinstance(value, os.PathLike) or (isinstance(value, str) and Path(value).is_dir()):
        return Path(value)
    raise DeepShapError(
        f"{format_option('references', value)} is invalid. Use "
        f"{', '.join(map(repr, REFERENCE_KINDS))}, a directory of images or a preprocessed batch."
    )


def _describe_source(source: _Source) -> str:
    if isinstance(source, Tensor):
        return "given"
    return source.name if isinstance(source, Path) and source.is_absolute() else str(source)


def _parse_max_references(value: Any) -> int | None:
    if value is None:
        return MAX_REFERENCES
    if value == "all":
        return None
    if not (str(value).isdecimal() and int(value) > 0):
        raise DeepShapError(
            f'{format_option("max_references", value)} is invalid. Use a positive integer or "all".'
        )
    return int(value)


def _zip_arguments(arguments: Sequence[References]) -> References:
    """Combine each argument's references, repeating the smaller sets to the size of the largest."""
    reference_count = max(map(len, arguments))
    input_count = max(
        (len(argument.per_input[0]) for argument in arguments if argument.per_input), default=0
    )

    def select_batch(input_index: int) -> tuple[Tensor, ...]:
        # Each set is rotated, or a model that compares its arguments would get identical images.
        parts = (argument.get_input_references(input_index)[0] for argument in arguments)
        rows = torch.arange(reference_count)
        return tuple(part[(rows + offset) % len(part)] for offset, part in enumerate(parts))

    if not input_count:
        return References(select_batch(0))
    batches = map(select_batch, range(input_count))
    return References(per_input=tuple(map(torch.stack, zip(*batches, strict=True))))
