"""Files on disk: atomic writes, and the versioned .npz container that holds an explanation."""

import io
import json
import os
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from deepshap.core.errors import DeepShapError, format_exception

FilePath = str | os.PathLike[str]

# Raise this only when a field changes its meaning: readers skip fields that they do not know.
FORMAT_VERSION = 1
_MAX_INFLATED_BYTES = 2**30  # only bounds archives that another tool compressed


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` on success. An OSError becomes a DeepShapError."""
    path = _as_path(path)
    temporary_path = path.parent / f".{path.name[:40]}.{secrets.token_hex(4)}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise DeepShapError(
            f"cannot write {path}: {error.strerror or format_exception(error)}. "
            "Check the path, its permissions and the free space."
        ) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def encode_archive(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any]) -> bytes:
    """Return an uncompressed .npz. Compression would take ten times as long, to save 10%."""
    try:
        text = json.dumps({**metadata, "arrays": list(arrays)})
    except (TypeError, ValueError) as error:
        raise DeepShapError(
            f"cannot save the result ({format_exception(error)}). "
            "Keep only JSON values in its settings."
        ) from None
    members: dict[str, Any] = {"format_version": FORMAT_VERSION, "metadata": text, **arrays}
    file = io.BytesIO()
    np.savez(file, **members)
    return file.getvalue()


def read_archive(path: FilePath) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Read the arrays and metadata that `encode_archive` wrote, verifying every checksum."""
    try:
        file = _as_path(path).open("rb")
    except OSError as error:
        raise DeepShapError(f"cannot open {path}: {error.strerror}. Check the path.") from None
    with file, report_corruption(path), zipfile.ZipFile(file) as archive:

        def read_member(name: str) -> np.ndarray:
            # Only a member that is read to its end has its checksum tested.
            return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)

        inflated_size = sum(member.file_size for member in archive.infolist())
        if inflated_size > max(_MAX_INFLATED_BYTES, Path(path).stat().st_size):
            raise DeepShapError(f"{path} inflates to over 1 GiB. Store it without compression.")
        version = int(read_member("format_version"))
        if version > FORMAT_VERSION:
            raise DeepShapError(
                f"{path} has format version {version}, newer than this deepshap reads "
                f"({FORMAT_VERSION}). Upgrade deepshap to open it."
            )
        if version < 1:
            raise ValueError(f"format version {version}")
        metadata = json.loads(read_member("metadata").item())
        return {name: read_member(name) for name in metadata.pop("arrays")}, metadata


@contextmanager
def report_corruption(path: FilePath) -> Iterator[None]:
    """Convert any exception to a `DeepShapError` that reports `path` as damaged."""
    try:
        yield
    except DeepShapError:
        raise
    except Exception as error:
        raise DeepShapError(
            f"{path} is damaged or not a saved explanation ({format_exception(error)}). "
            "Restore it from a copy, or explain the input again."
        ) from None


def _as_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DeepShapError(f"a {type(path).__name__} is not a path. Pass a str or a Path.")
    return Path(path)
