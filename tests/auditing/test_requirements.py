import csv
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import deepshap
from deepshap.auditing.requirements import Requirement
from tests.auditing.single_pass.test_summarising import BrightnessDetector
from tests.cli.conftest import add_images, read_summary


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("accuracy >= 0.75", True),
        ("Accuracy>75%", False),
        ("accuracy[blue] == 1", True),
        ("accuracy[0] >= 0.6", False),  # red, of whose two images one is misfiled
        ("accuracy[*] >= .5", True),
        ("accuracy[*] > .5", False),
        ("images[red] = 2", True),
        ("failed <= 0", True),
    ],
)
def test_a_failed_requirement_has_its_own_exit_status(explain, condition, holds):
    status, out, _ = explain(f"photos --require '{condition}' --require 'images >= 4'")
    assert status == (0 if holds else 3)
    assert f"{'passed' if holds else 'FAILED'}: {condition} (" in out
    assert len(read_summary()) == 4


@pytest.mark.parametrize(
    ("condition", "remedy"),
    [
        ("acuracy >= 0.5", "Did you mean accuracy?"),
        ("beauty >= 0.5", "Use accuracy, inside"),
        ("accuracy", "--require 'inside >= 0.6'"),
        ("accuracy >= 0,9", "--require 'inside >= 0.6'"),
        ("accuracy >= 90", "0.6 or 60%"),
        ("failed < 1%", "is a count"),
        ("failed[red] == 0", "Omit the class."),
        ("background_strength < 0.2", "Add --masks."),
        ("inside >= 0.6", "Add --masks."),
        ("faithfulness > 0", "Add --evaluate."),
        ("accuracy_b > 0", "Compare two models."),
        ("findings == 0", "Use deepshap audit."),
        ("accuracy[purple] > 0", "no class is named 'purple'"),
    ],
)
def test_a_requirement_that_cannot_be_measured_stops_the_run_at_once(explain, condition, remedy):
    status, _, err = explain(f"photos --require '{condition}'")
    (message,) = err.splitlines()
    assert status == 1 and remedy in message
    assert not Path("out").exists()


def test_an_audit_writes_its_measures_and_its_verdict(audit):
    assert audit("photos --require 'accuracy > 0.5'").status == 0
    written = json.loads(Path("out/findings.json").read_text())
    assert (written["findings"], written["passed"]) == ([], True)
    assert written["measures"]["inside"] is None
    assert written["measures"]["accuracy"] == 0.75
    with Path("out/classes.csv").open(encoding="utf-8-sig") as file:
        classes = {row["class"]: (row["images"], row["accuracy"]) for row in csv.DictReader(file)}
    assert classes == {"blue": ("1", "1"), "green": ("1", "1"), "red": ("2", "0.5")}


@pytest.mark.parametrize(
    "condition",
    ["findings == 0", "strength < 20%", "pattern_strength < 50%", "counterfactual_accuracy > 0"],
)
def test_a_search_that_could_not_run_passes_no_requirement(audit, condition):
    status, out, _ = audit(f"photos/red --require '{condition}'")
    assert status == 3 and "not measured" in out and "The search for shortcuts did not run" in out
    assert json.loads(Path("out/findings.json").read_text())["passed"] is False
    clips = [(clip, index % 2) for index, clip in enumerate(torch.rand(12, 2, 3, 8, 8))]
    options = {"axes": "TCHW", "references": "black", "require": condition}
    assert not deepshap.audit(BrightnessDetector(), clips, out=None, **options).passed


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("", 1), ("--require 'accuracy > 0.5'", 3), ("--require 'failed <= 1'", 0)],
)
def test_a_failed_image_fails_the_gate_unless_a_requirement_allows_it(audit, arguments, status):
    Path("photos/red/broken.png").write_text("not an image")
    assert audit(f"photos {arguments}").status == status
    assert json.loads(Path("out/findings.json").read_text())["passed"] == (status == 0)


def test_a_class_without_masks_and_an_unreadable_mask_fail_the_gate(audit):
    Path("masks/red").mkdir(parents=True)
    Image.new("L", (32, 24), 255).save("masks/red/misfiled.png")
    assert audit("photos --masks masks --require 'inside[red] > 0.9'").status == 0
    status, out, _ = audit("photos --masks masks --require 'inside[*] > 0.9'")
    assert status == 3 and "blue: not measured; green: not measured" in out
    Path("masks/red/a.png").write_text("not a mask")
    status, out, _ = audit("photos --masks masks --require 'inside[red] > 0.9'")
    assert status == 3 and "FAILED: failed_masks == 0" in out


def test_images_without_a_true_class_are_reported_and_fail_a_per_class_accuracy(audit):
    add_images(6)
    Path("photos/green").rename("photos/gren")
    status, out, err = audit("photos --require 'accuracy[*] > 0.5'")
    assert status == 3 and "(no true class): not measured" in out
    assert "3 of 10 images have no true class" in err and "accuracy (of 7)" in out


@given(st.floats(0, 1), st.floats(0, 1), st.sampled_from([0.25, 0.5]))
def test_a_requirement_without_a_suffix_applies_to_both_models(first, second, bound):
    measures = [{None: {"inside": value}} for value in (first, second)]
    for suffix, value in (("", min(first, second)), ("_a", first), ("_b", second)):
        verdict = Requirement.from_text(f"inside{suffix} >= {bound}").evaluate(measures)
        assert verdict.passed == (round(value, 9) >= bound)
