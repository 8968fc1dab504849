"""The fused operators of CUDA and MPS cannot run here, so their rewrites are called directly."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from deepshap.deep.rules import build_deep_shap_table

aten = torch.ops.aten
REWRITES = build_deep_shap_table("cross", {}).rewrites
LAYERS = {
    "relu": (0, lambda **options: nn.RNN(3, 4, 2, nonlinearity="relu", **options)),
    "tanh": (1, lambda **options: nn.RNN(3, 4, 2, **options)),
    "lstm": (2, lambda **options: nn.LSTM(3, 4, 2, **options)),
    "projected": (2, lambda **options: nn.LSTM(3, 4, 2, proj_size=2, **options)),
    "gru": (3, lambda **options: nn.GRU(3, 4, 2, **options)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_cudnn_and_mps_recurrent_layers_equal_torchs_own(name, two_way, flag):
    mode, make = LAYERS[name]
    layer, x = make(bias=flag, batch_first=not flag, bidirectional=two_way), torch.randn(5, 5, 3)
    start = layer(x)[1]
    out, end = layer(x, start)
    states, expected = ([*s] if mode == 2 else [s] for s in (start, end))
    weights, options = [*layer.parameters()], (2, not flag, 0.0, False, two_way, [], None)
    actual = REWRITES[aten._cudnn_rnn](
        x, weights, 0, None, *[*states, None][:2], mode, 4, 0, *options
    )
    torch.testing.assert_close(actual, (out, *expected))
    if name == "lstm":
        actual = REWRITES[aten._lstm_mps](
            x, states, weights, flag, 2, 0.0, False, two_way, not flag
        )
        torch.testing.assert_close(actual, (out, *expected))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_fused_cells_equal_torchs_own(kind):
    cell, x, (hidden, old) = kind(3, 4), torch.randn(2, 3), torch.randn(2, 2, 4)
    gates, biases = (x @ cell.weight_ih.T, hidden @ cell.weight_hh.T), (cell.bias_ih, cell.bias_hh)
    if kind is nn.LSTMCell:
        actual = REWRITES[aten._thnn_fused_lstm_cell](*gates, old, *biases)
        torch.testing.assert_close(actual, cell(x, (hidden, old)))
    else:
        (actual,) = REWRITES[aten._thnn_fused_gru_cell](*gates, hidden, *biases)
        torch.testing.assert_close(actual, cell(x, hidden))


BIAS, ALLOWED = torch.arange(25.0).view(5, 5).sin(), torch.ones(5, 5, dtype=torch.bool).triu()
ATTENTION = [  # the operator, its own arguments, and the public function's
    ("flash_attention_for_cpu", (0.0, True), {"is_causal": True}),
    ("flash_attention", (0.0, True, False), {"is_causal": True}),
    ("efficient_attention", (BIAS, False), {"attn_mask": BIAS}),
    ("efficient_attention", (None, True, 0.0, True), {"is_causal": True}),
    ("cudnn_attention", (BIAS, True, 0.0, False, False), {"attn_mask": BIAS}),
    ("attention_math_for_mps", (ALLOWED,), {"attn_mask": ALLOWED}),
]


@pytest.mark.parametrize(("name", "args", "options"), ATTENTION)
def test_fused_attention_equals_torchs_own(name, args, options):
    q, k, v = torch.randn(3, 1, 2, 5, 4)
    actual = REWRITES[getattr(aten, f"_scaled_dot_product_{name}")](q, k, v, *args, scale=0.3)
    torch.testing.assert_close(
        actual, F.scaled_dot_product_attention(q, k, v, scale=0.3, **options)
    )


def test_cudnns_grid_sampler_is_bilinear_with_aligned_corners():
    x, grid = torch.randn(1, 2, 4, 4), torch.randn(1, 3, 3, 2)
    actual = REWRITES[aten.cudnn_grid_sampler](x, grid)
    torch.testing.assert_close(actual, F.grid_sample(x, grid, align_corners=True))
