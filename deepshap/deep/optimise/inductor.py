"""Compiling the recording and backward passes of a batch with TorchInductor."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from deepshap.core.errors import format_exception
from deepshap.deep.trace import private

_MAX_COMPILED_COUNT = 4  # other batch shapes run eagerly, since each takes minutes to compile

Function = Callable[..., Sequence[Tensor]]


class CompilationCache:
    """Compiles calls that recur. All other tensors that a function reads become constants."""

    def __init__(self) -> None:
        self._called: set[Hashable] = set()
        self._compiled: dict[Hashable, Function | None] = {}

    def call_function(
        self, key: Hashable, function: Function, arguments: list[Tensor]
    ) -> Sequence[Tensor]:
        """Return `function(*arguments)`, compiled from the second call with equal shapes.

        Args:
            key: Identifies everything that the function depends on, other than its arguments.
            function: Computes on the device of the first argument.
            arguments: Tensors on any device.
        """
        arguments = [argument.to(arguments[0].device).contiguous() for argument in arguments]
        key = key, *((argument.shape, argument.dtype) for argument in arguments)
        is_due = key in self._called and key not in self._compiled
        self._called.add(key)
        if is_due and len(self._compiled) < _MAX_COMPILED_COUNT:
            self._compiled[key] = _compile_function(function, arguments)
        return (self._compiled.get(key) or function)(*arguments)


def _compile_function(function: Function, arguments: list[Tensor]) -> Function | None:
    try:
        return private.compile_with_inductor(function, arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # such as a missing C compiler, or a rule that reads values
        logging.getLogger("deepshap").warning(
            f"Deep SHAP continues without compilation ({format_exception(error)})."
        )
        return None
