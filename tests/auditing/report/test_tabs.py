"""The first screen and the tabs of findings, groups and classes, in a browser."""

import re
from dataclasses import replace

from playwright.sync_api import expect

from deepshap.auditing.requirements import Requirement
from deepshap.auditing.results.records import ImageRecord
from tests.auditing.report.browser import PHONE, find_clipped_texts, get_card_names, get_table_rows
from tests.auditing.report.synthetic_findings import create_finding, create_findings
from tests.auditing.report.synthetic_results import (
    create_attribution,
    create_prediction,
    create_record,
    create_records,
)


def create_site_records():
    """Return six cats from the north and four from the south, of which three are mistakes."""
    return [
        create_record(
            f"{index}.jpg",
            create_prediction("cat" if index < 7 else "dog"),
            attributions=[create_attribution(inside=0.512, area=0.25, faithfulness=[0.3])],
            groups={"site": "north" if index < 6 else "south"},
        )
        for index in range(10)
    ]


def test_a_failed_gate_is_on_the_first_screen_and_its_finding_links_to_its_images(open_report):
    findings = create_findings(create_finding(0.741, images=["1.jpg", "0.jpg"]))
    conditions = [Requirement.from_text("strength < 20%")]
    page = open_report(create_site_records(), findings=findings, conditions=conditions)
    expect(page.locator("#verdict.failed")).to_be_in_viewport()
    expect(page.locator(".requirement")).to_have_text("✗ Failed: strength < 20% (measured: 74.1%)")
    assert [row[1] for row in get_table_rows(page, "#measures")[1:4]] == [
        "70% (40% to 89%)",
        "25% (15% to 35%)",
        "74.1% (66% to 82%)",
    ]
    for term in ("Strength", "Flips", "Control", "Intervals"):
        expect(page.locator("dt:visible", has_text=term)).to_have_count(1)
    page.locator(".finding img").evaluate("image => image.decode()")
    page.get_by_role("link", name="Show the 2 images").click()
    expect(page.locator("#gallery .name")).to_have_text(["0.jpg", "1.jpg"])
    page.locator("#chip").click()
    expect(page.locator("#count")).to_have_text("10 of 10")


def test_no_findings_shows_near_misses_and_what_was_not_tested(open_report):
    candidates = [create_finding(0.18, title="blur"), create_finding(0.01, title="noise")]
    findings = create_findings(*candidates, untested_count=3)
    page = open_report(create_site_records(), findings=findings)
    expect(page.get_by_label("Findings (inconclusive)")).to_be_checked()
    expect(page.locator(".finding h3:visible")).to_have_text(["Blur in class cat"])
    rows = get_table_rows(page, "#coverage")
    assert ["Patternincomplete", "2 of 5", "None confirmed"] in rows
    assert ["Background", "", "Not searched: needs masks"] in rows
    page.get_by_text("Tested and dismissed (1)").click()
    expect(page.locator("#dismissed h3")).to_have_text(["Noise in class cat"])


def test_index_html_does_not_grow_with_the_candidates(open_report, tmp_path):
    sizes = []
    for count in (2, 300):
        findings = create_findings(*[create_finding(0.5), create_finding(0.01)] * count)
        page = open_report(create_site_records(), findings=findings)
        sizes.append((tmp_path / "index.html").stat().st_size)
    assert sizes[1] - sizes[0] < 100
    assert page.locator(".finding").count() < 50


def test_groups_have_intervals_and_the_worst_is_named(open_report):
    page = open_report(create_site_records(), "tab=groups")
    expect(page.locator("#measures")).to_contain_text("site: south (4 images)")
    assert get_table_rows(page, "#groups")[1:] == [
        ["site: southworst", "4", "25% (5% to 70%)"],
        ["site: north", "6", "100% (61% to 100%)"],
    ]
    page.get_by_role("link", name="site: south").click()
    expect(page.locator("#gallery .card")).to_have_count(4)


def test_groups_without_a_finding_or_a_value_link_to_their_images(open_report):
    sites = {"a.jpg": "north", "b.jpg": "", "c.jpg": "north"}
    records = [create_record(name, groups={"site": site}) for name, site in sites.items()]
    findings = create_findings(create_finding(0.7, images=["c.jpg"]))
    for group, expected in {
        "without finding 1": ["a.jpg", "b.jpg"],
        "(missing)": ["b.jpg"],
    }.items():
        page = open_report(records, "tab=groups", findings=findings)
        page.get_by_role("link", name=group).click()
        expect(page.locator("#gallery .card")).to_have_count(len(expected))
        assert get_card_names(page) == expected


def test_tables_fit_a_phone_and_show_no_raw_names(open_report, page):
    page.set_viewport_size(PHONE)
    records = [*create_site_records(), ImageRecord("x" * 90, error="y" * 200)]
    open_report(records, findings=create_findings(create_finding(0.7, images=["0.jpg"])))
    for tab in ("Findings", "Groups", "Errors", "Classes"):
        page.locator("nav").get_by_label(tab).check()
        assert find_clipped_texts(page, "body, th, td") == []
        assert not re.search(r"[a-z]_[a-z]", page.locator("body").inner_text())
    assert "51%" in get_table_rows(page, "#classes")[1]


def test_the_confusion_matrix_keeps_its_row_labels_when_scrolled(open_report, page):
    page.set_viewport_size(PHONE)
    open_report(create_records(100, 10), "tab=confusion")
    page.locator(".matrix td").last.scroll_into_view_if_needed()
    assert page.locator(".matrices .scrolling").evaluate("element => element.scrollLeft") > 200
    expect(page.locator(".matrix th[scope=row]").last).to_be_in_viewport(ratio=0.9)


def test_a_run_without_labels_claims_no_accuracy(open_report):
    page = open_report([create_record("a.jpg", create_prediction("cat", None))])
    expect(page.locator("#verdict")).to_contain_text("cannot be counted without true classes")
    expect(page.locator("#measures")).to_have_count(0)
    expect(page.get_by_label("Confusion matrix")).to_have_count(0)
    expect(page.get_by_label("True class")).to_be_hidden()
    page.get_by_label("Classes").check()
    assert get_table_rows(page, "#classes")[0][:2] == ["Predicted class", "Images"]


def test_a_thousand_classes_are_paged_and_searchable(open_report):
    page = open_report(create_records(2000, 1000), "tab=classes")
    rows = get_table_rows(page, "#classes")
    assert len(rows) < 50
    assert rows[2][2] == "0%"  # the least accurate class follows the header and the total
    assert page.locator(".mean").count() < 50
    page.locator("#classes .more").click()
    assert len(get_table_rows(page, "#classes")) > 100
    page.get_by_label("Find a class").fill("class 0999")
    page.locator("#classes a").click()
    expect(page.locator("#count")).to_have_text("2 of 2,000")
    page.get_by_label("Confusion matrix").check()
    expect(page.locator(".matrices")).to_contain_text("The 12 most confused of 1,000 classes")


def test_images_without_a_heatmap_count_but_are_not_linked(open_report):
    records = [r if r.is_mistake else replace(r, attributions=[]) for r in create_site_records()]
    findings = create_findings(create_finding(0.7, images=["0.jpg", "9.jpg"]))
    page = open_report(records, findings=findings)
    expect(page.locator("#verdict")).to_contain_text("3 of 10 images are misclassified")
    page.get_by_role("link", name="Show the 1 image with a heatmap, of 2").click()
    expect(page.locator("#count")).to_have_text("1 of 3")
    assert get_card_names(page) == ["9.jpg"]


def test_a_run_in_which_every_image_failed(open_report):
    page = open_report([ImageRecord("a.jpg", error="truncated")], "tab=errors")
    expect(page.locator("#verdict.failed")).to_contain_text("1 image could not be read")
    assert get_table_rows(page, "#errors")[1] == ["a.jpg", "truncated"]
