from concurrent.futures import ThreadPoolExecutor
from itertools import count
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from skimage import data
from sklearn.linear_model import LinearRegression
from torch import nn
from torchvision.transforms.functional import to_tensor

import deepshap
from deepshap import DeepShapError, UnsupportedModelError, plot
from deepshap.deep import engine
from deepshap.pipeline.pipeline import Pipeline
from tests.images import MEAN, PREPROCESS, STD, create_image, create_small_cnn

LABELS = ["cat", "dog", "sea lion"]
FEW_SEGMENTS = {"segments": (2, 2)}


def create_pipeline(model=None, **settings):
    return Pipeline(
        model or create_small_cnn(), **{"preprocess": PREPROCESS, "labels": LABELS} | settings
    )


def create_uniform_input(level):
    colour = (level - torch.tensor(MEAN)) / torch.tensor(STD)
    return colour.view(1, 3, 1, 1).expand(1, 3, 32, 32)


def create_linear_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 3)).requires_grad_(False)


class ThroughNumpy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = create_small_cnn()

    def forward(self, x):
        return self.inner(torch.from_numpy(np.tanh(x.detach().numpy())))


@pytest.fixture
def directory(tmp_path):
    for seed, size in enumerate([(90, 60), (50, 80), (40, 40)]):
        create_image(*size, seed).save(tmp_path / f"{seed}.png")
    return tmp_path


def test_a_linear_model_gets_weight_times_distance_from_true_black():
    model = create_linear_model()
    explanation = deepshap.explain(
        model, create_image(), preprocess=PREPROCESS, references="black", targets=2, score="logit"
    )
    distance = PREPROCESS(create_image()) - create_uniform_input(0)[0]
    torch.testing.assert_close(
        explanation.values[0, 0], model[1].weight[2].view(3, 32, 32) * distance
    )
    assert (explanation.method, explanation.fallback) == ("deep", None)


def test_a_directory_is_explained_in_order_with_names_and_labels(directory):
    model = create_small_cnn()
    explanation = deepshap.explain(model, directory, preprocess=PREPROCESS, labels=LABELS, top_k=2)
    scores = model(explanation.inputs).detach()
    assert [item.name for item in explanation.photos] == ["0.png", "1.png", "2.png"]
    assert explanation.inputs[1].equal(PREPROCESS(create_image(50, 80, 1)))
    torch.testing.assert_close(explanation.outputs, (scores - scores.mean(1, True)).topk(2).values)
    assert explanation.get_label(explanation.targets[0, 0]) == LABELS[scores[0].argmax()]
    assert explanation.residual.abs().max() < 1e-5


def test_a_timm_model_by_name_finds_the_cat():
    explanation = deepshap.explain(
        "resnet18.a1_in1k", Image.fromarray(data.chelsea()), references="blur"
    )
    assert "cat" in explanation.get_label(explanation.targets[0, 0])
    assert explanation.residual.abs() < 1e-4 * (explanation.outputs - explanation.base_values).abs()


@pytest.mark.parametrize("method", ["kernel", "sampling", "exact", "stepped"])
def test_region_methods_agree_with_the_closed_form_of_a_linear_model(method):
    model = create_linear_model()
    explanation = create_pipeline(model, method=method, references="black", **FEW_SEGMENTS)(
        create_image(), targets=0, score="logit"
    )
    effects = model[1].weight[0].view(3, 32, 32) * (
        PREPROCESS(create_image()) - create_uniform_input(0)[0]
    )
    assert explanation.method == method
    expected = effects.view(3, 2, 16, 2, 16).sum((0, 2, 4)).flatten()
    torch.testing.assert_close(explanation.segment_values[0][0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["lrp", "lime", "exact", "stepped", "gradient"])
def test_methods_run_on_their_defaults(method, tmp_path):
    explanation = create_pipeline(method=method)(create_image())
    explanation.save(tmp_path / "e.npz")
    assert deepshap.load(tmp_path / "e.npz").method == method
    assert explanation.values.shape == (1, 1, 3, 32, 32) and explanation.values.any()


@pytest.mark.parametrize("method", ["linear", "deep", "exact"])
def test_vectors_are_explained_against_given_references(method):
    model, rows, references = nn.Linear(4, 2), torch.randn(3, 4), torch.randn(5, 4)
    explanation = deepshap.explain(
        model, rows, method=method, references=references, targets=1, score="logit"
    )
    expected = model.weight[1].detach() * (rows - references.mean(0))
    torch.testing.assert_close(explanation.values[:, 0], expected)


@pytest.mark.parametrize("method", ["exact", "stepped"])
def test_a_full_size_label_map_follows_each_images_crop(method):
    left = np.zeros((60, 90), int)
    left[:, :30] = 1  # the centre crop starts at column 18, and is 53 wide
    explanation = create_pipeline(method=method, segments=[left, left[:, ::-1]])(
        [create_image(), create_image(seed=1)]
    )
    assert explanation.segments[0, 0].sum() == explanation.segments[1, 0].sum() == 7
    assert explanation.segments[0, 0, 0] == explanation.segments[1, 0, -1] == 1


def test_auto_falls_back_and_reports_why(tmp_path):
    explanation = create_pipeline(ThroughNumpy(), **FEW_SEGMENTS)(
        [create_image(), create_image(seed=1)]
    )
    assert explanation.method == "kernel" and explanation.residual.abs().max() < 1e-5
    explanation.save(tmp_path / "e.npz")
    caption = " ".join(
        text.get_text() for text in deepshap.load(tmp_path / "e.npz").plot().axes[0].texts
    )
    assert f"Fell back to Kernel SHAP: {explanation.fallback}" in caption


def test_a_model_with_gradients_but_without_a_rule_falls_back_on_those():
    def compute_scores(x):
        return x.mean((2, 3)).cumprod(1)

    explanation = create_pipeline(compute_scores, references="black")(create_image())
    assert explanation.method == "gradient" and "aten.cumprod" in explanation.fallback
    assert explanation.residual.abs() < 1e-3 * explanation.values.abs().sum()


def test_deep_does_not_fall_back():
    with pytest.raises(UnsupportedModelError):
        create_pipeline(ThroughNumpy(), method="deep")(create_image())


@pytest.mark.parametrize("failing_call", [1, 2, 3])
def test_a_bug_in_the_model_is_no_reason_to_fall_back(failing_call):
    model, calls = create_small_cnn(), count(1)

    def failing_model(x):
        return model(x) / (1 / (next(calls) < failing_call))

    with pytest.raises(DeepShapError, match="ZeroDivisionError") as raised:
        create_pipeline(failing_model, **FEW_SEGMENTS)(create_image())
    assert not isinstance(raised.value, UnsupportedModelError)


def test_values_at_a_layer_are_not_swapped_for_values_at_the_input():
    with pytest.raises(UnsupportedModelError):
        create_pipeline(ThroughNumpy(), layer="inner.1")(create_image())


def test_without_fallback_raises_for_the_images_that_need_it():
    def branching_model(x):
        return x.sum((2, 3)) if x.max() < 2 else x.mean((2, 3))

    explain = create_pipeline(branching_model, references="black", **FEW_SEGMENTS)
    dark, bright = (Image.new("RGB", (40, 40), colour) for colour in ("grey", "white"))
    assert [explain(item).method for item in (dark, bright)] == ["deep", "kernel"]
    assert explain.without_fallback()([dark, dark]).method == "deep"
    with pytest.raises(UnsupportedModelError):
        explain.without_fallback()([dark, bright])
    assert explain(bright).method == "kernel"


@pytest.mark.parametrize("method", ["kernel", "auto"])
def test_a_numpy_predict_function_takes_a_region_method(method):
    def predict(batch):
        return batch.astype(float).mean((2, 3))

    explanation = create_pipeline(predict, method=method, fill=0, **FEW_SEGMENTS)(
        create_image(), targets="dog", score="logit"
    )
    assert float(explanation.base_values) == pytest.approx(-MEAN[1] / STD[1])
    assert explanation.fallback == (
        "the model does not take torch tensors" if method == "auto" else None
    )


def test_classes_go_by_name():
    model = create_small_cnn()
    explanation = create_pipeline(model)(
        create_image(), targets=["Sea_Lion", 0], against="dog", score="probability"
    )
    probabilities = model(explanation.inputs).detach().softmax(1)
    torch.testing.assert_close(
        explanation.outputs, probabilities[:, [2, 0]] - probabilities[:, [1]]
    )
    assert explanation.labels == dict(enumerate(LABELS))


@pytest.mark.parametrize("references", ["noise", "blur"])
@pytest.mark.parametrize("preprocess", [PREPROCESS, None])
def test_an_input_is_explained_alike_alone_and_in_a_batch(references, preprocess):
    explain = create_pipeline(references=references, preprocess=preprocess)
    batch = torch.rand(2, 3, 32, 32) * torch.tensor([1, 5]).view(2, 1, 1, 1)
    together = explain(batch, targets=[[0], [2]])
    for index, target in enumerate([0, 2]):
        alone = explain(batch[index : index + 1], targets=target)
        torch.testing.assert_close(together[index].values, alone.values)


@pytest.mark.parametrize("references", ["black", "blur"])
@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ([2, "cat"], [[2, 0], [2, 0]]),
        (torch.tensor([2, 0]), [[2], [0]]),
        (np.array(["sea lion", "cat"]), [[2], [0]]),
        (torch.tensor([2]), [[2], [2]]),
    ],
)
def test_a_list_applies_to_every_input_and_an_array_has_one_each(references, targets, expected):
    explanation = create_pipeline(references=references)(
        [create_image(), create_image(seed=1)], targets=targets
    )
    assert explanation.targets.tolist() == expected


def test_a_transform_for_grey_files_is_given_grey():
    model, digit = (
        nn.Sequential(nn.Conv2d(1, 2, 28), nn.Flatten()),
        create_image(28, 28).convert("L"),
    )
    explanation = deepshap.explain(model, digit, preprocess=to_tensor)
    assert explanation.inputs[0].equal(to_tensor(digit))


def test_a_batch_of_unknown_normalisation_is_compared_with_its_own_darkest_value():
    model, batch = (
        create_linear_model(),
        torch.rand(2, 3, 32, 32) - torch.tensor([1, 5]).view(2, 1, 1, 1),
    )
    explanation = deepshap.explain(model, batch, references="black", targets=0, score="logit")
    darkest = batch.amin((1, 2, 3), keepdim=True).expand_as(batch)
    torch.testing.assert_close(explanation.base_values[:, 0], model(darkest)[:, 0])


def test_a_directory_of_references_is_read_once(directory):
    model = create_linear_model()
    explain = create_pipeline(model, references=directory)
    expected = model(explain(directory).inputs).mean(0)
    for path in directory.iterdir():
        path.unlink()
    torch.testing.assert_close(
        explain(create_image(), targets="all", score="logit").base_values[0], expected
    )


def test_the_seed_alone_decides_the_result():
    model = create_small_cnn()
    state = torch.get_rng_state()
    first, repeated, other = (
        create_pipeline(model, seed=seed)(create_image()).values for seed in (1, 1, 2)
    )
    assert first.equal(repeated) and not first.equal(other)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("method", ["deep", "exact"])
def test_named_references_take_the_batchs_precision(dtype, method):
    weights = torch.ones(64, 1, dtype=dtype)
    batch = (torch.arange(64) % 2).view(1, 1, 8, 8).to(dtype)
    explanation = deepshap.explain(
        lambda x: x.flatten(1) @ weights, batch, method=method, references="black"
    )
    assert float(explanation.base_values) == 0 and float(explanation.values.sum()) == pytest.approx(
        32
    )


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_16_bit_arrays_reach_a_numpy_model_unchanged(method):
    scans = np.random.default_rng(0).integers(300, 60_000, (2, 1, 8, 8), np.uint16)
    explain = Pipeline(
        lambda x: x.astype(float).mean((2, 3)), method=method, fill=0, **FEW_SEGMENTS
    )
    expected = scans.mean((1, 2, 3)) - scans.min((1, 2, 3))
    np.testing.assert_allclose(explain(scans).values.flatten(1).sum(1), expected)


def test_a_constant_fill_does_not_depend_on_the_other_inputs():
    batch = torch.rand(2, 3, 8, 8) - torch.tensor([0, 5]).view(2, 1, 1, 1)
    explain = Pipeline(lambda x: x.mean((1, 2, 3)), method="exact", fill=0, **FEW_SEGMENTS)
    torch.testing.assert_close(explain(batch).base_values[:, 0], batch.amin((1, 2, 3)))


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_a_data_frame_keeps_its_columns(method):
    table = pd.DataFrame({"a": [1.0, 0, 2], "b": [0.0, 1, 3]})
    model = LinearRegression().fit(table, 2 * table.a - table.b)

    def predict_by_name(frame):
        return model.predict(frame.loc[:, ["a", "b"]])

    explanation = deepshap.explain(predict_by_name, table[2:], method=method, references=table[:1])
    assert explanation.feature_names == ("a", "b")
    np.testing.assert_allclose(explanation.values[0, 0], [2, -3])
    with pytest.raises(DeepShapError, match="same order"):
        deepshap.explain(model.predict, table, method=method, references=table[["b", "a"]])


def test_options_for_images_are_refused_for_vectors():
    explain = Pipeline(nn.Linear(4, 2), method="kernel", references=torch.zeros(1, 4), segments=2)
    with pytest.raises(DeepShapError, match="segments= applies to images"):
        explain(torch.ones(1, 4))


def test_the_users_references_are_returned_as_the_model_gets_them(directory):
    example = torch.zeros(1, 3, 32, 32, dtype=torch.float64)
    expected = torch.stack([PREPROCESS(Image.open(path)) for path in sorted(directory.iterdir())])
    assert (
        create_pipeline(references=directory).get_user_references(example).equal(expected.double())
    )
    assert create_pipeline(references="blur").get_user_references(example) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": "absent.jpg"}, "absent.jpg: No such file"),
        ({"images": []}, "no images"),
        ({"images": 3}, "int is not an image"),
        ({"images": torch.rand(5, 32, 32)}, r"batch \(N, C, H, W\)"),
        ({"max_references": 0}, "positive integer"),
        ({"images": torch.rand(1, 2, 32, 32)}, r"failed on a batch of shape"),
        ({"images": torch.full((1, 3, 8, 8), torch.nan)}, "NaN"),
        ({"preprocess": None}, "as in preprocess="),
        ({"method": "shap"}, "method is 'shap'"),
        ({"method": "lrp", "references": "blur"}, "does not use references"),
        ({"images": [torch.randn(3, 32, 32)] * 2}, "Stack"),
        ({"images": torch.rand(2, 4), "references": "noise"}, "set references= to a batch"),
        ({"images": torch.rand(1, 32, 32, 3)}, r"batch \(N, C, H, W\)"),
        ({"references": "nois"}, "nois. is invalid. Use 'neutral', 'leaves'"),
        ({"references": [create_image()]}, "a directory of images"),
        ({"references": torch.zeros(0, 3, 32, 32)}, "empty"),
        ({"references": torch.zeros(1, 3, 8, 8)}, "each reference"),
        ({"targets": 3}, "out of range"),
        ({"targets": "lion"}, "Did you mean 'sea lion'"),
        ({"targets": [[0], [1]], "references": "blur"}, "shape"),
        (
            {"images": [create_image()] * 3, "targets": [[0], [1]], "references": "blur"},
            r"\(3, T\)",
        ),
        ({"targets": "zebra"}, "one of 'cat', 'dog', 'sea lion'"),
        ({"model": "net.py"}, "net.py:function"),
        ({"targets": 1.5}, "class index"),
        ({"labels": ["a", "b"]}, "2 labels, but the model has 3"),
        ({"model": lambda x: x.mean((2, 3)), "labels": ["a"]}, "1 labels, but the model has 3"),
        ({"model": 3}, "cannot be called"),
        ({"model": "resnet81"}, "Did you mean"),
        ({"weights": "best.pt"}, "option of deepshap.load_model"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message):
    defaults = {
        "model": create_small_cnn(),
        "images": create_image(),
        "preprocess": PREPROCESS,
        "labels": LABELS,
    }
    with pytest.raises(DeepShapError, match=message) as raised:
        deepshap.explain(**defaults | arguments)
    assert "\n" not in str(raised.value)


def test_a_head_replaced_by_hand_is_not_given_imagenets_names():
    model = timm.create_model("test_resnet")
    model.fc = nn.Linear(model.fc.in_features, 3)
    assert (
        deepshap.explain(model, create_image(), preprocess="pretrained", references="black").labels
        == {}
    )


def test_an_option_that_the_method_ignores_is_refused():
    with pytest.raises(DeepShapError, match='method="deep" does not use budget='):
        create_pipeline(method="deep", budget=100)


def test_compare_matches_classes_by_name():
    model = create_small_cnn()
    reversed_model = create_pipeline(lambda x: model(x).flip(1), labels=LABELS[::-1])
    comparison = deepshap.compare(
        create_pipeline(model), reversed_model, iter([create_image()]), top_k=3
    )
    assert comparison.second.targets.equal(2 - comparison.first.targets)
    torch.testing.assert_close(comparison.agreement, torch.ones(1, 3))
    assert comparison.difference.abs().max() < 1e-4 * plot.heatmap(comparison.first).abs().max()


def test_compare_can_show_each_models_own_class():
    model = create_small_cnn()
    comparison = deepshap.compare(
        create_pipeline(model),
        create_pipeline(lambda x: -model(x)),
        create_image(),
        own_classes=True,
    )
    scores = model(comparison.first.inputs)
    assert (comparison.first.targets, comparison.second.targets) == (
        scores.argmax(),
        scores.argmin(),
    )


def test_compare_refuses_views_that_cannot_be_aligned():
    mirrored = create_pipeline(preprocess=lambda image: PREPROCESS(image).flip(2), returns="logits")
    with pytest.raises(DeepShapError, match="cannot be aligned"):
        deepshap.compare(create_pipeline(returns="logits"), mirrored, create_image()).plot()


def test_compare_refuses_classes_that_cannot_be_matched():
    with pytest.raises(DeepShapError, match="no single class named 'cat'"):
        deepshap.compare(
            create_pipeline(),
            create_pipeline(labels=["a", "b", "c"]),
            create_image(),
            targets="cat",
        )
    with pytest.raises(DeepShapError, match="3 classes and the other 4"):
        deepshap.compare(
            create_small_cnn(3), create_small_cnn(4), create_image(), preprocess=PREPROCESS
        )


def test_compare_refuses_one_batch_for_two_normalisations():
    model, batch = create_small_cnn(), torch.rand(1, 3, 32, 32)
    with pytest.raises(DeepShapError, match="cannot suit both"):
        deepshap.compare(
            create_pipeline(model), create_pipeline(model, preprocess=to_tensor), batch
        )
    assert deepshap.compare(create_pipeline(model), create_pipeline(model), batch).agreement > 0.999


def test_a_comparison_that_cannot_be_drawn_still_has_a_repr():
    comparison = deepshap.compare(nn.Linear(4, 2), nn.Linear(4, 2), torch.ones(3, 4), method="lrp")
    assert repr(comparison) == "<Comparison of Linear and Linear on 3 inputs and 1 targets>"


def test_threads_that_share_a_pipeline_get_what_they_would_alone():
    explain, images = (
        create_pipeline(references="blur"),
        [create_image(seed=seed) for seed in range(12)],
    )
    alone = [explain(item).values for item in images]
    with ThreadPoolExecutor(4) as pool:
        together = [explanation.values for explanation in pool.map(explain, images)]
    torch.testing.assert_close(together, alone)


@pytest.mark.parametrize(
    ("method", "options"), [("deep", {}), ("kernel", {**FEW_SEGMENTS, "references": "blur"})]
)
def test_images_with_references_of_their_own_get_what_they_would_alone(method, options):
    explain, images = (
        create_pipeline(method=method, **options),
        [create_image(seed=seed) for seed in range(3)],
    )
    for together, item in zip(explain(images, top_k=2), images, strict=True):
        alone = explain(item, top_k=2)
        for name in ("values", "base_values", "segments", "segment_values", "std_errors"):
            torch.testing.assert_close(getattr(together, name), getattr(alone, name))


def test_a_batch_is_captured_once_though_each_image_has_its_references(monkeypatch):
    capture = Mock(wraps=engine.capture_graph)
    monkeypatch.setattr(engine, "capture_graph", capture)
    create_pipeline(references="mixed")([create_image(seed=seed) for seed in range(3)])
    assert capture.call_count == 1


def test_the_size_limit_counts_the_whole_batch(monkeypatch):
    monkeypatch.setattr("deepshap.explainers.base.MAX_VALUES", 2 * 3 * 32 * 32)
    with pytest.raises(DeepShapError, match="values"):
        create_pipeline()([create_image()] * 3)


def test_one_row_of_logits_that_sums_to_one_is_not_taken_for_probabilities():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    logits = torch.tensor([[0.2, 0.3, 0.5], [1.0, 0.0, -0.5]])
    explanation = create_pipeline(model)(logits[..., None, None].expand(2, 3, 32, 32))
    assert explanation.score == "centred_logit"
    torch.testing.assert_close(explanation.class_probabilities, logits.softmax(1))


def test_predict_calls_a_function_of_several_arguments():
    first, second = torch.randn(2, 3), torch.randn(2, 3)
    pipeline = deepshap.Pipeline(lambda x, y: x - y, returns="logits")
    assert pipeline.predict((first, second))[0].equal(first - second)
