from functools import partial

import numpy as np
import pandas as pd
import pytest
import shap
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn
from torch.testing import assert_close
from tqdm import tqdm

import deepshap
from deepshap import (
    DeepShapError,
    ExactExplainer,
    FeatureMasker,
    KernelExplainer,
    LimeExplainer,
    SamplingExplainer,
    SuperpixelMasker,
)
from deepshap.explainers import blackbox
from deepshap.maskers import Masker
from deepshap.plot import region_table
from deepshap.runtime.runner import ModelRunner
from tests.images import create_small_cnn

SHAPLEY = [
    partial(KernelExplainer, budget=np.int64(64)),
    partial(KernelExplainer, budget=64, estimator="regression"),
    partial(SamplingExplainer, budget=64),
    ExactExplainer,
]
NAMES = ["process", "regression", "sampling", "exact", "lime"]
shapley_methods = pytest.mark.parametrize("method", SHAPLEY, ids=NAMES[:-1])
all_methods = pytest.mark.parametrize(
    "method", [*SHAPLEY, partial(LimeExplainer, budget=64)], ids=NAMES
)


def create_mlp(features=8):
    return nn.Sequential(nn.Linear(features, 16), nn.Tanh(), nn.Linear(16, 3))


@all_methods
def test_all_methods_agree_on_a_linear_model(method):
    model, background, rows = nn.Linear(8, 3), torch.randn(5, 8), torch.randn(2, 8)
    expected = model.weight.detach() * (rows - background.mean(0))[:, None]
    assert_close(method(model, FeatureMasker(background))(rows, targets="all").values, expected)
    for explainer_class in (deepshap.LinearExplainer, deepshap.DeepExplainer):
        assert_close(explainer_class(model, background)(rows, targets="all").values, expected)


def test_none_of_fifty_features_is_zeroed():
    model, rows = nn.Linear(50, 1), torch.randn(1, 50)
    explanation = KernelExplainer(model, FeatureMasker(0))(rows)
    assert_close(explanation.values[0], model.weight.detach() * rows)


@pytest.mark.parametrize("ensemble", [RandomForestRegressor, GradientBoostingRegressor])
def test_exact_equals_interventional_tree_shap(ensemble):
    rows = np.random.default_rng(0).normal(size=(200, 6)).astype(np.float32)
    model = ensemble(n_estimators=10, max_depth=5, random_state=0)
    model.fit(rows, rows[:, :3].prod(1) + np.sin(rows).sum(1))
    peer = shap.TreeExplainer(model, rows[:20], feature_perturbation="interventional")
    explanation = ExactExplainer(model.predict, FeatureMasker(rows[:20]))(rows[20:24])
    assert_close(explanation.values[:, 0].numpy(), peer.shap_values(rows[20:24]), atol=1e-6, rtol=0)
    assert float(explanation.base_values[0]) == pytest.approx(peer.expected_value, abs=1e-6)


@shapley_methods
@given(st.lists(st.booleans(), min_size=8, max_size=8), st.integers(0, 99))
def test_missingness_and_local_accuracy(method, missing, seed):
    torch.manual_seed(seed)
    model, missing, background = create_mlp(), torch.tensor(missing), torch.randn(1, 8)
    row = background.where(missing, torch.randn(1, 8))
    explanation = method(model, FeatureMasker(background))(row, targets="all")
    assert not explanation.values[..., missing].any()
    assert_close(explanation.values.sum(2), (model(row) - model(background)).detach())


@shapley_methods
@pytest.mark.parametrize("fill", ["blur", "mean", 0.5, torch.rand(3, 3, 16, 16)], ids=type)
def test_a_pixel_map_sums_to_the_change_in_output(method, fill):
    model, images, masker = (
        create_small_cnn(),
        torch.rand(2, 3, 16, 16),
        SuperpixelMasker((2, 4), fill),
    )
    explanation = method(model, masker)(images, top_k=2)
    base = torch.stack([model(masker.fills(image)).mean(0) for image in images])
    change = (model(images) - base).detach().gather(1, explanation.targets)
    assert_close(explanation.values.sum((2, 3, 4)), change)
    assert_close(
        explanation.values[1][..., explanation.segments[1] == 5].sum((1, 2)),
        explanation.segment_values[1][:, 5],
    )


def test_a_volume_is_explained_where_the_model_looks():
    volume = torch.rand(1, 1, 8, 8, 8) + 1
    masker = SuperpixelMasker((2, 2, 2), fill=0)
    explanation = ExactExplainer(lambda x: x[:, 0, :4, :4, 4:].amax((1, 2, 3)), masker)(volume)
    assert_close(explanation.segment_values[0][0], torch.eye(8)[1] * explanation.outputs[0])


def test_sixteen_bit_arrays_reach_a_numpy_function_unchanged():
    def predict_scores(images):
        assert images.dtype == np.uint16
        return images.mean((1, 2))

    image = np.array([[[60_000, 300], [1, 0]]], np.uint16)
    explanation = ExactExplainer(predict_scores, SuperpixelMasker((2, 2), fill=0))(image)
    assert_close(explanation.values[0, 0].numpy(), image[0] / 4)


def test_a_numpy_function_may_be_given_tensors_and_a_torch_function_arrays():
    rows, masker = torch.rand(1, 3), FeatureMasker(0)
    of_arrays = ExactExplainer(lambda x: x.astype(float).sum(axis=1), masker)(rows)
    of_tensors = ExactExplainer(lambda x: x.double().sum(1), masker)(rows.numpy())
    assert_close(of_arrays.values, rows.double()[None])
    assert_close(of_tensors.values, rows.double()[None])


@pytest.mark.filterwarnings("error")
def test_a_data_frame_keeps_its_columns_and_may_mix_types():
    table = pd.DataFrame({"age": [20, 30, 50], "tall": [True, False, True], "pay": [0.5, 2, 1]})
    model = LinearRegression().fit(table, [1, 5, 2])
    explanation = KernelExplainer(model.predict, FeatureMasker(table))(table[:1])
    assert explanation.feature_names == ("age", "tall", "pay")
    centred = table.astype(float).iloc[0] - table.mean()
    assert_close(explanation.values[0, 0].numpy(), model.coef_ * centred.to_numpy())
    with pytest.raises(DeepShapError, match="same order"):
        KernelExplainer(model.predict, FeatureMasker(table))(table[["pay", "age", "tall"]])
    with pytest.raises(DeepShapError, match="more than numbers"):
        FeatureMasker(table.assign(city="Oslo"))


def test_only_the_words_of_a_text_are_players():
    texts = ["good fine film", "bad dull film", " ".join(f"word{n}" for n in range(300))]
    counts = CountVectorizer().fit_transform(texts)
    model = LogisticRegression().fit(counts, [1, 0, 0])
    explanation = ExactExplainer(model.decision_function, FeatureMasker(0))(counts[:1])
    assert_close(explanation.values[0].numpy(), model.coef_ * counts[:1].toarray())


def test_a_group_is_one_player():
    masker = FeatureMasker(0, groups=[[0, 1]])
    explanation = ExactExplainer(lambda x: x.prod(1), masker)(torch.tensor([[2.0, 3.0, 4.0]]))
    assert explanation.segment_values[0].tolist() == [[12, 12]]
    assert explanation.values.tolist() == [[[6, 6, 12]]]


def test_a_new_masker_needs_two_methods():
    class Halves(Masker):
        def regions(self, sample):
            return torch.arange(len(sample)) * 2 // len(sample)

        def fills(self, sample):
            return sample.flip(0)[None]

    explanation = ExactExplainer(lambda x: x[:, 0], Halves())(torch.tensor([[5.0, 0, 0, 1]]))
    assert explanation.segment_values[0].tolist() == [[4, 0]]


def test_probabilities_are_averaged_over_the_background_not_logits():
    model, background, row = create_mlp(), 3 * torch.randn(4, 8), torch.randn(1, 8)
    explanation = ExactExplainer(model, FeatureMasker(background))(
        row, targets=1, score="probability"
    )
    direct = ExactExplainer(lambda x: model(x).softmax(1)[:, 1], FeatureMasker(background))(row)
    assert_close(explanation.values, direct.values)


def test_inputs_stream_in_batches_that_change_nothing_and_targets_share_them():
    model, rows, masker, sizes = (
        create_mlp(),
        torch.randn(2, 8),
        FeatureMasker(torch.randn(3, 8)),
        [],
    )
    unbatched = KernelExplainer(model, masker, budget=64)(rows, top_k=3)
    model.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    streamed = KernelExplainer(model, masker, budget=64, batch_size=7)(rows[1:], top_k=3)
    assert max(sizes) == 7 and sum(sizes) == 6 + 1 + 63 * 3  # 6 rows test batch independence
    assert_close(streamed.values, unbatched.values[1:])


def test_scores_are_fetched_in_bounded_groups_rather_than_per_batch(monkeypatch):
    model, row, masker = create_mlp(), torch.randn(1, 8), FeatureMasker(torch.randn(3, 8))
    fetched_row_counts, fetch_scores = [], ModelRunner.fetch_scores

    def record_fetch(scores):
        fetched_row_counts.append(len(scores))
        return fetch_scores(scores)

    monkeypatch.setattr(ModelRunner, "fetch_scores", staticmethod(record_fetch))
    explainer = KernelExplainer(model, masker, budget=64, batch_size=4)
    expected = explainer(row).values
    assert max(fetched_row_counts) == 62 * 3  # every proper coalition with every fill
    fetched_row_counts.clear()
    monkeypatch.setattr(blackbox, "_MAX_PENDING_SCORES", 50 * 3)
    assert_close(explainer(row).values, expected)
    assert max(fetched_row_counts) == 50


def test_every_coalition_is_scored_by_the_model_itself():
    model, rows = create_small_cnn(), []
    model.register_forward_pre_hook(lambda _, arguments: rows.append(len(arguments[0])))
    KernelExplainer(model, SuperpixelMasker((3, 3)), budget=100)(torch.rand(1, 3, 224, 224))
    assert sum(rows) >= 100


def test_progress_moves_within_an_input_and_ends_full(monkeypatch):
    positions = []

    class RecordingProgressBar(tqdm):
        def update(self, step):
            self.n += step
            positions.append(self.n)

    monkeypatch.setattr(blackbox, "tqdm", RecordingProgressBar)
    KernelExplainer(create_mlp(), FeatureMasker(0), budget=64, batch_size=16)(torch.randn(2, 8))
    assert positions == sorted(positions) and positions[0] == 0.25 and positions[-1] == 2


def test_the_model_and_inputs_are_left_as_they_were():
    model = nn.Sequential(
        nn.ReLU(inplace=True), nn.BatchNorm1d(8), nn.Dropout(), create_mlp()
    ).train()
    rows = torch.randn(2, 8)
    before, state = rows.clone(), torch.get_rng_state()
    explanation = KernelExplainer(model, FeatureMasker(-1), budget=64)(rows, targets="all")
    assert model.training and rows.equal(before) and torch.get_rng_state().equal(state)
    assert_close(explanation.outputs, model.eval()(rows.clone()).detach())


@all_methods
def test_a_result_can_be_saved(method, tmp_path):
    explanation = method(create_small_cnn(), SuperpixelMasker((2, 4)))(torch.rand(1, 3, 16, 16))
    explanation.save(tmp_path / "explanation.npz")
    loaded = deepshap.load(tmp_path / "explanation.npz")
    assert loaded.settings == explanation.settings and loaded.values.equal(explanation.values)


@all_methods
def test_nan_on_a_masked_input_is_an_error(method):
    def compute_scores(rows):
        return rows.sum(1).where(rows[:, 0] == rows[:, 1], torch.nan)

    with pytest.raises(DeepShapError, match="NaN"):
        method(compute_scores, FeatureMasker(0))(torch.ones(1, 8))


@pytest.mark.parametrize(
    ("create_explainer", "message"),
    [
        (lambda: KernelExplainer(create_mlp(30), torch.zeros(1, 30)), "masker is a Tensor"),
        (lambda: KernelExplainer(create_mlp(30), FeatureMasker(0), budget=20), "at least 62"),
        (lambda: KernelExplainer(create_mlp(30), FeatureMasker(0), budget=0), "at least 62"),
        (lambda: ExactExplainer(create_mlp(30), FeatureMasker(0)), "limit is 20"),
        (lambda: ExactExplainer(lambda x: x.oops, FeatureMasker(0)), "tensor.*array.*oops"),
    ],
)
def test_bad_input_is_named(create_explainer, message):
    with pytest.raises(DeepShapError, match=message):
        create_explainer()(torch.randn(1, 30))


def test_pandas_results_are_scores_and_class_names_are_not():
    table, masker = pd.DataFrame({"a": [2.0], "b": [3.0]}), FeatureMasker(0)
    assert ExactExplainer(lambda x: x.a * x.b, masker)(table).values.tolist() == [[[3, 3]]]
    with pytest.raises(DeepShapError, match="predict_proba"):
        ExactExplainer(lambda x: np.where(x.a > 1, "big", "small"), masker)(table)


def test_a_labelled_background_row_must_be_in_the_inputs_order():
    table = pd.DataFrame({"a": [2.0], "b": [3.0]})
    with pytest.raises(DeepShapError, match="same order"):
        ExactExplainer(lambda x: x.a, FeatureMasker(table[["b", "a"]].mean()))(table)


def test_a_maskers_regions_may_skip_numbers_and_axes():
    class Columns(Masker):
        def regions(self, sample):
            return torch.tensor([0, 0, 5, 5])

        def fills(self, sample):
            return 0 * sample[None]

    explanation = ExactExplainer(lambda x: x[..., 3].sum((1, 2)), Columns())(torch.ones(1, 3, 2, 4))
    assert [(row["value"], row["area"]) for row in region_table(explanation)] == [
        (6, 0.5),
        (0, 0.5),
    ]
