"""Printing of lines and tables, with control characters escaped."""

import re
import sys
from collections.abc import Mapping, Sequence

from tqdm import tqdm

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_CELL_WIDTH = 48


def print_line(line: str = "") -> None:
    """Print a result on stdout."""
    print(_escape_control_characters(line))


def print_warning(line: str) -> None:
    """Print a notice or an error on stderr, without corrupting a progress bar."""
    tqdm.write(_escape_control_characters(line), sys.stderr)


def print_table(rows: Sequence[Mapping[str, str]], text_columns: int = 1) -> None:
    """Print `rows` under their keys. The first `text_columns` align left, and the others right."""
    lines = [list(map(_format_cell, cells)) for cells in (rows[0], *(r.values() for r in rows))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        print_line("  " + "  ".join(cells).rstrip())


def _format_cell(text: str) -> str:
    text = _escape_control_characters(text)
    return text if len(text) <= _MAX_CELL_WIDTH else f"{text[: _MAX_CELL_WIDTH - 3]}..."


def _escape_control_characters(text: str) -> str:
    """A file name may hold line breaks, terminal escape sequences and undecodable bytes."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
