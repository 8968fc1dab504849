"""Masks and boxes in the original image's coordinates: localisation, what_if and regions."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import deepshap
from deepshap import DeepShapError, metrics, plot
from deepshap.core.normalisation import Normalisation
from deepshap.models.classifier import Classifier
from deepshap.preprocessing.resize_crop import ResizeCropNormalize
from tests.images import create_explanation
from tests.plot.figures import find_centroid, measure_redness, project_masks

SIZE, MARK, AROUND, ELSEWHERE = (
    (600, 300),
    (360, 90, 400, 130),
    (340, 70, 420, 150),
    (200, 160, 260, 240),
)


def draw_mask(box, size=SIZE):
    image = Image.new("L", size)
    image.paste(255, box)
    return image


@cache
def create_brightness_model(mode="center"):
    preprocessing = ResizeCropNormalize(
        (3, 48, 48), Normalisation((0.0,), (1.0,)), (60, 60), mode, "bilinear"
    )
    return Classifier(
        lambda x: 100 * x.mean((1, 2, 3)), "brightness", preprocessing, returns="values"
    )


@cache
def explain_marks(mode="center", boxes=(MARK,), size=SIZE):
    return deepshap.explain(
        create_brightness_model(mode), [draw_mask(b, size) for b in boxes], references="black"
    )


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [SIZE, (700, 160)])
def test_mask_or_box_is_projected_like_the_image(mode, size):
    result = explain_marks(mode, size=size)
    for argument in ({"masks": draw_mask(MARK, size)}, {"boxes": MARK}):
        coverage, model_input = project_masks(result, **argument)[0], result.inputs[0, 0]
        assert (coverage - model_input).abs().sum() < 0.3 * model_input.sum()
        assert float(coverage.sum()) == pytest.approx(float(model_input.sum()), rel=0.12)


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image,
        np.asarray,
        lambda image: image.convert("RGB"),
        lambda image: torch.tensor(np.asarray(image) / 255)[None],
    ],
)
def test_all_the_evidence_lies_around_the_mark_and_none_elsewhere(convert):
    on, off = (
        metrics.localisation(explain_marks(), convert(draw_mask(box)))
        for box in (AROUND, ELSEWHERE)
    )
    assert (on.inside.item(), on.pointing.item()) == (pytest.approx(1), True)
    assert (off.inside.item(), off.pointing.item()) == (pytest.approx(0), False)
    assert on.area.item() == pytest.approx(80**2 / 240**2, rel=0.02)  # the crop is 240 pixels wide


def test_mask_is_independent_of_its_file_format(tmp_path):
    mask = draw_mask((341, 73, 419, 149))
    on_transparent = Image.new("RGBA", SIZE, "black")
    on_transparent.putalpha(mask)
    for name, image in {"plain.png": mask, "lossy.jpg": mask, "alpha.png": on_transparent}.items():
        image.save(tmp_path / name)
        with Image.open(tmp_path / name) as opened:
            for argument in (tmp_path / name, [opened]):
                result = project_masks(explain_marks(), argument)
                assert result.equal(project_masks(explain_marks(), np.asarray(mask)))


def test_each_image_has_its_own_mask_or_boxes():
    result = explain_marks(boxes=(MARK, ELSEWHERE))
    for region in (
        {"masks": [draw_mask(AROUND), ~np.asarray(draw_mask(AROUND))]},
        {"boxes": [AROUND, [MARK, (180, 140, 280, 260)]]},
    ):
        assert metrics.localisation(result, **region).inside.flatten().tolist() == pytest.approx(
            [1, 1]
        )
    assert metrics.localisation(result, boxes=AROUND).pointing.flatten().tolist() == [True, False]
    assert metrics.localisation(result, boxes=[[], AROUND]).area[0] == 0


@given(st.integers(0, 99))
def test_without_smoothing_inside_is_the_share_of_positive_values(seed):
    values, mask = torch.randn(2, 9, 12, generator=torch.Generator().manual_seed(seed))
    result = metrics.localisation(
        create_explanation(values[None, None, None]), mask > 0, smoothing=0
    )
    evidence = values.clamp_min(0)
    assert result.inside.item() == pytest.approx(float(evidence[mask > 0].sum() / evidence.sum()))
    assert result.pointing.item() == (mask.flatten()[values.argmax()] > 0)


def test_noise_that_cancels_is_not_evidence():
    values = torch.tensor([[1.0, -1], [-1, 1]]).repeat(64, 64)
    values[:16, :16] += 1
    result = metrics.localisation(
        create_explanation(values[None, None, None]), boxes=(0, 0, 16, 16)
    )
    assert result.inside > 0.9 and result.area == 1 / 64


def test_a_map_without_evidence_scores_zero():
    result = metrics.localisation(
        create_explanation(torch.zeros(1, 1, 1, 8, 8)), boxes=(0, 0, 8, 8)
    )
    assert result.inside == 0 and not result.pointing


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ({}, "either masks= or boxes="),
        ({"masks": np.ones(SIZE)}, r"shape \(600, 300\), but the image has \(300, 600\)"),
        ({"masks": [draw_mask(MARK)] * 2}, "2 masks for 1 inputs"),
        ({"masks": "mask.png"}, "cannot read the mask mask.png"),
        ({"masks": {}}, "finite numbers"),
        ({"masks": []}, "0 masks"),
        ({"masks": np.full((300, 600), np.nan)}, "finite"),
        ({"boxes": (50, 50, 20, 20)}, "left < right"),
        ({"boxes": (1, 2, 3)}, "left, top, right, bottom"),
        ({"boxes": (0.1, 0.1, 0.5, 0.5)}, "in its pixels"),
        ({"boxes": (600, 0, 700, 50)}, "outside the image"),
    ],
)
def test_invalid_region_is_refused(region, message):
    with pytest.raises(DeepShapError, match=message):
        metrics.localisation(explain_marks(), **region)


def test_original_coordinates_are_refused_if_the_crop_is_unknown():
    warped = replace(explain_marks(), photos=(replace(explain_marks().photos[0], frame=None),))
    for region in ({"boxes": MARK}, {"masks": draw_mask(MARK)}):
        with pytest.raises(DeepShapError, match="mask of the input's size"):
            metrics.localisation(warped, **region)
    with pytest.raises(DeepShapError, match=r"but the model's input has \(48, 48\)"):
        metrics.localisation(warped, np.ones((5, 5)))
    assert metrics.localisation(warped, np.ones((48, 48))).inside == 1


@pytest.mark.parametrize(
    "images",
    [
        explain_marks,
        lambda: draw_mask(MARK),
        lambda: np.asarray(draw_mask(MARK).convert("RGB")),
        lambda: deepshap.load_image(draw_mask(MARK)),
    ],
    ids=["explanation", "image", "array", "decoded"],
)
def test_removing_the_mark_removes_its_whole_score(images):
    removed, unaffected = (
        metrics.what_if(create_brightness_model(), images(), boxes=b) for b in (AROUND, ELSEWHERE)
    )
    assert removed.before.item() == pytest.approx(100 * 40**2 / 240**2, rel=0.02)
    assert removed.after.item() == pytest.approx(0, abs=1e-4) and abs(unaffected.change) < 0.02
    assert "%" not in repr(removed)


def test_what_if_keeps_the_explained_score_and_the_other_arguments():
    def compute_scores(table, image):
        return torch.stack([image.mean((1, 2, 3)) + table[:, 0], 0 * table[:, 0]], 1)

    inputs = torch.ones(1, 1), torch.ones(1, 1, 8, 8)
    explainer = deepshap.DeepExplainer(compute_scores, tuple(map(torch.zeros_like, inputs)))
    result = metrics.what_if(
        compute_scores, explainer(inputs, score="probability"), boxes=(0, 0, 4, 8), fill=0
    )
    torch.testing.assert_close(
        torch.cat([result.before, result.after]), torch.tensor([[2], [1.5]]).sigmoid()
    )


def test_surroundings_fill_reconstructs_a_ramp():
    ramp = torch.linspace(0, 1, 64).expand(1, 3, 64, 64)
    marked_ramp = ramp.clone()
    marked_ramp[..., 20:30, 40:50] = 100
    result = metrics.what_if(lambda x: x.mean((2, 3)), marked_ramp[0], boxes=(40, 20, 50, 30))
    torch.testing.assert_close(result.inputs, ramp, atol=0.06, rtol=0)


def test_label_maps_may_have_the_original_size_and_differ_by_image():
    result, masks = explain_marks(boxes=(MARK, MARK)), [draw_mask(AROUND), draw_mask(ELSEWHERE)]
    total = float(result.totals[0])
    inside = [row["value"] for row in plot.region_table(result, masks) if row["region"] == 1]
    assert inside == pytest.approx([total, 0], abs=1e-5)
    exact = deepshap.explain(
        create_brightness_model(), [draw_mask(MARK)] * 2, method="exact", segments=masks, fill=0
    )
    assert [float(sums[0, 1]) for sums in exact.segment_values] == pytest.approx(
        [total, 0], abs=1e-5
    )


def test_array_masks_are_decoded_like_files():
    inside = np.asarray(draw_mask(AROUND)) > 0
    voc = inside.astype(np.uint8) * np.uint8(12)
    voc[160:240, 200:260] = 255  # void
    assert project_masks(explain_marks(), voc).equal(project_masks(explain_marks(), inside))
    trimap = np.where(inside, 1, 2)
    trimap[0] = 3
    with pytest.raises(DeepShapError, match="trimap"):
        metrics.localisation(explain_marks(), trimap)


def test_what_if_ignores_an_offset_shared_by_all_logits():
    def compute_scores(x):
        return 5 * x.mean((1, 2, 3))[:, None] + torch.tensor([2.0, 0])

    arguments = {"images": torch.ones(1, 1, 8, 8), "boxes": (0, 0, 8, 8), "fill": 0}
    centred = metrics.what_if(compute_scores, **arguments)
    assert (centred.before.item(), centred.change.item()) == (1, 0)
    assert metrics.what_if(compute_scores, **arguments, score="logit").change == -5


@pytest.mark.parametrize("size", [SIZE, (420, 560)])
def test_masks_boxes_and_overlays_follow_a_transform_that_pads_to_a_square(size):
    def pad_to_square(image):
        return torch.from_numpy(np.array(ImageOps.pad(image, (64, 64)))).movedim(2, 0) / 255

    def compute_scores(x):
        return 100 * x.mean((1, 2, 3))

    image = draw_mask(MARK, size).convert("RGB")
    explanation = deepshap.explain(
        compute_scores, image, preprocess=pad_to_square, references="black"
    )
    for region in ({"masks": draw_mask(AROUND, size)}, {"boxes": AROUND}):
        result = metrics.localisation(explanation, **region)
        assert result.inside.item() == pytest.approx(1, abs=0.02)
        assert result.area.item() == pytest.approx(80**2 / max(size) ** 2, rel=0.06)
        assert metrics.what_if(compute_scores, explanation, **region, fill=0).after < 0.01
    overlay = plot.overlay(explanation, image, view="raw")
    assert overlay.size == size
    np.testing.assert_allclose(find_centroid(measure_redness(overlay) > 40), (380, 110), atol=5)
