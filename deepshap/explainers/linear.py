"""Linear SHAP: each weight times its feature's distance from the references' mean."""

from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from deepshap.core.batch import Batch, to_dense_array
from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.explanation import Explanation
from deepshap.core.references import References
from deepshap.core.targets import TargetSpec
from deepshap.explainers.base import Attribution, Explainer, ModelOptions
from deepshap.maskers import FeatureMasker
from deepshap.maskers.base import to_validated_tensor
from deepshap.runtime.array_adapter import get_column_names, validate_column_names


class LinearExplainer(Explainer):
    """Exact Shapley values of a linear score, such as a logistic regression's log-odds.

    Args:
        model: An `nn.Linear`, or any object with `coef_` and `intercept_`.
        references: A batch of rows, one row, or one number.
        **common: `output`, `returns`, `labels` and `batch_size`, as for every explainer.

    Raises:
        DeepShapError: If `model` has no coefficients per class.
    """

    method = "linear"

    def __init__(self, model: Any, references: Any = None, **common: Unpack[ModelOptions]) -> None:
        self._model = model
        self._read_weights()
        super().__init__(
            model if isinstance(model, nn.Linear) else self._compute_linear_scores, **common
        )
        self._masker = None if references is None else FeatureMasker(references)

    def __call__(self, inputs: Any, **request: Any) -> Explanation:
        """Explain a batch, which may be a data frame or sparse. See `Explainer.__call__`."""
        # scikit-learn records the order of its coefficients, if it was fitted on a data frame.
        fitted_names = tuple(getattr(self._model, "feature_names_in_", ())) or None
        names = validate_column_names(
            fitted_names, getattr(self._masker, "feature_names", None), get_column_names(inputs)
        )
        return replace(super().__call__(to_dense_array(inputs), **request), feature_names=names)

    def _read_weights(self) -> Tensor:
        """Return the weights (classes, features). They are not cached, since they may change."""
        if isinstance(self._model, nn.Linear):
            return self._model.weight.detach().cpu().double()
        if not (hasattr(self._model, "coef_") and hasattr(self._model, "intercept_")):
            raise DeepShapError(
                f"a {type(self._model).__name__} is not an nn.Linear, and has no coef_ and "
                "intercept_. Fit it first, or use KernelExplainer, which takes any model."
            )
        if hasattr(self._model, "decision_function_shape") and len(self._model.classes_) > 2:
            raise DeepShapError(
                "a multi-class SVC has coefficients per pair of classes, not per class. "
                "Use KernelExplainer on its decision_function."
            )
        return torch.atleast_2d(
            to_validated_tensor(self._model.coef_, "the model's coefficients")
        ).double()

    def _compute_linear_scores(self, rows: Tensor) -> Tensor:
        intercept = to_validated_tensor(self._model.intercept_, "the model's intercepts")
        return rows.cpu().double() @ self._read_weights().T + intercept.flatten()

    def _validate_inputs(self, inputs: Batch) -> None:
        feature_count = self._read_weights().shape[1]
        if len(inputs) > 1 or inputs[0].shape[1:] != (feature_count,):
            raise DeepShapError(
                f"the inputs have shape {tuple(inputs[0].shape)}, but the model takes "
                f"{feature_count} features. Pass one batch of shape (rows, {feature_count})."
            )

    def _compute_scores(self, batch: Batch) -> Tensor:
        scores = self._runner((batch[0].cpu().double(),))
        if isinstance(self._model, nn.Linear):  # a subclass or a hook may compute something else
            rows = batch[0].to(self._model.weight)
            linear = nn.functional.linear(rows, self._model.weight, self._model.bias)
            tolerance = 100 * torch.finfo(linear.dtype).eps * float(linear.abs().max())
            has_same_shape = scores.shape == linear.shape
            if not (has_same_shape and torch.allclose(scores, linear.to(scores), atol=tolerance)):
                raise DeepShapError(
                    f"the {type(self._model).__name__}'s outputs are not weight · x + bias, so it "
                    "may not be linear. Use DeepExplainer, which is exact on linear models too."
                )
        return scores

    def _resolve_references(self, inputs: Batch, user_references: Any) -> References:
        if user_references is None and self._masker is None:
            raise DeepShapError("there are no references. Pass references= some rows, or a number.")
        if user_references is None and self._masker is not None:
            user_references = self._masker.fills(inputs[0][0].cpu().double())
        return super()._resolve_references((inputs[0].cpu(),), user_references)

    def _compute_reference_scores(self, inputs: Batch, references: References) -> Tensor:
        return self._compute_scores(references.concatenate_all())

    def _compute_attribution(
        self, inputs: Batch, scores: Tensor, spec: TargetSpec, references: References
    ) -> Attribution:
        output_spec = spec.output_spec
        is_unchanged = output_spec.convert_scores(scores, spec.score).equal(
            output_spec.expand_binary(scores)
        )
        if not (is_unchanged or spec.score == "centred_logit"):
            raise DeepShapError(
                f"{format_option('score', spec.score)} is not linear in the features. "
                "Omit that option, or use Kernel SHAP."
            )
        rows, mean = (
            inputs[0].cpu().double(),
            references.concatenate_all()[0].cpu().double().mean(0)[None],
        )
        weights = self._read_weights().T[None]
        slopes = (spec.compute_scores(weights) - spec.compute_scores(0 * weights)).mT
        values = slopes * (rows - mean)[:, None]
        return Attribution(
            (values.to(scores.dtype),),
            spec.compute_mean_scores(self._compute_scores((mean,))[None]),
        )
