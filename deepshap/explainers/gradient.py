"""Expected gradients: Integrated Gradients, averaged over references."""

from collections.abc import Iterator
from copy import copy
from typing import Any, Literal, Unpack

import numpy as np
import torch
from torch import Tensor

from deepshap.core.batch import Batch, select_rows
from deepshap.core.errors import (
    DeepShapError,
    UnsupportedModelError,
    format_exception,
    format_option,
)
from deepshap.core.references import References
from deepshap.core.targets import TargetSpec
from deepshap.deep import seeds
from deepshap.explainers.base import Attribution, ModelOptions
from deepshap.explainers.reference import ReferenceExplainer
from deepshap.runtime.batch_dependence import isolate_dependent_rows
from deepshap.shapley.game import validate_budget, validate_integer

_DEFAULT_BUDGET = 128
_MIN_POINTS = 2  # to estimate a variance


class GradientExplainer(ReferenceExplainer):
    """The mean of gradient × (input − reference) along the lines from `references` to an input.

    It needs no rules, and its values add up only approximately: see `residual`. Integer arguments
    keep the input's values, and get zeros.

    Args:
        model: A differentiable torch module or function.
        references: A batch like the inputs, or a tuple with one per model argument.
        data: shap's name for `references`.
        budget: The passes per input, two per point. The default is 128, or 2 per reference if more.
        seed: Seeds the assignment of points to references.
        **common: `output`, `returns`, `labels` and `batch_size`, as for every explainer.

    Raises:
        DeepShapError: If `references`, `budget` or `seed` is invalid.
    """

    method = "gradient"

    def __init__(
        self,
        model: Any,
        references: Any = None,
        *,
        data: Any = None,
        budget: int | None = None,
        seed: int = 0,
        **common: Unpack[ModelOptions],
    ) -> None:
        super().__init__(model, references, data=data, **common)
        self._budget = validate_budget(budget, least=2 * _MIN_POINTS)
        self._seed = validate_integer(seed, "seed", 0)

    def shap_values(  # type: ignore[override]
        self,
        X: Any,
        nsamples: int = 200,
        ranked_outputs: int | None = None,
        output_rank_order: Literal["max", "min", "max_abs"] = "max",
        rseed: int | None = None,
    ) -> Any:
        """Explain `X` from `nsamples` points per input, with the seed `rseed`, in shap's layout.

        The other arguments, the result and the errors are those of `DeepExplainer.shap_values`.
        """
        explainer = copy(self)
        explainer._budget = validate_budget(
            2 * validate_integer(nsamples, "nsamples", _MIN_POINTS), least=0
        )
        explainer._seed = self._seed if rseed is None else validate_integer(rseed, "rseed", 0)
        return ReferenceExplainer.shap_values(explainer, X, ranked_outputs, output_rank_order)

    def _resolve_references(self, inputs: Batch, user_references: Any) -> References:
        references = super()._resolve_references(inputs, user_references)
        isolate_dependent_rows(self._runner, inputs, references.get_input_references(0))
        return references

    def _compute_attribution(
        self, inputs: Batch, scores: Tensor, spec: TargetSpec, references: References
    ) -> Attribution:
        budget = self._budget or max(_DEFAULT_BUDGET, 2 * len(references))
        reference_indices = _assign_references(budget // 2, len(references), self._seed)
        input_values, base_values, reference_scores = [], [], None
        for index in range(len(scores)):
            row = slice(index, index + 1)
            x, refs = _align_endpoints(
                select_rows(inputs, row), references.get_input_references(index)
            )
            if (
                reference_scores is None
                or references.per_input
                or not all(map(torch.is_floating_point, x))
            ):
                reference_scores = self._runner(refs)[None]
            values, slopes = self._integrate_gradients(x, refs, reference_indices, spec[row])
            end, start = (
                spec[row].compute_scores(side)[0] for side in (scores[None, row], reference_scores)
            )
            _check_additivity(slopes, start[reference_indices], end)
            input_values.append(values)
            base_values.append(spec[row].compute_mean_scores(reference_scores))
        return Attribution(
            tuple(torch.stack(parts).to(scores.dtype) for parts in zip(*input_values, strict=True)),
            torch.cat(base_values),
            {"references": len(references), "budget": budget, "seed": self._seed},
        )

    def _integrate_gradients(
        self, x: Batch, refs: Batch, reference_indices: Tensor, spec: TargetSpec
    ) -> tuple[list[Tensor], Tensor]:
        """Return one input's values (T, ...), and directional derivatives (points, T)."""
        point_count, target_count = len(reference_indices), spec.targets.shape[1]
        totals = [torch.zeros(target_count, *part.shape[1:], dtype=torch.float64) for part in x]
        slopes = torch.zeros(point_count, target_count, dtype=torch.float64)
        float_indices = [index for index, part in enumerate(x) if part.is_floating_point()]
        batch_size = self._runner.get_rows_per_call(x)
        # Autograd saves activations, so a row needs many times the memory of inference.
        batch_size = self._runner.batch_size or min(batch_size, max(4, batch_size // 4))
        for point_indices in torch.arange(point_count).split(batch_size):
            points = [ref[reference_indices[point_indices]] for ref in refs]
            deltas = [x[index] - points[index] for index in float_indices]
            for index, delta in zip(float_indices, deltas, strict=True):
                fractions = ((point_indices + 0.5) / point_count).to(delta)  # the midpoint rule
                points[index] += fractions.view(-1, *[1] * (delta.ndim - 1)) * delta
            for target, grads in enumerate(self._compute_gradients(tuple(points), spec)):
                for index, delta, grad in zip(float_indices, deltas, grads, strict=True):
                    values = grad * delta
                    totals[index][target] += values.sum(0).cpu() / point_count
                    slopes[point_indices, target] += (
                        values.reshape(len(point_indices), -1).sum(1).cpu()
                    )
        return totals, slopes

    def _compute_gradients(self, points: Batch, spec: TargetSpec) -> Iterator[Batch]:
        """Yield each target's gradient with respect to every floating-point argument."""
        leaves = [part.requires_grad_() for part in points if part.is_floating_point()]
        try:
            with torch.enable_grad():
                scores = self._runner.call_model(self._runner.copy_to_model(points))
            point_scores = scores.detach().to(leaves[0].dtype)[None, :, None, None]
            for seed in seeds.compute_seed_multipliers(spec, point_scores, point_scores):
                seed = seed.expand_as(point_scores[0]).reshape(scores.shape).to(scores)
                yield torch.autograd.grad(
                    scores, leaves, seed, retain_graph=True, materialize_grads=True
                )
        except torch.OutOfMemoryError:
            raise DeepShapError(
                f"gradients of {len(points[0])} rows exceed the memory. "
                f"Use a smaller {format_option('batch_size')}."
            ) from None
        except (DeepShapError, RuntimeError) as error:  # the model has already run without them
            cause = format_exception(error.__cause__ or error)
            raise UnsupportedModelError(f"the model has no gradient ({cause})") from error


def _assign_references(points: int, references: int, seed: int) -> Tensor:
    """Return each point's reference index. Round-robin order spaces its points evenly."""
    order = np.random.default_rng(seed).permutation(references)[:points]
    return torch.from_numpy(np.tile(order, points // len(order)))


def _align_endpoints(x: Batch, refs: Batch) -> tuple[Batch, Batch]:
    """Return both with one device and dtype. Integer arguments take the input's values."""
    endpoints = []
    for x_part, ref_part in zip(x, refs, strict=True):
        dtype = torch.promote_types(x_part.dtype, ref_part.dtype)
        ref_part = ref_part if dtype.is_floating_point else x_part.expand_as(ref_part)
        endpoints.append((x_part.to(dtype), ref_part.to(x_part.device, dtype)))
    if not any(x_part.is_floating_point() for x_part, _ in endpoints):
        raise UnsupportedModelError("the inputs are integers, which have no gradient")
    return tuple(x_part for x_part, _ in endpoints), tuple(ref_part for _, ref_part in endpoints)


def _check_additivity(slopes: Tensor, reference_scores: Tensor, end: Tensor) -> None:
    """Refuse an error beyond sampling noise, which indicates discontinuities or detached paths."""
    changes = end - reference_scores
    errors = slopes - changes
    rounding = 1e-4 * reference_scores.abs().mean(0)
    tolerance = 4 * errors.std(0) / len(errors) ** 0.5 + 0.05 * changes.abs().mean(0) + rounding
    if not (errors.mean(0).abs() <= tolerance).all():
        raise UnsupportedModelError(
            "the gradients do not add up to the change in the scores; the model may round "
            "or detach its values",
            f"Try a larger {format_option('budget')}, or use {format_option('method', 'kernel')}.",
        )
