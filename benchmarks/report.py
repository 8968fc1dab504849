"""Time the report: writing it, its first screen in Chromium, and its filters and orders.

    python -m benchmarks.report                    # 50,000 synthetic records in 1,000 classes
    python -m benchmarks.report --directory audit  # the output directory of a real run

Each browser time runs until every card in the document is drawn and a frame is rendered.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from tests.auditing.report.browser import CARDS_ARE_DRAWN, DESKTOP, find_chromium

WAIT_UNTIL_DRAWN = f"""async () => {{
    do await new Promise(requestAnimationFrame); while (!({CARDS_ARE_DRAWN}));
    await new Promise(requestAnimationFrame);
    return performance.now();
}}"""
SET_CONTROL = f"""async ([name, value]) => {{
    const control = document.querySelector(`[name=${{name}}]`);
    const start = performance.now();
    if (typeof value === "number") control.selectedIndex = value; else control.value = value;
    control.dispatchEvent(new Event("input", {{ bubbles: true }}));
    return await ({WAIT_UNTIL_DRAWN})() - start;
}}"""
# A control's name, and its value or the index of its option.
ACTIONS = {
    "Sort by confidence": ("sort", "-confidence"),
    "Sort by predicted class": ("sort", "prediction"),
    "Sort by evidence at the border": ("sort", "-border"),
    "Filter: mistakes": ("show", "mistakes"),
    "Filter: one predicted class": ("predicted", 1),
    "Filter: confidence": ("low", "90"),
    "Search": ("search", "12"),
}


def write_synthetic_report(directory: Path, image_count: int, class_count: int) -> None:
    """Write a report with one thumbnail file per image, and print its cost."""
    from deepshap.auditing.report.html import REPORT_DIRECTORY, write_report
    from tests.auditing.report import synthetic_results

    synthetic_results.write_thumbnail(directory)
    records = synthetic_results.create_records(image_count, class_count)
    for index, record in enumerate(records):  # so that the browser's image cache does not help
        path = f"{synthetic_results.THUMBNAIL}.{index}.jpg"
        (directory / path).write_bytes((directory / synthetic_results.THUMBNAIL).read_bytes())
        records[index] = replace(record, thumbnails=[path])
    result = synthetic_results.create_result(records)
    start = time.process_time()
    write_report(result, directory)
    milliseconds = 1000 * (time.process_time() - start)
    paths = [directory / "index.html", *(directory / REPORT_DIRECTORY).glob("*/*")]
    kilobytes = sum(path.stat().st_size for path in paths) / 1000
    print(f"| Writing, CPU time per image | {milliseconds / image_count:.2f} ms | |")
    print(f"| Disk per image, without thumbnails | {kilobytes / image_count:.1f} KB | |")


def load_page(page: Page, url: str) -> float:
    """Load `url` from scratch, and return the milliseconds until its first screen is drawn."""
    page.goto("about:blank")
    page.goto(url)
    return page.evaluate(WAIT_UNTIL_DRAWN)


def print_times(title: str, milliseconds: list[float]) -> None:
    print(f"| {title} | {statistics.median(milliseconds):,.0f} ms | {max(milliseconds):,.0f} ms |")


def time_browser(directory: Path, repeat_count: int) -> None:
    """Print the time of the first screen and of each action, each on a newly loaded page."""
    url = (directory / "index.html").resolve().as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        page = browser.new_page(viewport=DESKTOP)
        print_times("First screen", [load_page(page, url) for _ in range(repeat_count)])
        for title, action in ACTIONS.items():
            milliseconds = []
            for _ in range(repeat_count):
                load_page(page, f"{url}#tab=gallery")
                milliseconds.append(page.evaluate(SET_CONTROL, action))
            print_times(title, milliseconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", type=Path, help="an audit's output directory")
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| Work | Median | Slowest |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        if arguments.directory is None:
            write_synthetic_report(directory, arguments.images, arguments.classes)
        time_browser(directory, arguments.repeats)


if __name__ == "__main__":
    main()
