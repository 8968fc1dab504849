"""The position of every image and text on a page, in pixels, shared by both renderers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from math import ceil
from typing import NamedTuple

import numpy as np
from PIL import Image

from deepshap.core.formatting import format_number
from deepshap.plot.colormap import MUTED_COLOUR, TEXT_COLOUR, apply_colormap
from deepshap.plot.page.model import Page, Row
from deepshap.plot.page.panels import BarPanel, Heading, ImagePanel
from deepshap.plot.render.text import (
    NOTE_SIZE,
    TITLE_SIZE,
    Text,
    measure_text,
    truncate_text,
    wrap_text,
)

Panel = ImagePanel | BarPanel

_GAP = 14
_HEADING_HEIGHT = 46
_LINE_HEIGHT = 17
_HINTING_FACTOR = 1.05  # hinting makes scaled text up to this much wider
_MIN_COLUMN_WIDTH, _MIN_FRAME_WIDTH = 280, 150
_LEGEND_WIDTH, _LEGEND_HEIGHT = 280, 10
_MAPS_PER_LINE, _FRAMES_PER_LINE = 5, 8
_WARNING_COLOUR = "#9a4a00"
_MIN_REPORTED_PADDING_SHARE = 0.05


class PositionedImage(NamedTuple):
    """An image and the position of its upper left corner."""

    x: int
    y: int
    image: Image.Image


@dataclass
class Layout:
    """The size of a page, and everything that is drawn on it."""

    width: int = 0
    height: int = 0
    images: list[PositionedImage] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)


class _Line(NamedTuple):
    panels: Sequence[Panel | None]
    has_frames: bool
    heading: Heading | None = None  # spans the page


def lay_out_page(page: Page, *, zoom: int = 1, compact: bool = False) -> Layout:
    """Render the panels of `page` and position them and its text.

    Args:
        page: The content.
        zoom: The number of image pixels per layout pixel.
        compact: Whether to omit the plain images and the captions.
    """
    lines = [line for row in page.rows for line in _wrap_row(row, compact)]
    columns = {has_frames: _measure_columns(lines, has_frames) for has_frames in (False, True)}
    line_widths = [sum(widths) + _GAP * len(widths) for widths in columns.values()]
    layout = Layout(_GAP + max(*line_widths, _MIN_COLUMN_WIDTH + _GAP), _GAP)
    for panels, has_frames, heading in lines:
        if heading:
            _add_heading(layout, page, heading, _GAP, layout.width - 2 * _GAP)
            layout.height += _HEADING_HEIGHT + 4
        top = layout.height + _HEADING_HEIGHT
        lefts = accumulate((width + _GAP for width in columns[has_frames]), initial=_GAP)
        for panel, left, width in zip(panels, lefts, columns[has_frames], strict=False):
            if panel is None:
                continue
            _add_heading(layout, page, panel.heading, left, width)
            if isinstance(panel, BarPanel):
                layout.texts += panel.lay_out_labels(left, top)
                image = panel.render_image(page.style, zoom)
            else:
                image = panel.render_image(page.style, page.limit, zoom)
            layout.images.append(PositionedImage(left, top, image))
        layout.height = top + max(panel.size[1] for panel in panels if panel) + _GAP
    _add_legend(layout, page, zoom)
    _add_notes(layout, _list_notes(page, compact))
    return layout


def _wrap_row(row: Row, compact: bool) -> list[_Line]:
    """Break `row` into lines, of which only the first has its header."""
    header, panels = row
    if isinstance(header, Heading):  # lines of frames are about equally long
        line_count = ceil(len(panels) / _FRAMES_PER_LINE)
        chunks = _split_panels(panels, ceil(len(panels) / line_count))
        return [_Line(chunk, True, None if i else header) for i, chunk in enumerate(chunks)]
    chunks = _split_panels(panels, _MAPS_PER_LINE)
    if compact or header is None:
        return [_Line(chunk, False) for chunk in chunks]
    return [_Line([None if i else header, *chunk], False) for i, chunk in enumerate(chunks)]


def _split_panels(panels: Sequence[Panel], chunk_size: int) -> list[Sequence[Panel]]:
    return [panels[start : start + chunk_size] for start in range(0, len(panels), chunk_size)]


def _measure_columns(lines: list[_Line], has_frames: bool) -> list[int]:
    min_width = _MIN_FRAME_WIDTH if has_frames else _MIN_COLUMN_WIDTH
    columns = zip_longest(*(line.panels for line in lines if line.has_frames == has_frames))
    return [max([min_width, *(panel.size[0] for panel in column if panel)]) for column in columns]


def _add_heading(layout: Layout, page: Page, heading: Heading, left: int, width: int) -> None:
    title_y, note_y = layout.height + 17, layout.height + 36
    max_title_width = (width - measure_text(heading.badge, TITLE_SIZE) - 8) / _HINTING_FACTOR
    title = truncate_text(heading.title, max_title_width, TITLE_SIZE, bold=True)
    badge_x = left + measure_text(title, TITLE_SIZE, bold=True) * _HINTING_FACTOR + 8
    flag_width = measure_text(heading.flag, NOTE_SIZE, bold=True) * _HINTING_FACTOR
    indent = flag_width + 8 if heading.flag else 0
    texts = [
        Text(left, title_y, title, TITLE_SIZE, TEXT_COLOUR, bold=True),
        Text(badge_x, title_y, heading.badge, TITLE_SIZE),
        Text(left, note_y, heading.flag, colour=page.style.get_sign_colour(-1), bold=True),
        Text(left + indent, note_y, truncate_text(heading.note, width - indent, NOTE_SIZE)),
    ]
    layout.texts += [text for text in texts if text.content]


def _add_legend(layout: Layout, page: Page, zoom: int) -> None:
    """Add the colour bar with its ticks and unit at the lower right."""
    right, baseline = layout.width - _GAP, layout.height + _LEGEND_HEIGHT + 15
    left, centre = right - _LEGEND_WIDTH, right - _LEGEND_WIDTH / 2
    ramp = np.linspace(-page.limit, page.limit, _LEGEND_WIDTH * zoom)
    colour_bar = apply_colormap(np.tile(ramp, (_LEGEND_HEIGHT * zoom, 1)), page.limit, page.style)
    layout.images.append(PositionedImage(left, layout.height, colour_bar))
    if not page.limit:
        layout.texts.append(Text(centre, baseline, "all values are zero", align="center"))
        return
    digits = 4 if page.style.vmax else 2
    low, high = (format_number(sign * page.limit, signed=True, digits=digits) for sign in (-1, 1))
    layout.texts += [
        Text(left, baseline, f"{low} lowers", colour=page.style.get_sign_colour(-1)),
        Text(centre, baseline, "0", align="center"),
        Text(
            right, baseline, f"raises {high}", colour=page.style.get_sign_colour(1), align="right"
        ),
        Text(centre, baseline + _LINE_HEIGHT, page.unit, align="center"),
    ]


def _list_notes(page: Page, compact: bool) -> list[tuple[str, str]]:
    """Return each line of the footer with its colour."""
    warnings, captions = [*page.warnings], [] if compact else [*page.captions]
    if any(panel.has_margin for panel in page.heatmap_panels):
        captions.append("Hatched: not seen by the model")
    padding_share = max(panel.padding_share for panel in page.heatmap_panels)
    if padding_share > _MIN_REPORTED_PADDING_SHARE:
        warnings.append(f"Up to {padding_share:.0%} of a heatmap lies on the padding, not drawn.")
    notes = [(warning, _WARNING_COLOUR) for warning in warnings]
    return notes + [(caption, MUTED_COLOUR) for caption in captions]


def _add_notes(layout: Layout, notes: list[tuple[str, str]]) -> None:
    """Add `notes` beside the legend, or below it on a narrow page, and set the page's height."""
    legend_bottom = layout.height + _LEGEND_HEIGHT + 15 + _LINE_HEIGHT
    width, baseline = layout.width - _LEGEND_WIDTH - 4 * _GAP, layout.height + 10
    if width < _MIN_COLUMN_WIDTH - 2 * _GAP:
        width, baseline = layout.width - 2 * _GAP, legend_bottom + _LINE_HEIGHT + 6
    for note, colour in notes:
        for line in wrap_text(note, width, NOTE_SIZE):
            layout.texts.append(Text(_GAP, baseline, line, colour=colour))
            baseline += _LINE_HEIGHT
    layout.height = max(legend_bottom, baseline - _LINE_HEIGHT) + _GAP
