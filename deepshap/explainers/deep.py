"""Deep SHAP."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

import torch
from torch import Tensor

from deepshap.core.batch import Batch, as_batch
from deepshap.core.errors import check_choice
from deepshap.core.references import References
from deepshap.core.targets import TargetSpec
from deepshap.deep.engine import Engine
from deepshap.deep.prepare import RuleCoverage
from deepshap.deep.rules import ACTIVATION_RULES, MAX_RULES, build_deep_shap_table
from deepshap.deep.rules.custom import UserRule, parse_user_rules
from deepshap.deep.trace.layers import Layer
from deepshap.explainers.base import Attribution, ModelOptions
from deepshap.explainers.reference import ReferenceExplainer

_PRECISIONS = {None: None, "float32": torch.float32, "bfloat16": torch.bfloat16}
_MAX_MOVED_BYTES = 2**28  # larger batches are copied to the device one pass at a time


class DeepExplainer(ReferenceExplainer):
    """Deep SHAP: DeepLIFT's multipliers, averaged over `references`.

    Args:
        model: A module, or any function built of torch operators.
        references: A batch like the inputs, or a tuple with one per model argument.
        data: shap's name for `references`.
        layer: An inner layer, its name, or a list of those, to attribute to in place of the inputs.
        max_rule: The rule for max-pooling.
        activation_rule: The rule for activations.
        rules: Your own rules, by operator.
        precision: The dtype of the multipliers. By default it is the model's, but large calls on a
            GPU use float16 while that stays within 0.5% of float32; "float32" prevents this.
            "bfloat16" trades some accuracy for speed on CPUs that support it.
        compile: Compile the rules with TorchInductor when a batch shape recurs. That can take
            minutes, so it pays only in long runs.
        **common: `output`, `returns`, `labels` and `batch_size`.

    Raises:
        DeepShapError: If an argument is invalid.
    """

    method = "deep"

    def __init__(
        self,
        model: Any,
        references: Any = None,
        *,
        data: Any = None,
        layer: Layer | Sequence[Layer] | None = None,
        max_rule: Literal["cross", "shapley"] = "cross",
        activation_rule: Literal["rescale", "reveal_cancel"] = "rescale",
        rules: Mapping[Any, UserRule] | None = None,
        precision: Literal["float32", "bfloat16"] | None = None,
        compile: bool = False,
        **common: Unpack[ModelOptions],
    ) -> None:
        super().__init__(model, references, data=data, **common)
        check_choice("max_rule", max_rule, MAX_RULES)
        check_choice("activation_rule", activation_rule, ACTIVATION_RULES)
        check_choice("precision", precision, _PRECISIONS)
        layers: list[Any] = list(layer) if isinstance(layer, list | tuple) else [layer]
        layers = [item for item in layers if item is not None]
        table = build_deep_shap_table(max_rule, parse_user_rules(rules or {}), activation_rule)
        self._engine = Engine(self._runner, table, layers, _PRECISIONS[precision], compile)
        settings = {
            "max_rule": max_rule,
            "activation_rule": activation_rule if activation_rule != "rescale" else None,
            "layer": [item if isinstance(item, str) else repr(item)[:60] for item in layers],
            "precision": precision,
            "rules": sorted(map(str, rules or ())),
        }
        self._settings = {name: value for name, value in settings.items() if value}

    def inspect(self) -> list[RuleCoverage]:
        """Return each type of layer in the model, with its operators and their rules."""
        with self._runner.preserve_state():
            return self._engine.compute_rule_coverage(as_batch(self.references, "references"))

    def _move_inputs(self, inputs: Batch) -> Batch:
        """One copy serves both the user's model and the recording."""
        device = self._runner.device
        if device is None or sum(part.nbytes for part in inputs) > _MAX_MOVED_BYTES:
            return inputs
        return tuple(part.to(device) for part in inputs)

    def _is_model_unverified(self) -> bool:
        return not self._engine.is_model_unchanged

    def _compute_scores(self, batch: Batch) -> Tensor:
        return self._engine.compute_scores(batch)

    def _compute_attribution(
        self, inputs: Batch, scores: Tensor, spec: TargetSpec, references: References
    ) -> Attribution:
        values, base_values = self._engine.compute_deep_shap(inputs, scores, references, spec)
        return Attribution(values, base_values, {**self._settings, "references": len(references)})
