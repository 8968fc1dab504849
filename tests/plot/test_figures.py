"""Figures, as Pillow and Matplotlib render them."""

import io
import os
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageFilter

import deepshap
from deepshap import DeepShapError, plot
from deepshap.core.outputs import OutputSpec
from deepshap.heatmaps.comparison import Comparison
from deepshap.heatmaps.heatmap import VIEWS
from deepshap.plot.colormap import compute_colour_limit
from deepshap.plot.render.text import find_fallback_font, measure_text, truncate_text
from tests.images import create_explanation
from tests.plot.figures import (
    create_brightness_model,
    create_grey_explanation,
    draw_square,
    find_centroid,
    list_texts,
    measure_redness,
    render_background,
    render_overlays,
)


@pytest.mark.parametrize("view", ["smooth", "raw"])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(400, 240), (260, 400), (1600, 200)])
def test_heatmap_lies_on_the_pixels_that_raise_the_score(size, mode, view):
    image = draw_square(size, size[0] // 2 + 50, size[1] // 2 - 40 * (size[1] > 200), radius=14)
    sheet = plot.sheet(
        deepshap.explain(create_brightness_model(mode, 96), image, references="black"), view
    )
    ((_, overlay),) = render_overlays(sheet)
    square = (
        np.asarray(render_background(sheet).filter(ImageFilter.MinFilter(3)))[..., 0] > 200
    )  # the filter removes the crop's outline
    np.testing.assert_allclose(
        find_centroid(measure_redness(overlay) > 40), find_centroid(square), atol=3
    )


def test_positive_is_red_negative_is_blue_and_zero_is_grey():
    values = torch.tensor([1.0, 0, -1]).repeat_interleave(4).expand(1, 1, 1, 12, 12)
    ((_, overlay),) = render_overlays(plot.sheet(create_grey_explanation(values), "raw"))
    left_margin, raised, unchanged, lowered = measure_redness(overlay)[100, [50, 130, 200, 270]]
    assert raised > 100 and lowered < -100 and unchanged == left_margin == 0


def test_only_the_cropped_margin_is_hatched():
    explanation = create_grey_explanation(torch.zeros(1, 1, 1, 8, 8))
    result = np.asarray(render_background(plot.sheet(explanation)))
    assert (result[:, 100:300] == 128).all() and (result[:, :100] > 128).all()
    assert "Hatched: not seen by the model" in list_texts(explanation.plot())
    assert "Hatched" not in str(list_texts(create_explanation(torch.zeros(1, 1, 1, 8, 8)).plot()))


def test_panels_share_one_scale_in_the_outputs_units():
    values = torch.tensor([50.0, 10]).view(1, 2, 1, 1, 1).expand(1, 2, 1, 8, 8) / 64
    explanation = create_grey_explanation(values, labels={0: "cat", 1: "dog"})
    (cat, strong), (dog, weak) = render_overlays(plot.sheet(explanation))
    assert (cat, dog) == ("cat", "dog") and measure_redness(strong).max() > 2 * measure_redness(
        weak
    ).max() > 0
    # 50 logits lie evenly on half of the image.
    expected = {"raises +1", "logit per 1% of the image", "67%", "class 0 · logit 1 → 51"}
    assert expected <= set(list_texts(explanation.plot()))


def test_colour_limit_ignores_outliers_unless_all_other_values_are_zero():
    values = torch.zeros(1000)
    values[0] = -50
    assert compute_colour_limit([values]) == 50
    assert compute_colour_limit([values + 1]) == 1


def test_regions_are_outlined_and_the_largest_are_labelled():
    values = torch.tensor([1.0, -1]).repeat_interleave(4).expand(1, 1, 1, 8, 8)
    explanation = plot.by_region(create_grey_explanation(values), (1, 2))
    ((_, overlay),) = render_overlays(plot.sheet(explanation))
    top_row = np.asarray(overlay.convert("L"))[0, 100:300]
    assert top_row.argmax() == 100
    assert (np.asarray(overlay)[:, 100:200].min(-1) == 255).any()  # white lettering
    assert {"raises +32", "logit per region"} <= set(list_texts(explanation.plot()))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.filterwarnings("error")
def test_an_all_zero_map_is_plain_grey(view):
    explanation = create_explanation(torch.zeros(1, 1, 3, 16, 16))
    assert not measure_redness(render_overlays(plot.sheet(explanation, view))[0][1]).any()
    assert "all values are zero" in list_texts(explanation.plot(view))


def test_labels_are_not_parsed_as_markup():
    labels = {0: r"$\nonsense{$ <b>", 1: "two\nlines \udcff"}
    explanation = create_explanation(torch.ones(1, 2, 1, 8, 8), labels=labels)
    with matplotlib.rc_context({"text.usetex": True}):
        figure = explanation.plot()
    figure.savefig(io.BytesIO(), format="png")  # TeX or mathtext would fail here
    assert {labels[0], "two lines �"} <= set(list_texts(figure))
    assert Image.open(io.BytesIO(plot.sheet(explanation).to_png())).width > 1200


def test_a_contrast_is_titled_by_first_synonyms():
    labels, contrast = {0: "tabby, tabby cat", 1: "lynx, catamount"}, torch.tensor([[1]])
    explanation = create_explanation(torch.ones(1, 1, 1, 8, 8), labels=labels, against=contrast)
    assert render_overlays(plot.sheet(explanation))[0][0] == "tabby, not lynx"


@pytest.mark.parametrize(
    ("spec", "outputs", "expected"),
    [
        (OutputSpec(), [4.0, 4], {"50%", "predicted: class 0 (50%)"}),
        (OutputSpec(assumed=True), [4.0, 4], {"softmax 50%"}),
        (OutputSpec("multilabel"), [4.0, 4], {"98%", "highest: class 0 (98%)"}),
        (OutputSpec("probabilities"), [0.049], {"4.9%"}),
        (OutputSpec("values"), [58.0], {"58", "output per 1% of the image"}),
    ],
)
def test_titles_follow_the_output_spec(spec, outputs, expected):
    def compute_scores(x):
        return torch.tensor(outputs) + 0.001 * (x.mean((1, 2, 3))[:, None] - 1)

    returns = None if spec.assumed else spec.returns
    explainer = deepshap.DeepExplainer(compute_scores, torch.zeros(1, 1, 8, 8), returns=returns)
    explanation = explainer(torch.ones(1, 1, 8, 8))
    assert expected <= set(list_texts(explanation.plot()))
    title = plot.by_region(explanation, (1, 1)).plot("bar").axes[0].get_title("left")
    assert title.endswith(min(expected))


def test_net_negative_heatmap_is_flagged():
    values = torch.tensor([1.0, -1]).view(1, 2, 1, 1, 1).expand(1, 2, 1, 8, 8)
    assert "net negative" not in list_texts(create_explanation(values)[0, 0].plot())
    assert list_texts(create_explanation(values).plot()).count("net negative") == 1
    assert "net negative" in list_texts(
        Comparison(create_explanation(values[:, :1]), create_explanation(-values[:, :1])).plot()
    )


@pytest.mark.filterwarnings("error")  # matplotlib warns of a missing glyph
def test_chinese_japanese_and_korean_labels_are_not_boxes():
    if not all(map(find_fallback_font, "猫犬ね한")):
        pytest.skip("the system has no such font")
    labelled = [
        create_explanation(torch.ones(1, 1, 1, 8, 8), labels={0: letter}) for letter in "猫犬ね한"
    ]
    assert len({plot.sheet(explanation).image.tobytes() for explanation in labelled}) == 4
    for view in ("smooth", "waterfall"):
        labelled[0].plot(view).draw_without_rendering()


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(600, 400), (2400, 200)])
def test_overlay_has_the_original_size_and_inverts_the_crop(size, mode):
    x, y = size[0] // 2 + 50, size[1] // 2 - 20
    image = draw_square(size, x, y, radius=30)
    explanation = deepshap.explain(create_brightness_model(mode, 96), image, references="black")
    for scale in (1, 2):
        overlay = plot.overlay(explanation, image.reduce(scale), view="raw")
        assert overlay.size == image.reduce(scale).size
        np.testing.assert_allclose(
            find_centroid(measure_redness(overlay) > 40) * scale, (x, y), atol=size[0] / 100
        )
    assert plot.overlay(explanation).size == explanation.photos[0].pixels.shape[1::-1]
    with pytest.raises(DeepShapError, match=f"is {size[0]}×{size[1]}"):
        plot.overlay(explanation, image.transpose(Image.Transpose.ROTATE_90))


def test_long_title_is_truncated():
    text = truncate_text("word " * 100_000, 200, 16)
    assert text.endswith("…") and 150 < measure_text(text, 16) <= 200


def test_excess_targets_are_omitted_with_a_warning():
    explanation = create_explanation(torch.ones(1, 1000, 1, 8, 8))
    assert len(render_overlays(plot.sheet(explanation))) == 10
    assert "Showing the first 10 of 1000 targets. Index to see others." in list_texts(
        explanation.plot()
    )


def test_volume_is_sliced_through_the_peak_or_a_specified_voxel():
    values = torch.zeros(1, 1, 1, 6, 10, 20)
    values[..., 4, 2, 15] = -1
    explanation = create_explanation(values)
    slices = [overlay for _, overlay in render_overlays(plot.sheet(explanation, "raw"))]
    shares = [find_centroid(measure_redness(image) < 0) / image.size for image in slices]
    np.testing.assert_allclose(shares, [(0.775, 0.25), (0.775, 0.75), (0.25, 0.75)], atol=0.01)
    assert {"row 7", "column 3"} <= set(list_texts(explanation.plot("regions", at=(0, 7, 3))))
    with pytest.raises(DeepShapError, match=r"shape \(6, 10, 20\)"):
        explanation.plot(at=(6, 0, 0))


def test_matplotlib_and_pillow_render_the_same_image():
    explanation, buffer = create_grey_explanation(torch.randn(1, 2, 3, 16, 16)), io.BytesIO()
    explanation.plot().savefig(buffer, format="png")
    figure_image, sheet_image = Image.open(buffer).convert("RGB"), plot.sheet(explanation).image
    assert figure_image.size == sheet_image.size
    assert (
        np.abs(np.asarray(figure_image.reduce(8), int) - np.asarray(sheet_image.reduce(8))).mean()
        < 2
    )


def test_ax_is_drawn_on_and_its_root_figure_returned():
    figure = Figure()
    left, right = figure.subfigures(1, 2)[0].subplots(1, 2)
    assert create_grey_explanation(torch.ones(1, 1, 1, 8, 8)).plot(ax=right) is figure
    assert (len(left.images), len(right.images), len(figure.axes)) == (0, 2, 2)


@pytest.mark.parametrize("shape", [(1, 1, 3, 8, 8), (2, 1, 5)])
def test_notebooks_get_a_png_representation(shape):
    explanation = create_explanation(torch.randn(shape))
    for result in (explanation, explanation.plot(), explanation.plot("waterfall")):
        assert Image.open(io.BytesIO(result._repr_png_())).format == "PNG"


@pytest.mark.parametrize("shape", [(1, 1, 3, 8, 8), (1, 1, 5)])
def test_an_array_of_axes_is_refused(shape):
    with pytest.raises(DeepShapError, match="one matplotlib Axes"):
        create_explanation(torch.ones(shape)).plot(ax=Figure().subplots(1, 2))


def test_an_unknown_view_is_refused():
    with pytest.raises(DeepShapError, match=r"view.*heat"):
        create_explanation(torch.ones(1, 1, 3, 8, 8)).plot("heat")


def test_saved_png_is_lossless_and_has_a_software_field(tmp_path):
    sheet = plot.sheet(create_grey_explanation(torch.randn(1, 1, 3, 8, 8)))
    sheet.save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as saved:
        assert saved.info["Software"] == "deepshap" and saved.tobytes() == sheet.image.tobytes()


def test_plotting_needs_no_display_and_preserves_rcparams(tmp_path):
    create_explanation(torch.randn(1, 1, 3, 8, 8)).save(tmp_path / "e.npz")
    script = """
import sys, deepshap
deepshap.plot.sheet(deepshap.load("e.npz")).to_png()
assert not {"matplotlib", "scipy", "skimage"} & set(sys.modules)
import matplotlib
before = dict.copy(matplotlib.rcParams)
deepshap.load("e.npz").plot().savefig("e.pdf")
assert "matplotlib.pyplot" not in sys.modules and dict.copy(matplotlib.rcParams) == before
"""
    environment = {**os.environ, "DISPLAY": "", "MPLBACKEND": "TkAgg"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "e.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("shape", [(3, 8, 8), (5, 3, 8, 8), (1, 6, 8, 8)])
def test_the_default_device_changes_nothing(shape):
    explanation = create_explanation(torch.randn(1, 1, *shape), patch_size=4)
    expected = [plot.sheet(explanation, view).to_png() for view in VIEWS]
    with torch.device("meta"):
        assert [plot.sheet(explanation, view).to_png() for view in VIEWS] == expected
        assert plot.heatmap(explanation).is_cpu and plot.region_table(explanation)
        assert deepshap.metrics.localisation(explanation, boxes=(0, 0, 4, 8)).area == 0.5


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a.jpg", "JPEG"), ("a.JPEG", "JPEG"), ("a.webp", "WEBP"), ("a.tif", "TIFF"), ("a", "PNG")],
)
def test_sheet_is_saved_in_the_format_of_its_suffix(name, expected, tmp_path):
    sheet = plot.sheet(create_grey_explanation(torch.randn(1, 1, 3, 8, 8)))
    sheet.save(tmp_path / name)
    with Image.open(tmp_path / name) as saved:
        assert saved.format == expected
        assert np.abs(np.asarray(saved, int) - np.asarray(sheet.image)).mean() < 2


@pytest.mark.parametrize("name", ["a.svg", "a.psd", "a.xbm", "a.h5"])
def test_unwritable_format_is_refused_and_keeps_the_existing_file(name, tmp_path):
    (tmp_path / name).write_text("existing")
    with pytest.raises(DeepShapError, match="cannot write"):
        plot.sheet(create_explanation(torch.ones(1, 1, 1, 8, 8))).save(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_captions_name_the_centred_logit_except_in_a_contrast():
    values = torch.ones(1, 1, 1, 8, 8)
    texts = list_texts(create_explanation(values, score="centred_logit").plot())
    assert {"centred logit 1 → 65", "centred logit per 1% of the image"} <= set(texts)
    contrast = create_explanation(values, score="centred_logit", against=torch.tensor([[1]]))
    assert plot.sheet(contrast).unit == "logit gap per 1% of the image"


def test_values_on_the_padding_are_reported():
    values = torch.ones(1, 1, 1, 8, 8)
    padded = create_grey_explanation(values, crop=(0, -0.5, 1, 1.5))
    assert "50% of a heatmap lies on the padding" in " ".join(list_texts(padded.plot()))
    assert "padding" not in " ".join(list_texts(create_grey_explanation(values).plot()))
