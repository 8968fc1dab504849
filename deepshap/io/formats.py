"""The table of file formats, and the search for image files in a directory.

To add a format, add a row to `FORMATS` and a reader module that defines
`read_image(path, options, channel_count) -> DecodedImage`. If the format can hold volumes, also
define `read_volume(path, options) -> np.ndarray`.
"""

import os
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from deepshap.core.errors import DeepShapError

_HEADER_SIZE = 512


class FileFormat(NamedTuple):
    """How the files of one format are recognised, and which module reads them."""

    name: str
    suffixes: tuple[str, ...]
    signature: bytes | None = None  # a regular expression for the start of the file
    reader: str | None = None  # a module of `deepshap.io`; None if the format is refused
    requirement: str | None = None  # an optional package that the reader imports

    def import_reader(self) -> ModuleType:
        """Import the reader module.

        Raises:
            DeepShapError: If the format is refused, or `requirement` is not installed.
        """
        if self.reader is None:
            raise DeepShapError(f"{self.name} images are not supported. Convert it to JPEG or PNG.")
        try:
            if self.requirement:
                import_module(self.requirement)
        except ImportError:
            raise DeepShapError(
                f"{self.name} files need {self.requirement}. Run: pip install {self.requirement}"
            ) from None
        return import_module(f"deepshap.io.{self.reader}")


NIFTI = FileFormat("NIfTI", (".nii", ".nii.gz"), None, "nifti", "nibabel")
_CAMERA_RAW = FileFormat(
    "camera RAW", (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")
)
_OTHER_RASTER = FileFormat(
    "raster image",
    (".bmp", ".avif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".ico", ".pcx", ".qoi"),
    reader="pillow",
)
# DICOM comes first, because its preamble may hold a TIFF header. Formats without a reader are
# listed so that their files are reported instead of skipped.
FORMATS = (
    FileFormat("DICOM", (".dcm", ".dicom"), rb".{128}DICM", "dicom", "pydicom"),
    NIFTI,
    FileFormat("JPEG", (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"), rb"\xff\xd8\xff", "pillow"),
    FileFormat("PNG", (".png", ".apng"), rb"\x89PNG", "pillow"),
    FileFormat("GIF", (".gif",), rb"GIF8[79]a", "pillow"),
    FileFormat("WebP", (".webp",), rb"RIFF....WEBP", "pillow"),
    FileFormat("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]", "tiff"),
    FileFormat("HEIC", (".heic", ".heif", ".hif"), rb"....ftyp(hei[cxms]|hev[cx])"),
    FileFormat("JPEG XL", (".jxl",), rb"\xff\x0a|....JXL "),
    FileFormat("Photoshop", (".psd",), rb"8BPS"),
    FileFormat("OpenEXR", (".exr",), rb"v/1\x01"),
    FileFormat("SVG", (".svg",), rb"<svg"),
    _CAMERA_RAW,
    _OTHER_RASTER,
)


def detect_format(path: Path) -> FileFormat:
    """Return the format of the file at `path`, by its contents or else by its suffix.

    Raises:
        DeepShapError: If the file is empty or is not a regular file.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise DeepShapError("it is not a regular file. Pass an image file.")
    if not (header := read_header(path)):
        raise DeepShapError("the file is empty. Restore it.")
    by_suffix, by_signature = _match_suffix(path), _match_signature(header)
    # Most camera RAW files are TIFFs whose first page is a thumbnail, so their suffix decides.
    file_format = by_suffix if by_suffix is _CAMERA_RAW else by_signature or by_suffix
    if file_format is None or (file_format.reader == "tiff" and by_signature is None):
        return _OTHER_RASTER
    return file_format


def read_header(path: Path) -> bytes:
    """Return the first 512 bytes of a file."""
    with path.open("rb") as file:
        return file.read(_HEADER_SIZE)


def find_images(directory: str | os.PathLike[str]) -> list[Path]:
    """List the image files in `directory` and its subdirectories, without hidden ones, sorted.

    Broken links and directories that cannot be listed are included, so that reading reports them.

    Raises:
        DeepShapError: If `directory` is not a directory or contains no image.
    """
    directory = Path(directory)
    if not directory.is_dir():
        raise DeepShapError(f"{directory} is not a directory. Check the path.")
    paths = sorted(_list_images(directory, ancestors=frozenset()))
    if not paths:
        raise DeepShapError(f"there are no images in {directory}. Check the path.")
    return paths


def _list_images(directory: Path, ancestors: frozenset[Path]) -> list[Path]:
    if (resolved := directory.resolve()) in ancestors:  # a symbolic link to an ancestor
        return []
    try:
        entries = [entry for entry in directory.iterdir() if not entry.name.startswith(".")]
        subdirectories = {entry for entry in entries if entry.is_dir()}
    except OSError:
        return [directory]
    paths = [entry for entry in entries if entry not in subdirectories and _is_image_file(entry)]
    for subdirectory in subdirectories:
        paths += _list_images(subdirectory, ancestors | {resolved})
    return paths


def _is_image_file(path: Path) -> bool:
    if _match_suffix(path) or not path.exists():
        return True
    # DICOMDIR has the DICOM signature, but is the index of a disc.
    if path.name == "DICOMDIR" or not (path.is_file() and os.access(path, os.R_OK)):
        return False
    return _match_signature(read_header(path)) is not None


def _match_suffix(path: Path) -> FileFormat | None:
    name = path.name.lower()
    return next((row for row in FORMATS if name.endswith(row.suffixes)), None)


def _match_signature(header: bytes) -> FileFormat | None:
    matches = (row for row in FORMATS if row.signature and re.match(row.signature, header, re.S))
    return next(matches, None)
