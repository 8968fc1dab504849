"""What all explainers share: the call, target selection and the result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor

from deepshap.core.batch import Batch, as_batch
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.core.outputs import Returns, Score, check_returns, resolve_outputs
from deepshap.core.references import References
from deepshap.core.targets import Classes, Targets, TargetSpec, resolve_targets
from deepshap.runtime.runner import ModelRunner, Output
from deepshap.runtime.transfer import copy_to_cpu

VERSION = version("deepshap")
MAX_VALUES = 2**32  # 16 GB in float32, or 28,000 maps of a 224-pixel image


class ModelOptions(TypedDict, total=False):
    """The keywords that describe the model, which every explainer takes."""

    output: Output  # a key, index or function that selects the scores from its result
    returns: Returns | None  # what the scores mean
    labels: Sequence[str] | None  # the classes' names
    batch_size: int | None  # rows per pass


@dataclass(frozen=True)
class Attribution:
    """A method's result. The fields are those of `Explanation`."""

    values: Batch
    base_values: Tensor
    settings: dict[str, Any] = field(default_factory=dict)
    segments: Tensor | None = None
    segment_values: tuple[Tensor, ...] | None = None
    std_errors: tuple[Tensor, ...] | None = None


class Explainer(ABC):
    """The base class of all methods. The keywords are those of `ModelOptions`."""

    method: ClassVar[str]

    def __init__(
        self,
        model: Any,
        *,
        output: Output = None,
        returns: Returns | None = None,
        labels: Sequence[str] | None = None,
        batch_size: int | None = None,
    ) -> None:
        check_returns(returns)
        self._runner = ModelRunner(model, output, batch_size)
        self._returns, self._labels = returns, tuple(() if labels is None else labels)

    def __call__(
        self,
        inputs: Any,
        *,
        targets: Targets = None,
        top_k: int = 1,
        against: Classes | None = None,
        score: Score | None = "logit",
        references: Any = None,
    ) -> Explanation:
        """Explain a batch.

        Args:
            inputs: A tensor or array, batch first, or a tuple with one per model argument.
            targets: A class index, a list of them for every input, an (N, T) tensor, or "all".
            top_k: Without `targets`, how many of each input's highest scores to explain.
            against: A class, or one per target, whose score is subtracted.
            score: "logit" explains the model's output as it is. "centred_logit", "probability"
                and "log_odds" convert logits first. None selects "centred_logit" for a softmax
                classifier, and otherwise "logit".
            references: A batch that replaces the explainer's references, or its masker's fills.

        Returns:
            The attributions, as CPU tensors.

        Raises:
            UnsupportedModelError: If the model runs, but this method cannot explain it.
            DeepShapError: If an argument is invalid, or the model fails.
        """
        with self._runner.preserve_state():
            batch = as_batch(inputs, "inputs")
            self._validate_inputs(batch)
            references = self._resolve_references(batch, references)
            model_batch = self._move_inputs(batch)
            scores = self._compute_scores(model_batch)
            if references.refresh and self._is_model_unverified():
                references = self._resolve_references(batch, references.refresh())
            output_spec = resolve_outputs(
                self._returns,
                scores,
                lambda: references.append_other_outputs(
                    self._compute_reference_scores(batch, references)
                ),
                score,
                len(self._labels),
            )
            score = output_spec.resolve_score(score, scores)
            unit, outputs = output_spec.get_unit(score), output_spec.expand_binary(scores)
            spec = resolve_targets(scores, targets, top_k, against, score, output_spec)
            _check_size(batch, spec)
            labels = self._select_labels(outputs, spec)
            attribution = self._compute_attribution(model_batch, scores, spec, references)
            probabilities = output_spec.compute_display_values(scores) * (
                1 if output_spec.has_probabilities else torch.nan
            )

            return Explanation(
                values=_unpack_single(tuple(part.cpu() for part in attribution.values)),
                targets=spec.targets,
                outputs=spec.compute_mean_scores(scores[:, None]),
                base_values=attribution.base_values.to("cpu", scores.dtype),
                method=self.method,
                inputs=_unpack_single(tuple(map(copy_to_cpu, batch))),
                probabilities=probabilities.gather(1, spec.targets),
                class_probabilities=probabilities,
                class_outputs=outputs,
                output_spec=output_spec,
                score=unit,
                against=spec.against,
                segments=attribution.segments,
                segment_values=attribution.segment_values,
                std_errors=attribution.std_errors,
                labels=labels,
                settings={"version": VERSION, **attribution.settings},
            )

    def _resolve_references(self, inputs: Batch, user_references: Any) -> References:
        """Return the validated references of this call."""
        if user_references is None:
            return References()
        if not isinstance(user_references, References):
            user_references = References(as_batch(user_references, "references"))
        user_references.check_shapes(inputs)
        # A function has no weights whose device both sides could be moved to.
        return (
            user_references.move_to_devices_of(inputs)
            if self._runner.device is None
            else user_references
        )

    def _is_model_unverified(self) -> bool:
        """Return whether the model may have changed since the last call."""
        return True

    def _move_inputs(self, inputs: Batch) -> Batch:
        """Return `inputs` on the device where this method reads them."""
        return inputs

    def _compute_scores(self, batch: Batch) -> Tensor:
        """Return the user's model's scores (rows, outputs) of the inputs, on the CPU."""
        return self._runner(batch)

    def _compute_reference_scores(self, inputs: Batch, references: References) -> Tensor:
        """Return the scores of everything that the inputs are compared with."""
        return self._runner(references.concatenate_all() or inputs)

    def _validate_inputs(self, inputs: Batch) -> None:  # noqa: B027
        """Refuse inputs that this explainer cannot take, before the model sees them."""

    @abstractmethod
    def _compute_attribution(
        self, inputs: Batch, scores: Tensor, spec: TargetSpec, references: References
    ) -> Attribution:
        """Distribute the scores in `spec` among the elements of `inputs`."""

    def _select_labels(self, outputs: Tensor, spec: TargetSpec) -> dict[int, str]:
        """Return the labels of the classes that occur in the result."""
        if not self._labels:
            return {}
        if len(self._labels) != outputs.shape[1]:
            raise DeepShapError(
                f"there are {len(self._labels)} labels, but the model has {outputs.shape[1]} "
                "outputs. Give one name per output, in their order."
            )
        occurring = (spec.targets, spec.against, outputs.argmax(1))
        indices = torch.cat([part.flatten() for part in occurring if part is not None])
        return {index: self._labels[index] for index in indices.unique().tolist()}


def _unpack_single(parts: Batch) -> Tensor | Batch:
    return parts if len(parts) > 1 else parts[0]


def _check_size(inputs: Batch, spec: TargetSpec) -> None:
    count = spec.targets.shape[1] * sum(part.numel() for part in inputs)
    if count > MAX_VALUES:
        raise DeepShapError(
            f"the result would hold {count:,} values, over the limit of {MAX_VALUES:,}. "
            "Explain fewer inputs or targets per call."
        )
