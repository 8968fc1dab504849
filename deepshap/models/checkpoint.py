"""Reading a checkpoint without executing pickled code, and loading it strictly into a model."""

import argparse
import pickle
import pkgutil
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from deepshap.core.errors import DeepShapError, format_exception, format_option
from deepshap.models.label_files import LABEL_KEYS, ClassOrder, read_labels
from deepshap.runtime.process_state import share_override

# What training scripts save beside the weights: paths, NumPy metrics, and defaultdict's factories.
_IGNORED_GLOBALS = (
    *(f"pathlib.{m}{kind}Path" for m in ("", "_local.") for kind in ("Posix", "Windows")),
    *(f"numpy.{m}.multiarray.{f}" for m in ("core", "_core") for f in ("scalar", "_reconstruct")),
    *(f"numpy.{name}" for name in ("dtype", "ndarray")),
    *(f"builtins.{name}" for name in ("list", "dict", "int", "float", "str")),
)
_MAX_DEPTH = 4  # of nested dicts
_LAYER_KEY = re.compile(r"(^|\.)(weight|bias)(_orig)?$")
# Vectors in a trainer's state dict that only training reads, such as a loss's class weights.
_TRAINING_ONLY_KEY = re.compile(r"loss|criterion|n_averaged$")


class _Placeholder:
    """Replaces one of `_IGNORED_GLOBALS` during unpickling, so that its code does not run.

    It is pickled again as the call that it replaced, so that a rewritten file loses nothing.
    """

    global_name: ClassVar[str]

    def __init__(self, *arguments: Any) -> None:
        self._arguments, self._state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self._state = state

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (_resolve_global(a) if isinstance(a, type) else a for a in self._arguments)
        return _resolve_global(type(self)), tuple(arguments), self._state


_PLACEHOLDERS: list[Any] = [
    type("Placeholder", (_Placeholder,), {"global_name": name}) for name in _IGNORED_GLOBALS
]


def _resolve_global(placeholder: Any) -> Any:
    name = getattr(placeholder, "global_name", "").replace("_local.", "")
    return pkgutil.resolve_name(name) if name else placeholder


class SavedTensor(NamedTuple):
    """A tensor in a checkpoint, and the keys that lead to it through the nested dicts."""

    value: Tensor
    location: tuple[Any, ...]  # such as ("state_dict", "module.fc.weight")


@dataclass(frozen=True)
class Checkpoint:
    """The weights and class names in a checkpoint file."""

    path: Path
    tensors: dict[str, SavedTensor]  # by location joined with dots, relative to `weights_key`
    weights_key: str | None
    labels: tuple[str, ...] | None
    class_order: ClassOrder  # how the training script sorted the class directories

    def format_name(self) -> str:
        """Return the file's name, and the chosen entry if there is one."""
        return ", ".join(filter(None, (self.path.name, self.weights_key)))

    def match_tensors(self, model: nn.Module) -> dict[str, SavedTensor]:
        """Return the saved tensors by their keys in `model.state_dict()`.

        Prefixes that all weights share, such as "state_dict." and "module.", are removed. A weight
        of `torch.nn.utils.prune` is multiplied by its mask, and has the location of `weight_orig`.
        Tensors that the model lacks stay in the result, so that a strict load reports them.
        """
        model_keys = {_strip_compile_prefix(key): key for key in model.state_dict()}
        tensors = dict(self.tensors)
        for key, saved in self.tensors.items():
            mask_key = key.removesuffix("_orig") + "_mask"
            is_pruned = key.endswith("_orig") and mask_key in tensors
            if is_pruned and not key.endswith(tuple(model_keys)):  # the model may be pruned too
                value = tensors.pop(key).value * tensors.pop(mask_key).value
                tensors[key.removesuffix("_orig")] = SavedTensor(value, saved.location)

        prefix = ""
        while not any(prefix + key in tensors for key in model_keys):
            weights = [k for k, saved in tensors.items() if not _is_training_only(k, saved.value)]
            parts = {key.removeprefix(prefix).partition(".")[:2] for key in weights}
            if len(parts) != 1 or not (part := parts.pop())[1]:
                break
            prefix += "".join(part)
        matched, first_key = {}, next(iter(model_keys), "")
        for key, saved in tensors.items():
            name = key.removeprefix(prefix)
            # weights_key="." chooses the top level over a copy such as "ema.".
            is_copy = self.weights_key and f"{name.partition('.')[0]}.{first_key}" in tensors
            if name in model_keys or not (is_copy or _is_training_only(key, saved.value)):
                matched[model_keys.get(name, name)] = saved
        return matched

    def load_into(self, model: nn.Module) -> None:
        """Load every weight into `model`.

        Raises:
            DeepShapError: If a weight is missing, unexpected or of another shape. A partly loaded
                model would give wrong results without any sign.
        """
        state = OrderedDict((key, saved.value) for key, saved in self.match_tensors(model).items())
        vars(state).update(vars(model.state_dict()))  # MNASNet needs the layers' version metadata
        try:
            missing, unexpected = model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            problem = str(error).splitlines()[1].strip().rstrip(".")
        else:
            missing = [key for key in missing if not key.endswith("num_batches_tracked")]
            problem = " and ".join(
                f"{len(keys)} {kind}, such as {keys[0]}"
                for keys, kind in ((missing, "missing"), (unexpected, "unexpected"))
                if keys
            )
        if problem:
            raise DeepShapError(
                f"the weights in {self.path} do not fit the model ({problem}). "
                f"{self._describe_remedy(model)}"
            )

    def _describe_remedy(self, model: nn.Module) -> str:
        first_key = _strip_compile_prefix(next(iter(model.state_dict()), ""))
        paths = (f".{self.weights_key or ''}.{key}" for key in self.tensors)
        prefixes = [p.removesuffix(first_key) for p in paths if p.endswith(f".{first_key}")]
        choices = " or ".join(format_option("weights_key", p.strip(".") or ".") for p in prefixes)
        if len(prefixes) > 1:
            return (
                f"If it holds several copies, such as averaged weights, choose {choices:.300}. If "
                "they are parts of one model, pass a factory that builds it, as file.py:function."
            )
        if prefixes and first_key not in self.match_tensors(model):
            return (
                "Pass a factory that builds the whole model, as file.py:function, or, if the other "
                f"weights do not affect its predictions, pass {choices}."
            )
        return (
            f"Pass the architecture and the {format_option('size')} that they were trained with, "
            "or a factory as file.py:function."
        )


def read_checkpoint(path: Path, weights_key: str | None = None) -> Checkpoint:
    """Read a checkpoint without executing pickled code.

    Args:
        path: A safetensors file, or a file written by `torch.save`.
        weights_key: The entry or prefix to use, such as "state_dict_ema"; "." is the top level.

    Raises:
        DeepShapError: If the file cannot be read safely, or has no weights under `weights_key`.
    """
    content = read_checkpoint_content(path)
    dicts = list(_walk_dicts(content))
    # The other dicts hold optimiser state or metrics.
    state_dicts = [entry for entry in dicts if any(map(_LAYER_KEY.search, map(str, entry[1])))]
    tensors = {
        _strip_compile_prefix(".".join(map(str, (*keys, key)))): SavedTensor(value, (*keys, key))
        for keys, entries in state_dicts or dicts
        for key, value in entries.items()
        if isinstance(value, Tensor)
    }
    if not tensors:
        raise DeepShapError(
            f"{path} holds no state dict. Save it with torch.save(model.state_dict(), path)."
        )
    prefix = f"{(weights_key or '').strip('.')}.".lstrip(".")
    chosen = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    if not chosen:
        roots = list(dict.fromkeys(key.partition(".")[0] for key in tensors))
        raise DeepShapError(
            f"{path} has no weights under {format_option('weights_key', weights_key)}. "
            f"Start it with one of: {', '.join(roots[:8])}."
        )
    labels = _find_labels([entries for _, entries in dicts], chosen)
    return Checkpoint(path, chosen, weights_key, labels, _get_class_order(content))


def is_torchscript_file(path: Path) -> bool:
    """Return whether `path` was written by `torch.jit.save`."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())


def is_safetensors_file(path: Path) -> bool:
    """Return whether `path` starts with a safetensors header."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_checkpoint_content(path: Path) -> Any:
    """Return everything in a checkpoint, without executing pickled code.

    Raises:
        DeepShapError: If the file cannot be read safely.
    """
    safe_globals: Any = [
        *((placeholder, placeholder.global_name) for placeholder in _PLACEHOLDERS),
        (_create_dict, "collections.defaultdict"),
        argparse.Namespace,
    ]
    if is_torchscript_file(path):
        raise DeepShapError(
            f"{path} is a TorchScript model, not a state dict. Pass it as the model, "
            f"without {format_option('weights')}."
        )
    try:
        if is_safetensors_file(path):
            return safetensors.torch.load_file(path)
        with (
            path.open("rb") as file,
            share_override("globals", lambda: torch.serialization.safe_globals(safe_globals)),
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        match = re.search(r"GLOBAL (\S+)", str(error))
        raise DeepShapError(
            f"{path} holds {f'a pickled {match[1]}' if match else 'more than tensors'}, and "
            "loading it could run code. If you trust the file, open it with torch.load(path, "
            "weights_only=False), and save only the model's state dict with torch.save."
        ) from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or format_exception(error)
        raise DeepShapError(
            f"cannot read the weights in {path} ({reason}). Pass safetensors or a state dict."
        ) from None


def _create_dict(*_: object) -> dict[Any, Any]:
    return {}


def _walk_dicts(
    content: Any, keys: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Mapping[Any, Any]]]:
    if isinstance(content, Mapping) and len(keys) < _MAX_DEPTH:
        yield keys, content
        for key, value in content.items():
            yield from _walk_dicts(value, (*keys, key))


def _find_labels(
    dicts: list[Mapping[Any, Any]], tensors: dict[str, SavedTensor]
) -> tuple[str, ...] | None:
    """Return the saved class names, if they are unambiguous and a layer has as many outputs."""
    candidates = set()
    for value in (entries.get(key) for entries in dicts for key in LABEL_KEYS):
        if isinstance(value, Mapping | list | tuple):
            with suppress(DeepShapError):
                candidates.add(read_labels(value))
    if len(candidates) != 1:
        return None
    labels = candidates.pop()
    output_counts = {len(saved.value) for saved in tensors.values() if saved.value.ndim > 1}
    is_binary = len(labels) == 2 and 1 in output_counts
    return labels if is_binary or len(labels) in output_counts else None


def _get_class_order(content: Mapping[Any, Any]) -> ClassOrder:
    """Return the sort key that numbered the class directories during training."""
    is_from_timm_script = {"arch", "state_dict"} <= content.keys() and content.get("version") == 2
    args = content.get("args")
    if not is_from_timm_script or str(getattr(args, "dataset", "")).startswith("torch/"):
        return str
    from timm.utils import natural_key

    return _refuse_class_order if getattr(args, "class_map", None) else natural_key


def _refuse_class_order(_: str) -> None:
    raise DeepShapError(
        "the checkpoint was trained with a timm class map, so directory names do not give the "
        f"order of its classes. Pass that file, as in {format_option('labels', 'class_map.txt')}."
    )


def _is_training_only(key: str, tensor: Tensor) -> bool:
    return tensor.ndim < 2 and _TRAINING_ONLY_KEY.search(key) is not None


def _strip_compile_prefix(key: str) -> str:
    return key.replace("_orig_mod.", "")  # torch.compile can wrap any part of a model
