"""The report of two models, in a browser."""

import numpy as np
from playwright.sync_api import expect

from deepshap.auditing.report.html import write_report
from deepshap.auditing.report.overview import MeasureRow, ReportVerdict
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
    create_attribution,
    create_heatmap,
    create_prediction,
    create_record,
    create_result,
)


def create_pair(name, first, second, **fields):
    """Return a record of a cat. `first` and `second` are each a label and a probability."""
    predictions = [create_prediction(label, "cat", chance) for label, chance in (first, second)]
    return create_record(name, *predictions, **fields)


def create_opposite_pairs():
    """Return records on which A's heatmap is positive and B's negative."""
    attributions = [create_attribution(1.0), create_attribution(-1.0, net_negative=True)]
    fields = {"attributions": attributions, "differences": [create_heatmap(2.0)]}
    return [create_pair(name, ("cat", 0.9), ("cat", 0.8), **fields) for name in ("a.jpg", "b.jpg")]


def measure_redness(pixels):
    return (pixels[..., 0] - pixels[..., 2]).mean()


def test_clicking_a_models_heatmap_opens_it_and_next_keeps_the_model(open_report):
    page = open_report(create_opposite_pairs())
    page.get_by_title("a.jpg").locator(".frame").nth(1).click()
    for name in ("a.jpg", "b.jpg"):
        expect(page.locator("#title")).to_have_text(name)
        expect(page.locator("#heatmap-title")).to_have_text("B second: heatmap of cat")
        assert measure_redness(get_overlay_pixels(page)) < -50
        page.get_by_label("Next image").click()
    page.keyboard.press("Escape")
    expect(page.get_by_title("b.jpg").locator(".side").nth(1)).to_be_focused()


def test_the_difference_has_its_own_legend_and_covers_the_shared_area(open_report):
    fields = {"differences": [create_heatmap(1.0)], "difference_box": (0.5, 0, 1, 1)}
    page = open_report([create_pair("a.jpg", ("cat", 0.9), ("cat", 0.8), **fields)], "image=a.jpg")
    expect(page.locator("#scale")).to_contain_text("lowers the score")
    page.get_by_role("button", name="A − B").click()
    expect(page.locator("#scale .legend")).to_have_text("higher for B −1+1 higher for A")
    left, right = np.array_split(get_overlay_pixels(page), 2, axis=1)
    assert abs(measure_redness(left)) < 2
    assert measure_redness(right) > 50


def test_filters_and_orders_follow_and_name_the_chosen_model(open_report):
    page = open_report(
        [
            create_opposite_pairs()[0],
            create_pair("only_a_wrong.jpg", ("dog", 0.99), ("cat", 0.5)),
            create_pair("only_b_wrong.jpg", ("cat", 0.9), ("dog", 0.6)),
        ]
    )
    for model, expected in {"A": "only_a_wrong.jpg", "B": "only_b_wrong.jpg"}.items():
        page.get_by_label("Filter and sort by").select_option(model)
        page.select_option("[name=sort]", label=f"Confident mistakes ({model})")
        assert get_card_names(page)[0] == expected
    page.select_option("[name=show]", label="Net negative maps (B)")
    assert get_card_names(page) == ["a.jpg"]
    page.get_by_label("Filter and sort by").select_option("A")
    assert get_card_names(page) == []
    page.select_option("[name=show]", label="Only B is correct")
    assert get_card_names(page) == ["only_a_wrong.jpg"]


def test_each_model_can_show_its_own_class(open_report):
    attributions = [create_attribution(1.0, -1.0), create_attribution(-1.0, 1.0)]
    record = create_pair("a.jpg", ("cat", 0.9), ("dog", 0.8), attributions=attributions)
    page = open_report([record])
    second_side = page.locator("#gallery .side").nth(1)
    expect(second_side).to_contain_text("map of cat")
    page.select_option("[name=display]", "own")
    page.wait_for_function(CARDS_ARE_DRAWN)
    assert measure_redness(capture_pixels(second_side.locator("canvas"))) > 50
    second_side.click()
    expect(page.locator("#heatmap-title")).to_have_text("B second: heatmap of dog")


def test_no_badge_covers_an_image(open_report):
    page = open_report(create_opposite_pairs())
    side = page.locator("#gallery .side").nth(1)
    frame = side.locator(".frame").bounding_box()
    for selector in (".tag", ".badge"):
        assert side.locator(selector).bounding_box()["y"] >= frame["y"] + frame["height"]


def test_mean_heatmaps_share_a_scale_that_is_shown(open_report):
    attributions = [create_attribution(2.7), create_attribution(0.1)]
    record = create_pair("a.jpg", ("cat", 0.9), ("cat", 0.8), attributions=attributions)
    page = open_report([record], "tab=classes")
    first, second = map(measure_redness, map(capture_pixels, page.locator(".mean canvas").all()))
    assert first > 10 * second > 0
    expect(page.locator(".mean .legend")).to_have_text("−2.7+2.7")


def test_models_with_different_classes(open_report, page):
    page.set_viewport_size(PHONE)
    open_report(
        [
            create_record("cat.jpg", create_prediction("cat"), create_prediction("fox", None)),
            create_record(
                "owl.jpg", create_prediction("cat", None), create_prediction("fox", "owl")
            ),
        ]
    )
    expect(page.locator("#verdict")).to_contain_text(
        "A misclassifies 0 of 1 labelled image, B misclassifies 1 of 1 labelled image"
    )
    expect(page.get_by_title("owl.jpg")).to_contain_text("true: owl")
    assert find_clipped_texts(page, "#gallery .line > *") == []
    page.get_by_label("Classes").check()
    rows = {row[0]: row for row in get_table_rows(page, "#classes")}
    first, second = (rows["True class"].index(f"Accuracy ({model})") for model in "AB")
    assert [rows["cat"][first], rows["cat"][second]] == ["100%", "–"]
    assert [rows["owl"][first], rows["owl"][second]] == ["–", "0%"]
    assert find_clipped_texts(page, "body, th, td") == []


def test_a_count_links_to_as_many_images(open_report):
    records = [*create_opposite_pairs(), create_pair("c.jpg", ("dog", 0.9), ("owl", 0.8))]
    page = open_report(records)
    for tab, selector in (("Classes", ".mean"), ("Confusion matrix", ".matrix a")):
        page.get_by_label(tab).check()
        counts = [int(link.inner_text().split()[-1]) for link in page.locator(selector).all()]
        assert set(counts) == {1, 2}
        for index, count in enumerate(counts):
            page.locator(selector).nth(index).click()
            expect(page.locator("#gallery .card")).to_have_count(count)
            page.go_back()


def test_the_caller_can_set_the_titles_the_verdict_and_the_measures(page, tmp_path):
    write_report(
        create_result(create_opposite_pairs()),
        tmp_path,
        titles=["Before", "After"],
        verdict=ReportVerdict("The repair helped.", "passed"),
        measures=[MeasureRow("Swapped", "held-out images", [(0.17, 0.1, 0.25), None])],
    )
    page.goto((tmp_path / "index.html").as_uri())
    expect(page.locator("h1")).to_have_text(["A Before", "B After"])
    expect(page.locator("#verdict.passed")).to_have_text("The repair helped.")
    assert get_table_rows(page, "#measures")[1][1:] == ["17% (10% to 25%)", "not measured"]
    expect(page.locator("#measures")).to_be_in_viewport(ratio=1)
