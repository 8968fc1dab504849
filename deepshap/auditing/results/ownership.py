"""Which files deepshap wrote, and may therefore replace, delete or skip as inputs."""

import os
from collections.abc import Iterable
from pathlib import Path

from PIL import PngImagePlugin

from deepshap.core.errors import DeepShapError

INTERNAL_DIRECTORY = "deepshap-files"


def is_output(path: Path) -> bool:
    """Return whether `path` is a thumbnail or a figure that deepshap wrote, in any run."""
    if INTERNAL_DIRECTORY in path.parts:
        return True
    if path.suffix.lower() != ".png" or not path.is_file():
        return False
    try:
        with PngImagePlugin.PngImageFile(path) as image:
            return image.info.get("Software") == "deepshap"
    except (OSError, SyntaxError, ValueError):  # Pillow's errors for other and damaged files
        return False


def check_replaceable(figure_path: Path, value_paths: Iterable[Path]) -> None:
    """Refuse to overwrite a user's files with a figure and its values.

    The figure is always written first, so files beside a figure of deepshap are deepshap's too.

    Raises:
        DeepShapError: If a non-empty file that deepshap did not write is at one of the paths.
    """
    if not is_output(figure_path):
        for path in filter(os.path.lexists, [figure_path, *value_paths]):
            if not (path.is_file() and path.stat().st_size == 0):
                raise create_overwrite_error(path)


def create_overwrite_error(path: Path) -> DeepShapError:
    """Return the error for a result whose `path` holds a user's file."""
    return DeepShapError(
        f"a result would replace {path}, which deepshap did not write. "
        "Move that file, or write to another directory."
    )
