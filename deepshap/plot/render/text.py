"""Fonts, and measuring, truncating and drawing text."""

from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from deepshap.plot.colormap import MUTED_COLOUR

FONT_FAMILY = "DejaVu Sans"  # bundled with Matplotlib, so it is the same on every system
TITLE_SIZE, NOTE_SIZE = 16, 12
_MAX_CHARACTERS = 400  # more than fit on any line
_NONCHARACTER = "\U0010ffff"  # every font draws its missing-glyph box for it
_ANCHOR_FRACTIONS = {"left": 0, "center": 0.5, "right": 1}


class Text(NamedTuple):
    """One line of text, whose baseline is at `y`."""

    x: float
    y: float
    content: str
    size: int = NOTE_SIZE
    colour: str = MUTED_COLOUR
    bold: bool = False
    align: Literal["left", "center", "right"] = "left"

    def draw_glyphs(self, canvas: ImageDraw.ImageDraw) -> None:
        """Draw the text on `canvas`."""
        width = measure_text(self.content, self.size, self.bold)
        x = self.x - _ANCHOR_FRACTIONS[self.align] * width
        corner = (round(x) - self.size, round(self.y) - 2 * self.size)
        canvas.bitmap(corner, _render_mask(self.content, self.size, self.bold), self.colour)


@lru_cache(maxsize=32)
def load_font(size: int, bold: bool = False, path: str | None = None) -> ImageFont.FreeTypeFont:
    """Load the font file `path`, by default DejaVu Sans, at `size` pixels."""
    if path is None:  # located without importing Matplotlib, which is slow
        package = Path(getattr(find_spec("matplotlib"), "origin", "")).parent
        path = str(package / "mpl-data/fonts/ttf" / f"DejaVuSans{'-Bold' * bold}.ttf")
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


@cache
def find_fallback_font(character: str, bold: bool = False) -> str | None:
    """Return the path of a system font for a `character` that DejaVu Sans lacks, or None."""
    if character.isascii() or _has_glyph(load_font(TITLE_SIZE, bold), character):
        return None
    for path in _list_system_fonts(bold):
        with suppress(OSError):  # such as a bitmap font of another size
            if _has_glyph(load_font(TITLE_SIZE, bold, path), character):
                return path
    return None


@lru_cache(maxsize=256)
def measure_text(text: str, size: int, bold: bool = False) -> float:
    """Return the width of `text` in pixels."""
    return sum(run_font.getlength(run) for run, run_font in _split_by_font(text, size, bold))


def truncate_text(text: str, max_width: float, size: int, bold: bool = False) -> str:
    """Return `text` as one printable line, with an ellipsis if it exceeds `max_width` pixels."""
    line = " ".join(text[:_MAX_CHARACTERS].split())
    line = "".join(character if character.isprintable() else "�" for character in line)
    while len(line) > 1 and (width := measure_text(line, size, bold)) > max_width:
        length = min(len(line) - 2, int(len(line) * max_width / width))
        line = line[: max(0, length)].rstrip() + "…"
    return line


def wrap_text(text: str, max_width: float, size: int) -> list[str]:
    """Break `text` into about three lines at most, each within `max_width` pixels."""
    text = truncate_text(text, 3 * max_width, size)
    if measure_text(text, size) <= max_width:
        return [text]
    lines = [""]
    for word in text.split():
        if lines[-1] and measure_text(f"{lines[-1]} {word}", size) > max_width:
            lines.append("")
        lines[-1] += f" {word}"
    return [truncate_text(line, max_width, size) for line in lines]


@lru_cache(maxsize=256)  # the figures of one directory share most of their text
def _render_mask(text: str, size: int, bold: bool) -> Image.Image:
    """Return the coverage of `text`, whose baseline starts at (size, 2·size)."""
    mask = Image.new("L", (round(measure_text(text, size, bold)) + 2 * size, 3 * size))
    x = float(size)
    for run, run_font in _split_by_font(text, size, bold):
        ImageDraw.Draw(mask).text((round(x), 2 * size), run, 255, run_font, "ls")
        x += measure_text(run, size, bold)
    return mask


def _split_by_font(text: str, size: int, bold: bool) -> list[tuple[str, ImageFont.FreeTypeFont]]:
    """Split `text` into runs of one font, since Pillow has no font fallback."""
    runs = groupby(text, lambda character: find_fallback_font(character, bold))
    return [("".join(run), load_font(size, bold, path)) for path, run in runs]


def _has_glyph(candidate: ImageFont.FreeTypeFont, character: str) -> bool:
    return bytes(candidate.getmask(character)) != bytes(candidate.getmask(_NONCHARACTER))


@cache
def _list_system_fonts(bold: bool) -> list[str]:
    """List font files, CJK sans-serif first. Matplotlib's cache lacks recently installed ones."""
    from matplotlib.font_manager import findSystemFonts

    keywords = ("cjk", "sans", "bold" if bold else "regular")
    return sorted(
        findSystemFonts(), key=lambda path: ([word not in path.lower() for word in keywords], path)
    )
