"""The terminal, summary.csv and the report follow what the outputs mean."""

from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.cli.conftest import PREPROCESSING, read_summary, write_colour_image


def format_model(name, arguments=""):
    return f"--model models.py:{name} {PREPROCESSING} {arguments}"


def approximate_sigmoid(logit):
    return pytest.approx(torch.tensor(logit).sigmoid().item(), abs=1e-4)


@pytest.mark.parametrize("arguments", ["", "--returns values --labels age.txt"])
def test_a_regression_is_a_number_everywhere(explain, arguments):
    Path("age.txt").write_text("age")
    _, out, _ = explain("photos/blue", format_model("create_age_model", arguments))
    row = read_summary()["a.png"]
    assert (row["value"], row["probability"], row["correct"]) == ("58", "", "")
    assert "(58)" in out and "%" not in out


def test_independent_logits_can_all_be_high_or_all_low(explain):
    for name in ("yellow", "black"):
        Image.new("RGB", (20, 20), name).save(f"photos/green/{name}.png")
    explain(
        "photos/green",
        format_model("create_multilabel_model", "--returns multilabel --labels labels.txt"),
    )
    both, neither = read_summary()["yellow.png"], read_summary()["black.png"]
    assert (both["prediction"], both["correct"]) == ("red + green", "True")
    assert (neither["prediction"], neither["correct"]) == ("none", "False")
    assert float(both["probability"]) == approximate_sigmoid(3.5)


@pytest.mark.parametrize("name", ["create_redness_model", "create_red_probability_model"])
@pytest.mark.parametrize(("labels", "other"), [("train", "plain"), ("one.txt", "not red")])
def test_one_output_scores_both_directories(explain, name, labels, other):
    Path("one.txt").write_text("red")
    Image.new("RGB", (20, 20), "red").save("red.png")
    for directory in ("plain", "red"):
        write_colour_image(f"train/{directory}/blue.png", "blue")
        Path(f"train/{directory}/red.png").hardlink_to("red.png")
    _, out, _ = explain("train", format_model(name, f"--labels {labels}"))
    rows = read_summary()
    assert {n: (row["prediction"], row["correct"]) for n, row in rows.items()} == {
        "plain/blue.png": (other, "True"),
        "plain/red.png": ("red", "False"),
        "red/blue.png": (other, "False"),
        "red/red.png": ("red", "True"),
    }
    assert float(rows["plain/blue.png"]["probability"]) == approximate_sigmoid(1.0)
    assert float(rows["red/red.png"]["probability"]) == approximate_sigmoid(3.0)
    assert "accuracy 50.0%" in out
    assert "4 already done" in explain("train", format_model(name, f"--labels {labels}")).out
    assert read_summary() == rows


def test_a_negative_single_logit_predicts_the_absence_of_its_class(explain):
    explain("photos/blue", format_model("create_redness_model", "--returns logits"))
    assert read_summary()["a.png"]["prediction"] == "not class 0"
    assert float(read_summary()["a.png"]["probability"]) == approximate_sigmoid(1.0)


def test_a_net_negative_map_is_marked(explain):
    Path("refs").mkdir()
    Image.new("RGB", (20, 20), "blue").save("refs/bluer.png")
    assert "net negative" in explain("photos/blue --references refs --score logit").out
    assert (
        read_summary()["a.png"]["net_negative"] == "True"
        and float(read_summary()["a.png"]["net"]) < 0
    )
    assert "net negative" not in explain("photos/blue --references black").out
