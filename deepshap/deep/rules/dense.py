"""Dense layers: y = W·x + b, so Δy = W·Δx, and multipliers pass down through the same weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepshap.deep.rules.hook import Rule
from deepshap.deep.rules.linear import Linear


class Dense(Linear):
    """The multipliers are the same for every input and reference, so nothing is recorded."""

    def forward(self, *operands: Tensor) -> Tensor:
        return F.linear(operands[0], self.call["weight"], self.call["bias"])

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor:
        return grad @ self.call["weight"]


RULES: dict[Any, Rule] = {torch.ops.aten.linear: Dense}
