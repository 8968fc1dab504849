import os

import pytest
from playwright.sync_api import expect, sync_playwright

from deepshap.auditing.report.html import write_report
from tests.auditing.report.browser import DESKTOP, find_chromium
from tests.auditing.report.synthetic_results import create_result, write_thumbnail

TIMEOUT_MS = 60_000


@pytest.fixture(scope="module")
def browser():
    if (executable := find_chromium()) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is missing")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    """An offline page on which no script may fail and every request must be for a local file."""
    page = browser.new_page(viewport=DESKTOP, offline=True)
    page.set_default_timeout(TIMEOUT_MS)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or errors.append(r.url))
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def open_report(page, tmp_path):
    """A function that writes the report of some records and opens it on `page`."""

    def open_records(records, fragment="", **result_fields):
        write_thumbnail(tmp_path)
        write_report(create_result(records, **result_fields), tmp_path)
        page.goto("about:blank")
        page.goto(f"{(tmp_path / 'index.html').as_uri()}#{fragment}")
        return page

    return open_records
