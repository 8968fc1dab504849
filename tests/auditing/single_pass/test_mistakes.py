from pathlib import Path

import pytest
import torch

import deepshap
from tests.auditing.test_api import IMAGE_OPTIONS
from tests.cli import models
from tests.cli.conftest import MODEL, PREPROCESSING, add_images, read_files, read_summary


def test_only_mistakes_are_explained_but_all_images_count(explain):
    status, out, _ = explain("photos --mistakes")
    assert status == 0 and "1 explained, 3 omitted as no mistake, accuracy 75.0%" in out
    assert list(read_files("out", "*.npz")) == ["red/misfiled.png.npz"]
    assert [row["prediction"] for row in read_summary().values()] == [
        "blue",
        "green",
        "red",
        "blue",
    ]
    assert "1 already done" in explain("photos --mistakes").out
    assert "3 explained, 1 already done" in explain().out


def test_a_run_over_mistakes_leaves_the_other_results_unchanged(explain):
    explain()
    explain("photos --mistakes --against-true")
    assert "1 explained, 3 already done" in explain().out


def test_each_prediction_is_contrasted_with_its_own_true_class(explain):
    explain("photos --against-true")
    assert read_summary()["red/misfiled.png"]["explained"] == "blue rather than red"
    for name, predicted in (("red/misfiled.png", 2), ("green/a.png", 1)):
        saved = deepshap.load(f"out/{name}.npz")
        logits = models.create_colour_model()(saved.inputs)[0].detach()
        rival = logits[0] if "misfiled" in name else logits.sort().values[1]  # or the runner-up
        assert float(saved.outputs) == pytest.approx(float(logits[predicted] - rival), abs=1e-5)


def test_an_audit_of_mistakes_searches_all_images(command):
    add_images(20)
    options = IMAGE_OPTIONS | {"save_values": True}
    expected = deepshap.audit(models.create_colour_model(), "photos", out=None, **IMAGE_OPTIONS)
    for skipped_count in (0, 1):
        result = deepshap.audit(
            models.create_colour_model(), "photos", out="out", mistakes=True, **options
        )
        assert result.findings.to_json() == expected.findings.to_json()
        assert [record.name for record in result.explained] == ["red/misfiled.png"]
        assert result.skipped == skipped_count
    assert list(read_files("out", "*.npz")) == ["red/misfiled.png.npz"]


def test_mistakes_need_true_classes(explain):
    status, _, err = explain(
        "photos --mistakes", f"--model models.py:create_colour_model {PREPROCESSING}"
    )
    assert status == 1 and "needs true classes" in err and "--labels" in err
    assert not Path("out").exists()


def test_where_two_models_disagree_both_classes_are_explained(command):
    swapped = models.create_colour_model()
    swapped[4].weight.data = swapped[4].weight.data.flip(0)
    torch.save(swapped.state_dict(), "swapped.pt")
    command(f"compare photos --save-values --out out {MODEL} --weights - --weights swapped.pt")
    for model in "ab":
        assert deepshap.load(f"out/red/a.png.{model}.npz").targets.tolist() == [[0, 2]]
        assert deepshap.load(f"out/green/a.png.{model}.npz").targets.tolist() == [[1]]
