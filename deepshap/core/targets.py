"""Which numbers are explained: the target classes, a contrast class, and the score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.outputs import OutputSpec, Score

Classes = int | Sequence[int] | Tensor
Targets = Classes | Literal["all"] | None


@dataclass(frozen=True)
class TargetSpec:
    """For each of N inputs, T numbers to explain, each a function of the model's outputs."""

    targets: Tensor  # (N, T) class indices
    against: Tensor | None  # (N, T) classes whose score is subtracted
    score: Score
    output_spec: OutputSpec

    def __getitem__(self, index: slice | Tensor | tuple[slice, slice]) -> "TargetSpec":
        """Select some inputs, or some inputs and targets."""
        against = None if self.against is None else self.against[index]
        return replace(self, targets=self.targets[index], against=against)

    def compute_scores(self, outputs: Tensor) -> Tensor:
        """Return the explained numbers (N, B, T) for `outputs` (N or 1, B, classes)."""
        return self._select_targets(self.output_spec.convert_scores(outputs, self.score))

    def compute_mean_scores(self, outputs: Tensor) -> Tensor:
        """Return the explained numbers' mean (N, T) over B, without allocating (N, B, T)."""
        scores = self.output_spec.convert_scores(outputs, self.score)
        return self._select_targets(scores.mean(1, keepdim=True))[:, 0]

    def _select_targets(self, scores: Tensor) -> Tensor:
        def gather_classes(classes: Tensor) -> Tensor:
            return scores.take_along_dim(classes[:, None].to(scores.device), dim=-1)

        if self.against is None:
            return gather_classes(self.targets)
        return gather_classes(self.targets) - gather_classes(self.against)


def resolve_targets(
    outputs: Tensor,
    targets: Targets,
    top_k: int,
    against: Classes | None,
    score: Score,
    output_spec: OutputSpec,
) -> TargetSpec:
    """Resolve an explainer call's `targets`, `top_k` and `against` for `outputs` (N, outputs).

    Raises:
        DeepShapError: If a class is out of range, or an argument has the wrong shape or type.
    """
    scores = output_spec.expand_binary(outputs)
    row_count, class_count = scores.shape
    contrast = None if against is None else _parse_classes("against", against, *scores.shape)
    if targets is None:
        # A class is never explained against itself.
        candidates = scores if contrast is None else scores.scatter(1, contrast, -torch.inf)
        classes = select_top_classes(candidates, top_k, "top_k")
    elif top_k != 1:
        raise DeepShapError(
            f"both {format_option('targets')} and {format_option('top_k')} were given. "
            "Pass only one of them."
        )
    elif isinstance(targets, str) and targets == "all":
        classes = torch.arange(class_count).repeat(row_count, 1)
    else:
        classes = _parse_classes("targets", targets, row_count, class_count)
        if contrast is None:
            _reject_multi_hot(classes, class_count)
    if contrast is None:
        return TargetSpec(classes, None, score, output_spec)
    if contrast.shape[1] not in (1, classes.shape[1]):
        raise DeepShapError(
            f"{format_option('against')} has {contrast.shape[1]} classes for {classes.shape[1]} "
            "targets. Give one class, or one per target."
        )
    if output_spec.binary and (contrast != classes).all():  # its score already is that contrast
        return TargetSpec(classes, None, score, output_spec)
    return TargetSpec(classes, contrast.expand_as(classes).clone(), score, output_spec)


def select_top_classes(scores: Tensor, count: int, name: str) -> Tensor:
    """Return the indices (N, count) of each row's highest `scores`. `name` is `count`'s option."""
    class_count = scores.shape[1]
    if not isinstance(count, Integral) or not 1 <= count <= class_count:
        raise DeepShapError(
            f"{format_option(name, count)} is out of range: the model has {class_count} outputs. "
            f"Use an integer from 1 to {class_count}."
        )
    if count == 1:  # sorting takes 50 µs per row of 1,000 classes; both prefer the first of a tie
        return scores.argmax(1, keepdim=True)
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count].clone()


def _parse_classes(name: str, value: object, row_count: int, class_count: int) -> Tensor:
    remedy = (
        "Pass a class index, a list of them for every input, or an integer tensor of shape "
        f"({row_count},) or ({row_count}, T) with each input's own."
    )
    try:
        indices = torch.as_tensor(value).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise DeepShapError(f"{format_option(name, value)} is invalid. {remedy}") from None
    if indices.ndim == 1 and len(indices) > 1 and hasattr(value, "shape"):
        indices = indices[:, None]  # a batch's labels, as a DataLoader yields them
    is_integer = not (indices.is_floating_point() or indices.dtype == torch.bool)
    has_valid_shape = indices.ndim < 2 or (indices.ndim == 2 and len(indices) == row_count)
    if not (is_integer and has_valid_shape and indices.numel()):
        raise DeepShapError(f"{name} is {indices.dtype} of shape {tuple(indices.shape)}. {remedy}")
    indices = torch.atleast_2d(indices.long())
    invalid = indices[(indices < 0) | (indices >= class_count)]
    if len(invalid):
        raise DeepShapError(
            f"{format_option(name, int(invalid[0]))} is out of range: the model has {class_count} "
            f"outputs. Use 0 to {class_count - 1}."
        )
    return indices.expand(row_count, -1).clone()


def _reject_multi_hot(classes: Tensor, class_count: int) -> None:
    """Raise for rows with a 0 or 1 per class, which would be read as classes 0 and 1."""
    is_mask_shaped = classes.shape[1] == class_count > 1 and classes.max() <= 1
    if is_mask_shaped and (class_count > 2 or (classes[:, 0] == classes[:, 1]).any()):
        indices = classes[0].nonzero()[:, 0].tolist()
        raise DeepShapError(
            f"targets has a 0 or 1 for each of the {class_count} classes, which may be a multi-hot "
            f"mask or class indices. Pass the indices of the classes, such as {indices or [0]}."
        )
