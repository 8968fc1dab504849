"""DeepLIFT's RevealCancel rule, for a dense or convolution layer and the activation after it."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deepshap.deep.rules import activations
from deepshap.deep.rules.convolution import Convolution
from deepshap.deep.rules.dense import Dense
from deepshap.deep.rules.hook import Hook, midpoint
from deepshap.deep.rules.linear import transform_weights
from deepshap.deep.rules.patterns import is_activation, is_reshape, merge_pairs
from deepshap.deep.trace.graph import Call, Graph, flatten_leaves
from deepshap.deep.trace.private import Operator

aten = torch.ops.aten

_LAYERS = {aten.linear: Dense, aten.convolution: Convolution}


def run_activated_layer(x: Tensor, layer: Call, activation: Call) -> Tensor:
    """Run a dense or convolution `layer` and its `activation` as one operator."""
    return activation.run(layer.run(x))


class RevealCancel(Hook):
    """A unit's positive and negative terms w·Δx are two players, which get Shapley values.

    Rescale sees only their sum, so it misses terms that cancel, as in min(a, b) = a − relu(a − b).
    """

    name, copies = "reveal-cancel", 2
    parts: Sequence[Any]

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        layer, activation = call["layer"], call["activation"]
        hook_class = _LAYERS[layer.op_packet]
        unbiased = hook_class(replace(layer, args=layer.args | {"bias": None}))
        rescale = activations.RULES.get(activation.op_packet, activations.select_pointwise_hook)
        self.parts = hook_class(layer), transform_weights(unbiased, torch.abs), rescale(activation)

    def forward(self, *operands: Tensor) -> Tensor:
        return self.run_and_record(operands)[0]

    def run_and_record(self, operands: Sequence[Tensor]) -> tuple[Tensor, Any]:
        layer, _, activation = self.parts
        z = layer.forward(*operands)
        return activation.forward(z), [operands[0], z]

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        (x, z), (ref, ref_z) = x, ref
        layer, absolute, activation = self.parts
        half_spread = absolute.forward((x - ref).abs()) / 2
        points = z, ref_z, midpoint(z, ref_z) + half_spread, midpoint(z, ref_z) - half_spread
        both, neither, positive, negative = (
            activation.run_and_record([point])[1] for point in points
        )

        def compute_mean_secant(*intervals: tuple[Any, Any]) -> Tensor:
            return midpoint(*(activation.backward(grad, *endpoints) for endpoints in intervals))

        up = compute_mean_secant((positive, neither), (both, negative))
        down = compute_mean_secant((negative, neither), (both, positive))
        # A term takes `up` where w and Δx share their sign, and `down` where they do not.
        mean = layer.backward(midpoint(up, down), None, None)
        return mean + (x - ref).sign() * absolute.backward((up - down) / 2, None, None)


def join_layers(graph: Graph, spared: Container[Operator]) -> Graph:
    """Merge each layer with the activation that is its only reader, unless either is `spared`."""

    def join_pair(layer: Call, activation: Call) -> list[Call] | None:
        has_constant_weights = layer.op_packet in _LAYERS and layer.operands == [layer["input"]]
        if not (
            has_constant_weights
            and is_activation(activation)
            and activation.out.shape == layer.out.shape
        ):
            return None
        if activation.op_packet in spared or layer.op_packet in spared:
            return None
        args = {"x": layer["input"], "layer": layer, "activation": activation}
        return [replace(activation, op=run_activated_layer, args=args)]

    return merge_pairs(merge_pairs(graph, _activate_before_view), join_pair)


def _activate_before_view(view: Call, activation: Call) -> list[Call] | None:
    """A dense layer on tokens ends in a view, which would separate it from its activation."""
    steps = activation.args.get("steps", [activation])
    has_tensor_argument = any(
        isinstance(leaf, Tensor) for step in steps for leaf in flatten_leaves(step.args)
    )
    if has_tensor_argument or not (is_reshape(view) and is_activation(activation)):
        return None
    flat = replace(activation.out, shape=view["self"].shape)
    return [
        replace(activation, args=activation.bind_operands([view["self"]]), out=flat),
        replace(view, args=view.bind_operands([flat]), out=activation.out),
    ]
