"""The Deep SHAP rule table, assembled from one module per family of layers."""

from collections.abc import Mapping
from typing import Any

from deepshap.deep.rules import (
    activations,
    attention,
    convolution,
    dense,
    linear,
    maxpool,
    norms,
    products,
    ranking,
    recurrent,
    softmax,
)
from deepshap.deep.rules.hook import Rule, RuleTable
from deepshap.deep.rules.max_shap import ShapleyMax
from deepshap.deep.rules.reveal_cancel import RevealCancel, run_activated_layer
from deepshap.deep.trace.private import Operator

MAX_RULES = {"cross": maxpool.CrossMax, "shapley": ShapleyMax}
ACTIVATION_RULES = {"rescale": {}, "reveal_cancel": {run_activated_layer: RevealCancel}}

_FAMILIES = (
    *(dense, convolution, linear, activations, maxpool, ranking),
    *(products, softmax, attention, norms, recurrent),
)


def build_deep_shap_table(
    max_rule: str, custom: Mapping[Operator, Rule], activation_rule: str = "rescale"
) -> RuleTable:
    """Return the rules and rewrites of all families.

    Args:
        max_rule: A key of `MAX_RULES`.
        custom: The user's rules, which replace the built-in rule and rewrite of their operator.
        activation_rule: A key of `ACTIVATION_RULES`.
    """
    rules: dict[Operator, Rule] = {}
    rewrites: dict[Operator, Any] = {}
    for family in _FAMILIES:
        rules |= getattr(family, "RULES", {})
        rewrites |= getattr(family, "REWRITES", {})
    rules |= dict.fromkeys(maxpool.POOLS, MAX_RULES[max_rule]) | ACTIVATION_RULES[activation_rule]
    rewrites = {op: rewrite for op, rewrite in rewrites.items() if op not in custom}
    return RuleTable(
        {**rules, **custom}, activations.select_pointwise_hook, rewrites, frozenset(custom)
    )
