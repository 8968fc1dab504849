"""Layer-wise relevance propagation on the Deep SHAP engine."""

from numbers import Real
from typing import Any, Literal, Unpack

import torch
from torch import Tensor

from deepshap.core.batch import Batch
from deepshap.core.errors import DeepShapError, check_choice, format_option
from deepshap.core.references import References
from deepshap.core.targets import TargetSpec
from deepshap.deep.engine import Engine
from deepshap.deep.rules.lrp import build_lrp_table
from deepshap.explainers.base import Attribution, Explainer, ModelOptions


class LRPExplainer(Explainer):
    """Layer-wise relevance propagation, which needs no references.

    Biases and `epsilon` absorb relevance, which `residual` reports.

    Args:
        model: A torch module or a function of tensors.
        epsilon: The stabiliser of every denominator. Dense layers get the epsilon rule.
        convolutions: The rule for convolutions: "gamma", "z+" or "epsilon".
        gamma: The extra weight that the gamma rule gives to contributions of the output's sign.
        **common: `output`, `returns`, `labels` and `batch_size`, as for every explainer.

    Raises:
        DeepShapError: If `convolutions` is unknown, or `epsilon` or `gamma` is not positive.
    """

    method = "lrp"

    def __init__(
        self,
        model: Any,
        *,
        epsilon: float = 1e-6,
        convolutions: Literal["gamma", "z+", "epsilon"] = "gamma",
        gamma: float = 0.25,
        **common: Unpack[ModelOptions],
    ) -> None:
        super().__init__(model, **common)
        check_choice("convolutions", convolutions, ("gamma", "z+", "epsilon"))
        for name, number in {"epsilon": epsilon, "gamma": gamma}.items():
            if not (isinstance(number, Real) and 0 < float(number) < torch.inf):
                raise DeepShapError(f"{name}={number!r} is invalid. Use a positive number.")
        self._settings = {"epsilon": epsilon, "convolutions": convolutions, "gamma": gamma}
        self._engine = Engine(self._runner, build_lrp_table(epsilon, convolutions, gamma))

    def _compute_scores(self, batch: Batch) -> Tensor:
        return self._engine.compute_scores(batch)

    def _compute_attribution(
        self, inputs: Batch, scores: Tensor, spec: TargetSpec, references: References
    ) -> Attribution:
        if len(references):
            raise DeepShapError("LRP takes no references. Omit them, or use Deep SHAP.")
        if spec.score not in ("logit", "centred_logit"):
            raise DeepShapError(
                f"LRP explains logits, not {format_option('score', spec.score)}. "
                "Omit that option, or use Deep SHAP."
            )
        values = self._engine.compute_relevance(inputs, scores, spec)
        return Attribution(values, torch.zeros(spec.targets.shape), self._settings)
