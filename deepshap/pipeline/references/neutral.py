"""Optimising synthetic images until a model finds no evidence for any class in them.

A model with a catch-all class, such as "normal", confidently assigns that class to any synthetic
image. Against such references, a real member of the class would get a negative heatmap.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import log

import numpy as np
import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.core.filters import apply_gaussian_blur
from deepshap.core.outputs import OutputSpec, Returns, is_in_unit_range, resolve_outputs
from deepshap.runtime.runner import ModelRunner

_EVIDENCE_TOLERANCE = 0.3  # in logits
_MAX_NEUTRAL_PROBABILITY = 0.35  # below any confident prediction, whatever the class count
_MAX_GRADIENT_STEPS, _MAX_STALLED_STEPS = 32, 4
_MAX_STEP_SIZE = 0.04  # root mean square, with pixels in [0, 1]
_SMOOTHING_SIGMA = 1 / 32  # as a fraction of a side; a finer change would be adversarial noise
_MAX_CONTRAST_HALVINGS = 3
_MAX_SEARCH_TRIALS, _MAX_STALLED_TRIALS = 512, 96  # per image, for a model without gradients


@dataclass(frozen=True)
class ReferenceScorer:
    """A model as a function of images (K, C, *spatial) in [0, 1]."""

    runner: ModelRunner
    to_inputs: Callable[[Tensor], Tensor]
    returns: Returns | None
    label_count: int

    def __call__(self, images: Tensor) -> Tensor:
        return self.runner((self.to_inputs(images),))


@dataclass(frozen=True)
class _Evidence:
    """The objective: by how many logits each row of outputs favours some classes."""

    output_spec: OutputSpec
    is_bounded: bool  # whether the outputs are probabilities, or might be

    def __call__(self, outputs: Tensor) -> Tensor:
        logits = outputs.logit(1e-7) if self.is_bounded else outputs
        if self.output_spec.has_softmax(outputs):
            ranked = logits.sort(1).values
            log_odds = ranked[:, -1:] - ranked[:, :-1].logsumexp(1, keepdim=True)
            max_probability = max(1 / outputs.shape[1], _MAX_NEUTRAL_PROBABILITY)
            logits = log_odds - log(max_probability / (1 - max_probability))
        # A negative single logit is evidence for the other class. A low similarity is not.
        is_similarity = self.is_bounded and not self.output_spec.has_probabilities
        is_two_sided = outputs.shape[1] == 1 and not is_similarity
        return (logits if is_two_sided else logits.relu()).norm(dim=1)

    def is_absent(self, outputs: Tensor) -> bool:
        """Test the mean of `outputs`, which determines a heatmap's sign."""
        return bool(self(outputs.mean(0, keepdim=True)) < _EVIDENCE_TOLERANCE)


def neutralise_images(
    images: Tensor, outputs: Tensor, other_outputs: Tensor, scorer: ReferenceScorer, seed: int
) -> tuple[Tensor, Tensor]:
    """Change `images` until the model favours no class.

    Args:
        images: The initial images (K, C, *spatial), in [0, 1].
        outputs: The model's outputs on `images`.
        other_outputs: Its outputs on other images, from which their meaning is inferred.
        scorer: The model.
        seed: Seeds the random search, for a model without gradients.

    Returns:
        The changed images and their outputs.
    """
    output_spec = resolve_outputs(
        scorer.returns, outputs, lambda: other_outputs, labels=scorer.label_count
    )
    may_be_bounded = output_spec.returns in ("probabilities", "values")
    evidence = _Evidence(output_spec, may_be_bounded and is_in_unit_range(other_outputs))
    if evidence.is_absent(outputs):
        return images, outputs
    new_images, new_outputs = _minimise_evidence(images, outputs, scorer, evidence, seed)
    for _ in range(_MAX_CONTRAST_HALVINGS):
        if evidence.is_absent(new_outputs):
            break
        # A detector of small defects responds to every edge. Lower contrast weakens them all.
        mean_colours = new_images.mean(tuple(range(2, images.ndim)), keepdim=True)
        faded = new_images.lerp(mean_colours, 0.5)
        faded_outputs = scorer(faded)
        if evidence(faded_outputs).mean() > 0.9 * evidence(new_outputs).mean():
            break
        new_images, new_outputs = _minimise_evidence(faded, faded_outputs, scorer, evidence, seed)
    # An output of unknown meaning that stays far from zero, such as an age, is not a logit.
    if output_spec.has_probabilities or evidence(new_outputs).mean() < evidence(outputs).mean() / 2:
        return new_images, new_outputs
    return images, outputs


def _minimise_evidence(
    images: Tensor, outputs: Tensor, scorer: ReferenceScorer, evidence: _Evidence, seed: int
) -> tuple[Tensor, Tensor]:
    try:
        return _run_gradient_descent(images, scorer, evidence)
    except (DeepShapError, RuntimeError):  # the model has run, so only its gradient can fail
        return _run_random_search(images, outputs, scorer, evidence, np.random.default_rng(seed))


def _run_gradient_descent(
    images: Tensor, scorer: ReferenceScorer, evidence: _Evidence
) -> tuple[Tensor, Tensor]:
    """Follow the smoothed gradient, by steps that would remove the evidence of a linear model."""
    sigmas = [_SMOOTHING_SIGMA * side for side in images.shape[2:]]

    def take_step(batch: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            outputs = scorer(x := batch.clone().requires_grad_())
            losses = evidence(outputs)
            (grad,) = torch.autograd.grad(losses.sum(), x)
        direction = apply_gaussian_blur(grad.nan_to_num(0, 0, 0), sigmas).flatten(1)
        direction /= direction.square().mean(1, keepdim=True).sqrt().clamp_min(1e-30)
        step_size = losses.detach() / (direction * grad.flatten(1)).sum(1)
        step = step_size.nan_to_num(0).clamp(0, _MAX_STEP_SIZE)[:, None] * direction
        return outputs.detach(), (batch - step.view_as(batch)).clamp(0, 1)

    batch_size = scorer.runner.get_rows_per_call((scorer.to_inputs(images),))
    next_images, history = images, []
    for _ in range(_MAX_GRADIENT_STEPS):
        images = next_images
        results = map(take_step, images.split(batch_size))
        outputs, next_images = map(torch.cat, zip(*results, strict=True))
        history.append(evidence(outputs).mean())
        if evidence.is_absent(outputs) or _has_stalled(history, _MAX_STALLED_STEPS):
            break
    return images, outputs


def _run_random_search(
    images: Tensor,
    outputs: Tensor,
    scorer: ReferenceScorer,
    evidence: _Evidence,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """Add random patches, and keep those that reduce the evidence."""
    images, outputs, history = images.clone(), outputs.clone(), []
    for _ in range(_MAX_SEARCH_TRIALS):
        candidates = torch.stack([_add_random_patch(image, rng) for image in images])
        candidate_outputs = scorer(candidates)
        is_better = evidence(candidate_outputs) < evidence(outputs)
        images[is_better], outputs[is_better] = candidates[is_better], candidate_outputs[is_better]
        history.append(evidence(outputs).mean())
        if evidence.is_absent(outputs) or _has_stalled(history, _MAX_STALLED_TRIALS):
            break
    return images, outputs


def _has_stalled(history: list[Tensor], step_count: int) -> bool:
    """Return whether the last `step_count` steps reduced the evidence by less than 10%."""
    return len(history) > step_count and bool(history[-1] > 0.9 * history[-1 - step_count])


def _add_random_patch(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a copy of `image` with one box that is uniform or striped."""
    channel_count, *sides = image.shape
    lengths = np.ceil(np.multiply(sides, np.exp(rng.uniform(log(0.08), log(0.6), len(sides)))))
    starts = rng.integers(0, (sides - lengths + 1).astype(int))
    box = slice(None), *map(slice, starts, starts + lengths.astype(int))
    colour = rng.normal(0, 0.25) + rng.normal(0, 0.1, channel_count)
    colour = colour.reshape(-1, *[1] * len(sides))
    pixels = image.numpy().copy()
    if rng.random() < 0.5:
        pixels[box] = 0.5 + colour
    else:
        phase = sum(rng.normal(0, 0.6) * axis for axis in np.ix_(*map(np.arange, lengths)))
        pixels[box] += 0.6 * colour * np.cos(phase)
    return torch.from_numpy(pixels.clip(0, 1))
