"""Removal of absolute paths from text that is written to files which users pass on."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from deepshap.auditing.results.records import ImageRecord

_PATH_START = re.compile(r"""(?<![^\s('"=,\[])(?:[A-Za-z]:)?[/\\](?=\S)""")
_SEPARATOR = re.compile(r"[/\\]")
_DIRECTORY_NAMES = re.compile(r"(?:[^\s/\\]+[/\\])*")


def strip_absolute_paths(text: str) -> str:
    """Shorten every absolute path in `text` to its last component.

    Only the filesystem can tell whether a space ends a path or belongs to a directory's name.
    """
    parts, position = [], 0
    while start := _PATH_START.search(text, position):
        ends = [separator.end() for separator in _SEPARATOR.finditer(text, start.start())]
        existing_ends = (end for end in ends if os.path.isdir(text[start.start() : end]))  # noqa: PTH112
        remainder = _DIRECTORY_NAMES.match(text, max(existing_ends, default=start.end()))
        assert remainder is not None  # the pattern matches the empty string
        parts.append(text[position : start.start()])
        position = remainder.end()
    return "".join([*parts, text[position:]])


def redact_table_cells(records: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Shorten the cells of the user's table that are absolute paths, without merging groups."""
    cells_by_column = defaultdict(set)
    for record in records:
        for column, cell in record.metadata.items():
            cells_by_column[column].add(cell)
    replacements = {column: _shorten_paths(cells) for column, cells in cells_by_column.items()}
    if not any(replacements.values()):
        return list(records)

    def redact_cells(cells: dict[str, str]) -> dict[str, str]:
        return {name: replacements.get(name, {}).get(cell, cell) for name, cell in cells.items()}

    return [
        replace(record, groups=redact_cells(record.groups), metadata=redact_cells(record.metadata))
        for record in records
    ]


def _shorten_paths(cells: Collection[str]) -> dict[str, str]:
    """Map the absolute paths among `cells` to the fewest last components that tell all apart."""
    components = {
        cell: tuple(filter(None, _SEPARATOR.split(cell[start.end() :])))
        for cell in cells
        if (start := _PATH_START.match(cell))
    }
    other_cells = set(cells) - set(components)
    distinct_count, shortened = len(set(components.values())), {}
    for depth in range(1, max(map(len, components.values()), default=0) + 1):
        shortened = {cell: "/".join(parts[-depth:]) for cell, parts in components.items()}
        if len(set(shortened.values()) - other_cells) == distinct_count:
            break
    return shortened
