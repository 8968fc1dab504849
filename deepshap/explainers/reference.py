"""Explainers that compare inputs with references, with shap's interface."""

from typing import Any, Literal, Unpack

import numpy as np
import torch

from deepshap.core.batch import Batch, as_batch
from deepshap.core.errors import DeepShapError, check_choice
from deepshap.core.references import References
from deepshap.core.targets import select_top_classes
from deepshap.explainers.base import Explainer, ModelOptions

_RANKINGS = {"max": torch.positive, "min": torch.neg, "max_abs": torch.abs}


class ReferenceExplainer(Explainer):
    """A method with `references`, a batch like the inputs, which shap calls `data`."""

    def __init__(
        self,
        model: Any,
        references: Any = None,
        *,
        data: Any = None,
        **common: Unpack[ModelOptions],
    ) -> None:
        super().__init__(model, **common)
        if references is not None and data is not None:
            raise DeepShapError("data is another name for references. Pass only one of them.")
        self.references = references if data is None else data
        if self.references is not None:
            as_batch(self.references, "references")

    @property
    def expected_value(self) -> np.ndarray:
        """As in shap: the mean of each output over the references."""
        with self._runner.preserve_state():
            return self._runner(as_batch(self.references, "references")).mean(0).numpy()

    def shap_values(
        self,
        X: Any,
        ranked_outputs: int | None = None,
        output_rank_order: Literal["max", "min", "max_abs"] = "max",
        check_additivity: bool = True,
    ) -> Any:
        """Explain `X`, and return the values in shap's layout.

        Args:
            X: A batch, or a list with one per model argument.
            ranked_outputs: How many outputs to explain per input. By default, all.
            output_rank_order: The order in which those outputs are selected.
            check_additivity: Accepted as in shap. The check always runs.

        Returns:
            An array (N, *input shape, outputs), or a list of them for a list of inputs. With
            `ranked_outputs`, a tuple of that and the explained outputs' indices.

        Raises:
            DeepShapError: If an argument is invalid, or the model cannot be explained.
        """
        check_choice("output_rank_order", output_rank_order, _RANKINGS)
        targets: Any = "all"
        if ranked_outputs is not None:
            with self._runner.preserve_state():
                ranked = _RANKINGS[output_rank_order](self._runner(as_batch(X, "inputs")))
            targets = select_top_classes(ranked, ranked_outputs, "ranked_outputs")
        values = as_batch(self(X, targets=targets).values, "values")
        arrays = [part.movedim(1, -1).numpy() for part in values]
        result = arrays if isinstance(X, list | tuple) or len(arrays) > 1 else arrays[0]
        return result if ranked_outputs is None else (result, targets)

    def _resolve_references(self, inputs: Batch, user_references: Any) -> References:
        if user_references is None and self.references is None:
            raise DeepShapError(
                "there are no references. Pass references= a batch like the inputs."
            )
        return super()._resolve_references(
            inputs, self.references if user_references is None else user_references
        )
