"""Explainers that only call the model: a masker defines a game, which an estimator solves."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from deepshap import shapley
from deepshap.core.batch import Batch, to_dense_array
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.core.references import References
from deepshap.core.targets import TargetSpec
from deepshap.explainers.base import Attribution, Explainer, ModelOptions
from deepshap.maskers import Masker, Masking
from deepshap.runtime.array_adapter import adapt_to_tensors, get_column_names, validate_column_names
from deepshap.runtime.batch_dependence import isolate_dependent_rows
from deepshap.runtime.process_state import lock_object
from deepshap.runtime.runner import ModelRunner
from deepshap.shapley.enumeration import MAX_PLAYERS
from deepshap.shapley.game import resolve_call_budget

_PROGRESS_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
_MAX_PENDING_SCORES = 2**24  # elements that stay on the device between two synchronisations


class BlackBoxExplainer(Explainer):
    """The base class of the methods that take a masker. `options` go to the estimator."""

    def __init__(self, model: Any, masker: Masker, common: ModelOptions, **options: Any) -> None:
        super().__init__(model, **common)
        if not isinstance(masker, Masker):
            raise DeepShapError(
                f"masker is a {type(masker).__name__}, not a Masker. Pass SuperpixelMasker() for "
                "images, or FeatureMasker(background) for vectors."
            )
        self.masker = masker
        self._options = {  # they are saved as JSON
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in options.items()
        }
        self._model = self._runner.model

    def __call__(self, inputs: Any, **request: Any) -> Explanation:
        """Explain a batch, which may be a data frame or sparse. See `Explainer.__call__`."""
        names = validate_column_names(self.masker.feature_names, get_column_names(inputs))
        with lock_object(self):
            self._runner.model = adapt_to_tensors(self._model, like=inputs)
            explanation = super().__call__(to_dense_array(inputs), **request)
        return replace(explanation, feature_names=names).with_axes(self.masker.axes)

    @staticmethod
    @abstractmethod
    def _estimate_values(game: shapley.Game, /, players: int) -> shapley.Estimate: ...

    def _validate_inputs(self, inputs: Batch) -> None:
        if len(inputs) > 1:
            raise DeepShapError(
                f"got {len(inputs)} tensors, but a masker masks only one. "
                "Stack samples into one batch, and bind other model arguments with a lambda."
            )

    def _resolve_references(self, inputs: Batch, user_references: Any) -> References:
        references = super()._resolve_references(inputs, user_references)
        fills = references.get_input_references(0) or (self.masker.fills(inputs[0][0]),)
        isolate_dependent_rows(self._runner, inputs, fills)
        return references

    def _compute_reference_scores(self, inputs: Batch, references: References) -> Tensor:
        if len(references):
            return super()._compute_reference_scores(inputs, references)
        return torch.cat([self._runner((self.masker.fills(sample),)) for sample in inputs[0]])

    def _compute_attribution(
        self, inputs: Batch, scores: Tensor, spec: TargetSpec, references: References
    ) -> Attribution:
        @lru_cache(maxsize=2)
        def get_masking(index: int) -> Masking:
            return Masking(
                self.masker.select_input(index),
                inputs[0][index],
                *references.get_input_references(index),
            )

        values, base_values, regions, region_values, errors = [], [], [], [], []
        with tqdm(
            desc=self.method,
            total=len(scores),
            bar_format=_PROGRESS_FORMAT,
            disable=None,
            delay=1,
            leave=False,
        ) as progress:
            for index in range(len(scores)):
                masking, row = get_masking(index), slice(index, index + 1)
                row_count = self._count_coalitions(masking.players) * len(masking.fills)
                game = _MaskedGame(
                    self._runner,
                    masking,
                    spec[row],
                    scores[row],
                    on_launch=partial(_advance_progress, progress, row_count),
                    before_wait=partial(get_masking, min(index + 1, len(scores) - 1)),
                )
                estimate = self._estimate_values(game, masking.players, **self._options)
                progress.update(index + 1 - progress.n)
                region_values.append(masking.expand_to_regions(estimate.values).to(scores.dtype))
                if estimate.std_errors is not None:
                    errors.append(masking.expand_to_regions(estimate.std_errors).to(scores.dtype))
                values.append(masking.spread_over_elements(region_values[-1]))
                regions.append(masking.regions.cpu())
                base_values.append(game.empty_worth)
        fill_setting = {"fill": "background images"} if len(references) else {}
        return Attribution(
            values=(torch.stack(values),),
            base_values=torch.stack(base_values),
            settings={**self.masker.get_settings(), **fill_setting, **self._options},
            segments=torch.stack(regions),
            segment_values=tuple(region_values),
            std_errors=tuple(errors) or None,
        )

    def _count_coalitions(self, players: int) -> int:
        """Return the maximum number of coalitions that the estimator will evaluate."""
        if "budget" not in self._options:
            return 2 ** min(players, MAX_PLAYERS)
        return resolve_call_budget(self._options["budget"], players, minimum=0)


def _advance_progress(progress: tqdm, total_row_count: int, row_count: int) -> None:
    progress.update(row_count / total_row_count)


class _MaskedGame:
    """A coalition's worth is the explained score of the masked input, averaged over the fills.

    Masked inputs are built on the model's device, and many batches are launched before their
    scores are fetched, so that the device does not wait for the CPU between batches.

    Args:
        runner: Calls the model.
        masking: One input with its regions and fills.
        spec: That input's targets.
        scores: The model's scores (1, outputs) for that input.
        on_launch: Is called with the row count of each batch.
        before_wait: CPU work that can overlap with the launched batches.
    """

    def __init__(
        self,
        runner: ModelRunner,
        masking: Masking,
        spec: TargetSpec,
        scores: Tensor,
        on_launch: Callable[[int], Any],
        before_wait: Callable[[], Any],
    ) -> None:
        self._runner, self._spec = runner, spec
        self._on_launch, self._before_wait = on_launch, before_wait
        self._rows_per_fetch = max(1, _MAX_PENDING_SCORES // scores.shape[1])
        # These two worths come from unmasked rows, so the values add up to the model's own scores.
        self.empty_worth = self._compute_worths(runner((masking.fills,))).mean(0)
        self._full_worth = self._compute_worths(scores)[0]
        self._masking = masking.convert_tensors(runner.copy_to_model)

    def __call__(self, coalitions: Tensor) -> Tensor:
        worths = torch.where(coalitions.all(1, keepdim=True), self._full_worth, self.empty_worth)
        proper = (coalitions.any(1) & ~coalitions.all(1)).nonzero()[:, 0]
        worths[proper] = 0
        fill_count = len(self._masking.fills)
        row_count = len(proper) * fill_count
        coalitions = coalitions[proper].to(self._masking.fills.device)
        for start in range(0, row_count, self._rows_per_fetch):
            stop = min(start + self._rows_per_fetch, row_count)
            pending = self._launch_rows(coalitions, start, stop)
            self._before_wait()
            row_worths = self._compute_worths(self._runner.fetch_scores(pending))
            indices = proper[torch.arange(start, stop) // fill_count]
            worths.index_add_(0, indices, row_worths, alpha=1 / fill_count)
        return worths

    def _launch_rows(self, coalitions: Tensor, start: int, stop: int) -> Tensor:
        """Return the scores of the (coalition, fill) pairs `start` to `stop`, on the device."""
        fills, parts = self._masking.fills, []
        batch_size = self._runner.get_rows_per_call((fills,))
        for rows in torch.arange(start, stop, device=fills.device).split(batch_size):
            masked = self._masking.build_inputs(coalitions[rows // len(fills)], rows % len(fills))
            parts.append(self._runner.launch_batches((masked,)))
            self._on_launch(len(rows))
        return torch.cat(parts)

    def _compute_worths(self, scores: Tensor) -> Tensor:
        """Return the explained numbers (rows, T) in float64."""
        return self._spec.compute_scores(scores[None])[0].double()


class KernelExplainer(BlackBoxExplainer):
    """Kernel SHAP: estimates of the regions' Shapley values, with standard errors.

    Args:
        model: A torch module, or a function of tensors, NumPy arrays or data frames.
        masker: Defines the regions, and what replaces an absent one.
        budget: The coalitions per input. The default is 512, or 8 per region if that is more.
        estimator: "process" or "regression". See `shapley.kernel`.
        tolerance: Stop once the standard errors are within this fraction of the largest value.
        seed: Seeds the choice of coalitions.
        **common: `output`, `returns`, `labels` and `batch_size`, as for every explainer.

    Raises:
        DeepShapError: If `model` is not callable, or `masker` is not a `Masker`.
    """

    method = "kernel"
    _estimate_values = staticmethod(shapley.kernel)

    def __init__(
        self,
        model: Any,
        masker: Masker,
        *,
        budget: int | None = None,
        estimator: str | None = None,
        tolerance: float | None = None,
        seed: int = 0,
        **common: Unpack[ModelOptions],
    ) -> None:
        options = {"budget": budget, "estimator": estimator, "tolerance": tolerance, "seed": seed}
        super().__init__(model, masker, common, **options)


class _SampledExplainer(BlackBoxExplainer):
    def __init__(
        self,
        model: Any,
        masker: Masker,
        *,
        budget: int | None = None,
        seed: int = 0,
        **common: Unpack[ModelOptions],
    ) -> None:
        super().__init__(model, masker, common, budget=budget, seed=seed)


class SamplingExplainer(_SampledExplainer):
    """Shapley sampling values: the regions' mean marginal contributions over random permutations.

    `model`, `masker`, `budget`, `seed` and the errors are as for `KernelExplainer`.
    """

    method = "sampling"
    _estimate_values = staticmethod(shapley.sampling)


class LimeExplainer(_SampledExplainer):
    """LIME: the slopes of a local linear model, which need not add up (see `residual`).

    `model`, `masker`, `budget`, `seed` and the errors are as for `KernelExplainer`.
    """

    method = "lime"
    _estimate_values = staticmethod(shapley.lime)


class ExactExplainer(BlackBoxExplainer):
    """Exact Shapley values of at most 20 regions or features, from all their coalitions.

    `model`, `masker` and the errors are as for `KernelExplainer`.
    """

    method = "exact"
    _estimate_values = staticmethod(shapley.exact)

    def __init__(self, model: Any, masker: Masker, **common: Unpack[ModelOptions]) -> None:
        super().__init__(model, masker, common)
