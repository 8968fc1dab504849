"""Comparisons of two models: their numbers and their figures."""

from itertools import permutations

import numpy as np
import pytest
import torch

import deepshap
from deepshap import DeepShapError, plot
from deepshap.heatmaps.comparison import Comparison
from deepshap.heatmaps.heatmap import VIEWS
from tests.images import create_explanation
from tests.plot.figures import (
    create_brightness_model,
    create_grey_explanation,
    draw_square,
    list_texts,
    measure_redness,
    project_masks,
    render_overlays,
)


@pytest.mark.parametrize("size", [(300, 200), (1200, 200)])
def test_different_crops_and_sizes_are_aligned_on_the_image(size):
    models = create_brightness_model("center", 48), create_brightness_model("squash", 128)
    right_image, left_image = (
        draw_square(size, size[0] // 2 + shift, 100, radius=25) for shift in (45, -45)
    )
    matching = deepshap.compare(models[0], models[1], right_image, references="black")
    shifted = Comparison(
        matching.first, deepshap.explain(models[1], left_image, references="black")
    )
    assert matching.agreement > 0.85 and shifted.agreement < 0.2
    # The difference sums to what the two heatmaps hold within each other's crop.
    sums = []
    for explanation, other in permutations([matching.first, matching.second]):
        box = np.multiply(other.photos[0].crop_in_original, size * 2)
        sums.append(
            float((plot.heatmap(explanation) * project_masks(explanation, boxes=box)).sum())
        )
    assert float(matching.difference.sum()) == pytest.approx(sums[0] - sums[1], rel=0.03)


@pytest.mark.parametrize("view", VIEWS)
def test_a_comparison_shows_both_maps_and_their_difference(view):
    values = torch.ones(1, 1, 1, 16, 16)
    values[..., 8:] = 0
    comparison = Comparison(
        *(
            create_grey_explanation(v, settings={"model": n})
            for n, v in zip("xy", (values, -values), strict=True)
        )
    )
    titles, images = zip(*render_overlays(plot.sheet(comparison, view)), strict=True)
    assert titles == ("A: x", "B: y", "A − B")
    a, b, difference = (measure_redness(image)[:, 110:180].mean() for image in images)
    assert b < 0 < a < difference
    assert "agreement −1" in list_texts(comparison.plot(view))


def test_different_targets_are_named_per_model():
    values, labels = torch.ones(1, 1, 1, 8, 8), {0: "cat", 1: "dog"}
    cat, dog = (
        create_grey_explanation(values, labels=labels, targets=torch.tensor([[t]])) for t in (0, 1)
    )
    reordered = create_grey_explanation(values, labels={1: "cat"}, targets=torch.tensor([[1]]))
    assert {"A: cat", "B: dog", "different classes"} <= set(list_texts(Comparison(cat, dog).plot()))
    assert {"cat", "B: model"} <= set(list_texts(Comparison(cat, reordered).plot()))


def test_two_checkpoints_of_one_architecture_are_titled_by_their_files():
    pair = (
        create_grey_explanation(torch.ones(1, 1, 1, 8, 8), settings={"model": f"net ({n}.pt)"})
        for n in "xy"
    )
    titles = [title for title, _ in render_overlays(plot.sheet(Comparison(*pair)))]
    assert titles == ["A: x.pt", "B: y.pt", "A − B"]


def test_centred_logit_is_compared_with_a_raw_logit_but_not_with_a_probability():
    values = torch.randn(1, 1, 1, 8, 8)
    centred, raw, probability = (
        create_explanation(values, score=score)
        for score in ("centred_logit", "logit", "probability")
    )
    assert plot.sheet(Comparison(centred, centred)).unit == "centred logit per 1% of the image"
    assert plot.sheet(Comparison(centred, raw)).unit == "logit per 1% of the image"
    with pytest.raises(DeepShapError, match="share no scale"):
        Comparison(centred, probability)


def test_volumes_are_not_compared():
    volume = create_explanation(torch.randn(1, 1, 1, 6, 8, 8))
    with pytest.raises(DeepShapError, match="only 2D images"):
        Comparison(volume, volume).plot()
