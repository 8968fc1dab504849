import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from deepshap import DeepShapError, metrics
from deepshap.core.outputs import OutputSpec
from deepshap.models.classifier import Classifier
from tests.images import create_explanation

WEIGHTS = torch.tensor([3.0, -1.0, 2.0, 0.5])
LOGIT = {"fill": 0.0, "steps": 4, "returns": "logits"}


def linear_model(x):
    """One logit."""
    return x @ WEIGHTS


def corner_model(x):
    """Class 0 needs a bright upper left corner; class 1 is the alternative."""
    evidence = 12 * x[:, :, :8, :8].mean((1, 2, 3)) - 8
    return torch.stack([evidence, torch.zeros_like(evidence)], 1)


def create_corner_image():
    image = torch.zeros(1, 3, 32, 32)
    image[..., :8, :8] = 1
    return image


def test_curves_of_a_linear_model_follow_its_partial_sums():
    curves = metrics.faithfulness(linear_model, WEIGHTS[None], torch.ones(1, 4), **LOGIT)
    partial_sums = torch.tensor([0, 3, 5, 5.5, 4.5])
    inserted, deleted = partial_sums.sigmoid(), (4.5 - partial_sums).sigmoid()
    torch.testing.assert_close(curves.insertion[0, 0], inserted)
    torch.testing.assert_close(curves.deletion[0, 0], deleted)
    assert curves.area.item() == pytest.approx((inserted - deleted)[1:-1].sum().item() / 4)


@given(st.permutations(range(4)))
def test_no_ranking_beats_the_true_one_and_reversing_one_negates_its_area(ranks):
    heatmap = torch.tensor(ranks).float()
    maps = torch.stack([WEIGHTS, heatmap, -heatmap])
    best, actual, reverse = metrics.faithfulness(linear_model, maps, torch.ones(3, 4), **LOGIT).area
    assert actual <= best + 1e-6
    assert reverse.item() == pytest.approx(-actual.item(), abs=1e-6)


@pytest.mark.parametrize("fill", ["blur", "grey", 0, torch.zeros(3, 32, 32)])
def test_a_map_on_the_evidence_beats_one_beside_it(fill):
    on_evidence = create_corner_image()[:, 0]
    maps, images = (
        torch.cat([on_evidence, 1 - on_evidence]),
        create_corner_image().repeat(2, 1, 1, 1),
    )
    right, wrong = metrics.faithfulness(corner_model, maps, images, fill=fill).area
    assert wrong < 0 < right


def test_a_flat_map_does_not_favour_the_top_rows():
    flat = torch.zeros(1, 32, 32)
    assert metrics.faithfulness(corner_model, flat, create_corner_image(), fill=0).area.abs() < 0.1


def test_coarse_maps_and_maps_with_channels_score_like_full_ones():
    image = create_corner_image()
    areas = [
        metrics.faithfulness(corner_model, heatmap, image, fill=0, steps=8).area.item()
        for heatmap in (image[:, 0], image, image[:, 0, ::8, ::8], image[:, 0].numpy())
    ]
    assert areas == pytest.approx([areas[0]] * 4, abs=1e-3)


def test_an_explanation_is_scored_per_input_and_target():
    images, values = torch.rand(2, 3, 32, 32), torch.randn(2, 2, 3, 32, 32)
    targets = torch.tensor([[0, 1], [1, 0]])
    batched = metrics.faithfulness(
        corner_model, create_explanation(values, inputs=images, targets=targets), fill=0
    )
    for n, t in np.ndindex(2, 2):
        single = metrics.faithfulness(
            corner_model, values[n, t][None], images[n][None], targets=targets[n, t], fill=0
        )
        torch.testing.assert_close(batched.deletion[n, t], single.deletion[0, 0])


@pytest.mark.parametrize(
    ("head", "returns"), [(nn.Identity(), "logits"), (nn.Softmax(1), "probabilities")]
)
def test_a_contrast_is_scored_among_its_two_classes(head, returns):
    logits = torch.tensor([[1.0, -1.0, 3.0]])
    explanation = create_explanation(
        logits[None],
        inputs=logits,
        targets=torch.tensor([[0]]),
        against=torch.tensor([[1]]),
        output_spec=OutputSpec(returns),
    )
    curves = metrics.faithfulness(head, explanation, fill=0, steps=3)
    assert curves.deletion[0, 0, 0] == pytest.approx(torch.tensor(2.0).sigmoid())


def test_a_final_sigmoid_is_not_applied_twice():
    from_logits, from_probabilities = (
        metrics.faithfulness(model, WEIGHTS[None], torch.ones(1, 4), fill=0, returns=returns)
        for model, returns in (
            (linear_model, "logits"),
            (lambda x: linear_model(x).sigmoid(), None),
        )
    )
    torch.testing.assert_close(from_probabilities.deletion, from_logits.deletion)


def test_a_model_that_returns_probabilities_scores_like_its_logits():
    image = create_corner_image()
    from_logits = metrics.faithfulness(corner_model, image, image)
    from_probabilities = metrics.faithfulness(lambda x: corner_model(x).softmax(1), image, image)
    torch.testing.assert_close(from_probabilities.area, from_logits.area)


def test_a_numpy_function_scores_like_the_torch_function():
    def numpy_model(x):
        return x.astype(np.float32) @ WEIGHTS.numpy()

    a, b = (
        metrics.faithfulness(model, WEIGHTS[None], torch.ones(1, 4), fill=0)
        for model in (linear_model, numpy_model)
    )
    torch.testing.assert_close(a.deletion, b.deletion)


def test_regression_curves_hold_the_raw_outputs():
    curves = metrics.faithfulness(linear_model, WEIGHTS[None], torch.ones(1, 4), fill=0, steps=4)
    assert curves.insertion.tolist() == [[[0, 3, 5, 5.5, 4.5]]]
    assert curves.plot().axes[0].get_ylabel() == "The model's output"


def test_output_and_returns_of_a_classifier_are_used():
    def compute_scores(x):
        return {"tags": torch.stack([linear_model(x), linear_model(x)], 1)}

    classifier = Classifier(compute_scores, "tagger", returns="multilabel", output="tags")
    curves = metrics.faithfulness(classifier, WEIGHTS[None], torch.ones(1, 4), fill=0, steps=4)
    torch.testing.assert_close(curves.insertion[0, 0], torch.tensor([0, 3, 5, 5.5, 4.5]).sigmoid())


@pytest.mark.parametrize("against", [None, torch.tensor([[1]])])
def test_a_binary_classifiers_first_class_is_the_complement(against):
    spec, x = OutputSpec("logits", binary=True), torch.ones(1, 4)
    explanation = create_explanation(
        WEIGHTS[None, None],
        inputs=x,
        targets=torch.tensor([[0]]),
        output_spec=spec,
        against=against,
    )
    curves = metrics.faithfulness(linear_model, explanation, fill=0, steps=4)
    torch.testing.assert_close(
        curves.insertion[0, 0], 1 - torch.tensor([0, 3, 5, 5.5, 4.5]).sigmoid()
    )


@pytest.mark.parametrize("fill", ["blur", "grey"])
def test_frames_and_channels_last_score_like_a_plain_image(fill):
    image = create_corner_image()
    expected = metrics.faithfulness(corner_model, image, image, fill=fill).deletion
    for axes, order in ("HWC", (0, 2, 3, 1)), ("TCHW", None):
        x = image.permute(order) if order else image[:, None]
        model = (
            (lambda x: corner_model(x.movedim(3, 1)))
            if order
            else (lambda x: corner_model(x[:, 0]))
        )
        actual = metrics.faithfulness(model, x, x, fill=fill, axes=axes).deletion
        torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


def test_volumes_are_ranked_by_voxel():
    volume = torch.ones(1, 2, 1, 2, 2)
    heatmap = WEIGHTS.view(1, 1, 2, 2)
    curves = metrics.faithfulness(
        lambda x: linear_model(x.mean(1).flatten(1)),
        heatmap,
        volume,
        axes="CDHW",
        smoothing=0,
        **LOGIT,
    )
    torch.testing.assert_close(curves.insertion[0, 0], torch.tensor([0, 3, 5, 5.5, 4.5]).sigmoid())


def test_model_inputs_and_random_state_are_preserved():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten())
    images = torch.randn(2, 3, 4, 4)
    before = copy.deepcopy((model.state_dict(), images, torch.get_rng_state()))
    metrics.faithfulness(model, images, images)
    assert model.training
    torch.testing.assert_close((model.state_dict(), images, torch.get_rng_state()), before)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"inputs": None}, "Pass inputs="),
        ({"heatmaps": torch.ones(2, 32, 32)}, "one map per input"),
        ({"heatmaps": torch.ones(32, 32)}, "one map per input"),
        ({"heatmaps": torch.full((1, 32, 32), torch.nan)}, "NaN"),
        ({"targets": [0, 1]}, "explains one class"),
        ({"targets": 2}, "out of range"),
        ({"steps": 1}, "steps is 1"),
        ({"steps": 10**9}, "steps is"),
        ({"fill": "gray!"}, "fill"),
        ({"fill": None}, "fill"),
        ({"fill": torch.ones(5, 5)}, "fill has shape"),
        ({"fill": torch.nan}, "NaN"),
        ({"smoothing": 7}, "smoothing is 7"),
        ({"smoothing": None}, "smoothing is None"),
        ({"returns": "odds"}, "returns"),
        ({"heatmaps": torch.ones(1, 4), "inputs": torch.ones(1, 4)}, "is for images"),
    ],
)
def test_bad_arguments_are_named(overrides, message):
    arguments = {"heatmaps": torch.ones(1, 32, 32), "inputs": create_corner_image()} | overrides
    with pytest.raises(DeepShapError, match=message):
        metrics.faithfulness(corner_model, **arguments)


def test_the_plot_shows_both_curves_and_the_area():
    curves = metrics.faithfulness(linear_model, WEIGHTS[None], torch.ones(1, 4), **LOGIT)
    (ax,) = curves.plot().axes
    plotted = [line.get_ydata() for line in ax.lines]
    np.testing.assert_allclose(plotted, [curves.insertion[0, 0], curves.deletion[0, 0]])
    assert f"{curves.area.item():.2f}" in ax.get_title()
    assert curves.plot(ax) is ax.figure


@given(st.integers(1, 70), st.integers(2, 9), st.integers(1, 5), st.integers(1, 3))
def test_curves_equal_brute_force_at_any_batch_size(batch_size, steps, input_count, target_count):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(12, 4, generator=generator)
    inputs, fills = torch.randn(2, input_count, 12, generator=generator)
    values = torch.randn(input_count, target_count, 12, generator=generator)
    targets = torch.randint(4, (input_count, target_count), generator=generator)
    explanation = create_explanation(values, inputs=inputs, targets=targets, score="centred_logit")

    def compute_scores(x):
        assert len(x) <= batch_size
        return x @ weights

    curves = metrics.faithfulness(
        compute_scores, explanation, fill=fills, steps=steps, batch_size=batch_size
    )
    for n, t, step in np.ndindex(input_count, target_count, steps + 1):
        top = values[n, t].argsort(descending=True)[: round(step * 12 / steps)]
        deleted, inserted = inputs[n].clone(), fills[n].clone()
        deleted[top], inserted[top] = fills[n, top], inputs[n, top]
        expected = (torch.stack([deleted, inserted]) @ weights).softmax(1)[:, targets[n, t]]
        actual = torch.stack([curves.deletion[n, t, step], curves.insertion[n, t, step]])
        torch.testing.assert_close(actual, expected)


def test_integer_inputs_are_perturbed_as_integers():
    def compute_scores(tokens):
        return WEIGHTS[tokens].sum(1)

    tokens = torch.tensor([[0, 2]])
    curves = metrics.faithfulness(compute_scores, torch.tensor([[1.0, 2]]), tokens, fill=1, steps=2)
    assert curves.deletion.tolist() == [[[5, 2, -2]]]


def test_nan_on_a_perturbed_input_is_refused():
    def compute_scores(x):
        return (x[:, 0] - x[:, 1]).sqrt()

    with pytest.raises(DeepShapError, match="NaN"):
        metrics.faithfulness(compute_scores, WEIGHTS[None], torch.ones(1, 4), **LOGIT)


def test_one_model_call_holds_the_perturbations_of_many_heatmaps():
    row_counts = []

    def compute_scores(x):
        row_counts.append(len(x))
        return corner_model(x)

    images = torch.rand(8, 3, 32, 32)
    metrics.faithfulness(compute_scores, images, images, returns="logits", batch_size=128)
    assert row_counts[-2:] == [120, 120] and len(row_counts) <= 6


def test_metrics_of_a_model_with_batch_statistics_are_those_of_single_images():
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(4, track_running_stats=False)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    images, heatmaps = (
        torch.rand(3, 3, 8, 8) * torch.arange(1, 4).view(3, 1, 1, 1),
        torch.rand(3, 8, 8),
    )

    def call_separately(batch):
        return torch.cat([model(image[None]) for image in batch])

    actual, expected = (
        metrics.faithfulness(function, heatmaps, images, steps=4).deletion
        for function in (model, call_separately)
    )
    torch.testing.assert_close(actual, expected)
    actual, expected = (
        metrics.what_if(function, images, boxes=(0, 0, 4, 4)).after
        for function in (model, call_separately)
    )
    torch.testing.assert_close(actual, expected)
