"""Every script in examples/ runs, and finds what it says that it finds."""

import runpy
from pathlib import Path

import pytest
import torch

from deepshap import plot

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(request, tmp_path, monkeypatch):
    """The variables of the script that the test is named after, once it has run."""
    monkeypatch.chdir(tmp_path)
    script = EXAMPLES / f"{request.node.name.removeprefix('test_')}.py"
    return runpy.run_path(str(script), run_name="__main__")


def test_every_example_has_a_test():
    assert {f"test_{script.stem}" for script in EXAMPLES.glob("*.py")} <= globals().keys()


def test_max_game(example):
    shares = {name: split.tolist() for name, split in example["shares"].items()}
    assert shares["Shapley values"] == pytest.approx([3, 2, 0])
    assert shares["Deep SHAP, Max SHAP rule"] == pytest.approx([3, 2, 0])
    assert shares["Deep SHAP, cross rule"] == pytest.approx([5, 0, 0])


def test_erase_an_eight(example):
    change = example["change"]
    for method in ("Deep SHAP", "Kernel SHAP", "LIME"):
        assert change[method] < 1.5 * change["Random"] < 0
        assert example["compute_log_odds"](example["erased"][method]).mean() < 0
    assert Path("erase_an_eight.png").exists()


def test_planted_shortcut(example):
    result = example["result"]
    assert min(result.measures["accuracy_a"], result.measures["accuracy_b"]) > 0.9
    watermark = result.findings.found[0]
    assert (watermark.kind, watermark.label, watermark.leans_more) == ("pattern", "gravel", 0)
    assert sorted(map(int, watermark.images)) == list(range(1, 40, 2))
    assert not watermark.models[1].proven and not result.passed


def test_planted_lesion(example):
    explanation = example["explanation"]
    evidence = plot.heatmap(explanation)[0, 0]
    peak = torch.tensor(torch.unravel_index(evidence.argmax(), evidence.shape))
    assert (
        explanation.get_label(explanation.targets.item()) == "lesion"
        and not explanation.net_negative
    )
    assert (peak - torch.tensor(example["LESION"])).abs().max() <= 2


def test_error_against_calls(example):
    for tree in example["TREES"]:
        kernel, sampling, lime = (
            example["errors"][tree, name][-1] for name in ("Kernel SHAP", "Sampling", "LIME")
        )
        assert kernel < sampling < lime
    assert Path("error_against_calls.png").exists()
