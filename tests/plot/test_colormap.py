"""vmax=, cmap= and alpha= in every function that draws heatmaps."""

import pickle

import matplotlib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import ListedColormap

from deepshap import DeepShapError, plot
from deepshap.heatmaps.comparison import Comparison
from tests.images import create_explanation
from tests.plot.figures import create_grey_explanation, list_texts, measure_redness


def create_uniform_explanation(density):
    """Return an explanation of `density` logits per 1% of the image, over its middle half."""
    return create_grey_explanation(torch.full((1, 1, 1, 8, 8), 50 * density / 64))


def compare_with_zero(explanation):
    return Comparison(explanation, create_uniform_explanation(0))


def get_figure_pixel(figure):
    return np.asarray(figure.axes[0].images[1].get_array())[200, 400]


# Each returns the colour at the centre of the first heatmap.
RENDERERS = {
    "overlay": lambda e, **style: plot.overlay(e, **style).getpixel((200, 100)),
    "sheet": lambda e, **style: plot.sheet(e, **style).image.getpixel((628, 160)),
    "plot": lambda e, **style: get_figure_pixel(e.plot(**style)),
    "comparison sheet": lambda e, **style: RENDERERS["sheet"](compare_with_zero(e), **style),
    "comparison plot": lambda e, **style: RENDERERS["plot"](compare_with_zero(e), **style),
}


@pytest.mark.parametrize("render", RENDERERS.values(), ids=RENDERERS)
def test_colour_is_the_colormap_at_value_over_vmax_blended_by_alpha(render):
    explanation = create_uniform_explanation(1)
    expected = np.array(matplotlib.colormaps["viridis"](0.625, bytes=True)[:3], float)
    opaque, half, transparent = (
        np.array(render(explanation, vmax=4, cmap="viridis", alpha=alpha), float)
        for alpha in (1, 0.5, 0)
    )
    np.testing.assert_allclose(opaque, expected, atol=3)
    np.testing.assert_allclose(half, (expected + transparent) / 2, atol=2)
    assert len(set(transparent)) == 1


@given(st.floats(0.01, 100), st.floats(-2, 2))
def test_default_colour_depends_only_on_value_over_vmax(vmax, ratio):
    actual = RENDERERS["overlay"](create_uniform_explanation(ratio * vmax), vmax=vmax)
    expected = RENDERERS["overlay"](create_uniform_explanation(np.clip(ratio, -1, 1)), vmax=1)
    np.testing.assert_allclose(actual, expected, atol=3)


def test_sheet_limit_reproduces_the_scale_and_alpha_fades_the_default_colours():
    explanation = create_grey_explanation(torch.randn(1, 1, 1, 8, 8))
    default = plot.overlay(explanation)
    assert plot.overlay(explanation, vmax=torch.tensor(plot.sheet(explanation).limit)) == default
    faded = plot.overlay(explanation, alpha=0.46)
    np.testing.assert_allclose(measure_redness(faded), measure_redness(default) / 2, atol=1.5)


def test_legend_shows_vmax_and_the_colormap():
    cmap = ListedColormap(["#00ff00", "#ff00ff"])
    figure = create_uniform_explanation(0).plot(vmax=1.25, cmap=cmap, alpha=1)
    colour_bar = np.asarray(figure.axes[0].images[-1].get_array())
    assert colour_bar[0, [0, -1]].tolist() == [[0, 255, 0], [255, 0, 255]]
    assert {"−1.25 lowers", "raises +1.25"} <= set(list_texts(figure))


def test_cropped_margin_is_not_coloured():
    overlay = plot.overlay(create_uniform_explanation(0), cmap="jet", alpha=1)
    assert not np.ptp(np.asarray(overlay)[:, :100], axis=2).any()
    assert np.ptp(overlay.getpixel((200, 100))) > 100


def test_style_can_be_sent_to_a_worker_process():
    style = plot.HeatmapStyle(2, "jet", 0.5)
    assert pickle.loads(pickle.dumps(style)) == style


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("vmax", value) for value in (0, -1, np.nan, np.inf, "1", [1, 2])),
        *(("alpha", value) for value in (-0.1, 50, np.nan, "half")),
        *(("cmap", value) for value in ("no such map", 3, ["red", "blue"])),
    ],
)
def test_invalid_option_is_named(name, value):
    with pytest.raises(DeepShapError, match=f"{name}="):
        plot.sheet(create_uniform_explanation(1), **{name: value})


def test_bar_chart_refuses_heatmap_options():
    with pytest.raises(DeepShapError, match="apply to heatmaps"):
        create_explanation(torch.ones(1, 1, 3)).plot(vmax=1)
