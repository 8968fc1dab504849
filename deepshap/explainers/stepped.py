"""Stepped Deep SHAP: the Shapley values of regions, with detail down to the pixel."""

from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from deepshap.core.batch import Batch
from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.references import References
from deepshap.core.targets import TargetSpec
from deepshap.deep.engine import Engine
from deepshap.deep.rules import build_deep_shap_table
from deepshap.deep.stepped import Chains, compute_stepped_deep_shap
from deepshap.deep.sweep import Scores
from deepshap.explainers.base import Attribution, ModelOptions
from deepshap.explainers.reference import ReferenceExplainer
from deepshap.maskers import FeatureMasker, Masker, Masking, SuperpixelMasker
from deepshap.shapley import orders
from deepshap.shapley.game import validate_budget, validate_integer


class SteppedExplainer(ReferenceExplainer):
    """Deep SHAP in steps that each reveal some regions, averaged over orders and `references`.

    The regions' sums approach their Shapley values as `budget` grows.

    Args:
        model: A module, or any function built of torch operators.
        references: A batch like the inputs.
        data: shap's name for `references`.
        budget: The forward and backward passes per input.
        segments: A number of superpixels, a grid's shape, a label map or a `Masker`. Each feature
            of a vector is its own region.
        seed: Seeds the orders.
        **common: `output`, `returns`, `labels` and `batch_size`.

    Raises:
        DeepShapError: If an argument is invalid.
    """

    method = "stepped"

    def __init__(
        self,
        model: Any,
        references: Any = None,
        *,
        data: Any = None,
        budget: int | None = None,
        segments: Any = None,
        seed: int = 0,
        **common: Unpack[ModelOptions],
    ) -> None:
        super().__init__(model, references, data=data, **common)
        self._budget, self._seed = (
            validate_budget(budget, least=1),
            validate_integer(seed, "seed", 0),
        )
        is_masker = segments is None or isinstance(segments, Masker)
        self._masker = segments if is_masker else SuperpixelMasker(segments)
        self._engine = Engine(self._runner, build_deep_shap_table("cross", {}))

    def _validate_inputs(self, inputs: Batch) -> None:
        if len(inputs) > 1:
            raise DeepShapError(
                f"got {len(inputs)} tensors, but the steps reveal the regions of one. "
                f"Bind the other arguments with a lambda, or use {format_option('method', 'deep')}."
            )

    def _is_model_unverified(self) -> bool:
        return not self._engine.is_model_unchanged

    def _compute_scores(self, batch: Batch) -> Tensor:
        return self._engine.compute_scores(batch)

    def _compute_attribution(
        self, inputs: Batch, scores: Tensor, spec: TargetSpec, references: References
    ) -> Attribution:
        masker = self._masker or (SuperpixelMasker() if inputs[0].ndim > 2 else FeatureMasker(0))
        values, base_values, regions, sums, errors, reference_scores = [], [], [], [], [], None
        for index, sample in enumerate(inputs[0]):
            row = slice(index, index + 1)
            masking = Masking(
                masker.select_input(index), sample, *references.get_input_references(index)
            )
            fills, region_indices = masking.fills, masking.player_indices
            if reference_scores is None or references.per_input:
                reference_scores = self._runner((fills,))[None]
            plan = orders.plan_orders(self._budget, masking.players, len(fills))
            reveal_steps = orders.draw_orders(
                plan, region_indices.cpu().numpy(), np.random.default_rng(self._seed)
            )
            chains = Chains(
                sample[None].to(fills), fills, region_indices, torch.from_numpy(reveal_steps)
            )
            expected = Scores(scores[row], [reference_scores])
            result = compute_stepped_deep_shap(
                self._engine, chains, spec[row], expected, self._runner.batch_size
            )
            values.append(result.values.cpu().to(scores.dtype))
            base_values.append(spec[row].compute_mean_scores(reference_scores))
            regions.append(masking.regions.cpu())
            sums.append(masking.expand_to_regions(result.region_sums.mean(0)).to(scores.dtype))
            errors.append(
                masking.expand_to_regions(orders.estimate_errors(plan, result.region_sums)).to(
                    scores.dtype
                )
            )
        settings = {name: value for name, value in masker.get_settings().items() if name != "fill"}
        settings |= {"references": len(references), "budget": self._budget, "seed": self._seed}
        return Attribution(
            (torch.stack(values),),
            torch.cat(base_values),
            settings,
            torch.stack(regions),
            tuple(sums),
            tuple(errors),
        )
