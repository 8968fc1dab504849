from dataclasses import replace

import matplotlib
import pytest
import torch
from matplotlib.figure import Figure

from deepshap import ExactExplainer, FeatureMasker, KernelExplainer, SuperpixelMasker
from deepshap.plot import by_region
from deepshap.plot.charts.features import plot_bars, plot_waterfall
from tests.images import create_explanation, create_small_cnn

for_both_charts = pytest.mark.parametrize("plot", [plot_bars, plot_waterfall])


def get_row_names(figure):
    return [label.get_text() for label in figure.axes[0].get_yticklabels()]


def get_bar_extents(figure):
    return [(patch.get_x(), patch.get_x() + patch.get_width()) for patch in figure.axes[0].patches]


def test_bars_are_the_values_largest_first():
    figure = plot_bars(
        create_explanation(torch.tensor([[[1.0, -3, 2]]]), feature_names=("a", "b", "c"))
    )
    assert get_row_names(figure) == ["b = 0", "c = 0", "a = 0"]
    assert get_bar_extents(figure) == [(0, -3), (0, 2), (0, 1)]


def test_several_inputs_show_the_mean_absolute_value():
    figure = plot_bars(create_explanation(torch.tensor([[[1.0, -3]], [[-1, 5]]])))
    assert get_row_names(figure) == ["feature 1", "feature 0"] and get_bar_extents(figure) == [
        (0, 4),
        (0, 1),
    ]


def test_a_waterfall_leads_from_the_base_value_to_the_output():
    figure = plot_waterfall(create_explanation(torch.tensor([[[1.0, -3, 2]]])))
    assert get_bar_extents(figure) == [(4, 1), (2, 4), (1, 2)]


def test_waterfall_shows_the_residual():
    figure = plot_waterfall(
        create_explanation(torch.tensor([[[2.0]]]), outputs=torch.tensor([[8.0]]))
    )
    assert get_row_names(figure)[-1] == "unexplained" and get_bar_extents(figure) == [
        (6, 8),
        (1, 6),
    ]


def test_waterfall_of_an_image_includes_the_other_inputs():
    explanation = replace(
        create_explanation(torch.full((1, 1, 1), 3.0), outputs=torch.tensor([[68.0]])),
        values=(torch.ones(1, 1, 1, 8, 8), torch.full((1, 1, 1), 3.0)),
        inputs=(torch.rand(1, 1, 8, 8), torch.rand(1, 1)),
    )
    figure = by_region(explanation, (1, 1)).plot("waterfall")
    assert get_row_names(figure) == ["region 0", "other inputs"] and get_bar_extents(figure) == [
        (4, 68),
        (1, 4),
    ]


@for_both_charts
def test_a_layers_units_are_not_named_after_the_inputs(plot):
    explanation = create_explanation(
        torch.arange(3.0)[None, None], inputs=torch.ones(1, 2), settings={"layer": ["0"]}
    )
    assert get_row_names(plot(explanation)) == ["unit 2", "unit 1", "unit 0"]


def test_contrast_has_the_same_unit_as_in_a_heatmap():
    explanation = create_explanation(
        torch.ones(1, 1, 2), against=torch.ones(1, 1, dtype=torch.long)
    )
    assert plot_bars(explanation).axes[0].get_xlabel() == "Effect on the logit gap"


def test_omitted_targets_are_reported():
    assert (
        plot_bars(create_explanation(torch.ones(1, 7, 1)))
        .get_suptitle()
        .startswith("The first 6 of 7 targets")
    )


@for_both_charts
def test_small_values_are_summed_into_one_row(plot):
    figure = plot(create_explanation(torch.ones(1, 1, 5000)))
    start, end = get_bar_extents(figure)[-1]
    assert get_row_names(figure)[-1] == "4,989 others" and end - start == 4989


@pytest.mark.parametrize(("groups", "name"), [({"size": [0, 1]}, "size"), ([[0, 1]], "a, b")])
def test_groups_are_labelled_by_name_or_by_members(groups, name):
    masker = FeatureMasker(0, groups=groups, names="abc")
    explanation = ExactExplainer(lambda x: x.sum(1), masker)(torch.tensor([[1.0, 2, 0.5]]))
    assert get_row_names(plot_bars(explanation)) == [name, "c = 0.5"]


def test_regions_have_confidence_intervals():
    explainer = KernelExplainer(create_small_cnn(), SuperpixelMasker((3, 3)), budget=40)
    explanation = explainer(torch.rand(2, 3, 16, 16), top_k=2)
    figure, top = plot_bars(explanation), int(explanation.segment_values[0][0].abs().argmax())
    assert len(figure.axes) == 2 and get_row_names(figure)[0] == f"region {top}"
    (low, _), (high, _) = figure.axes[0].collections[0].get_segments()[0]
    assert high - low == pytest.approx(
        2 * 1.96 * float(explanation.std_errors[0][0, top]), rel=1e-4
    )


@for_both_charts
def test_names_are_not_parsed_and_rcparams_are_preserved(plot):
    text, before = r"$\oops$", dict(matplotlib.rcParams)
    explanation = replace(
        create_explanation(torch.zeros(1, 1, 1)), feature_names=(text,), labels={0: text}
    )
    figure = Figure()
    ax = figure.subfigures().add_subplot()
    assert plot(explanation, ax) is figure
    figure.draw_without_rendering()  # would raise on parsing the text as mathematics
    assert ax.get_title("left") == f"{text}: 73%" and dict(matplotlib.rcParams) == before
