"""The table of methods, and the validation of their options."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from deepshap.core.errors import DeepShapError, check_choice, format_option
from deepshap.explainers.blackbox import (
    ExactExplainer,
    KernelExplainer,
    LimeExplainer,
    SamplingExplainer,
)
from deepshap.explainers.deep import DeepExplainer
from deepshap.explainers.gradient import GradientExplainer
from deepshap.explainers.linear import LinearExplainer
from deepshap.explainers.lrp import LRPExplainer
from deepshap.explainers.stepped import SteppedExplainer
from deepshap.models.loader import load_model

_MASKER_OPTIONS = ("segments", "fill")


class Method(NamedTuple):
    """An explainer class, and what the pipeline has to supply to it."""

    explainer_class: Any
    option_names: tuple[str, ...]  # besides those that every explainer takes
    needs_references: bool = False
    needs_masker: bool = False  # a masker has its own fills, which references replace
    segment_count: int | None = None  # overrides the masker's default

    def accepts_option(self, name: str) -> bool:
        """Return whether the `Pipeline` keyword `name` has an effect on this method."""
        if name == "references":
            return self.needs_references or self.needs_masker
        is_masker_option = self.needs_masker and name in _MASKER_OPTIONS
        return is_masker_option or name in (*self.option_names, "batch_size")


METHODS = {
    "deep": Method(
        DeepExplainer,
        ("layer", "max_rule", "activation_rule", "rules", "precision", "compile"),
        needs_references=True,
    ),
    "stepped": Method(SteppedExplainer, ("budget", "segments", "seed"), needs_references=True),
    "gradient": Method(GradientExplainer, ("budget", "seed"), needs_references=True),
    "lrp": Method(LRPExplainer, ("epsilon", "convolutions", "gamma")),
    "kernel": Method(
        KernelExplainer, ("budget", "estimator", "tolerance", "seed"), needs_masker=True
    ),
    "sampling": Method(SamplingExplainer, ("budget", "seed"), needs_masker=True),
    "exact": Method(ExactExplainer, (), needs_masker=True, segment_count=10),  # 1,024 coalitions
    "lime": Method(LimeExplainer, ("budget", "seed"), needs_masker=True),
    "linear": Method(LinearExplainer, (), needs_references=True),
}


@dataclass(frozen=True)
class MethodOptions:
    """The validated choice of method, with the options of its explainer and masker."""

    method_names: tuple[str, ...]  # each is the fallback of the one before
    seed: int
    batch_size: int | None
    explainer: Mapping[str, Any]
    masker: Mapping[str, Any]


def parse_method_options(
    method: str, seed: int, options: Mapping[str, Any], has_references: bool
) -> MethodOptions:
    """Validate the keywords of `Pipeline` that concern the method.

    Raises:
        DeepShapError: If `method` or `seed` is invalid, or no selected method uses an option.
    """
    check_choice("method", method, ("auto", *METHODS))
    if not isinstance(seed, Integral) or not 0 <= seed < 2**63:
        raise DeepShapError(f"{format_option('seed', seed)} is invalid. Use an integer from 0.")
    masker_options = {name: options[name] for name in _MASKER_OPTIONS if name in options}
    method_names: tuple[str, ...]
    if method != "auto":
        method_names = (method,)
    elif "layer" in options:  # no fallback can attribute to an inner layer
        method_names = ("deep",)
    else:
        method_names = ("deep", "kernel") if masker_options else ("deep", "gradient", "kernel")
    for name in [*options, "references"] if has_references else options:
        if name in inspect.signature(load_model).parameters:
            raise DeepShapError(
                f"{name}= is an option of deepshap.load_model. Pass its result as the model."
            )
        if not any(METHODS[method_name].accepts_option(name) for method_name in method_names):
            raise DeepShapError(
                f"{format_option('method', method)} does not use {format_option(name)}. Omit it."
            )
    if "fill" in options and has_references and method != "auto":
        raise DeepShapError(
            f"both {format_option('fill')} and {format_option('references')} specify what replaces "
            "a hidden region. Pass only one of them."
        )
    explainer_options = {name: options[name] for name in options.keys() - masker_options}
    explainer_options["seed"] = int(seed)
    batch_size = explainer_options.pop("batch_size", None)
    return MethodOptions(method_names, int(seed), batch_size, explainer_options, masker_options)
