"""Inputs other than one image. Each model reads one region, where the heatmap must lie."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import deepshap
from deepshap import DeepExplainer, DeepShapError, KernelExplainer, SuperpixelMasker, plot
from tests.images import PREPROCESS, create_explanation
from tests.plot.figures import (
    list_texts,
    measure_redness,
    render_background,
    render_overlays,
)


def has_red(image):
    return measure_redness(image).max() > 40


def explain_against_zeros(model, *inputs):
    return DeepExplainer(model, tuple(map(torch.zeros_like, inputs)))(inputs)


def save_and_load(explanation, directory):
    explanation.save(directory / "e.npz")
    return deepshap.load(directory / "e.npz")


def average_corner(images):
    return images[..., :4, -4:].flatten(1).mean(1)


@pytest.mark.parametrize(
    ("frames", "axes", "named_axes"),
    [
        (8, "TCHW", None),
        (2, "TCHW", None),
        (8, "THWC", None),
        (3, "TCHW", "TCHW"),
        (8, "CTHW", "CTHW"),
    ],
)
def test_video_has_a_panel_and_a_share_per_frame(frames, axes, named_axes, tmp_path):
    video = torch.ones(frames, 3, 16, 16).permute(["TCHW".index(letter) for letter in axes])[None]

    def compute_scores(x):
        x = x.permute(0, *(1 + axes.index(letter) for letter in "TCHW"))
        return 3 * average_corner(x[:, 1]) - average_corner(x[:, 0])

    explanation = save_and_load(
        explain_against_zeros(compute_scores, video).with_axes(named_axes), tmp_path
    )
    assert plot.shares(explanation, "frame")[0, 0].tolist() == pytest.approx(
        [-1, 3] + [0] * (frames - 2)
    )
    titles, images = zip(*render_overlays(plot.sheet(explanation)), strict=True)
    assert titles == tuple(f"frame {index}" for index in range(frames))
    assert [index for index, image in enumerate(images) if has_red(image)] == [1]
    rows, columns = np.nonzero(measure_redness(images[1]) > 40)
    assert rows.mean() < images[1].height / 4 and columns.mean() > images[1].width * 3 / 4
    assert not any(measure_redness(image).any() for image in images[2:])
    assert {"+75%", "−25%"} <= set(list_texts(explanation.plot()))


def test_three_rgb_frames_need_named_axes():
    explanation = create_explanation(torch.ones(1, 1, 3, 3, 8, 8))
    with pytest.raises(DeepShapError, match='axes="TCHW"'):
        explanation.plot()
    assert explanation._repr_png_() is None
    assert "frame 2" in list_texts(explanation.plot(axes="TCHW"))
    assert "row 3" in list_texts(explanation.plot(axes="CDHW"))


def test_many_tiles_are_limited_to_the_strongest():
    explanation = explain_against_zeros(
        lambda x: average_corner(x[:, 77]), torch.ones(1, 100, 3, 8, 8)
    )
    overlays = dict(render_overlays(plot.sheet(explanation)))
    assert len(overlays) == 32 and has_red(overlays["frame 77"])
    assert "Showing the 32 strongest of 100 frames." in list_texts(explanation.plot())


def test_kernel_shap_finds_the_frame():
    explainer = KernelExplainer(lambda x: average_corner(x[:, 4]), SuperpixelMasker(6, fill=0))
    explanation = explainer(torch.ones(1, 6, 3, 8, 8))
    assert plot.shares(explanation, "frame")[0, 0].tolist() == pytest.approx(
        [0, 0, 0, 0, 1, 0], abs=1e-5
    )
    assert measure_redness(dict(render_overlays(plot.sheet(explanation)))["frame 4"]).mean() > 40
    with pytest.raises(DeepShapError, match="all bands of a region together"):
        plot.shares(explanation, "band")


def test_two_image_arguments_have_their_own_thumbnails_and_one_scale(tmp_path):
    for name, colour in {"before": "white", "after": "yellow"}.items():
        Image.new("RGB", (40, 40), colour).save(tmp_path / f"{name}.png")
    explanation = deepshap.explain(
        lambda a, b: 0.1 * average_corner(a[:, 0]) + average_corner(b[:, 0]),
        (tmp_path / "before.png", tmp_path / "after.png"),
        preprocess=PREPROCESS,
        references="black",
    )
    explanation = save_and_load(explanation, tmp_path)
    assert plot.shares(explanation, "argument")[0, 0].tolist() == pytest.approx([0.5, 5])
    sheet = plot.sheet(explanation)
    weak, strong = (measure_redness(image).max() for _, image in render_overlays(sheet))
    assert strong > 4 * weak > 0
    assert {"before.png", "after.png"} <= set(list_texts(explanation.plot()))
    assert render_background(sheet, 1).getpixel((200, 200)) == (255, 255, 0)


@pytest.mark.parametrize("table_first", [False, True])
def test_table_is_drawn_beside_the_image(table_first):
    def compute_scores(*inputs):
        image, table = inputs[::-1] if table_first else inputs
        return average_corner(image) + 2 * table[:, 1]

    inputs = torch.ones(1, 3, 16, 16), torch.tensor([[7.0, -3]])
    explanation = explain_against_zeros(compute_scores, *(inputs[::-1] if table_first else inputs))
    result = list_texts(explanation.plot())
    assert result[result.index("the image") :][:4] == ["the image", "+1", "feature 1 = −3", "−6"]
    assert has_red(plot.overlay(explanation))


def test_each_band_has_its_share_and_any_can_be_displayed():
    image = torch.rand(1, 13, 16, 16)
    image[:, 7] = image[:, 3, :, :8] = 1
    image[:, 3, :, 8:] = 0
    explanation = explain_against_zeros(lambda x: average_corner(x[:, 7]), image)
    assert plot.shares(explanation, "band")[0, 0].tolist() == [0] * 7 + [1] + [0] * 5
    assert "band 7 (+100%)" in list_texts(explanation.plot())
    red = np.asarray(render_background(plot.sheet(explanation, bands=(3, 2, 1))))[..., 0]
    assert red[:, :200].min() == 255 and red[:, 200:].max() == 0
    with pytest.raises(DeepShapError, match="from 0 to 12"):
        explanation.plot(bands=(13, 2, 1))


@pytest.mark.parametrize("registers", [0, 4])
def test_a_vision_transformers_tokens_are_a_map(registers, tmp_path):
    model = timm.models.VisionTransformer(
        32, 8, num_classes=2, embed_dim=8, depth=1, num_heads=1, reg_tokens=registers
    )
    image = torch.zeros(1, 3, 32, 32)
    image[..., 8:16, 24:] = 1  # the only patch that differs from the reference
    explanation = DeepExplainer(model, torch.zeros_like(image), layer="pos_drop")(image)
    heatmap = plot.heatmap(save_and_load(explanation, tmp_path), "raw")[0, 0]
    assert (heatmap != 0).equal(image[0, 0] > 0)
    assert float(heatmap.sum()) == pytest.approx(
        float(explanation.outputs - explanation.base_values), abs=1e-5
    )


def test_the_class_tokens_share_is_stated():
    inputs, values = torch.rand(1, 3, 32, 32), torch.ones(1, 1, 17, 2)
    values[:, :, 0] = 4
    explanation = create_explanation(values, inputs=inputs, settings={"layer": ["blocks.0"]})
    assert "20% of the evidence lies in the class token" in " ".join(list_texts(explanation.plot()))


def test_a_stepped_result_is_drawn_smooth():
    explanation = plot.by_region(
        create_explanation(torch.randn(1, 1, 3, 8, 8), method="stepped"), (2, 2)
    )
    assert plot.sheet(explanation).to_png() == plot.sheet(explanation, "smooth").to_png()
