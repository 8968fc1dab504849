"""Models that were really moved to the device give what they give on the CPU, without float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import deepshap
from benchmarks.architectures import (
    LIBRARIES,
    TOLERANCE,
    build_case,
    compute_additivity_error,
    compute_deepshap_values,
)
from deepshap import DeepExplainer, LRPExplainer, Pipeline
from deepshap.deep.prepare import prepare_program
from deepshap.deep.rules import build_deep_shap_table
from deepshap.deep.trace.capture import capture_graph
from deepshap.runtime.precision import use_full_precision
from deepshap.runtime.runner import ModelRunner
from tests.deep.operators import KINKED, LINEAR, MAXIMA, SMOOTH
from tests.deep.test_traits import LAYERS, to_tuple
from tests.deep.traits import CASES, Net, randomise_weights
from tests.devices import simulated
from tests.devices.plugin import OnDevice

pytestmark = [pytest.mark.moves_its_models, pytest.mark.filterwarnings("ignore")]

FUNCTIONS = LINEAR | SMOOTH | KINKED | MAXIMA


@pytest.fixture(autouse=True)
def no_float64(monkeypatch):
    monkeypatch.setattr(simulated, "ALLOWS_FLOAT64", False)


def assert_values_close(actual, expected, tolerance=1e-3):
    for actual_part, expected_part in zip(
        to_tuple(actual.values), to_tuple(expected.values), strict=True
    ):
        assert actual_part.is_cpu
        assert (actual_part - expected_part).norm() <= tolerance * expected_part.norm()


def assert_moving_changes_nothing(model, inputs, references, device, tolerance=1e-3, **options):
    expected = DeepExplainer(model, references, **options)(inputs, targets="all")
    actual = DeepExplainer(model.to(device), references, **options)(inputs, targets="all")
    assert_values_close(actual, expected, tolerance)


@pytest.mark.parametrize(
    ("name", "max_rule"), [*((n, "cross") for n in FUNCTIONS), *((n, "shapley") for n in MAXIMA)]
)
def test_every_rule(name, max_rule, device, monkeypatch):
    monkeypatch.setattr(simulated, "ALLOWS_FLOAT64", name in ("cast", "maximum with a number"))
    runner = ModelRunner(lambda x: FUNCTIONS[name](x).reshape(1, -1))
    table, (x, reference) = build_deep_shap_table(max_rule, {}), torch.randn(2, 1, 4, 4, 4)
    grad = torch.randn(1, 1, 1, *runner((x,)).shape)

    def compute_multipliers(target_device):
        with runner.preserve_state():
            with OnDevice(target_device):
                graph = capture_graph(runner, (x.to(target_device),), [True], table.rewrites)
            program = prepare_program(graph, table, torch.float32)
            recordings = program.record_batch([x]), program.record_batch([reference])
            return next(program.backward(grad.to(target_device), *recordings)).per_source[0].cpu()

    torch.testing.assert_close(
        compute_multipliers(device), compute_multipliers(torch.device("cpu")), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("name", [name for name in CASES if name != "compiled"])
def test_every_trait(name, device):
    model, inputs, references = CASES[name]()
    if name == "data_parallel":
        model.cpu()
    if name == "torchscript" and device.type == simulated.NAME:
        pytest.skip("a scripted module cannot hold the simulated device's tensors")
    assert_moving_changes_nothing(model, inputs, references, device, layer=LAYERS.get(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zoo", "name"), [(z, n) for z, (_, names) in LIBRARIES.items() for n in names]
)
def test_every_family_adds_up(zoo, name, device):
    model, inputs, references = (item.to(device) for item in build_case(zoo, name))
    with use_full_precision():
        assert (
            compute_additivity_error(compute_deepshap_values, model, inputs, references) < TOLERANCE
        )


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(3, 4, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, bias=False),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers(name, device):
    model = randomise_weights(
        Net(lambda m, x: m.rnn(x.transpose(0, 1))[0][-1], rnn=RECURRENT[name]())
    )
    assert_moving_changes_nothing(model, *torch.randn(2, 2, 5, 3), device)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_recurrent_cells(cell, device):
    model = randomise_weights(
        Net(lambda m, x: to_tuple(m.cell(x, m.cell(x.flip(1))))[0], cell=cell(3, 4))
    )
    assert_moving_changes_nothing(model, *torch.randn(2, 2, 3), device)


def mask_columns(x):
    x = x.clone()
    x[:, torch.tensor([True, False, True])] = 0
    return x


def sample_grid(x):
    grid = torch.linspace(-1, 1, 6).to(x).view(1, 1, 3, 2).expand(len(x), -1, -1, -1)
    return F.grid_sample(x[:, None, None], grid, align_corners=True).flatten(1)


DEVICE_MIXING_FUNCTIONS = {
    "maximum with a CPU number": lambda x: torch.max(x, torch.tensor(0.0)),
    "a CPU number first": lambda x: torch.tensor(2.0) * x / torch.tensor(3.0) + torch.tensor(1.0),
    "where with a CPU number": lambda x: torch.where(x > 0, x, torch.tensor(0.5)),
    "a CPU mask": mask_columns,
    "a CPU index": lambda x: x[:, torch.tensor([2, 0])],
    "there and back": lambda x: x.cpu().tanh().to(x.device).relu(),
    "scores on the CPU": lambda x: x.relu().cpu(),
    "grid sampling": sample_grid,
}


@pytest.mark.parametrize("name", DEVICE_MIXING_FUNCTIONS)
def test_what_a_gpu_allows_is_allowed(name, device):
    model = randomise_weights(
        Net(lambda m, x: DEVICE_MIXING_FUNCTIONS[name](m.fc(x)), fc=nn.Linear(3, 3))
    )
    assert_moving_changes_nothing(model, *torch.randn(2, 2, 3), device)


def add_positions(m, x):
    return m.inner((x + torch.arange(8, device=x.device) / 8).tanh() * x.sigmoid())


@pytest.mark.parametrize("name", ["inplace_residual_block", "transformer_encoder"])
@pytest.mark.parametrize("form", ["traced", "exported"])
def test_saved_forms_of_a_model(name, form, device, tmp_path):
    inner, inputs, references = CASES[name]()
    model = Net(add_positions, inner=inner).eval()
    expected = DeepExplainer(model, references)(inputs)
    if form == "exported":
        torch.export.save(torch.export.export(model, (inputs,)), tmp_path / "model.pt2")
        saved = deepshap.load_model(tmp_path / "model.pt2", device=device).model
        assert ModelRunner(saved).device == device
    elif device.type == simulated.NAME:
        pytest.skip("a traced module cannot hold the simulated device's tensors")
    else:
        saved = torch.jit.trace(model.to(device), inputs.to(device), check_trace=False)
        with torch.no_grad():  # on a GPU, TorchScript fuses operators after a few calls
            for _ in range(4):
                saved(inputs[:1].to(device))
    assert_values_close(DeepExplainer(saved, references)(inputs), expected)


def test_a_wide_traced_model_keeps_full_precision(device):
    if device.type == simulated.NAME:
        pytest.skip("only a real GPU has TF32")
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(64, 64, 3), nn.Tanh())]
    model, (x, references) = (
        randomise_weights(nn.Sequential(*layers, nn.Flatten())),
        torch.randn(2, 4, 64, 24, 24),
    )
    expected = DeepExplainer(model, references)(x)
    actual = DeepExplainer(torch.jit.trace(model.to(device), x.to(device)), references)(x)
    assert_values_close(actual, expected, 1e-4)
    torch.testing.assert_close(actual.outputs, expected.outputs, atol=1e-5, rtol=1e-5)


def test_a_model_that_needs_float64_is_explained(device):
    norm = nn.BatchNorm1d(4).eval()
    norm.running_mean.fill_(30_000)
    model = nn.Sequential(nn.Linear(4, 4), norm, nn.Tanh())
    model[0].bias.data.fill_(30_000)
    assert_moving_changes_nothing(model, *2 * torch.randn(2, 5, 4), device, tolerance=1e-2)


@pytest.mark.parametrize("method", ["deep", "stepped", "lrp", "kernel", "sampling", "lime"])
@pytest.mark.parametrize("as_default", [False, True])
def test_every_method_and_the_metrics(method, as_default, device):
    model, inputs, references = CASES["maxpool_then_relu"]()
    options = {} if method == "lrp" else {"references": references}
    if method not in ("deep", "lrp"):
        options |= {"segments": 4, "budget": 64}

    def explain(model):
        actual = Pipeline(model, method=method, returns="logits", **options)(inputs)
        return actual, deepshap.metrics.faithfulness(model, actual)

    (expected, expected_curves), moved = explain(model), copy.deepcopy(model).to(device)
    with torch.device(device if as_default else "cpu"):
        actual, actual_curves = explain(moved)
    assert_values_close(actual, expected)
    torch.testing.assert_close(actual_curves.deletion, expected_curves.deletion, atol=1e-2, rtol=0)


def test_a_weight_that_changed_on_the_device_is_noticed(device):
    model, inputs, references = CASES["plain_cnn"]()
    explainer = DeepExplainer(model.to(device), references)
    explainer(inputs)
    model[2].weight.data.mul_(1.00001)
    assert explainer(inputs).values.equal(DeepExplainer(model, references)(inputs).values)


@pytest.mark.parametrize("explainer", [LRPExplainer, lambda m: DeepExplainer(m, torch.zeros(2, 3))])
def test_a_deeper_model_needs_no_more_synchronisations(explainer, device):
    if device.type != simulated.NAME:
        pytest.skip("only the simulated device counts")

    def count_synchronisations(depth):
        layers = [f(3) for _ in range(depth) for f in (nn.BatchNorm1d, nn.LayerNorm, nn.PReLU)]
        explain = explainer(nn.Sequential(*layers).to(device))
        explain(torch.randn(1, 3))
        simulated.counts.clear()
        explain(torch.randn(1, 3))
        return simulated.counts["synchronisations"]

    assert 0 < count_synchronisations(1) == count_synchronisations(4)


@pytest.mark.parametrize("name", ["squeeze_excite", "transformer_encoder"])
def test_compiled_calls_give_the_eager_values(name, device, caplog):
    if device.type == simulated.NAME:
        pytest.skip("TorchInductor cannot compile for the simulated device")
    model, inputs, references = CASES[name]()
    explainer = DeepExplainer(model.to(device), references, compile=True)
    for index in range(3):
        expected = DeepExplainer(model, references)(inputs + index)
        assert_values_close(explainer(inputs + index), expected, 1e-4)
    assert "without compilation" not in caplog.text


def test_more_tiles_need_no_more_synchronisations(device):
    if device.type != simulated.NAME:
        pytest.skip("only the simulated device counts")

    def count_synchronisations(reference_count):
        model = nn.Sequential(nn.Linear(3, 3), nn.ReLU()).to(device)
        explainer = DeepExplainer(model, torch.randn(reference_count, 3), batch_size=2)
        explainer(x := torch.randn(2, 3))
        simulated.counts.clear()
        explainer(x)
        return simulated.counts["synchronisations"]

    assert count_synchronisations(2) == count_synchronisations(16)
