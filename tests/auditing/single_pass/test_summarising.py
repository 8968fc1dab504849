"""Compact heatmaps and thumbnails show what the full values show, for every kind of input."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

import deepshap
from deepshap.heatmaps.comparison import Comparison
from tests.cli import models
from tests.cli.conftest import MODEL, PREPROCESSING, read_summary


class BrightnessDetector(nn.Module):
    """The logit of class 1 rises with every value above 0.8."""

    def forward(self, x):
        excess = (x - 0.8).relu().flatten(1).sum(1, keepdim=True)
        return excess * torch.tensor([0, 1.0]) + torch.tensor([0.1, 0])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1, 8, 16, 16), None), ((5, 3, 16, 16), "TCHW"), ((13, 16, 16), None), ((1, 16, 24), None)],
    ids=["volume", "video", "bands", "grey"],
)
def test_the_heatmap_and_the_thumbnail_show_where_the_signal_is(tmp_path, shape, axes):
    inputs = torch.rand(6, *shape, generator=torch.Generator().manual_seed(0)) / 2
    inputs[1::2, ..., :2, -2:] = 1  # the top right corner
    items = [(tensor, index % 2) for index, tensor in enumerate(inputs)]
    options = {"axes": axes, "references": torch.zeros(1, *shape)}
    result = deepshap.audit(BrightnessDetector(), items, out=tmp_path, **options)
    assert (result.measures["accuracy"], result.measures["failed"]) == (1, 0)
    assert min(row["border"] for row in result.rows[1::2]) > 0.7
    record = result.records[1]
    thumbnail = np.asarray(Image.open(tmp_path / record.thumbnails[0]).convert("L"))
    assert thumbnail.shape == shape[-2:]
    heatmap = record.attributions[0].heatmaps[0].to_array()
    for values in (thumbnail, heatmap):
        row, column = np.divide(np.unravel_index(values.argmax(), values.shape), values.shape)
        assert row < 0.15 and column > 0.85
    # The unit is the score per 1% of the input.
    assert 100 * heatmap.mean() == pytest.approx(result.rows[1]["net"], rel=0.1)


def test_compact_heatmaps_are_the_saved_values_in_the_figures_unit(command):
    crop = transforms.Compose(
        [transforms.Resize(112), transforms.CenterCrop(112), transforms.ToTensor()]
    )
    options = {"preprocess": crop, "top_k": 2, "save_values": True, "references": "black"}
    (record,) = deepshap.audit(
        models.create_colour_model(), "photos/blue", out="out", **options
    ).records
    saved = deepshap.load("out/a.png.npz")
    figure = deepshap.plot.sheet(saved)
    cell_percentage = 100 * (112 / 149) / 112**2
    expected = nn.functional.avg_pool2d(deepshap.plot.heatmap(saved)[0], 2) / cell_percentage
    for heatmap, values in zip(record.attributions[0].heatmaps, expected, strict=True):
        np.testing.assert_allclose(heatmap.to_array(), values, atol=heatmap.peak / 100)
    assert (record.limit, record.unit) == (pytest.approx(figure.limit, rel=0.05), figure.unit)


@pytest.mark.parametrize(
    "model",
    [
        "create_age_model",
        "create_multilabel_model --returns multilabel --labels labels.txt",
        "create_red_probability_model --labels red,",
        "create_colour_model --similar-to photos/red/a.png",
        "create_colour_model --labels labels.txt --against-true --mistakes "
        "--method kernel --segments 4",
        "create_colour_model --view regions --evaluate",
    ],
)
def test_every_kind_of_output_can_be_audited(audit, model):
    status, _, err = audit("photos", f"{PREPROCESSING} --model models.py:{model}")
    assert status == 0, err
    assert len(read_summary()) == 4 and Path("out/findings.json").exists()


@pytest.mark.parametrize("crop_size", [16, 12], ids=["same crop", "smaller crop"])
def test_the_comparison_in_a_record_is_that_of_the_saved_values(command, crop_size):
    line = f"compare photos/red --out out {MODEL} --weights - --weights other.pt --save-values"
    state = models.create_colour_model().state_dict()
    torch.save(state | {"0.bias": torch.tensor([-0.6, 0.5, -0.6])}, "other.pt")
    line = line.replace("--size 16", f"--resize 16 --size 16 --size {crop_size}")
    assert command(line).status == 0
    for name, row in read_summary().items():
        saved = Comparison(*(deepshap.load(f"out/{name}.{model}.npz") for model in "ab"))
        assert float(row["agreement"]) == pytest.approx(float(saved.agreement[0, 0]), abs=1e-4)
