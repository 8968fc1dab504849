"""Checking whether a module still has the head that was published under its name.

A module's configuration survives fine-tuning, so only its weights show whether it still applies.
"""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

from deepshap.core.errors import DeepShapError
from deepshap.models.checkpoint import read_checkpoint


def find_local_file(origin: str, *names: str) -> Path | None:
    """Return the first of `names` in the directory `origin`, or in that repository's cache."""
    repository, _, revision = origin.partition("@")
    for name in names:
        path: object = str(Path(origin, name))
        if not Path(origin).is_dir():
            with suppress(ValueError):  # a deleted directory is not a valid repository name
                path = try_to_load_from_cache(repository, name, revision=revision or None)
        if isinstance(path, str) and Path(path).is_file():
            return Path(path)
    return None


def find_published_weights(origin: str) -> Path | None:
    """Return the weights file of a directory or a cached repository, if it is on this machine."""
    return find_local_file(origin, "model.safetensors", "pytorch_model.bin")


def get_last_matrix(head: object) -> Tensor | None:
    """Return the weight of a head's last layer, which has one row per class."""
    heads = nn.ModuleList(head) if isinstance(head, tuple) else head  # a distilled model has two
    weights = heads.parameters() if isinstance(heads, nn.Module) else ()
    return next((weight for weight in reversed(list(weights)) if weight.ndim > 1), None)


def has_published_head(model: nn.Module, head: object, origin: str) -> bool:
    """Return whether `head`, or a backbone's last layer, equals the local copy of `origin`."""
    weight = get_last_matrix(model if head is None or isinstance(head, nn.Identity) else head)
    if weight is None or not origin or (path := find_published_weights(origin)) is None:
        return False
    with suppress(DeepShapError):
        tensors = (saved.value for saved in read_checkpoint(path).tensors.values())
        return any(t.shape == weight.shape and t.to(weight).equal(weight) for t in tensors)
    return False
