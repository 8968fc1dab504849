import numpy as np
import pandas as pd
import pytest
import shap
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import SVC
from torch import nn
from torch.testing import assert_close

from deepshap import DeepShapError, LinearExplainer

ROWS = np.random.default_rng(0).normal(1, 2, size=(60, 4))


@pytest.mark.parametrize(
    ("model_class", "classes"),
    [(LinearRegression, 3), (LogisticRegression, 2), (LogisticRegression, 3)],
)
def test_values_equal_shaps(model_class, classes):
    model = model_class().fit(ROWS, np.arange(60) % classes)
    peer = shap.LinearExplainer(model, ROWS)
    explanation = LinearExplainer(model, ROWS)(ROWS[:5], targets="all")
    assert_close(explanation.values.movedim(1, -1).squeeze(-1).numpy(), peer.shap_values(ROWS[:5]))
    assert_close(explanation.base_values[0].numpy(), np.ravel(peer.expected_value))


def test_a_contrast_uses_the_difference_of_the_weights():
    model, rows = nn.Linear(4, 3, bias=False), torch.randn(2, 4)
    explanation = LinearExplainer(model, 0)(rows, targets=2, against=0)
    assert_close(explanation.values[:, 0], (model.weight[2] - model.weight[0]).detach() * rows)


def test_new_weights_are_noticed():
    model = LinearRegression().fit(ROWS, ROWS[:, 0])
    explainer = LinearExplainer(model, 0)
    model.fit(ROWS, ROWS[:, 1])
    assert_close(explainer(ROWS[:1]).values[0, 0].numpy(), ROWS[0] * [0, 1, 0, 0])


def test_columns_must_be_in_the_order_that_the_model_was_fitted_on():
    table = pd.DataFrame(ROWS, columns=list("abcd"))
    model, shuffled = LinearRegression().fit(table, table.a), table[list("bacd")]
    assert LinearExplainer(model, 0)(ROWS).feature_names == tuple("abcd")
    for references, rows in [(shuffled, shuffled), (0, shuffled), (shuffled, ROWS)]:
        with pytest.raises(DeepShapError, match="same order"):
            LinearExplainer(model, references)(rows)


def create_hooked_model():
    model = nn.Linear(4, 2)
    model.register_forward_hook(lambda _, __, output: output.relu())
    return model


class TanhLinear(nn.Linear):
    def forward(self, rows):
        return super().forward(rows).tanh()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LinearRegression(), {}, "Fit it first"),
        (SVC().fit(ROWS, np.arange(60) % 2), {}, "KernelExplainer"),
        (SVC(kernel="linear").fit(ROWS, np.arange(60) % 3), {}, "per pair of classes"),
        (nn.Linear(5, 2), {}, "takes 5 features"),
        (nn.Linear(4, 2), {"score": "probability"}, "not linear"),
        (TanhLinear(4, 2), {}, "may not be linear"),
        (create_hooked_model(), {}, "may not be linear"),
    ],
)
def test_what_is_not_linear_is_refused(model, options, message):
    with pytest.raises(DeepShapError, match=message):
        LinearExplainer(model, 0)(ROWS, **options)
