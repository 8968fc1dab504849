"""Reading class names, in the order of the model's outputs, from objects, files and directories."""

import ast
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from deepshap.core.errors import DeepShapError
from deepshap.io.text_files import find_columns, parse_csv_rows, read_text_file, report_parse_errors
from deepshap.models.labels import WORDNET_ID, get_imagenet_labels

Labels = str | os.PathLike[str] | Iterable[str] | Mapping[int, str] | Mapping[str, int]
ClassOrder = Callable[[str], Any]  # a sort key for the names of class directories

# The keys under which configurations and checkpoints store class names.
LABEL_KEYS = (
    "id2label",
    "label2id",
    "idx_to_class",
    "class_to_idx",
    "class_indices",
    "label_names",
    "class_names",
    "classes",
    "categories",
)
_MAX_FILE_BYTES = 5_000_000
# Column headings and JSON keys, in order of preference.
_INDEX_HEADINGS = ("index", "idx", "classindex", "classidx", "classid", "labelid", "id", "label")
_NAME_HEADINGS = ("name", "classname", "labelname", "displayname", "class", "label", "category")
_INDEX = re.compile(r"\d{1,9}(\.0+)?(E\+0+)?")  # including the forms that spreadsheets write
# "0 cat", "0: cat" or "0. cat", and the "/a/airfield 0" of Places365.
_NUMBERED_LINE = re.compile(r"(\d{1,9})(?:\s*[:=]\s*|[.)]?\s+(?:[-–]\s+)?)(.+)|(/\S+) (\d{1,9})")
_SPLIT_NAME = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)(_?set|\d*)", re.I)


def read_labels(source: Labels, class_order: ClassOrder = str) -> tuple[str, ...]:
    """Return class names in the order of the model's outputs.

    Args:
        source: A list of names, a dict between names and indices, "imagenet", a text, CSV or JSON
            file, or a directory with one subdirectory per class.
        class_order: The sort key for a directory's subdirectories. The default is `ImageFolder`'s.

    Raises:
        DeepShapError: If `source` cannot be read, or does not determine one order.
    """
    if not isinstance(source, str | os.PathLike):
        return _parse_object(source, "labels")
    if source == "imagenet":
        return get_imagenet_labels(1000) or ()
    path = Path(source)
    if source and path.is_dir():
        return tuple(sorted(_list_class_directories(path), key=class_order))
    return _read_file(path)


def order_by_index(names: Mapping[Any, Any], class_count: int) -> tuple[str, ...]:
    """Return the names in a model's configuration, with "class N" for each missing index."""
    names_by_index = {str(index): str(name) for index, name in names.items()}
    if not all(map(_INDEX.fullmatch, names_by_index)):
        return read_labels(names)
    return tuple(names_by_index.get(str(index), f"class {index}") for index in range(class_count))


def _list_class_directories(directory: Path) -> list[str]:
    names = sorted(entry.name for entry in directory.glob("[!.]*") if entry.is_dir())
    if not names:
        raise DeepShapError(
            f"{directory} has no subdirectories. Pass a directory with one subdirectory per class."
        )
    splits = [name for name in names if _SPLIT_NAME.fullmatch(name)]
    if len(splits) < min(2, len(names)):  # a single "train" among other names is a vehicle
        return names
    training_splits = [name for name in splits if name.lower().startswith("train")]
    if len(training_splits) != 1:
        raise DeepShapError(
            f"{directory} holds the splits {', '.join(splits)}, not classes. Pass the directory of "
            "the training images, or a list of the class names."
        )
    return _list_class_directories(directory / training_splits[0])


def _read_file(path: Path) -> tuple[str, ...]:
    text = unicodedata.normalize("NFC", read_text_file(path, _MAX_FILE_BYTES))
    text = text.replace("\xa0", " ").strip("\x1a \t\r\n")
    if not text or "\0" in text:
        problem = "is not a text file" if text else "is empty"
        raise DeepShapError(f"{path} {problem}. Write one class name per line.")
    is_json = path.suffix.lower() == ".json"
    if is_json or (text[0] in "[{" and text[-1] in "]}"):
        for parse in (json.loads, ast.literal_eval):  # the second reads a printed list or dict
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return _parse_object(parse(text), path)
    if is_json:
        raise DeepShapError(f"{path} is not valid JSON. Write a list of the class names.")
    lines = [line for line in text.splitlines(keepends=True) if line.strip().strip(",;")]
    for delimiter in "\t;|,":
        if 2 * sum(delimiter in line.strip() for line in lines) > len(lines):
            with report_parse_errors(path, "a CSV table"):
                parsed = parse_csv_rows("".join(lines), delimiter, strict=False)
                rows = [[cell.replace("\n", " ") for cell in cells] for _, cells in parsed]
            if names := _parse_table(rows, path):
                return names
    if path.suffix.lower() in (".csv", ".tsv") and find_columns(lines[:1], _NAME_HEADINGS):
        lines = lines[1:]
    return _parse_lines([_clean_name(line.strip().rstrip(",;")) for line in lines])


def _parse_lines(lines: list[str]) -> tuple[str, ...]:
    """Return the lines as written, unless they are numbered with exactly 0 to n - 1."""
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    names = {int(match[1] or match[4]): _clean_name(match[2] or match[3]) for match in matches}
    has_distinct_names = len(set(names.values())) > 0.9 * len(lines)  # unlike "0 mm" and "1 mm"
    if sorted(names) == list(range(len(lines))) and has_distinct_names:
        return tuple(names[index] for index in sorted(names))
    return tuple(lines)


def _parse_table(rows: list[list[str]], path: Path) -> tuple[str, ...]:
    """Return the names in a table, or nothing if the delimiters are a part of the names."""
    is_data = [any(map(_INDEX.fullmatch, row)) and sum(map(bool, row)) > 1 for row in rows]
    start = is_data.index(True) if any(is_data) else 1  # after a title and the header, if any
    header, body = rows[start - 1] if start else [], rows[start:]
    name_columns = find_columns(header, _NAME_HEADINGS) if len(header) > 1 else []
    if not (name_columns or 2 * sum(is_data) >= len(rows)):
        return ()
    if not body:
        raise DeepShapError(f"{path} has a header but no rows. Add one row per class.")
    width = max(len(row) for row in body)
    columns = list(zip(*(row + [""] * (width - len(row)) for row in body), strict=True))
    numbers = {
        index: [int(float(cell)) for cell in column]
        for index, column in enumerate(columns)
        if all(map(_INDEX.fullmatch, column))
    }
    index_columns = [i for i in find_columns(header, _INDEX_HEADINGS) if i in numbers][:1] or [
        i for i in numbers if sorted(numbers[i]) == list(range(len(body)))
    ]
    others = [i for i in range(width) if i not in index_columns[:1] and any(columns[i])]
    text_columns = [i for i in others if re.search(r"[^\W\d]", WORDNET_ID.sub("", columns[i][0]))]
    named_columns = [i for i in name_columns if i < width and i not in index_columns[:1]]
    candidates = named_columns[:1] or text_columns or ([] if header else others)
    has_one_order = len({tuple(numbers[i]) for i in index_columns}) == 1
    has_index_heading = set(find_columns(header, _INDEX_HEADINGS)) - set(named_columns)
    is_ordered = has_one_order or (named_columns and not (index_columns or has_index_heading))
    is_ragged = len(header) > 1 and any(any(row[len(header) :]) for row in body)
    if len(candidates) != 1 or not is_ordered or is_ragged or not all(columns[candidates[0]]):
        raise DeepShapError(
            f"{path} is not a table with one column of names and one of the indices 0 to "
            f"{len(body) - 1}. Start it with the header index,name, give every row both, and "
            "quote names that contain the delimiter."
        )
    indices = numbers[index_columns[0]] if index_columns else range(len(body))
    return _sort_by_index(list(zip(indices, columns[candidates[0]], strict=True)), path)


def _parse_object(content: Any, origin: str | Path) -> tuple[str, ...]:
    if isinstance(content, Mapping):
        for key in LABEL_KEYS:
            if isinstance(content.get(key), Mapping | list):
                return _parse_object(content[key], origin)
        content = [  # Keras's class index has a WordNet id before each name
            (key, value[-1] if isinstance(value, list) and len(value) == 2 else value)
            for key, value in content.items()
        ]
    if isinstance(content, Iterable) and not isinstance(content, set | str):
        entries = [_parse_record(item) if isinstance(item, Mapping) else item for item in content]
        if entries and not any(isinstance(entry, list | tuple | Mapping) for entry in entries):
            return tuple(map(str, entries))
        if entries and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in entries):
            # In {"10": 0, "20": 1} the strings are the names, although they look like numbers.
            for pairs in (entries, [pair[::-1] for pair in entries]):
                if all(_INDEX.fullmatch(str(i)) and isinstance(name, str) for i, name in pairs):
                    return _sort_by_index([(int(float(i)), name) for i, name in pairs], origin)
    raise DeepShapError(
        f"{origin} holds {content!r:.60}, which gives no order of names. Pass a list of names in "
        "output order, or a dict between the names and the indices from 0."
    )


def _parse_record(record: Mapping[str, Any]) -> Any:
    """Return `(0, "cat")` for `{"id": 0, "name": "cat"}`."""
    keys, values = list(map(str, record)), list(record.values())
    names = (values[index] for index in find_columns(keys, _NAME_HEADINGS))
    if (name := next((name for name in names if isinstance(name, str)), None)) is None:
        return record
    indices = [values[i] for i in find_columns(keys, _INDEX_HEADINGS) if values[i] is not name]
    return (indices[0], name) if indices else name


def _sort_by_index(pairs: list[tuple[int, str]], origin: str | Path) -> tuple[str, ...]:
    # Numbers from 1 are refused too: they may be directory names, which sort as 1, 10, 2.
    if missing := set(range(len(pairs))) - {index for index, _ in pairs}:
        raise DeepShapError(
            f"{origin} numbers {len(pairs)} classes, but none as {min(missing)}. Number them from "
            "0 like the model's outputs, or pass a JSON list of the names in output order."
        )
    return tuple(name for _, name in sorted(pairs))


def _clean_name(text: str) -> str:
    """Remove a leading WordNet id, and the quotes that a spreadsheet or YAML adds."""
    text = re.sub(rf"^{WORDNET_ID.pattern}[\s,;:]+(?=\S)", "", text.strip())
    if re.fullmatch(r"""(["'])((?!\1).|\1\1)+\1""", text):
        return text[1:-1].replace(text[0] * 2, text[0]).strip()
    return text
