"""Matplotlib figures that need neither pyplot nor a display."""

import io
from typing import Any, cast

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from deepshap.core.errors import DeepShapError
from deepshap.plot.render.text import find_fallback_font


class NotebookFigure(Figure):
    """A Figure that notebooks display even though pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def get_literal_style(text: str, family: str | None = None, bold: bool = False) -> dict[str, Any]:
    """Return Text properties that draw `text` verbatim, in a font that has its characters."""
    style: dict[str, Any] = {"parse_math": False, "usetex": False}
    if path := next(filter(None, (find_fallback_font(letter, bold) for letter in text)), None):
        return style | {"fontproperties": FontProperties(fname=path)}
    return style | ({"family": [family, *matplotlib.rcParams["font.family"]]} if family else {})


def get_root_figure(ax: Axes) -> Figure:
    """Return the top-level figure of `ax`, also from within a SubFigure."""
    if not isinstance(ax, Axes):
        raise DeepShapError(f"ax is a {type(ax).__name__}. Pass one matplotlib Axes per call.")
    return cast(Figure, ax.figure.figure)
