"""Size limits, and the conversion of decoders' exceptions to errors that name the file."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod

from PIL import Image, UnidentifiedImageError

from deepshap.core.errors import DeepShapError, format_exception
from deepshap.runtime.process_state import ignore_warnings, share_override

MAX_PIXELS = 250_000_000  # of one image; the largest phone sensors have 200 million
MAX_VALUES = 1_000_000_000  # over all bands or slices; a whole-body CT has half as many


def check_size(width: int, height: int, *other_sizes: int) -> None:
    """Raise a `DeepShapError` if the sizes in a file's header are zero or exceed the limits."""
    if width * height > MAX_PIXELS:
        raise DeepShapError(_describe_pixel_limit(f"{width} × {height}"))
    if (value_count := width * height * prod(other_sizes)) > MAX_VALUES:
        raise DeepShapError(
            f"the limit is {MAX_VALUES // 10**6:,} million values, and it has "
            f"{value_count // 10**6:,} million. Crop it or scale it down."
        )
    if value_count <= 0:
        raise DeepShapError("it has no pixels. Pass an image of at least 1 × 1.")


def check_channel_count(actual: int, expected: int) -> None:
    """Raise a `DeepShapError` unless a file has as many channels as the model takes."""
    if actual != expected:
        raise DeepShapError(
            f"the model takes {expected} channels, and it has {actual} (time points count as "
            "channels). Pass a file like those used in training."
        )


@contextmanager
def report_read_errors(source: object) -> Iterator[None]:
    """Convert every exception to a one-line `DeepShapError` that names `source`."""
    try:
        yield
        return
    except DeepShapError as error:
        problem = str(error)
    except Image.DecompressionBombError:
        problem = _describe_pixel_limit("more")
    except UnidentifiedImageError:
        problem = "it is not an image in a known format. Convert it to JPEG or PNG."
    except Exception as error:  # decoders report corrupt data with all types of exception
        if isinstance(error, OSError) and error.strerror:
            problem = f"{error.strerror}. Check the path."
        else:
            problem = f"it is damaged ({format_exception(error)}). Restore it or save it again."
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    raise DeepShapError(f"cannot read {name}: {problem}") from None


@contextmanager
def hide_header_data(format_name: str) -> Iterator[None]:
    """Drop the text of a library's exceptions and warnings, which may quote patient data."""
    try:
        with silence_decoders():
            yield
    except DeepShapError:
        raise
    except Exception as error:
        raise DeepShapError(
            f"it is a damaged {format_name} file ({type(error).__name__}). "
            "Restore it or export it again."
        ) from None


@contextmanager
def silence_decoders() -> Iterator[None]:
    """Suppress what tifffile, pydicom and nibabel log or warn about unusual header fields."""
    with share_override(_disable_decoder_messages, _disable_decoder_messages):
        yield


@contextmanager
def _disable_decoder_messages() -> Iterator[None]:
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("tifffile", "pydicom", "nibabel.global")):
            stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        stack.enter_context(ignore_warnings(module="pydicom"))
        yield


def _describe_pixel_limit(size: str) -> str:
    return f"the limit is {MAX_PIXELS // 10**6} million pixels, and it has {size}. Scale it down."
