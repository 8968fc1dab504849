"""Models that the user's own code builds."""

import inspect
import sys
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from deepshap.core.errors import DeepShapError, format_option
from deepshap.models.checkpoint import Checkpoint
from deepshap.models.classifier import Classifier
from deepshap.models.initialisation import skip_initialisation
from deepshap.models.input_options import InputOptions
from deepshap.models.sources.registry import describe_module
from deepshap.models.sources.user_code import load_user_object
from deepshap.runtime.device import use_user_default_device
from deepshap.runtime.process_state import preserve_random_state
from deepshap.runtime.runner import unwrap_model

RANDOM_WEIGHTS = "random"  # the value of `weights` that accepts an untrained model


def load_factory_model(
    name: str, checkpoint: Checkpoint | None, allows_random_weights: bool
) -> Classifier:
    """Build the model that "file.py:object" or "package.module:object" names.

    Args:
        name: A module, or a callable that returns a model or a pair (model, preprocess).
        checkpoint: Weights to load into the model.
        allows_random_weights: Whether an untrained model is accepted without a checkpoint.

    Raises:
        DeepShapError: If the code cannot be loaded, or leaves weights randomly initialised.
    """
    needs_own_weights = checkpoint is None and not allows_random_weights
    model, preprocess = _call_factory(name, replaces_weights=not needs_own_weights)
    if needs_own_weights and (random_weights := _find_random_weights(name, model)):
        raise DeepShapError(
            f"{name} returns a model with random weights, such as {random_weights[-1]}. Load it "
            f"with your checkpoint, as in {format_option('weights', 'best.pt')}, or with "
            f"{format_option('weights', RANDOM_WEIGHTS)} to keep them."
        )
    if checkpoint is not None:
        checkpoint.load_into(unwrap_model(model))
    classifier = replace(describe_module(model, name), name=name)
    if checkpoint is not None:
        classifier = replace(classifier, preprocessing=None)
    preprocessing = InputOptions(preprocess).build_preprocessing(classifier)
    return replace(classifier, preprocessing=preprocessing)


def _call_factory(name: str, replaces_weights: bool = False) -> tuple[Any, Any]:
    with use_user_default_device():
        result = load_user_object(name, lambda v: not isinstance(v, nn.Module), replaces_weights)
    model, preprocess = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not callable(model):
        raise DeepShapError(f"{name} returned {model!r:.60}. Make it return the model.")
    # The globals of an imported module belong to the caller, whose model must stay unchanged.
    is_shared = name.rpartition(":")[0] in sys.modules and isinstance(model, nn.Module)
    return deepcopy(model) if is_shared else model, preprocess


def _find_random_weights(name: str, model: Any) -> list[str]:
    """Return the parameters that differ when the factory is given other random numbers."""
    with preserve_random_state():
        torch.rand(1, device="cpu")
        try:
            with skip_initialisation():  # its generator ignores a seed that the factory sets
                rebuilt, _ = _call_factory(name)
        except DeepShapError:  # torch.jit.trace fails under any dispatch mode
            rebuilt, _ = _call_factory(name)
    expected = _get_parameters(rebuilt)
    return [
        key
        for key, weight in _get_parameters(model).items()
        if key in expected and not weight.equal(expected[key].to(weight.device))
    ]


def _get_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Return the parameters of a module, or of the modules that a function refers to."""
    variables: dict[str, Any] = {"": unwrap_model(model)}
    if inspect.isfunction(model):
        closure = inspect.getclosurevars(model)
        variables |= {**closure.globals, **closure.nonlocals}
    return {
        key: weight
        for name, value in variables.items()
        if isinstance(value, nn.Module)
        for key, weight in value.named_parameters(name)
    }
