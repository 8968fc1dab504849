import copy
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from deepshap import DeepExplainer, LRPExplainer
from deepshap.deep.optimise import fusion
from deepshap.deep.optimise.winograd import build_winograd_kernel
from tests.deep.operators import KINKED, SMOOTH
from tests.deep.traits import CASES


def integer_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="it runs on oneDNN")
@given(st.integers(1, 3), integer_pairs(1, 9), integer_pairs(3, 14), integer_pairs(0, 3))
def test_winograd_equals_the_direct_sum(count, channels, size, padding):
    x = torch.randn(count, channels[0], *size).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(channels[1], channels[0], 3, 3)
    exact = nn.functional.conv2d(x.double(), weight.double(), padding=padding)
    actual = build_winograd_kernel(weight, padding, x.shape)(x)
    torch.testing.assert_close(actual, exact.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize(("channels", "padding"), [(64, 1), (32, 0), (48, (0, 1))])
def test_wide_layers_give_the_values_of_float64(channels, padding, capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    model = nn.Sequential(nn.Conv2d(64, channels, 3, padding=padding), nn.Tanh(), nn.Flatten())
    x, references = torch.randn(5, 64, 22, 23), torch.randn(4, 64, 22, 23)
    reduced = DeepExplainer(model, references)(x, targets=30).values
    exact = DeepExplainer(model.double(), references)(x, targets=30).values
    torch.testing.assert_close(reduced, exact.float(), atol=1e-6, rtol=1e-4)


def create_sparse_input(channels):
    x = torch.zeros(2, channels, 16, 16)
    x[:, :, 5:10, 6:9] = torch.rand(2, channels, 5, 3)
    return x


def test_the_huge_shares_of_blank_windows_do_not_leak_under_z_plus():
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.SiLU(), nn.Flatten(), nn.Linear(32 * 196, 1))
    x, options = create_sparse_input(32), {"convolutions": "z+", "epsilon": 1e-9}
    actual = LRPExplainer(model, **options)(x).values
    exact = LRPExplainer(model.double(), **options)(x).values
    assert (actual - exact).norm() < 1e-4 * exact.norm()


@settings(max_examples=100)
@given(
    integer_pairs(1, 4),
    integer_pairs(1, 3),
    integer_pairs(0, 3),
    integer_pairs(1, 2),
    integer_pairs(7, 10),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 3, 10]),
)
def test_every_convolution_is_transposed_as_autograd_does(
    kernel, stride, padding, dilation, size, groups, channels
):
    model = nn.Sequential(
        nn.Conv2d(channels * groups, 4, kernel, stride, padding, dilation, groups), nn.Flatten()
    )
    x = torch.randn(2, channels * groups, *size, requires_grad=True)
    head = torch.randn(model(x).shape[1], 1)
    (gradient,) = torch.autograd.grad((model(x) @ head).sum(), x)
    actual = DeepExplainer(lambda x: model(x) @ head, 0 * x[:1])(x)
    torch.testing.assert_close(actual.values[:, 0], (x * gradient).detach())


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"groups": 2}, {"padding": 1}])
def test_a_convolution_of_one_pixel_gives_linear_shap_values(options):
    model = nn.Sequential(nn.Conv2d(4, 6, 1, **options), nn.Flatten())
    x, ref = torch.randn(2, 3, 4, 1, 1)
    weights = torch.func.jacrev(model)(x[:1])[0, :, 0].detach()
    actual = DeepExplainer(model, ref)(x, targets="all")
    torch.testing.assert_close(actual.values, (x - ref.mean(0))[:, None] * weights)


def test_a_head_over_many_rows_gives_linear_shap_values():
    torch.manual_seed(0)
    model, x, ref = nn.Linear(600, 500), torch.randn(70, 600), torch.randn(70, 600)
    actual = DeepExplainer(model, ref)(x, targets=7)
    torch.testing.assert_close(actual.values[:, 0], (x - ref.mean(0)) * model.weight[7].detach())


NONLINEAR = SMOOTH | KINKED
LAYOUTS = {
    "plain": lambda x: x,
    "channels last": lambda x: x.permute(0, 2, 3, 1).flatten(1).view(-1, 37, 37, 3).movedim(3, 1),
    "transposed": lambda x: x.mT,
}
FAST_CASES = [("gelu", "channels last"), ("layer norm of rows", "transposed"), ("product", "plain")]
NONLINEAR["layer norm of rows"] = lambda x: nn.functional.layer_norm(x, x.shape[-1:])
FORMULAS = [
    "relu",
    "relu6",
    "hardswish",
    "elu",
    "gelu",
    "silu",
    "sigmoid",
    "square",
    "reciprocal",
    "product",
    "softmax",
    "logsumexp",
    "layer norm of rows",
    "hand-written rms norm",
]


@pytest.fixture
def compile_at_once(monkeypatch):
    monkeypatch.setattr(fusion, "EAGER_ELEMENT_LIMIT", torch.inf)
    return lambda: monkeypatch.setattr(fusion, "EAGER_ELEMENT_LIMIT", 0)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(*case, marks=() if case in FAST_CASES else pytest.mark.slow)
        for case in product(FORMULAS, LAYOUTS)
    ],
)
def test_compiled_loops_give_the_values_of_the_formulas(name, layout, compile_at_once):
    generator = torch.Generator().manual_seed(0)
    x, references = 3 * torch.randn(2, 3, 3, 37, 37, generator=generator)
    references[0, :, :9] = x[0, :, :9]
    head = torch.randn(NONLINEAR[name](x[:1]).numel(), 2, generator=generator)

    def model(batch):
        rows = [NONLINEAR[name](LAYOUTS[layout](row[None])) for row in batch]
        return torch.stack(rows).flatten(1) @ head

    expected = DeepExplainer(model, references)(x, targets="all").values
    compile_at_once()
    actual = DeepExplainer(model, references)(x, targets="all").values
    assert (actual - expected).norm() < 3e-5 * expected.norm()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["transformer_encoder", "squeeze_excite"])
def test_bfloat16_stays_near_float32(name, compiled, compile_at_once):
    if compiled:
        compile_at_once()
    model, inputs, references = CASES[name]()
    exact, reduced = (
        DeepExplainer(model, references, precision=p)(inputs) for p in (None, "bfloat16")
    )
    assert (reduced.values - exact.values).norm() < 0.02 * exact.values.norm()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_compiled_loops_work_from_threads_and_after_a_fork(compile_at_once, two_threads):
    model, x = nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 1)), torch.randn(5, 4)

    def has_expected_values(_=None):
        return torch.allclose(
            DeepExplainer(copy.deepcopy(model), x)(-x).values, expected, atol=1e-6
        )

    def check_in_child():
        torch.set_num_threads(1)  # as torch itself needs
        os._exit(not has_expected_values())

    expected, threads = DeepExplainer(model, x)(-x).values, torch.get_num_threads()
    compile_at_once()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(has_expected_values, range(8)))
    assert has_expected_values() and torch.get_num_threads() == threads
    child = multiprocessing.get_context("fork").Process(target=check_in_child)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_large_weight_gives_the_same_values_before_and_after_it_is_packed():
    model = nn.Sequential(
        nn.Conv2d(128, 128, 3), nn.Tanh(), nn.Conv2d(128, 128, 3, 2), nn.Flatten()
    )
    x, references = torch.randn(2, 2, 128, 7, 7)
    explainer = DeepExplainer(model, references)
    torch.testing.assert_close(explainer(x).values, explainer(x).values)
