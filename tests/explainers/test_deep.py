import copy
import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from deepshap import DeepExplainer, DeepShapError
from tests.deep.traits import CASES, Net, randomise_weights


@pytest.fixture
def case():
    return CASES["inplace_residual_block"]()


def compute_values(model, inputs, references, **options):
    return DeepExplainer(model, references, **options)(inputs, targets="all").values


def export_model(model, example, **options):
    return torch.export.export(model, (example,), **options)


ANY_BATCH = {"dynamic_shapes": (({0: torch.export.Dim.AUTO},),)}
WRAPPERS = {
    "function": lambda model, x: lambda batch: model(batch),
    "bound method": lambda model, x: model.forward,
    "traced": lambda model, x: torch.jit.trace(model, x),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.trace(model, x)),
    "fx": lambda model, x: torch.fx.symbolic_trace(Sequence(model)),
    "exported for one batch size": lambda model, x: export_model(model, x[:2]),
    "exported for any": lambda model, x: export_model(model, x, **ANY_BATCH).module(),
    "decomposed": lambda model, x: export_model(model, x, **ANY_BATCH).run_decompositions(),
    "compiled function": lambda model, x: torch.compile(lambda b: model(b), backend="eager"),
    "channels last": lambda model, x: copy.deepcopy(model).to(memory_format=torch.channels_last),
    "overwrites its input": lambda model, x: lambda batch: model(batch.mul_(2) / 2),
    "squeezes": lambda model, x: (
        lambda batch: (
            model(batch)[:, :, None].squeeze().softmax(1).log() + model(batch).logsumexp(1, True)
        )
    ),
}


class Sequence(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapping_a_model_changes_no_value(name, case):
    model, inputs, references = case
    original = inputs.clone()
    actual = compute_values(WRAPPERS[name](model, inputs), inputs, references)
    torch.testing.assert_close(actual, compute_values(model, original, references))
    assert torch.equal(inputs, original)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_context_changes_no_value(context):
    model, inputs, references = CASES["transformer_encoder"]()
    with context():
        actual = compute_values(model, inputs.clone(), references)
    torch.testing.assert_close(actual, compute_values(model, inputs, references))


def test_a_function_around_a_model_in_train_mode_is_explained_as_in_eval_mode():
    model, inputs, references = CASES["train_mode"]()
    actual = compute_values(lambda x: model(x), inputs, references)
    assert model[1].training
    torch.testing.assert_close(actual, compute_values(model.eval(), inputs, references))


def test_changes_between_calls_never_give_stale_values():
    layers = nn.Conv2d(3, 4, 3), nn.LeakyReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, inputs, references = (
        nn.Sequential(*layers),
        torch.randn(2, 3, 8, 8),
        torch.randn(3, 3, 8, 8),
    )
    explainer = DeepExplainer(model, references)

    def resize_inputs():
        nonlocal inputs
        inputs, explainer.references = torch.randn(2, 3, 6, 9), torch.randn(4, 3, 6, 9)

    changes = [
        lambda: None,
        lambda: model[0].weight.data.mul_(1.00001),
        lambda: setattr(model[1], "negative_slope", 0.5),
        lambda: references.numpy().__imul__(2),
        lambda: setattr(explainer, "references", references[:2]),
        model.double,
        resize_inputs,
    ]
    for change in changes:
        explainer(inputs)
        change()
        actual, fresh = explainer(inputs), DeepExplainer(model, explainer.references)(inputs)
        assert torch.equal(actual.values, fresh.values)
        assert torch.equal(actual.base_values, fresh.base_values)


def test_unchanged_references_are_run_once(case):
    model, inputs, references = case
    rows = []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    explainer = DeepExplainer(model, references)
    explainer(inputs), explainer(inputs, top_k=2)
    assert (
        sum(rows) == len(references) + 2 * (len(inputs) + 1) + 1
    )  # one fingerprint row per call, one capture


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=7), min_size=2, max_size=4))
def test_values_do_not_depend_on_the_references_of_earlier_calls(choices):
    model, x, pool = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), *torch.randn(2, 2, 3)
    explainer = DeepExplainer(model, pool, batch_size=2)
    for chosen in choices:
        explainer.references = pool[chosen]
        actual, fresh = explainer(x), DeepExplainer(model, pool[chosen], batch_size=2)(x)
        assert torch.equal(actual.values, fresh.values)
        torch.testing.assert_close(actual.base_values, fresh.base_values)


def test_a_call_leaves_no_tensors_for_the_garbage_collector(case):
    model, inputs, references = case
    compute_values(model, inputs, references)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        compute_values(model, inputs, references)
        gc.collect()
        assert not [actual.shape for actual in gc.garbage if isinstance(actual, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_layers_values_are_those_of_the_rest_of_the_model():
    model, inputs, references = CASES["mobile_activations"]()
    with torch.no_grad():
        expected = compute_values(model[3:], model[:3](inputs), model[:3](references))
    torch.testing.assert_close(compute_values(model, inputs, references, layer="2"), expected)


def test_a_layer_keeps_the_output_that_the_next_overwrites():
    model, inputs, references = CASES["inplace_relu"]()
    with torch.no_grad():
        expected = compute_values(model[2:], model[:2](inputs), model[:2](references))
    torch.testing.assert_close(compute_values(model, inputs, references, layer="1"), expected)


def test_token_embeddings_of_a_hugging_face_model_with_a_mask():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, intermediate_size=16, **sizes)
    model = randomise_weights(transformers.BertForSequenceClassification(config))
    tokens, mask = torch.randint(1, 20, (2, 5)), torch.tensor([[1, 1, 1, 1, 0]])
    explainer = DeepExplainer(model, (0 * tokens[:1], mask), layer="bert.embeddings")
    actual = explainer((tokens, mask.expand(2, -1)))
    assert actual.values.shape == (2, 1, 5, 8)
    assert actual.residual.abs().max() < 1e-5 and not actual.values[:, :, -1].any()


def test_unused_and_constant_inputs_get_zeros():
    def compute_scores(x, unused, switch):
        return x * switch

    inputs = torch.randn(2, 3), torch.randn(2, 5), torch.full((2, 1), 2)
    references = torch.zeros(1, 3), torch.zeros(1, 5), torch.full((1, 1), 2)
    used, unused, switch = compute_values(compute_scores, inputs, references)
    torch.testing.assert_close(used, torch.diag_embed(2 * inputs[0]))
    assert unused.shape == (2, 3, 5) and not unused.any() and not switch.any()


def test_integer_pixels_are_explained():
    pixels = torch.tensor([[10, 200], [255, 0]], dtype=torch.uint8)
    actual = compute_values(
        lambda x: x / 255, pixels, torch.tensor([[100, 100]], dtype=torch.uint8)
    )
    torch.testing.assert_close(actual, torch.diag_embed((pixels.float() - 100) / 255))


def apply_attention(m, x):
    steps = x.transpose(0, 1)
    return m.mha(steps, steps, steps, attn_mask=torch.eye(5) > 0)[0][0]


def build_volume_model():
    return nn.Sequential(nn.Conv3d(1, 2, 2), nn.InstanceNorm3d(2), nn.MaxPool3d(2), nn.Flatten())


def build_last_state_model(rnn):
    return Net(lambda m, x: m.rnn(x.transpose(0, 1))[0][-1], rnn=rnn)


KINDS = {
    "volume": (build_volume_model, (1, 5, 5, 5)),
    "gru": (lambda: build_last_state_model(nn.GRU(3, 4, 2)), (5, 3)),
    "projected lstm": (lambda: build_last_state_model(nn.LSTM(3, 4, 2, proj_size=2)), (5, 3)),
    "masked attention": (lambda: Net(apply_attention, mha=nn.MultiheadAttention(4, 2)), (5, 4)),
    "squeezed": (lambda: Net(lambda m, x: m.fc(x).tanh().squeeze(), fc=nn.Linear(3, 1)), (3,)),
    "scalars": (lambda: Net(lambda m, x: x.exp()), ()),
}


@pytest.mark.parametrize(("model", "shape"), KINDS.values(), ids=list(KINDS))
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-11)])
def test_other_kinds_of_data_add_up(model, shape, dtype, tolerance):
    inputs, references = torch.randn(3, *shape, dtype=dtype), torch.randn(1, *shape, dtype=dtype)
    actual = DeepExplainer(randomise_weights(model()).to(dtype), references)(inputs)
    assert actual.values.shape == (3, 1, *shape) and actual.values.dtype == dtype
    assert actual.residual.abs().max() < tolerance


@pytest.mark.parametrize("name", ["plain_cnn", "one_logit"])
@pytest.mark.parametrize("score", ["probability", "log_odds"])
def test_other_scores_add_up_to_their_own_change(name, score):
    model, inputs, references = CASES[name]()

    @torch.no_grad()
    def compute_score(x):
        p = model(x).double().softmax(1) if name == "plain_cnn" else model(x).double().sigmoid()
        return p if score == "probability" else p.logit()

    actual = DeepExplainer(model, references)(inputs, targets="all", score=score)
    change = compute_score(inputs) - compute_score(references).mean(0)
    torch.testing.assert_close(actual.values.flatten(2).sum(2), change.float())


def test_a_contrast_is_the_difference_of_two_explanations(case):
    model, inputs, references = case
    per_class = compute_values(model, inputs, references)
    actual = DeepExplainer(model, references)(inputs, targets=0, against=2)
    torch.testing.assert_close(actual.values[:, 0], per_class[:, 0] - per_class[:, 2])


@pytest.mark.parametrize("name", ["inplace_residual_block", "transformer_encoder", "maxpool_1d"])
def test_bfloat16_stays_near_float32(name):
    exact, reduced = (compute_values(*CASES[name](), precision=p) for p in (None, "bfloat16"))
    assert 0 < (reduced - exact).norm() < 0.02 * exact.norm()


def test_a_result_too_large_to_hold_is_refused():
    explainer = DeepExplainer(lambda x: x, torch.zeros(1, 70_000))
    with pytest.raises(DeepShapError, match="fewer inputs or targets"):
        explainer(torch.ones(1, 70_000), targets="all")


X = torch.zeros(2, 3, 8, 8)


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, {"inputs": X[0]}, r"each input has shape \(8, 8\), but each reference \(3, 8, 8\)"),
        ({"references": X[0]}, {}, "batch axis first"),
        ({"references": X[:0]}, {}, "references are empty"),
        ({"references": "noise"}, {}, "use deepshap.explain"),
        ({"references": X[:, :2]}, {"inputs": X[:, :2]}, "the model failed on a batch of shape"),
        ({}, {"inputs": X / 0}, "NaN or infinity"),
        ({"references": X - torch.inf}, {}, "NaN or infinity"),
        ({}, {"targets": 3}, "Use 0 to 2"),
        ({}, {"targets": -1}, "out of range"),
        ({}, {"targets": [0.5]}, "class index"),
        ({}, {"targets": 1, "top_k": 2}, "only one"),
        ({}, {"top_k": 4}, "from 1 to 3"),
        ({"returns": "scores"}, {}, "Use 'logits' or"),
        ({"references": None}, {}, "no references"),
        ({"data": X}, {}, "only one"),
        ({}, {"score": "odds"}, "Use 'logit' or"),
        ({"max_rule": "mean"}, {}, "Use 'cross' or 'shapley'"),
        ({"precision": "int8"}, {}, "bfloat16"),
        ({"batch_size": 0}, {}, "positive integer"),
        ({"layer": "stem0"}, {}, "such as 'stem'"),
        ({"layer": "relu"}, {}, "ran 2 times"),
        ({"rules": {"sort": "linear"}}, {}, "not an operator"),
        ({"output": "scores"}, {}, "has no item"),
    ],
)
def test_bad_input_gets_one_line_with_a_remedy(case, options, call, message):
    with pytest.raises(DeepShapError, match=message) as caught:
        DeepExplainer(case.model, **{"references": X, **options})(**{"inputs": X, **call})
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("dtype", [torch.long, torch.bool, torch.float32])
def test_a_padded_batch_is_explained_like_each_sentence_alone(dtype):
    def forward(m, tokens, mask):
        return m.head(m.encoder(m.embed(tokens), src_key_padding_mask=mask == 0).mean(1))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    model = randomise_weights(
        Net(forward, embed=nn.Embedding(9, 4), encoder=encoder, head=nn.Linear(4, 2))
    )
    tokens, mask = torch.randint(1, 9, (2, 3)), torch.tensor([[1, 1, 1], [1, 1, 0]])
    blank = 0 * tokens[:1]
    actual = compute_values(
        model, (tokens, mask.to(dtype)), (blank, mask[:1].to(dtype)), layer=model.embed
    )
    expected = compute_values(model, (tokens[1:], mask[1:]), (blank, mask[1:]), layer="embed")
    torch.testing.assert_close(actual[1:], expected)


def test_a_layer_of_a_model_that_cannot_take_one_sample():
    def forward(m, x):
        return m.inner(x)[..., None].squeeze().softmax(1)

    model, inputs, references = (
        Net(forward, inner=nn.Linear(4, 3)),
        torch.randn(2, 4),
        torch.randn(3, 4),
    )
    with torch.no_grad():
        expected = compute_values(
            lambda z: z.softmax(1), model.inner(inputs), model.inner(references)
        )
    torch.testing.assert_close(compute_values(model, inputs, references, layer="inner"), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
def test_integer_inputs_take_real_references(dtype):
    actual = compute_values(
        lambda x: x.float() * 2, torch.tensor([[3]], dtype=dtype), torch.tensor([[0.5]])
    )
    assert actual.item() == 5


def test_a_distribution_rounded_by_half_precision_stays_probabilities():
    x = torch.tensor([[0.3, 0.7, 2.0]], dtype=torch.bfloat16)
    assert x.softmax(1).float().sum() != 1
    assert DeepExplainer(nn.Softmax(1), 0 * x)(x).score == "probability"
