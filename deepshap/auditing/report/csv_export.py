"""CSV files in which a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")
_NEGATIVE_NUMBER = re.compile(r"-\d*\.?\d+([eE][-+]?\d+)?", re.ASCII)


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """Encode a table as a CSV file that a spreadsheet opens safely.

    Args:
        columns: The header, and the keys to read from each row.
        rows: One mapping per line. A missing key or None gives an empty cell.

    Returns:
        The file's content in UTF-8. Text that would run as a formula starts with an apostrophe.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_format_cell, columns))  # a user's table supplies column names too
    writer.writerows([_format_cell(row.get(column)) for column in columns] for row in rows)
    # Without the byte order mark, Excel on Windows reads the file in a legacy encoding.
    return buffer.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES):
        # A user's table arrives as text, and its numbers must remain numbers.
        return value if _NEGATIVE_NUMBER.fullmatch(value) else f"'{value}"
    return value
