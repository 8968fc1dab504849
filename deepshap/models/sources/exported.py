"""Models whose architecture and weights are in one file: torch's .pt2 exports, and ONNX."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepshap.core.axes import has_channels_last
from deepshap.core.errors import DeepShapError
from deepshap.models.classifier import Classifier

_ONNX_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
}
_PLACEHOLDER_SIDE = 224  # replaces a dynamic axis while the channel axis is identified


def load_pt2(path: Path, device: str | torch.device) -> Classifier:
    """Load a file written by `torch.export.save` onto `device`.

    Raises:
        DeepShapError: If `path` does not exist or is not an export.
    """
    if not zipfile.is_zipfile(path):
        problem = "is not an export" if path.exists() else "does not exist"
        raise DeepShapError(f"{path} {problem}. Write it with torch.export.save.")
    from torch.export.passes import move_to_device_pass  # the graph names devices too

    module = move_to_device_pass(torch.export.load(path), device).module()
    # Attention's result has other strides on another device, with which a view can fail.
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default
    module.recompile()
    example = module.graph.find_nodes(op="placeholder")[0].meta.get("val")
    shape = example.shape[1:] if isinstance(example, Tensor) else ()
    return Classifier(module, path.name, declared_shape=_get_declared_shape(shape))


def load_onnx(path: Path) -> Classifier:
    """Load an ONNX file as a black-box model.

    Raises:
        DeepShapError: If ONNX Runtime or the file is missing, or the input is not one float batch.
    """
    model = OnnxModel(path)
    shape = _get_declared_shape(model.shape)
    return Classifier(model, path.name, declared_shape=shape, is_black_box=True)


class OnnxModel:
    """An ONNX file as a function of a batch of any size, channels first, run on the CPU."""

    def __init__(self, path: Path) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise DeepShapError(
                f"{path} needs ONNX Runtime. Run: pip install onnxruntime"
            ) from None
        if not path.is_file():
            raise DeepShapError(f"{path} does not exist. Check the path.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # errors are raised as exceptions instead of being logged
        # Between calls its threads would spin on the cores that torch needs for masking.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in _ONNX_TYPES or len(inputs[0].shape) < 2:
            signature = ", ".join(f"{node.name}: {node.type} {node.shape}" for node in inputs)
            raise DeepShapError(
                f"{path} takes {signature}. Export it with one batch of floats as input."
            )
        (self._input,) = inputs
        batch_size, *shape = self._input.shape
        self._batch_size = batch_size if isinstance(batch_size, int) and batch_size > 0 else None
        sides = [side if isinstance(side, int) else _PLACEHOLDER_SIDE for side in shape]
        self._channels_last = has_channels_last(sides)  # as Keras exports
        self.shape = [shape[-1], *shape[:-1]] if self._channels_last else shape

    def __call__(self, batch: Tensor) -> Tensor | dict[str, Tensor]:
        batch = torch.as_tensor(batch)
        if self._channels_last and batch.shape[1] == self.shape[0]:
            batch = batch.movedim(1, -1)
        inputs = np.ascontiguousarray(batch.numpy(force=True), _ONNX_TYPES[self._input.type])
        size = self._batch_size or len(inputs)
        results = [self._run_batch(inputs[i : i + size], size) for i in range(0, len(inputs), size)]
        outputs = [torch.from_numpy(np.concatenate(parts)) for parts in zip(*results, strict=True)]
        names = [node.name for node in self._session.get_outputs()]
        return outputs[0] if len(outputs) == 1 else dict(zip(names, outputs, strict=True))

    def _run_batch(self, inputs: np.ndarray, size: int) -> list[np.ndarray]:
        """Run the session on `inputs`, padded to `size` rows by repetition."""
        padded = inputs if len(inputs) == size else np.resize(inputs, (size, *inputs.shape[1:]))
        outputs = self._session.run(None, {self._input.name: padded})
        return [np.reshape(output, (size, -1))[: len(inputs)] for output in outputs]


def _get_declared_shape(shape: Sequence[Any]) -> tuple[int | None, ...]:
    """Return an image's or a volume's shape, with None for each dynamic axis."""
    sides = tuple(side if isinstance(side, int) else None for side in shape)
    return sides if len(sides) in (3, 4) else ()
