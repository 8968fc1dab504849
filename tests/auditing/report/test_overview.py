"""The verdict and the measures of the first screen."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from deepshap.auditing.report.columns import format_percentage
from deepshap.auditing.report.overview import (
    create_measure_rows,
    create_verdict,
    format_requirement,
)
from deepshap.auditing.requirements import Requirement
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.shortcuts.interventions import ActionText
from tests.auditing.report.synthetic_findings import create_finding, create_findings
from tests.auditing.report.synthetic_results import (
    create_attribution,
    create_prediction,
    create_record,
    create_result,
)

RECORDS = [
    create_record(f"{index}.jpg", create_prediction(label))
    for index, label in enumerate(["cat", "cat", "cat", "dog"])
]


def test_the_verdict_gives_the_gate_the_finding_its_cost_and_the_counts():
    result = create_result(
        [*RECORDS, ImageRecord("broken.jpg", error="truncated")],
        findings=create_findings(create_finding(0.74)),
        conditions=[Requirement.from_text("strength < 20%"), Requirement.from_text("failed <= 1")],
    )
    assert create_verdict(result) == (
        "Failed 1 of 2 requirements: the model relies on an orange mark in class cat, and "
        "swapping it takes accuracy from 75% to 25%; 1 of 4 images is misclassified, and "
        "1 image could not be read or explained.",
        "failed",
    )


def test_a_comparison_gives_each_model_its_own_numbers():
    record = create_record("a.jpg", create_prediction("cat"), create_prediction("dog"))
    findings = create_findings(create_finding(0.05, 0.7), counterfactual=(0.8, 0.2))
    assert create_verdict(create_result([record], findings=findings)).sentence == (
        "Model B relies on an orange mark in class cat, and swapping it takes accuracy from 100% "
        "to 80% for A and from 0% to 20% for B; A misclassifies 0 of 1 image, B misclassifies "
        "1 of 1 image, and no image is unreadable."
    )


@pytest.mark.parametrize(
    ("findings", "phrase", "status"),
    [
        (create_findings(create_finding(0.02)), "no shortcut was confirmed (1 candidate", "passed"),
        (create_findings(), "inconclusive (0 candidates tested", "warning"),
        (create_findings(create_finding(0.02), untested_count=7), "7 left untested", "warning"),
        (create_findings(create_finding(0.18)), "1 nearly confirmed", "warning"),
        (create_findings(reason="too few images"), "no search for shortcuts", "warning"),
        (create_findings(create_finding(0.5)), "but the model relies on", "warning"),
    ],
)
def test_a_passed_gate_is_green_only_after_a_conclusive_search(findings, phrase, status):
    conditions = [Requirement.from_text("accuracy > 50%")]
    verdict = create_verdict(create_result(RECORDS, findings=findings, conditions=conditions))
    assert phrase in verdict.sentence
    assert verdict.status == status


def test_an_interrupted_run_is_not_a_pass():
    verdict = create_verdict(create_result(RECORDS, unfinished=1200))
    assert verdict.sentence.startswith("Incomplete, with 1,200 images left")
    assert verdict.status == "failed"


def test_accuracy_has_a_wilson_interval():
    (row,) = create_measure_rows(create_result(RECORDS))
    expected = binomtest(3, 4).proportion_ci(method="wilson")
    assert row.estimates[0] == pytest.approx((0.75, *expected))


def test_the_mask_of_one_image_makes_no_headline():
    masked = create_record("m.jpg", attributions=[create_attribution(inside=0.9, area=0.2)])
    rows = create_measure_rows(create_result([*RECORDS, masked]))
    assert [row.title for row in rows] == ["Accuracy"]


@given(st.integers(1, 49_999))
def test_a_single_exception_is_not_rounded_away(count):
    text = format_percentage(count / 50_000)
    assert 0 < float(text.removesuffix("%")) < 100
    assert float(text.removesuffix("%")) == pytest.approx(count / 500, abs=0.5)


def test_the_swap_of_a_shortcut_that_cannot_be_removed_is_called_extrapolated():
    action_texts = {"add": ActionText("adding noise")}
    finding = replace(create_finding(0.5), kind="noise", action_texts=action_texts)
    _, row, *_ = create_measure_rows(create_result(RECORDS, findings=create_findings(finding)))
    assert "half of the swap is extrapolated" in row.description


def test_the_requirement_that_a_failed_image_adds_is_given_in_words():
    (verdict,) = create_result([*RECORDS, ImageRecord("a.jpg", error="truncated")]).requirements
    assert format_requirement(verdict) == "no image may fail (1 failed)"


def test_a_strength_that_was_not_measured_has_a_reason():
    findings = create_findings(create_finding(0.5), reason="over the budget")
    conditions = [Requirement.from_text("strength < 20%")]
    (verdict,) = create_result(RECORDS, findings=findings, conditions=conditions).requirements
    assert "not measured; the search for shortcuts was incomplete" in format_requirement(verdict)
