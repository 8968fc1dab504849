"""Helpers that inspect a report in Chromium."""

import io
import shutil

import numpy as np
from PIL import Image

DESKTOP = {"width": 1300, "height": 900}
PHONE = {"width": 390, "height": 800}
CARDS_ARE_DRAWN = "[...document.querySelectorAll('#gallery canvas')].every(canvas => canvas.width)"


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)


def get_card_names(page):
    return page.locator("#gallery .card").evaluate_all("cards => cards.map(card => card.title)")


def get_table_rows(page, selector):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return page.locator(f"{selector} tr").evaluate_all(script)


def capture_pixels(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB")).astype(int)


def get_overlay_pixels(page):
    """Return the image view's heatmap as displayed, without the slider."""
    page.locator("#image-view[aria-busy=false]").wait_for()
    page.add_style_tag(content=".handle { display: none } #overlay { clip-path: none }")
    return capture_pixels(page.locator("#overlay"))


def find_clipped_texts(page, selector):
    """Return the text of the visible elements that overflow themselves or the viewport."""
    script = """elements => elements.filter(element => element.checkVisibility() && (
        element.scrollWidth > element.clientWidth + 1
        || element.scrollHeight > element.clientHeight + 1
        || element.getBoundingClientRect().right > innerWidth
    )).map(element => element.textContent)"""
    return page.locator(selector).evaluate_all(script)
