"""Rewrites of each device's fused recurrent kernels as activations and products."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

State = Sequence[Tensor]  # the hidden state and, for an LSTM, the cell state
Cell = Callable[[Tensor, Tensor, State], State]  # (input_gates, hidden_gates, state)


def _run_lstm_cell(input_gates: Tensor, hidden_gates: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (input_gates + hidden_gates).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _run_gru_cell(input_gates: Tensor, hidden_gates: Tensor, state: State) -> State:
    reset, update, _ = (input_gates + hidden_gates).chunk(3, -1)
    input_term, hidden_term = input_gates.chunk(3, -1)[2], hidden_gates.chunk(3, -1)[2]
    candidate = (input_term + reset.sigmoid() * hidden_term).tanh()
    return (candidate + update.sigmoid() * (state[0] - candidate),)


_CUDNN_MODES: list[Cell] = [
    lambda input_gates, hidden_gates, _: [(input_gates + hidden_gates).relu()],
    lambda input_gates, hidden_gates, _: [(input_gates + hidden_gates).tanh()],
    _run_lstm_cell,
    _run_gru_cell,
]


def _run_layer(cell: Cell, steps: Tensor, weights: State, state: State, reverse: bool) -> State:
    """Run one layer in one direction. Return its outputs, followed by its final state."""
    w_input, w_hidden, *rest = weights
    b_input, b_hidden = rest[:2] if len(rest) > 1 else (None, None)
    order, outputs = slice(None, None, -1 if reverse else 1), []
    for input_gates in F.linear(steps, w_input, b_input).unbind()[order]:
        state = cell(input_gates, F.linear(state[0], w_hidden, b_hidden), state)
        if len(rest) % 2:  # an LSTM's projection
            state = F.linear(state[0], rest[-1]), state[1]
        outputs.append(state[0])
    return torch.stack(outputs[order]), *state


def _run_layers(
    cell: Cell, x: Tensor, weights: State, states: State, bidirectional: bool, batch_first: bool
) -> State:
    """Return the last layer's outputs, followed by the final states of all layers."""
    x = x.transpose(0, 1) if batch_first else x
    weight_count, final_states = len(weights) // len(states[0]), []
    for first in range(0, len(states[0]), 1 + bidirectional):
        outputs = []
        for index in range(first, first + 1 + bidirectional):
            layer_weights = weights[index * weight_count :][:weight_count]
            state = [part[index] for part in states]
            output, *state = _run_layer(cell, x, layer_weights, state, reverse=index > first)
            outputs.append(output)
            final_states.append(state)
        x = torch.cat(outputs, -1)
    x = x.transpose(0, 1) if batch_first else x
    return x, *map(torch.stack, zip(*final_states, strict=True))


def _rewrite_onednn_layer(steps: Tensor, *args: Any) -> State:
    *weights, hidden, cell, reverse = args[:7]
    has_biases = args[11]
    return _run_layer(
        _run_lstm_cell, steps, weights[: 4 if has_biases else 2], (hidden, cell), reverse
    )


def _rewrite_cudnn_rnn(x: Tensor, weights: State, *args: Any) -> Any:
    hidden, cell, mode, *_, batch_first, dropout, train, bidirectional, packed_sizes = args[2:13]
    if (dropout and train) or len(set(packed_sizes)) > 1:
        return NotImplemented
    steps = x.unflatten(0, (len(packed_sizes), -1)) if packed_sizes else x
    states = [hidden] if cell is None else [hidden, cell]
    out, *final_states = _run_layers(
        _CUDNN_MODES[mode], steps, weights, states, bidirectional, batch_first
    )
    return out.flatten(0, 1) if packed_sizes else out, *final_states


def _rewrite_mps_lstm(x: Tensor, states: State, weights: State, *args: Any) -> Any:
    *_, dropout, train, bidirectional, batch_first = args
    if dropout and train:
        return NotImplemented
    return _run_layers(_run_lstm_cell, x, weights, states, bidirectional, batch_first)


def _rewrite_fused_cell(
    cell: Cell, input_gates: Tensor, hidden_gates: Tensor, state: Tensor, *biases: Any
) -> Any:
    """`state` is an LSTM's cell state, or a GRU's hidden state."""
    if biases and biases[0] is not None:
        input_gates, hidden_gates = input_gates + biases[0], hidden_gates + biases[1]
    return cell(input_gates, hidden_gates, (state, state))


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.mkldnn_rnn_layer: _rewrite_onednn_layer,
    aten._cudnn_rnn: _rewrite_cudnn_rnn,
    aten._lstm_mps: _rewrite_mps_lstm,
    aten._thnn_fused_lstm_cell: partial(_rewrite_fused_cell, _run_lstm_cell),
    aten._thnn_fused_gru_cell: partial(_rewrite_fused_cell, _run_gru_cell),
}
