"""A user's own rules, written for one input-reference pair at the shapes that the model uses."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.deep.rules.activations import rescale
from deepshap.deep.rules.hook import Hook, Rule, vmap_pairs
from deepshap.deep.rules.linear import Linear
from deepshap.deep.trace.graph import Call
from deepshap.deep.trace.private import Operator, reaches_dispatcher

UserRule = Callable[..., Any] | str
_NAMED_RULES: dict[str, Rule] = {"linear": Linear, "rescale": rescale}


class Custom(Hook):
    """Vectorises a user's function of (grad, x, ref, operator) over all pairs."""

    name, copies = "custom", 1

    def __init__(self, rule: Callable[..., Any], call: Call) -> None:
        super().__init__(call)
        self._rule = rule

    def record(self, out: Tensor, *operands: Tensor) -> Any:
        return operands

    def backward(self, grad: Tensor, x: Any, ref: Any) -> Tensor | list[Tensor]:
        def apply_to_pair(grad: Tensor, *operands: Tensor) -> Any:
            x_and_ref = operands if len(x) == 1 else (operands[: len(x)], operands[len(x) :])
            return self._rule(grad, *x_and_ref, self.call.run)

        return vmap_pairs(apply_to_pair, grad, *x, *ref)


def parse_user_rules(user_rules: Mapping[Operator, UserRule]) -> dict[Operator, Rule]:
    """Convert the `rules=` option to entries of a rule table.

    Raises:
        DeepShapError: If a key is not an operator that can be traced, or a value is not a rule.
    """
    rules: dict[Operator, Rule] = {}
    for op, rule in user_rules.items():
        op_packet = getattr(op, "overloadpacket", op)
        if not hasattr(op_packet, "overloads"):
            raise DeepShapError(
                f"the key {op!r} in rules is not an operator. Use one like torch.ops.aten.cumprod."
            )
        if not reaches_dispatcher(op_packet):
            raise DeepShapError(
                f"a rule for {op_packet} would never apply, since torch decomposes it. "
                "Use the names that DeepExplainer.inspect() lists."
            )
        if not callable(rule) and rule not in list(_NAMED_RULES):
            raise DeepShapError(
                f'the rule for {op_packet} is {rule!r}. Use "linear", "rescale", or a function of '
                "(grad, x, ref, operator)."
            )
        rules[op_packet] = partial(Custom, rule) if callable(rule) else _NAMED_RULES[rule]
    return rules
