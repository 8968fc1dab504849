"""`explain` and `Pipeline`: reading the images, running the method, and falling back."""

from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal

from torch import Tensor

from deepshap.core.axes import Axes
from deepshap.core.errors import DeepShapError, UnsupportedModelError
from deepshap.core.explanation import Explanation
from deepshap.core.outputs import OutputSpec, Returns, Score, resolve_outputs
from deepshap.core.references import References
from deepshap.explainers.base import Explainer
from deepshap.heatmaps.masks import has_label_map
from deepshap.io.image import ImageSource
from deepshap.io.read_options import ReadOptions
from deepshap.metrics.model_runner import create_runner
from deepshap.models.classifier import Classifier
from deepshap.models.inputs import ModelInputs, read_image, read_inputs
from deepshap.models.label_files import Labels
from deepshap.models.labels import resolve_class_indices
from deepshap.models.loader import resolve_classifier
from deepshap.pipeline.masking import create_masker, create_range_fills
from deepshap.pipeline.methods import METHODS, Method, MethodOptions, parse_method_options
from deepshap.pipeline.references.source import ReferenceSource
from deepshap.pipeline.references.synthetic import REFERENCE_COUNT
from deepshap.preprocessing.base import PreprocessedImage
from deepshap.runtime.array_adapter import get_column_names, requires_arrays, validate_column_names
from deepshap.runtime.batch_dependence import compute_independent_scores
from deepshap.runtime.device import use_cpu_by_default
from deepshap.runtime.process_state import lock_object
from deepshap.runtime.runner import Output

_READ_OPTION_NAMES = tuple(field.name for field in fields(ReadOptions))


def explain(
    model: Any,
    images: Any,
    *,
    targets: Any = None,
    top_k: int = 1,
    against: Any = None,
    score: Score | None = None,
    **settings: Any,
) -> Explanation:
    """Explain a classifier's predictions on some images.

    Args:
        model: A model's name, a module, a function, or the result of `load_model`.
        images: A path, a directory, a PIL image, a uint8 array, a list of those, or a preprocessed
            batch. For a model with several arguments, a tuple with one of these per argument.
        targets: The classes to explain, by name or index: one class, a list for every image, an
            (N,) or (N, T) tensor with each image's own, or "all".
        top_k: Without `targets`, the number of most probable classes to explain.
        against: A class, or one per target, whose score is subtracted.
        score: "centred_logit", "logit", "probability" or "log_odds". The default is the centred
            logit for a softmax classifier, and the unchanged output for any other model.
        **settings: The keywords of `Pipeline`, such as `preprocess`, `labels` and `method`.

    Returns:
        The attributions for every image and target.

    Raises:
        DeepShapError: If an argument is invalid, an image is unreadable, or the model fails.
        UnsupportedModelError: If the method does not support the model and has no fallback.
    """
    pipeline = Pipeline(model, **settings)
    return pipeline(images, targets=targets, top_k=top_k, against=against, score=score)


class Pipeline:
    """`explain` for repeated calls, which prepares the model and the references once.

    Args:
        model: A model's name, a module, a function, or the result of `load_model`.
        method: A method's name. "auto" is Deep SHAP, with a fallback for unsupported models.
        references: A named kind such as "blur", a directory of images, or a preprocessed batch.
            The default is "neutral". A tuple holds one entry per model argument.
        max_references: The number of images to draw from a directory (default 16), or "all".
        preprocess: A function from one PIL image to the model's input, or "file.py:name".
        labels: The class names, as a list, a file or a directory of class directories.
        returns: What the outputs are: "logits", "multilabel", "probabilities" or "values".
        output: A key, index or function that selects the scores from what the model returns.
        axes: An input's axes, such as "TCHW", if its shape is ambiguous.
        seed: Seeds the references and the methods that sample.
        **options: Options of the explainer (`max_rule`, `budget`, `batch_size`, ...), of its masker
            (`segments`, `fill`), and for reading files (`white`, `window`, `bands`, `slice`).

    Attributes:
        classifier: The model with its preprocessing and labels.

    Raises:
        DeepShapError: If the model cannot be loaded, or an option is invalid or unused.
    """

    @use_cpu_by_default()
    def __init__(
        self,
        model: Any,
        *,
        method: str = "auto",
        references: Any = None,
        max_references: int | Literal["all"] | None = None,
        preprocess: Callable[[Any], Any] | str | None = None,
        labels: Labels | None = None,
        returns: Returns | None = None,
        output: Output = None,
        axes: Axes = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        options = {name: value for name, value in options.items() if value is not None}
        read_keywords = {name: options.pop(name) for name in _READ_OPTION_NAMES if name in options}
        read_options = ReadOptions(**read_keywords) if read_keywords else None
        self._options: MethodOptions = parse_method_options(
            method, seed, options, has_references=references is not None
        )
        self.classifier: Classifier = resolve_classifier(
            model, preprocess, labels, returns, output, reader=read_options
        )
        method_names = self._options.method_names
        self._method_names = method_names[-1:] if self.classifier.is_black_box else method_names
        self._axes: Axes = axes
        self._references: ReferenceSource = ReferenceSource(
            references, max_references, self.classifier, self._options
        )
        self._explainers: dict[Hashable, Explainer] = {}

    @use_cpu_by_default()
    def __call__(
        self,
        images: Any,
        *,
        targets: Any = None,
        top_k: int = 1,
        against: Any = None,
        score: Score | None = None,
    ) -> Explanation:
        """Explain `images`. The arguments, result and errors are those of `explain`."""
        inputs, classifier = self._read_inputs(images), self.classifier
        column_names = validate_column_names(
            get_column_names(self._references.user_value), get_column_names(inputs.data)
        )
        explain_with = partial(
            self._run_method,
            inputs=inputs,
            targets=resolve_class_indices(targets, classifier.labels),
            top_k=top_k,
            against=resolve_class_indices(against, classifier.labels),
            score=score,
        )
        with lock_object(self._references):  # so that threads prepare everything only once
            explanation, fallback = self._run_with_fallback(explain_with, inputs)
        settings = {**explanation.settings, "model": classifier.name, "seed": self._options.seed}
        if self._uses_reference_source(METHODS[explanation.method]):
            settings["reference_source"] = self._references.format_sources()
        if fallback:
            settings["fallback"] = fallback
        if any(inputs.samples):
            settings["preprocessing"] = classifier.get_image_preprocessing().describe()
        first, *others = (
            tuple(sample.thumbnail for sample in samples) for samples in inputs.samples
        )
        return replace(
            explanation,
            settings=settings,
            feature_names=column_names or explanation.feature_names,
            photos=first or None,
            other_photos={index: items for index, items in enumerate(others, 1) if items},
            axes=inputs.axes,
            normalisation=inputs.normalisation,
            patch_size=classifier.patch_size,
        )

    @use_cpu_by_default()
    def predict(self, images: Any) -> tuple[Tensor, OutputSpec]:
        """Run the model on `images`, which are as for `explain`, without explaining them.

        Returns:
            The outputs (N, outputs) on the CPU, and their meaning.
        """
        inputs, classifier = self._read_inputs(images), self.classifier
        runner = create_runner(classifier, self._options.batch_size, like=inputs.data)

        def compute_reference_outputs() -> Tensor:
            references = self._references.build_references(inputs, REFERENCE_COUNT)
            return references.append_other_outputs(runner(references.concatenate_all()))

        with lock_object(self._references), runner.preserve_state():
            outputs = compute_independent_scores(runner, inputs.batch)
            label_count = len(classifier.labels or ())
            classifier.validate_label_count(outputs.shape[1])
            return outputs, resolve_outputs(
                classifier.returns, outputs, compute_reference_outputs, labels=label_count
            )

    @use_cpu_by_default()
    def read(self, source: ImageSource | PreprocessedImage) -> PreprocessedImage:
        """Decode and preprocess one image, given as a path, a PIL image or a uint8 array."""
        return read_image(source, self.classifier)

    def without_fallback(self) -> "Pipeline":
        """Return a pipeline that shares this one's caches, but raises instead of falling back.

        A call uses one method, so one image can make its whole batch fall back. To make each
        image's method independent of the others, try the batch with this pipeline first.
        """
        strict_pipeline = copy(self)
        strict_pipeline._method_names = self._method_names[:1]
        return strict_pipeline

    @use_cpu_by_default()
    def get_user_references(self, example: Tensor) -> Tensor | None:
        """Return the user's references for inputs like `example`, or None for a named kind."""
        return self._references.load_user_references(0, example)

    def _read_inputs(self, images: Any) -> ModelInputs:
        return read_inputs(images, self.classifier, self._axes, self._references.user_value)

    def _run_with_fallback(
        self, explain_with: Callable[[str], Explanation], inputs: ModelInputs
    ) -> tuple[Explanation, str | None]:
        """Return the result of the first method that applies, and why it is not the first."""
        reason = None
        for method_name in self._method_names[:-1]:
            try:
                return explain_with(method_name), reason
            except UnsupportedModelError as error:
                reason = reason or error.cause
            except DeepShapError:
                if not requires_arrays(self.classifier.model, inputs.data):
                    raise
                reason = "the model does not take torch tensors"
                break
        return explain_with(self._method_names[-1]), reason

    def _run_method(self, method_name: str, inputs: ModelInputs, **request: Any) -> Explanation:
        method, explainer = METHODS[method_name], self._get_explainer(method_name, inputs)
        if self._uses_reference_source(method):
            # Each fill multiplies a black-box method's model calls, so by default it gets one.
            neutral_count = REFERENCE_COUNT if method.needs_references else 1
            references = self._references.build_references(inputs, neutral_count)
        else:
            references = References()
            if method.needs_masker and not inputs.normalisation:
                references = create_range_fills(inputs, self._options.masker["fill"])
            references = self._references.add_other_outputs(references, inputs)
        return explainer(inputs.data, references=references, **request)

    def _uses_reference_source(self, method: Method) -> bool:
        has_fill = "fill" in self._options.masker
        return method.needs_references or (method.needs_masker and not has_fill)

    def _get_explainer(self, method_name: str, inputs: ModelInputs) -> Explainer:
        """Return a cached explainer, which keeps the model prepared, or else a new one."""
        method, classifier = METHODS[method_name], self.classifier
        key = method_name, inputs.normalisation, inputs.axes, inputs.is_image
        if key in self._explainers:
            return self._explainers[key]
        options = {
            name: value
            for name, value in self._options.explainer.items()
            if name in method.option_names
        }
        masker_options = dict(self._options.masker)
        if method.segment_count and inputs.is_image:
            masker_options.setdefault("segments", method.segment_count)
        if method.needs_masker:
            options["masker"] = create_masker(inputs, masker_options)
        elif "segments" in method.option_names:
            options["segments"] = create_masker(inputs, masker_options)
        explainer = method.explainer_class(
            classifier.model,
            output=classifier.output,
            returns=classifier.returns,
            labels=classifier.labels,
            batch_size=self._options.batch_size,
            **options,
        )
        # A label map is projected onto the crops of one call's images.
        is_per_call = "segments" in options and has_label_map(masker_options.get("segments"))
        if not (method.needs_masker or is_per_call):
            self._explainers[key] = explainer
        return explainer
