"""The gallery and the image view, in a browser."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from deepshap.auditing.results.records import HEATMAP_SIZE, ImageRecord, Prediction
from deepshap.plot.colormap import HeatmapStyle
from tests.auditing.report.browser import (
    CARDS_ARE_DRAWN,
    PHONE,
    capture_pixels,
    find_clipped_texts,
    get_card_names,
    get_overlay_pixels,
    get_table_rows,
)
from tests.auditing.report.synthetic_results import (
    THUMBNAIL,
    create_attribution,
    create_prediction,
    create_record,
    create_records,
)

MARKUP = "<b>$x$</b></script><img src=x onerror=alert(1)>"
ODD_NAME = "<i> #1 50%?&amp;é '$(x)'.png"


def create_pets():
    return [
        create_record("cat/2.jpg", create_prediction("cat", "cat", 0.7)),
        create_record("cat/10.jpg", create_prediction("dog", "cat", 0.6)),
        create_record("dog/1.jpg", create_prediction("dog", "dog", 0.876)),
        create_record("dog/2.jpg", create_prediction("shower_cap", "dog", 0.95)),
    ]


def test_user_text_stays_text(open_report):
    record = create_record(ODD_NAME, create_prediction(MARKUP, MARKUP), groups={MARKUP: MARKUP})
    failed = ImageRecord("<u>broken\udcff.jpg", error=MARKUP)
    page = open_report([record, failed], notices=[MARKUP], explain_arguments=[MARKUP])
    expect(page.get_by_title(ODD_NAME)).to_contain_text(MARKUP)
    page.get_by_title(ODD_NAME).click()
    page.reload()
    expect(page.locator("#title")).to_have_text(ODD_NAME)
    expect(page.locator("#command")).to_contain_text(MARKUP)
    page.get_by_label("Close").click()
    for tab in ("Groups", "Classes", "Errors"):
        page.locator("nav").get_by_label(tab).check()
        expect(page.locator("section:visible")).to_contain_text(MARKUP)
    assert page.locator("u, #gallery i, b b, img[onerror]").count() == 0


def test_filters_and_orders_select_the_expected_images(open_report):
    page = open_report(create_pets())
    assert get_card_names(page) == ["cat/2.jpg", "cat/10.jpg", "dog/1.jpg", "dog/2.jpg"]
    page.select_option("[name=sort]", label="Least confident")
    assert get_card_names(page) == ["cat/10.jpg", "cat/2.jpg", "dog/1.jpg", "dog/2.jpg"]
    page.select_option("[name=sort]", label="Confident mistakes")
    assert get_card_names(page)[:2] == ["dog/2.jpg", "cat/10.jpg"]
    page.select_option("[name=predicted]", "dog")
    assert get_card_names(page) == ["cat/10.jpg", "dog/1.jpg"]
    page.select_option("[name=show]", "mistakes")
    page.reload()
    assert get_card_names(page) == ["cat/10.jpg"]
    page.get_by_label("Search").fill("no such image")
    page.get_by_text("Clear the filters").click()
    expect(page.locator("#count")).to_have_text("4 of 4")


@pytest.mark.parametrize("sign", [1, -1])
def test_an_order_is_stable_and_puts_missing_values_last(open_report, sign):
    values = [0.5, None, -0.25, 0.0, 0.5, -0.25, 1e-6, -0.0, None, 0.5001]
    records = [
        create_record(
            f"{index}.jpg", attributions=[create_attribution(inside=value, area=0.1, border=value)]
        )
        for index, value in enumerate(values)
    ]
    page = open_report(records, "sort=inside" if sign > 0 else "sort=-border")
    expected = sorted(range(10), key=lambda i: np.inf if values[i] is None else sign * values[i])
    assert get_card_names(page) == [f"{index}.jpg" for index in expected]


@pytest.mark.parametrize("query", ["shower cap", "Shower-Cap", "shower_cap"])
def test_search_ignores_case_and_separators(open_report, query):
    page = open_report(create_pets())
    page.get_by_label("Search").fill(query)
    assert get_card_names(page) == ["dog/2.jpg"]


def test_a_card_is_found_by_the_confidence_that_it_shows(open_report):
    page = open_report(create_pets())
    expect(page.get_by_title("dog/1.jpg")).to_contain_text("88%")
    page.get_by_label("At least").fill("88")
    page.get_by_label("At most").fill("88")
    assert get_card_names(page) == ["dog/1.jpg"]


def test_history_and_reload_keep_the_search_and_the_open_image(open_report):
    page = open_report(create_pets())
    page.get_by_label("Search").press_sequentially("show")
    page.reload()
    page.locator("#gallery .card").click()
    page.go_back()
    expect(page.locator("#image-view")).to_be_hidden()
    page.go_forward()
    expect(page.locator("#title")).to_have_text("dog/2.jpg")
    page.keyboard.press("Escape")
    expect(page).to_have_url(re.compile("#search=show$"))
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value("")


@pytest.mark.parametrize(
    "style", [{}, {"vmax": 0.5}, {"cmap": "viridis", "alpha": 0.8}, {"alpha": 0.3, "vmax": 4}]
)
def test_heatmaps_have_the_colours_of_the_plot_package(open_report, tmp_path, style):
    values = np.linspace(-2, 2, HEATMAP_SIZE)  # every level, over every grey of the thumbnail
    record = create_record("a.jpg", attributions=[create_attribution(values)], limit=1.5)
    page = open_report([record], "image=a.jpg", **style)
    actual, limit = get_overlay_pixels(page)[2:-2, 2:-2], style.get("vmax", 1.5)
    size = (actual.shape[1] + 4, actual.shape[0] + 4)
    grey = np.asarray(Image.open(tmp_path / THUMBNAIL).convert("L").resize(size))
    cells = Image.fromarray(record.attributions[0].heatmaps[0].to_array())
    resized = np.asarray(cells.resize(size, Image.Resampling.BILINEAR))
    expected = np.asarray(HeatmapStyle(**style).blend_heatmap(grey, resized, limit))[2:-2, 2:-2]
    difference = np.abs(actual - expected)
    assert difference.mean() < 2
    assert np.quantile(difference, 0.98) <= 8  # a pixel's shift changes the colour at zero
    expect(page.locator("#scale")).to_contain_text(f"+{limit:g} raises")


def test_the_slider_and_the_gallery_can_show_the_image_in_colour(open_report):
    page = open_report(create_pets(), "display=images")
    page.wait_for_function(CARDS_ARE_DRAWN)
    red, _, blue = capture_pixels(page.locator("#gallery canvas").first).mean((0, 1))
    assert blue - red > 50
    page.get_by_title("cat/2.jpg").click()
    page.locator("#image-view[aria-busy=false]").wait_for()
    for position, sign in (("100", 1), ("0", -1)):
        page.locator("#divider").fill(position)
        red, _, blue = capture_pixels(page.locator("#wipe")).mean((0, 1))
        assert sign * (blue - red) > 50


@pytest.mark.parametrize(("data_name", "name"), [("my val", ODD_NAME), ("", "-x.png")])
def test_the_command_for_unsaved_values_is_quoted(open_report, data_name, name):
    arguments = ["--model", "my net.py:build"]
    page = open_report([create_record(name)], data_name=data_name, explain_arguments=arguments)
    page.locator("#gallery .card").click()
    expect(page.locator("#command")).to_be_visible()
    words = shlex.split(page.locator("#command").text_content())
    assert words[:5] == ["deepshap", "explain", f"{data_name or '.'}/{name}", *arguments]


def test_saved_values_are_linked_instead(open_report, tmp_path):
    (tmp_path / f"{ODD_NAME}.npz").write_bytes(b"PK\x03\x04 values")
    page = open_report([create_record(ODD_NAME, files={f"{ODD_NAME}.npz": 11})])
    page.locator("#gallery .card").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Values (.npz)").click()
    assert download.value.path().read_bytes() == b"PK\x03\x04 values"
    expect(page.locator("#command-help")).to_be_hidden()


def test_the_image_view_locks_scrolling_and_returns_focus_to_its_last_image(open_report):
    page = open_report(create_records(200, 1))
    page.locator("#gallery .card").first.click()
    scroll_position = page.evaluate("scrollY")
    page.mouse.move(5, 400)
    page.mouse.wheel(0, 2000)
    for _ in range(60):
        page.keyboard.press("ArrowRight")
    assert page.evaluate("scrollY") == scroll_position
    page.keyboard.press("Escape")
    last_card = page.get_by_title("class_0000/image_60.jpg").locator(".side")
    expect(last_card).to_be_focused()
    expect(last_card).to_be_in_viewport()


def test_only_visible_images_are_drawn(open_report):
    page = open_report(create_records(3000, 10))
    expect(page.locator("#count")).to_have_text("3,000 of 3,000")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    last_card = page.get_by_title("class_0009/image_2999.jpg")
    expect(last_card).to_be_in_viewport()
    page.wait_for_function(CARDS_ARE_DRAWN)
    assert len(get_card_names(page)) < 50
    last_card.click()
    page.go_back()
    expect(last_card).to_be_in_viewport()


def test_printing_draws_every_card(open_report):
    page = open_report(create_records(120, 4))
    page.locator("#gallery[data-printable]").wait_for()
    # Listeners run in order, so this one sees the page as the printer does.
    page.evaluate(f"""addEventListener("beforeprint", () => {{
        window.printed = [document.querySelectorAll("#gallery .card").length, {CARDS_ARE_DRAWN}];
    }})""")
    page.pdf()
    assert page.evaluate("printed") == [120, True]
    assert len(get_card_names(page)) < 50


@pytest.mark.parametrize("viewport", [PHONE, {"width": 800, "height": 390}])
def test_a_long_name_and_the_image_fit_a_small_screen(open_report, page, viewport):
    name = "cat/IMG_20240518_101112_a_long_export_name.png"
    page.set_viewport_size(viewport)
    open_report([create_record(name)])
    expect(page.locator(".name")).to_have_text(name)
    assert find_clipped_texts(page, "body, .name, .line.small > *") == []
    page.locator("#gallery .card").click()
    page.locator("#image-view[aria-busy=false]").wait_for()
    assert find_clipped_texts(page, "#title, #facts td, #facts th, #scale") == []
    expect(page.locator("#wipe")).to_be_in_viewport(ratio=0.99)


def test_a_regression_shows_values_and_no_accuracy(open_report):
    records = [
        create_record(f"{index}.jpg", Prediction([], "output", None, value, f"{value:g}"))
        for index, value in enumerate([41.5, -3.0, 250.0])
    ]
    page = open_report(records)
    page.select_option("[name=sort]", label="Highest value")
    assert get_card_names(page) == ["2.jpg", "0.jpg", "1.jpg"]
    page.get_by_label("At most").fill("0")
    assert not re.search("Accuracy|Confiden|Predicted", page.locator("body").inner_text())
    page.locator("#gallery .card").click()
    expect(page.locator("#facts")).to_contain_text("Value")
    assert ["Value", "−3"] in get_table_rows(page, "#facts")


def test_masks_sort_the_gallery_with_unmasked_images_last(open_report):
    records = [
        create_record(name, attributions=[create_attribution(**measures)])
        for name, measures in {
            "a.jpg": {},
            "b.jpg": {"inside": 0.9, "area": 0.25, "pointing": True},
            "c.jpg": {"inside": 0.1, "area": 0.25, "pointing": False},
        }.items()
    ]
    page = open_report(records)
    page.select_option("[name=sort]", label="Least evidence in the mask")
    assert get_card_names(page) == ["c.jpg", "b.jpg", "a.jpg"]
    expect(page.get_by_title("c.jpg")).to_contain_text("10% inside, area 25%")
    expect(page.locator("#measures")).to_contain_text("the masks of 2 images cover 25%")


def test_a_missing_file_is_reported(open_report):
    page = open_report([replace(create_record("a.jpg"), thumbnails=["deleted.jpg"])])
    expect(page.locator("#missing-files")).to_be_visible()
