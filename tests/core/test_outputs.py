"""What outputs mean, as declared and as assumed, through the explainers that follow it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from deepshap import DeepExplainer, DeepShapError, ExactExplainer, FeatureMasker, LinearExplainer
from deepshap.core.outputs import OutputSpec


def create_deep_explainer(model, references, **options):
    return DeepExplainer(model, references, **options)


def create_exact_explainer(model, references, **options):
    return ExactExplainer(model, FeatureMasker(references), **options)


def format_predictions(explanation):
    return [
        explanation.output_spec.format_display_value(float(value))
        for value in explanation.display_values[0]
    ]


either_method = pytest.mark.parametrize(
    "explainer", [create_deep_explainer, create_exact_explainer]
)


@given(st.lists(st.floats(-200, 200, width=32), min_size=2, max_size=5))
def test_log_odds_stay_exact_when_a_class_is_certain(logits):
    z = torch.tensor(logits, dtype=torch.float64)
    other_classes = torch.stack(
        [torch.cat([z[:i], z[i + 1 :]]).logsumexp(0) for i in range(len(z))]
    )
    actual = OutputSpec().convert_scores(z.float(), "log_odds")
    torch.testing.assert_close(actual, (z - other_classes).float(), atol=1e-4, rtol=1e-5)


@either_method
def test_independent_labels_do_not_compete(explainer):
    x = torch.tensor([[4.0, 4.0]])
    actual = explainer(nn.Identity(), 0 * x, returns="multilabel")(
        x, targets=0, score="probability"
    )
    assert format_predictions(actual) == ["98%", "98%"]
    assert actual.values[0, 0].tolist() == pytest.approx([float(x[0, 0].sigmoid()) - 0.5, 0])


@either_method
@pytest.mark.parametrize(
    ("outputs", "returns", "expected"),
    [
        ([4.0, 4.0], None, ["softmax 50%"] * 2),
        ([4.0, 4.0], "logits", ["50%"] * 2),
        ([58.0], None, ["58"]),
        ([58.0, 1.5], "values", ["58", "1.5"]),
        ([0.78], None, ["0.78"]),
        ([0.049], "probabilities", ["4.9%"]),
        ([0.3, 0.705], None, ["0.3", "0.705"]),  # the references do not sum to 1
        ([0.5], "logits", ["62%"]),
    ],
)
def test_no_percentage_is_shown_that_may_be_false(explainer, outputs, returns, expected):
    x = torch.tensor([outputs])
    actual = explainer(nn.Identity(), 0 * x, returns=returns)(x)
    assert format_predictions(actual) == expected
    assert actual.probabilities.isnan().all() == ("%" not in expected[0])


@either_method
def test_one_reference_outside_zero_to_one_shows_that_they_are_logits(explainer):
    x, references = torch.tensor([[0.3, 0.7]]), torch.tensor([[0.5, 0.5], [2.0, -1.0]])
    torch.testing.assert_close(explainer(nn.Identity(), references)(x).display_values, x.softmax(1))


@either_method
@pytest.mark.parametrize("model", [nn.Identity(), nn.Sigmoid()])
@given(logit=st.floats(-8, 8).filter(lambda z: abs(z) > 0.01))
def test_two_labels_make_one_output_a_binary_classifier(explainer, model, logit):
    x, references = torch.tensor([[logit]]), torch.tensor([[-1.0], [1.0]] * 4)
    actual = explainer(model, references, labels=["cat", "dog"])(x, score="probability")
    probability = float(x.abs().sigmoid())
    assert actual.get_label(actual.targets) == ("dog" if logit > 0 else "cat")
    assert float(actual.probabilities) == pytest.approx(probability, abs=1e-6)
    assert float(actual.values) == pytest.approx(probability - 0.5, abs=1e-6)


def test_a_binary_output_that_may_be_either_is_refused():
    x = torch.tensor([[0.3]])
    with pytest.raises(DeepShapError, match='returns="probabilities" or returns="logits"'):
        DeepExplainer(nn.Identity(), 0 * x, labels=["cat", "dog"])(x)


def test_one_class_of_two_against_the_other_is_the_log_odds_and_not_twice_that():
    x = torch.tensor([[2.0]])
    actual = DeepExplainer(nn.Identity(), 0 * x, labels=["cat", "dog"])(x, targets=1, against=0)
    assert float(actual.values) == 2


def test_a_binary_linear_model_explains_its_first_class_by_the_opposite_weights():
    model, x = nn.Linear(3, 1), torch.randn(2, 3)
    actual = LinearExplainer(model, 0, labels=["no", "yes"], returns="logits")(x, targets=0)
    torch.testing.assert_close(actual.values[:, 0], -model.weight.detach() * x)


@pytest.mark.parametrize(
    ("outputs", "returns", "score", "message"),
    [
        (2.0, "probabilities", "logit", "run from 2 to 2"),
        (2.0, "logits", "centred_logit", "needs the logits of a softmax"),
        (2.0, "values", "probability", "model returns values"),
        (0.5, "probabilities", "log_odds", "model returns probabilities"),
        (0.5, None, "probability", 'stay within 0 and 1.*returns="logits"'),
    ],
)
def test_a_score_that_the_outputs_do_not_have_is_refused(outputs, returns, score, message):
    x = torch.full((1, 1), outputs)
    with pytest.raises(DeepShapError, match=message):
        DeepExplainer(nn.Identity(), 0 * x, returns=returns)(x, score=score)
