"""Fine-tuning a backbone, so that it gives the original outputs with and without a shortcut.

A last layer with hundreds of classes cannot be learnt again from a few hundred images. The layers
before it are shared by all classes, and can learn from those images to ignore the shortcut.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from math import ceil

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepshap.auditing.data.samples import Sample
from deepshap.core.errors import DeepShapError
from deepshap.repairing.features import ViewLoader, stack_views
from deepshap.repairing.head import Head
from deepshap.repairing.refit import compute_cross_entropy, compute_probabilities
from deepshap.runtime.runner import ModelRunner

_LEARNING_RATE = 0.005  # times a tensor's root mean square, over the square root of its fan-in
_REFERENCE_WEIGHT = 4.0  # of the view without the shortcut, whose outputs must not drift
_TEMPERATURE = 2.0
_IMAGES_PER_STEP = 4
_WARMUP_STEP_COUNT = 5
_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT = 200, 2000  # fewer are repeated, and more are left out


def find_tunable_weights(head: Head, example: Tensor) -> list[nn.Parameter]:
    """Find the matrices and kernels of `head`'s copy that the features have a gradient for.

    Only float32 weights count, because half precision would round the updates to zero.
    """
    runner = head.create_feature_runner(None)
    weights = [w for w in runner.module.parameters() if w.ndim > 1 and w.dtype == torch.float32]
    try:
        with _enable_gradients(runner, weights):
            features = runner.call_model(runner.copy_to_model((example,)))
            gradients = torch.autograd.grad(features.sum(), weights, allow_unused=True)
    except (DeepShapError, RuntimeError, ValueError):  # the model has run, but not with gradients
        return []
    return [weight for weight, grad in zip(weights, gradients, strict=True) if grad is not None]


def distil_backbone(
    head: Head,
    weights: Sequence[nn.Parameter],
    loader: ViewLoader,
    samples: Sequence[Sample],
    logits: Tensor,
) -> None:
    """Train `weights` in place for one epoch, in eval mode.

    Args:
        head: The last layer, which is not changed.
        weights: From `find_tunable_weights`.
        loader: Loads the views of `samples`.
        samples: The N images to train on.
        logits: (N, outputs) that every view of an image should get.

    Raises:
        DeepShapError: If the model fails.
    """
    runner, device = head.create_feature_runner(loader.batch_size), loader.context.device
    head_weight = head.weight.to(device)
    head_bias = None if head.bias is None else head.bias.to(device)
    targets = compute_probabilities(logits.to(device) / _TEMPERATURE, head.is_exclusive)
    targets_by_name = dict(zip((sample.name for sample in samples), targets, strict=True))
    image_count = int(np.clip(len(samples), _MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT))
    order = np.resize(np.random.default_rng(loader.seed).permutation(len(samples)), image_count)
    optimiser, schedule = _create_optimiser(weights, ceil(image_count / _IMAGES_PER_STEP))
    batches = loader.load_views(
        [samples[index] for index in order.tolist()], _IMAGES_PER_STEP, "fine-tuning"
    )
    with closing(batches):
        for batch in (batch for batch in batches if batch.tensors):
            inputs, loss_weights, view_counts = _select_views(batch.tensors, device)
            expected = torch.stack([targets_by_name[image.sample.name] for image in batch.images])
            expected = expected.repeat_interleave(view_counts, 0)
            row_count = runner.get_rows_per_call((inputs,))
            with _enable_gradients(runner, weights):
                for rows in torch.arange(len(inputs), device=device).split(row_count):
                    features = runner.call_model(runner.copy_to_model((inputs[rows],)))
                    actual = F.linear(features, head_weight, head_bias) / _TEMPERATURE
                    losses = compute_cross_entropy(actual, expected[rows], head.is_exclusive)
                    (losses @ loss_weights[rows]).backward(inputs=weights)
            for weight in weights:
                if weight.grad is not None:
                    weight.grad *= weight != 0  # a pruned weight stays zero
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()


def _select_views(views: list[Tensor], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inputs to train on, their weights in the loss, and their count per image."""
    inputs, is_used = stack_views(views, device)
    is_used[:, 2::2] &= ~is_used[:, 1::2]  # an image that has a shortcut gets no second copy
    is_reference = F.one_hot(is_used[:, 1].long(), len(views)).bool()
    loss_weights = torch.where(is_reference, _REFERENCE_WEIGHT, 1.0)[is_used]
    return inputs[is_used], loss_weights / loss_weights.sum(), is_used.sum(1)


def _create_optimiser(
    weights: Sequence[nn.Parameter], step_count: int
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    """Create Adam with a warm-up and a linear decay.

    The step size is relative, because normalisation layers make each tensor's scale arbitrary.
    Adam's updates to a unit's inputs add up coherently, so a wider layer gets smaller ones.
    """
    scales = [float((w.detach().square().mean() / w[0].numel()).sqrt()) for w in weights]
    optimiser = torch.optim.Adam(
        {"params": [weight], "lr": _LEARNING_RATE * scale}
        for weight, scale in zip(weights, scales, strict=True)
    )
    return optimiser, torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: max(0, min(1, (step + 1) / _WARMUP_STEP_COUNT) - step / step_count)
    )


@contextmanager
def _enable_gradients(runner: ModelRunner, weights: Sequence[nn.Parameter]) -> Iterator[None]:
    frozen = [weight.requires_grad_() for weight in weights if not weight.requires_grad]
    try:
        with runner.preserve_state(), torch.enable_grad():
            yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
