"""Which module is running during capture, and what the layers named by `layer=` return."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from torch import Tensor, nn

from deepshap.core.errors import DeepShapError
from deepshap.deep.trace import private
from deepshap.deep.trace.aliases import Content
from deepshap.deep.trace.graph import Value, flatten_leaves

Layer = str | nn.Module


class LayerTracker:
    """Tracks the running modules of `model`, and the outputs of `source_layers`.

    Raises:
        DeepShapError: If `model` has no layer with one of the given names.
    """

    def __init__(self, model: nn.Module, source_layers: Sequence[Layer]) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._running: list[nn.Module] = []
        self._outputs: dict[nn.Module, list[Any]] = {
            _resolve_layer(model, layer): [] for layer in source_layers
        }

    def get_current_layer(self) -> tuple[str, str]:
        """Return the name and the type of the innermost running layer."""
        if not self._running:
            return "the model", "function"
        return self._get_name(self._running[-1]), type(self._running[-1]).__name__

    @contextmanager
    def track_modules(self, read_content: Callable[[Tensor], Content]) -> Iterator[None]:
        """Install global forward hooks for this thread, so that the model is not modified."""
        thread = threading.get_ident()

        def on_enter(module: nn.Module, _: Any) -> None:
            if threading.get_ident() != thread:
                return
            if self._names.get(module) == "":  # the root module starts, possibly for a retry
                self._outputs = {layer: [] for layer in self._outputs}
            self._running.append(module)

        def on_exit(module: nn.Module, arguments: Any, output: Any) -> Any:
            if threading.get_ident() != thread:
                return None
            if module in self._outputs:
                # In eval mode Dropout returns its argument, which other paths may also read.
                is_inplace = getattr(module, "inplace", False)
                if not is_inplace and any(output is tensor for tensor in arguments):
                    output = output.clone()
                first = next(
                    (leaf for leaf in flatten_leaves(output) if isinstance(leaf, Tensor)), None
                )
                with private.disable_dispatch():
                    self._outputs[module].append(None if first is None else read_content(first))
            self._running.pop()
            return output

        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(on_enter),
            hooks.register_module_forward_hook(on_exit, always_call=True),
        ):
            yield

    def get_source_values(self) -> tuple[Value, ...]:
        """Return the first output tensor of each source layer.

        Raises:
            DeepShapError: If a layer did not run exactly once, or its output does not vary.
        """
        for module, outputs in self._outputs.items():
            if len(outputs) != 1:
                hint = "" if outputs else " (the layers of a scripted or exported model never do)"
                raise DeepShapError(
                    f"layer {self._get_name(module)!r} ran {len(outputs)} times in one pass. "
                    f"Name a layer that runs once{hint}."
                )
            if not isinstance(outputs[0], Value) or not outputs[0].dtype.is_floating_point:
                raise DeepShapError(
                    f"layer {self._get_name(module)!r} returns no floating-point tensor that "
                    "depends on the input. Name another layer."
                )
        return tuple(outputs[0] for outputs in self._outputs.values())

    def _get_name(self, module: nn.Module) -> str:
        return self._names.get(module) or type(module).__name__


def _resolve_layer(model: nn.Module, layer: Layer) -> nn.Module:
    if isinstance(layer, nn.Module):
        return layer
    layers = dict(model.named_modules(remove_duplicate=False))
    if str(layer) not in layers:
        suggestions = get_close_matches(str(layer), layers, n=3, cutoff=0.3)
        raise DeepShapError(
            f"the model has no layer {layer!r}. Use a name from model.named_modules()"
            + (f", such as {', '.join(map(repr, suggestions))}." if suggestions else ".")
        )
    return layers[str(layer)]
