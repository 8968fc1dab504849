"""Samples from image files, directories and glob patterns."""

import glob
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from deepshap.auditing.data.samples import Sample, make_absolute
from deepshap.auditing.results.ownership import is_output
from deepshap.core.errors import DeepShapError
from deepshap.io.formats import find_images


def list_file_samples(paths: Sequence[Path]) -> list[Sample]:
    """List the images in `paths`, each once, without those that deepshap wrote.

    Args:
        paths: Image files, directories that are searched recursively, or glob patterns.

    Returns:
        Samples that are named by their path relative to the argument. If two would have the same
        name, all names are relative to the arguments' common parent directory.

    Raises:
        DeepShapError: If a path does not exist, or if there is no image.
    """
    samples: dict[tuple[str, ...], Sample] = {}  # by the components of the absolute path
    roots = set()
    for argument in (match for path in paths for match in _expand_pattern(path)):
        is_directory = argument.is_dir()
        root = argument if is_directory else argument.parent
        absolute_root, root_depth = make_absolute(root), len(root.parts)
        roots.add(absolute_root)
        for path in find_images(argument) if is_directory else [argument]:
            parts = path.parts[root_depth:]
            if not is_output(absolute_root.joinpath(*parts)):
                sample = Sample("/".join(parts), path, (absolute_root.name, *parts[:-1]))
                samples.setdefault(absolute_root.parts + parts, sample)
    if not samples:
        raise DeepShapError(
            f"found no image in {', '.join(map(str, paths[:3]))} other than deepshap's own output. "
            "Pass an image file or a directory of images."
        )
    if len({sample.name.casefold() for sample in samples.values()}) == len(samples):
        return list(samples.values())
    common_depth = len(Path(os.path.commonpath(list(roots))).parts)
    return [
        replace(sample, name="/".join(parts[common_depth:])) for parts, sample in samples.items()
    ]


def _expand_pattern(path: Path) -> list[Path]:
    """Return `path` if it exists, or else its matches: not every shell expands `*.jpg`."""
    if path.exists():
        return [path]
    # Path.glob accepts no absolute pattern.
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return list(map(Path, matches))
    raise DeepShapError(f"{path} does not exist. Pass an image file or a directory of images.")
