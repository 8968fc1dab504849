"""Capturing a model's graph by running it on one sample."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from deepshap.core.batch import Batch
from deepshap.core.errors import DeepShapError, UnsupportedModelError, format_exception
from deepshap.deep.trace.graph import Graph, Value
from deepshap.deep.trace.layers import Layer, LayerTracker
from deepshap.deep.trace.recorder import Recorder, Rewrites
from deepshap.runtime.runner import ModelRunner

_EXPORT_METHODS = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__}


def capture_graph(
    runner: ModelRunner,
    sample: Batch,
    varying: Sequence[bool],
    rewrites: Rewrites,
    source_layers: Sequence[Layer] = (),
) -> Graph:
    """Return the graph from the one-row `sample` to the scores.

    Args:
        runner: Calls the model.
        sample: One row per model argument.
        varying: Whether each argument is an input of the graph, rather than a constant.
        rewrites: Decompositions of the operators that have no rule of their own.
        source_layers: Layers whose outputs become the graph's sources, in place of its inputs.

    Raises:
        UnsupportedModelError: If the scores cannot be traced back to the inputs.
        DeepShapError: If a source layer does not exist, or does not run exactly once.
    """
    sample, layers = runner.copy_to_model(sample), LayerTracker(runner.module, source_layers)
    recorder = Recorder(rewrites, layers)
    inputs = tuple(
        recorder.add_input(part) for part, varies in zip(sample, varying, strict=True) if varies
    )
    try:
        with (
            layers.track_modules(recorder.aliases.read_content),
            _ExportDetector(recorder),
            recorder,
        ):
            returned = runner.call_model(sample)
        scores = recorder.aliases.read_content(returned)
    except DeepShapError as error:  # the model has already run without the recorder
        cause = format_exception(error.__cause__ or error)
        raise UnsupportedModelError(f"the model's operators cannot be traced ({cause})") from error
    finally:
        del recorder.aliases  # breaks a reference cycle that would keep tensors alive
    if not isinstance(scores, Value):
        cause = next(iter(recorder.data_dependent_ops), "the model may ignore its input")
        raise UnsupportedModelError(
            f"the scores are not computed from the input by torch operators: {cause}"
        )
    graph = Graph(
        inputs, layers.get_source_values() or inputs, (), scores, tuple(recorder.data_dependent_ops)
    )
    return graph.with_calls(recorder.calls)


class _ExportDetector(TorchFunctionMode):
    """Records where varying values leave torch through a method that calls no operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORT_METHODS and self._recorder.aliases.is_varying(args[0]):
            self._recorder.record_data_dependence("hands a tensor to NumPy or Python")
        return func(*args, **(kwargs or {}))
