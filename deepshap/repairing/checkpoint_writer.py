"""The repaired checkpoint: the user's file with other values for the weights that changed."""

import io
import os
from functools import reduce
from operator import getitem
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from deepshap.core.errors import DeepShapError, format_option
from deepshap.models.checkpoint import is_safetensors_file, read_checkpoint, read_checkpoint_content


class CheckpointWriter:
    """Writes `module` to `out` in the layout of its checkpoint, or else as a plain state dict.

    Args:
        out: The output directory.
        module: The model that is being repaired.
        layer_name: The name of its last layer.
        weights: The checkpoint from which `module` was loaded, if it is known.
        weights_key: The entry of that checkpoint.

    Raises:
        DeepShapError: If the file to be written exists, or the checkpoint's layer is pruned.
    """

    def __init__(
        self,
        out: Path,
        module: nn.Module,
        layer_name: str,
        weights: Path | None,
        weights_key: str | None,
    ) -> None:
        self.path = out / f"repaired{weights.suffix if weights else '.pt'}"
        if os.path.lexists(self.path):
            raise DeepShapError(
                f"{self.path} exists, and a repair never replaces a checkpoint. "
                f"Move that file, or set {format_option('out')} to another directory."
            )
        self._module, self._weights, self._weights_key = module, weights, weights_key
        saved = read_checkpoint(weights, weights_key).match_tensors(module) if weights else {}
        keys = dict(module.get_submodule(layer_name).named_parameters(layer_name))
        if any(saved[key].location[-1].endswith("_orig") for key in keys if key in saved):
            raise DeepShapError(
                f"the last layer in {weights} has a pruning mask, which a refit would not keep. "
                "Retrain the model with finding.as_transform() as an augmentation instead."
            )

    def write_checkpoint(self) -> None:
        """Write the module's current weights. An interruption leaves no partial checkpoint."""
        partial_path = self.path.with_name(f".{os.urandom(8).hex()}.partial")
        try:
            partial_path.write_bytes(self._encode_checkpoint())
            partial_path.replace(self.path)
        finally:
            partial_path.unlink(missing_ok=True)

    def _encode_checkpoint(self) -> bytes:
        if self._weights is None:
            content = self._module.state_dict()
            content.update({key: tensor.cpu() for key, tensor in content.items()})
        else:
            content = read_checkpoint_content(self._weights)
            saved = read_checkpoint(self._weights, self._weights_key).match_tensors(self._module)
            for name, parameter in self._module.named_parameters(remove_duplicate=False):
                original, (*parents, key) = saved[name]
                if not torch.equal(parameter.cpu(), original.to(parameter.dtype)):
                    reduce(getitem, parents, content)[key] = parameter.data.to(original, copy=True)
            if is_safetensors_file(self._weights):
                with safetensors.safe_open(self._weights, "pt") as source:
                    return safetensors.torch.save(content, source.metadata())
        torch.save(content, file := io.BytesIO())
        return file.getvalue()
