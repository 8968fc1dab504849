"""Reading the label files, tables and annotations that users write."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from deepshap.core.errors import DeepShapError, format_exception


def read_text_file(path: Path, max_bytes: int) -> str:
    """Return the text of a UTF-8, UTF-16 or UTF-32 file.

    Raises:
        DeepShapError: If the file is unreadable, larger than `max_bytes` or in another encoding.
    """
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise DeepShapError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > max_bytes:
        raise DeepShapError(f"{path} is over {max_bytes // 10**6:,} MB. Pass a smaller file.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:  # a few names are too little text to infer a code page
        line_number = content.count(b"\n", 0, error.start) + 1
        raise DeepShapError(
            f"line {line_number} of {path} is not valid {error.encoding.upper()}. Save it as UTF-8."
        ) from None


def parse_csv_rows(
    text: str, delimiter: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each non-empty row.

    Raises:
        csv.Error: If a cell is too long or, with `strict`, if its quotes are malformed.
    """
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def find_columns(header: Sequence[str], headings: Iterable[str]) -> list[int]:
    """Return the indices of those `headings` that `header` has, in the order of `headings`.

    A heading matches exactly or, failing that, without regard to case, spaces and punctuation.
    """
    keys = list(map(_normalise_heading, header))
    return [
        header.index(heading) if heading in header else keys.index(_normalise_heading(heading))
        for heading in headings
        if _normalise_heading(heading) in keys
    ]


def _normalise_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


@contextmanager
def report_parse_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert any exception into a `DeepShapError` that names the file and its expected format."""
    try:
        yield
    except DeepShapError:
        raise
    except Exception as error:  # parsers and decoders raise many exception types
        raise DeepShapError(
            f"cannot read {path} as {format_name} ({format_exception(error)}). Check that file."
        ) from None
