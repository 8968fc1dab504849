"""Layer-wise relevance propagation, as another table of rules.

A value's relevance is the value times its multiplier, so LRP is DeepLIFT from a reference of zero
activations at every layer. No rule here reads the recorded reference.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deepshap.deep.rules import build_deep_shap_table
from deepshap.deep.rules.convolution import Convolution
from deepshap.deep.rules.dense import Dense
from deepshap.deep.rules.hook import Hook, RuleTable
from deepshap.deep.rules.linear import Linear, transform_weights
from deepshap.deep.rules.norms import subtract_mean
from deepshap.deep.rules.patterns import divide_by_scale, is_activation
from deepshap.deep.trace.graph import Call

aten = torch.ops.aten


def _stabilise_denominator(z: Tensor, epsilon: float) -> Tensor:
    return z + torch.where(z >= 0, epsilon, -epsilon)


class _DelegatingHook(Hook):
    """Runs a call through its Deep SHAP hook, `parts[0]`, and replaces the backward pass."""

    copies = 2

    def __init__(self, *parts: Hook) -> None:
        super().__init__(parts[0].call)
        self.parts = parts

    def forward(self, *operands: Tensor) -> Tensor:
        return self.parts[0].forward(*operands)


class Gradient(_DelegatingHook):
    """With the input as its own reference, a Deep SHAP rule is the gradient.

    A maximum's relevance therefore goes to the largest element. Each factor of a product gets half.
    """

    name = "gradient"

    def run_and_record(self, operands: Sequence[Tensor]) -> tuple[Tensor, Any]:
        return self.parts[0].run_and_record(operands)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Any:
        is_product = self.call.op_packet in (aten.mul, aten.mm, aten.bmm)
        return self.parts[0].backward(grad / 2 if is_product else grad, x, x)


class FixedScale(Gradient):
    """A norm is linear if its σ is treated as a constant."""

    name = "fixed σ"

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Any:
        _, sigma = x
        multipliers = (grad / sigma).to(grad.dtype)
        if self.call.op is divide_by_scale:
            return [multipliers, torch.zeros_like(grad)]
        return subtract_mean(multipliers)


class Identity(_DelegatingHook):
    """An activation's relevance passes unchanged."""

    name = "identity"

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        return (out / operands[0]).nan_to_num_(0, 0, 0)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        return grad * x


class Epsilon(_DelegatingHook):
    """Relevance in proportion to contributions; ε absorbs it where they nearly cancel."""

    name = "epsilon"

    def __init__(self, layer: Hook, epsilon: float) -> None:
        super().__init__(layer)
        self._epsilon = epsilon

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        return out / _stabilise_denominator(out, self._epsilon)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Any:
        return self.parts[0].backward(grad * x, None, None)


class Gamma(_DelegatingHook):
    """Contributions that share the output's sign count 1 + γ times. z+ keeps only positive ones."""

    name, copies = "gamma", 3

    def __init__(self, layer: Hook, epsilon: float, gamma: float | None) -> None:
        def boost_weights(**sign: float) -> Hook:
            if gamma is None:
                return transform_weights(layer, lambda w: w.clamp(**sign))
            return transform_weights(layer, lambda w: w + gamma * w.clamp(**sign))

        super().__init__(layer, boost_weights(min=0), boost_weights(max=0))
        self._epsilon, self._z_plus = epsilon, gamma is None

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        (x,), (_, up, down) = operands, self.parts
        positive, negative, zero = x.clamp(min=0), x.clamp(max=0), torch.zeros_like(x[:, :1])

        def compute_ratio(same: Hook, opposite: Hook) -> Tensor:
            # Subtracting the output for zero removes the second pass's bias.
            z = same.forward(positive) + opposite.forward(negative) - opposite.forward(zero)
            return out / _stabilise_denominator(z, self._epsilon)

        if self._z_plus:
            return x > 0, compute_ratio(up, down), None
        return x > 0, compute_ratio(up, down) * (out > 0), compute_ratio(down, up) * (out < 0)

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        (is_positive, positive_ratio, negative_ratio), (_, up, down) = x, self.parts

        def propagate_ratio(ratio: Tensor, *layers: Hook) -> Tensor:
            results: list[Any] = [layer.backward(grad * ratio, None, None) for layer in layers]
            return torch.where(is_positive, results[0], results[1])

        total = propagate_ratio(positive_ratio, up, down)
        return (
            total if negative_ratio is None else total + propagate_ratio(negative_ratio, down, up)
        )


def build_lrp_table(epsilon: float, convolutions: str, gamma: float) -> RuleTable:
    """Return the rule table of LRP. The arguments are those of `LRPExplainer`."""
    deep_shap_table = build_deep_shap_table("cross", {})

    def select_hook(call: Call) -> Hook:
        inner = deep_shap_table.create_hook(call)
        if isinstance(inner, Convolution) and convolutions != "epsilon":
            return Gamma(inner, epsilon, gamma if convolutions == "gamma" else None)
        if isinstance(inner, Convolution | Dense):
            return Epsilon(inner, epsilon)
        if isinstance(inner, Linear) or inner.name is None:
            return inner
        if call.op_packet in (aten.native_layer_norm, divide_by_scale):
            return FixedScale(inner)
        return Identity(inner) if is_activation(call) else Gradient(inner)

    return RuleTable(
        dict.fromkeys(deep_shap_table.rules, select_hook), select_hook, deep_shap_table.rewrites
    )
