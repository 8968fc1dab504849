"""Which column of a table, or key of an item, holds the image, the target and the groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

from deepshap.auditing.data.samples import LabelSet, Target, format_names
from deepshap.core.errors import DeepShapError, format_option
from deepshap.io.text_files import find_columns

# In order of precedence, without case, spaces and punctuation.
_IMAGE_COLUMNS = (
    *("pixelvalues", "image", "images", "img", "imagepath", "imgpath", "filepath", "path"),
    *("imagefile", "filename", "file", "imagename"),
)
_LABEL_COLUMNS = ("label", "labels", "target", "targets", "class")


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that the user named. None selects a column with a conventional name."""

    image_column: str | None = None
    label_column: str | None = None
    group_by: tuple[str, ...] = ()

    def find_image_column(self, names: Sequence[str]) -> str | None:
        """Return the image column among `names`, or None if there is none."""
        return _find_column(names, [self.image_column] if self.image_column else _IMAGE_COLUMNS)

    def find_label_column(self, names: Sequence[str]) -> str | None:
        """Return the label column among `names`, or None if there is none."""
        return _find_column(names, [self.label_column] if self.label_column else _LABEL_COLUMNS)

    def resolve_columns(self, names: Sequence[str], owner: str) -> "ColumnSelection":
        """Return the selection as it is spelled in `names`, the columns of `owner`.

        Raises:
            DeepShapError: If there is no image column, or if a named column does not exist.
        """

        def require_column(option: str, name: str) -> str:
            if (column := _find_column(names, [name])) is None:
                raise DeepShapError(
                    f"{format_option(option, name)} is not a column of {owner}. "
                    f"Use one of: {format_names(names, 12)}."
                )
            return column

        if self.image_column:
            require_column("image_column", self.image_column)
        if (image_column := self.find_image_column(names)) is None:
            raise DeepShapError(
                f"the image column of {owner} is unknown. "
                f"Set {format_option('image_column')} to one of: {format_names(names, 12)}."
            )
        if self.label_column:
            require_column("label_column", self.label_column)
        group_by = dict.fromkeys(require_column("group_by", name) for name in self.group_by)
        return ColumnSelection(image_column, self.find_label_column(names), tuple(group_by))

    def format_other_columns(self, row: Mapping[Any, Any]) -> dict[str, str]:
        """Return the group columns and the other scalar columns of `row` as text."""
        cells = {str(name): format_cell(value) for name, value in row.items()}
        other_cells = {
            name: text
            for name, text in cells.items()
            if name and text is not None and name not in (self.image_column, self.label_column)
        }
        # Values that look the same must form one group, whatever their accents' and spaces' codes.
        return other_cells | {
            name: " ".join(normalize("NFC", cells.get(name) or "").split())
            for name in self.group_by
        }


def _find_column(names: Sequence[str], candidates: Sequence[str]) -> str | None:
    return next((names[index] for index in find_columns(names, candidates)), None)


def format_cell(value: Any) -> str | None:
    """Return a scalar as text, "" if it is missing, and None for any other value."""
    if getattr(value, "shape", None) == ():  # a NumPy scalar or a 0-d tensor
        value = value.item()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas turns such columns into floats
        return str(int(value))
    is_date_or_path = hasattr(value, "isoformat") or hasattr(value, "__fspath__")
    return str(value).strip() if is_date_or_path or isinstance(value, str | int | float) else None


def parse_target(value: Any, is_class_list: bool = False) -> Target:
    """Convert an item's target to a `Target`, or to None if it is no class, such as a soft label.

    Args:
        value: A class index or name, a list of names, or a multi-hot vector.
        is_class_list: Whether a list of numbers holds class indices instead of a multi-hot vector.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        entry_types = set(map(type, value))
        # A data set's transform may have turned its lists of indices into multi-hot vectors.
        is_index_list = is_class_list and entry_types <= {int} and len(set(value)) == len(value)
        if is_index_list or entry_types == {str}:
            return LabelSet(tuple(value))
        if len(value) == 1:
            return parse_target(value[0])
        if value and entry_types <= {bool, int, float} and set(value) <= {0, 1}:
            return LabelSet(tuple(index for index, bit in enumerate(value) if bit), len(value))
    if isinstance(value, int | float) and float(value).is_integer():
        return int(value)
    return (value.strip() or None) if isinstance(value, str) else None
