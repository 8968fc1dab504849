"""A model's last linear layer: finding it, reading its input, and replacing its weights."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepshap.core.errors import DeepShapError, format_exception
from deepshap.core.outputs import OutputSpec
from deepshap.models.classifier import Classifier
from deepshap.runtime.runner import ModelRunner

Layer = nn.Linear | nn.Conv2d

_REMEDY = "Retrain the model with finding.as_transform() as an augmentation instead."


class Head:
    """The layer that computes a model's logits, in a copy of that model.

    Args:
        classifier: The user's model, which is not changed.
        spec: The meaning of its outputs.
        example: A batch of its inputs, on which the layer is verified.

    Attributes:
        classifier: The copy, which `set_parameters` changes.
        name: The layer's name in the copy's module.
        weight: (outputs, features) the original weight, on the CPU in float32.
        bias: (outputs,) the original bias, or None.
        is_exclusive: Whether a softmax follows the layer, and not a sigmoid.

    Raises:
        DeepShapError: If the outputs are not those of a linear layer or a 1×1 convolution.
    """

    def __init__(self, classifier: Classifier, spec: OutputSpec, example: Tensor) -> None:
        if not spec.has_probabilities:
            raise DeepShapError(f"{classifier.name} returns values and no classes. {_REMEDY}")
        try:
            self.classifier = replace(classifier, model=deepcopy(classifier.model))
        except Exception as error:
            raise DeepShapError(
                f"cannot copy {classifier.name} ({format_exception(error):.120}). {_REMEDY}"
            ) from error
        self.runner = ModelRunner(self.classifier.model, classifier.output)
        outputs, calls = _record_calls(self.runner, example)
        layers = [call for call in calls if (len(call[2]), len(call[1].weight)) == outputs.shape]
        error_message = (
            f"the outputs of {classifier.name} are not those of one nn.Linear or 1×1 nn.Conv2d "
            f"with plain weights, so its last layer cannot be refitted. {_REMEDY}"
        )
        if not layers:
            raise DeepShapError(error_message)
        self.name, self._layer, features = layers[-1]
        self.weight = self._layer.weight.detach().flatten(1).cpu().float().clone()
        bias = self._layer.bias
        self.bias = None if bias is None else bias.detach().cpu().float().clone()
        # The negated layer reveals a ReLU behind it, and a weight that another layer shares.
        _negate_parameters(self._layer)
        outputs = torch.cat([outputs, _record_calls(self.runner, example)[0]])
        _negate_parameters(self._layer)
        logits = F.linear(features.cpu(), self.weight, self.bias)
        tolerance = max(1e-3, 8 * torch.finfo(self._layer.weight.dtype).eps) * outputs.abs().max()
        matches = [
            is_exclusive
            for activate, is_exclusive in _get_activations(spec, outputs.shape[1])
            if (activate(torch.cat([logits, -logits])) - outputs).abs().max() <= tolerance
        ]
        if not matches:
            raise DeepShapError(error_message)
        self.is_exclusive = matches[0]

    def create_feature_runner(self, batch_size: int | None) -> ModelRunner:
        """Create a runner that returns the layer's input features instead of the outputs."""
        return ModelRunner(_FeatureExtractor(self.runner, self._layer), None, batch_size)

    @torch.no_grad()
    def set_parameters(self, weight: Tensor, bias: Tensor | None) -> None:
        """Write `weight` (outputs, features) and `bias` into the copy's layer."""
        self._layer.weight.copy_(weight.view_as(self._layer.weight))
        if self._layer.bias is not None and bias is not None:
            self._layer.bias.copy_(bias)


class _FeatureExtractor(nn.Module):
    def __init__(self, runner: ModelRunner, layer: Layer) -> None:
        super().__init__()
        self.module, self.call_model, self.layer = runner.module, runner.model, layer

    def forward(self, inputs: Tensor) -> Tensor:
        features = []
        with self.layer.register_forward_pre_hook(
            lambda *call: features.append(_pool_positions(*call))
        ):
            self.call_model(inputs)
        return features[-1]


def _record_calls(
    runner: ModelRunner, example: Tensor
) -> tuple[Tensor, list[tuple[str, Layer, Tensor]]]:
    """Return the outputs, and each refittable layer that ran exactly once, with its features."""
    names = {layer: name for name, layer in runner.module.named_modules() if _is_refittable(layer)}
    features: dict[Any, list[Tensor]] = {}
    with runner.preserve_state(), ExitStack() as stack:
        for layer in names:
            stack.enter_context(
                layer.register_forward_pre_hook(
                    lambda layer, inputs: features.setdefault(layer, []).append(
                        _pool_positions(layer, inputs)
                    )
                )
            )
        outputs = runner.fetch_scores(runner.call_model(runner.copy_to_model((example,)))).float()
    return outputs, [(names[key], key, rows[0]) for key, rows in features.items() if len(rows) == 1]


@torch.no_grad()
def _negate_parameters(layer: Layer) -> None:
    for parameter in layer.parameters():
        parameter.neg_()


def _is_refittable(layer: nn.Module) -> bool:
    is_pointwise = isinstance(layer, nn.Conv2d) and (layer.kernel_size, layer.groups) == ((1, 1), 1)
    # Pruning and parametrisations compute the weight from other tensors.
    is_plain = "weight" in dict(layer.named_parameters(recurse=False))
    return (is_pointwise or isinstance(layer, nn.Linear)) and is_plain


def _pool_positions(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """Average a layer's input over positions, which commutes with the layer: (N, features)."""
    values = inputs[0].float()
    if isinstance(layer, nn.Conv2d):
        values = values.movedim(-3, -1)
    return values.reshape(len(torch.atleast_2d(values)), -1, values.shape[-1]).mean(1)


def _get_activations(
    spec: OutputSpec, output_count: int
) -> list[tuple[Callable[[Tensor], Tensor], bool]]:
    """List what may lie between the layer and the outputs, and whether it implies a softmax."""
    if spec.returns == "probabilities":
        return [(torch.sigmoid, False), (lambda logits: logits.softmax(1), True)]
    is_exclusive = spec.returns == "logits" and output_count > 1
    return [(lambda logits: logits, is_exclusive), (lambda logits: logits.log_softmax(1), True)]
