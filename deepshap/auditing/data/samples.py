"""The images of an audit, whatever they come from: their names, targets and contents."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from deepshap.core.errors import DeepShapError


class GroundTruthError(DeepShapError):
    """The data's classes do not fit the model's outputs, so that any accuracy would be wrong."""


class LabelSet(NamedTuple):
    """All classes of a multi-label image."""

    classes: tuple[int | str, ...]
    vector_length: int | None = None  # if the classes were given as a multi-hot vector


# An int is a Dataset's class index. A str is a class name, or the text of a table's cell.
Target = int | str | LabelSet | None


@dataclass(frozen=True, slots=True)
class Sample:
    """One image, before it is loaded. It holds only small, picklable values."""

    name: str  # a unique, relative POSIX path without ".."
    path: Path | None = None
    directories: tuple[str, ...] = ()  # those that may name its class, outermost first
    index: int = 0  # among the items of its Dataset or stream
    target: Target = None  # a table's
    columns: Mapping[str, str] = field(default_factory=dict)  # a table's other cells


class LoadedSample(NamedTuple):
    """The content of a `Sample`."""

    image: Path | Image.Image | Tensor
    target: Target = None
    columns: Mapping[str, str] = {}
    original: Image.Image | None = None  # the image that `DataSource.transform` made `image` from
    orientation: int = 1  # the EXIF orientation that the Dataset did not apply


def load_file_sample(sample: Sample) -> LoadedSample:
    """Return the content of a sample that is a file, which the model's preprocessing decodes."""
    assert sample.path is not None
    return LoadedSample(sample.path, sample.target, sample.columns)


@dataclass(frozen=True)
class DataSource:
    """The samples of an audit, each once, and what their origin states about them.

    Attributes:
        samples: The images, in the order of the report.
        load: Loads one sample, in any process. Raises `DeepShapError` if that sample is broken.
        class_names: The names of a Dataset's class indices.
        known_targets: The distinct targets that are known without loading every sample.
        transform: The Dataset's transform, if it was verified to produce the yielded tensors.
        example: One input without a batch axis, if the data yields floating-point tensors.
        group_by: The keys of `LoadedSample.columns` that define groups.
        loader_options: The worker options of the user's DataLoader.
        digest: A digest of the items that were loaded for verification, on which ranks must agree.
    """

    samples: Sequence[Sample]
    load: Callable[[Sample], LoadedSample] = load_file_sample
    class_names: tuple[str, ...] | None = None
    known_targets: tuple[Target, ...] = ()
    transform: Callable[..., Any] | None = None
    example: Tensor | None = None
    group_by: tuple[str, ...] = ()
    loader_options: Mapping[str, Any] = field(default_factory=dict)
    digest: str = ""


def make_absolute(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path. Symbolic links are not resolved, as their names may be classes."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def create_relative_names(paths: Sequence[Path], root: Path | None) -> list[str]:
    """Return absolute `paths` relative to `root` or, if some lie outside, their common parent."""
    parents = {path.parts[:-1] for path in paths}
    if root is None or any(parent[: len(root.parts)] != root.parts for parent in parents):
        root = Path(os.path.commonpath([Path(*parent) for parent in parents]))
    return ["/".join(path.parts[len(root.parts) :]) for path in paths]


def format_names(names: Sequence[object], limit: int = 3) -> str:
    """Return the first `limit` names, shortened and separated by commas, for a message."""
    shortened = [str(name).split(",")[0][:30] for name in names[:limit]]
    return ", ".join(shortened) + ", ..." * (len(names) > limit)
