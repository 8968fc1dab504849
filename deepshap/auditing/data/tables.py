"""Samples from the rows of a CSV file or a pandas DataFrame."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

from deepshap.auditing.data.columns import ColumnSelection, format_cell, parse_target
from deepshap.auditing.data.samples import DataSource, Sample, create_relative_names, make_absolute
from deepshap.core.errors import DeepShapError, format_option
from deepshap.io.text_files import parse_csv_rows, read_text_file, report_parse_errors

TABLE_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_UNICODE_FORMS: tuple[Any, ...] = ("NFC", "NFD")  # macOS decomposes accents in file names
_MAX_TABLE_BYTES = 200_000_000  # about two million rows
_MAX_HEADER_ROW = 20  # spreadsheets may have title rows above the header

Row = tuple[str, Mapping[str, Any]]  # its location for messages, and its cells by column


def read_csv_table(path: Path, selection: ColumnSelection) -> DataSource:
    """Read a CSV file with a header and one row per image.

    Args:
        path: The file. Relative image paths start at its directory.
        selection: The columns to use.

    Raises:
        DeepShapError: If the file is malformed, lacks a selected column or lists no existing file.
    """
    with report_parse_errors(path, "a CSV table"):
        text = read_text_file(path, _MAX_TABLE_BYTES)
        delimiter, header_line, header = _find_header(text, selection)
        selection = selection.resolve_columns(header, str(path))
        for name in (selection.image_column, selection.label_column, *selection.group_by):
            if name and header.count(name) > 1:
                raise DeepShapError(f"{path} has several columns named {name!r}. Rename them.")
        rows = []
        for line_number, cells in parse_csv_rows(text, delimiter):
            location = f"line {line_number} of {path}"
            if line_number <= header_line or cells == header:  # concatenated files repeat it
                continue
            if any(cells[len(header) :]):
                raise DeepShapError(
                    f"{location} has {len(cells)} cells, but the header has {len(header)}. "
                    f"Put cells that contain {delimiter!r} in double quotes."
                )
            padded_cells = cells + [""] * (len(header) - len(cells))
            rows.append((location, dict(zip(header, padded_cells, strict=False))))
    return _create_source(rows, selection, path.parent, str(path))


def _find_header(text: str, selection: ColumnSelection) -> tuple[str, int, list[str]]:
    """Return the delimiter, line number and cells of the widest row that names the image column.

    If no row names it, the widest row is returned, so that the error lists its cells.
    """
    candidates = [
        (delimiter, line_number, cells)
        for delimiter in _DELIMITERS
        for line_number, cells in islice(parse_csv_rows(text, delimiter, False), _MAX_HEADER_ROW)
    ]
    headers = [row for row in candidates if selection.find_image_column(row[2])] or candidates
    if not headers:
        raise ValueError("it is empty")
    return max(headers, key=lambda row: sum(map(bool, row[2])))


def read_dataframe(frame: Any, selection: ColumnSelection) -> DataSource | list[dict[str, Any]]:
    """Read a DataFrame with one row per image. Relative paths start at the working directory.

    Returns:
        A source if the image column holds paths, or else the rows as the items of a Dataset.

    Raises:
        DeepShapError: If the frame lacks a selected column or lists no existing file.
    """
    frame = frame.reset_index(drop=frame.index.name in (None, *frame.columns)).rename(columns=str)
    selection = selection.resolve_columns(list(frame.columns), "the DataFrame")
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    if any(format_cell(record[selection.image_column]) is None for record in records):
        return records
    rows = ((f"row {index} of the DataFrame", record) for index, record in enumerate(records))
    return _create_source(rows, selection, Path(), "the DataFrame")


def _resolve_file_name(directory: Path, file_name: str) -> Path:
    """Return the path of a cell that may have been written on Windows or macOS."""
    file_name = file_name.replace("\\", "/")
    path = directory / file_name
    if file_name.isascii() or os.path.exists(path):  # noqa: PTH110
        return path
    alternatives = (directory / normalize(form, file_name) for form in _UNICODE_FORMS)
    return next(filter(os.path.exists, alternatives), path)


def _create_names(paths: Sequence[Path], directory: Path) -> list[str]:
    """Name `paths` relative to `directory` or, if some lie outside, to the files' common parent.

    A row without a file, such as "Total", must not add the leading directories to every name.
    """
    if all(path.parts[: len(directory.parts)] == directory.parts for path in paths):
        return create_relative_names(paths, directory)
    files = list(filter(os.path.isfile, paths))
    names = dict(zip(files, create_relative_names(files, directory), strict=True))
    return [names.get(path, f"missing-{index}/{path.name}") for index, path in enumerate(paths)]


def _create_source(
    rows: Iterable[Row], selection: ColumnSelection, directory: Path, table_name: str
) -> DataSource:
    samples: dict[Path, Sample] = {}  # by absolute path
    for location, cells in rows:
        if not (file_name := format_cell(cells[selection.image_column or ""])):
            raise DeepShapError(
                f"{location} has no value in the column {selection.image_column!r}. "
                "Add the image's path, or delete the row."
            )
        path = _resolve_file_name(directory, file_name)
        label = cells[selection.label_column] if selection.label_column else None
        # Numbers stay text, since "3" may be the name of a class as well as its index.
        target = format_cell(label) or parse_target(
            label, is_class_list=isinstance(label, list) and not label
        )
        sample = Sample("", path, target=target, columns=selection.format_other_columns(cells))
        earlier = samples.setdefault(make_absolute(path), sample)
        if earlier.target != target or any(
            earlier.columns[name] != sample.columns[name] for name in selection.group_by
        ):
            raise DeepShapError(
                f"{location} repeats {file_name} with another label or group. "
                "Keep one row per image."
            )
    if not samples:
        raise DeepShapError(f"{table_name} has no rows. List at least one image.")
    if not any(map(os.path.isfile, samples)):
        raise DeepShapError(
            f"no file in the column {selection.image_column!r} of {table_name} exists, such as "
            f"{next(iter(samples))}. Set {format_option('image_column')} to a column of paths that "
            f"are absolute or relative to {make_absolute(directory)}."
        )
    names = _create_names(list(samples), make_absolute(directory))
    return DataSource(
        [replace(sample, name=name) for sample, name in zip(samples.values(), names, strict=True)],
        known_targets=tuple(dict.fromkeys(sample.target for sample in samples.values())),
        group_by=selection.group_by,
    )
