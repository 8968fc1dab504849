"""Passes over a captured graph that merge or swap calls to save time."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deepshap.deep.rules.patterns import count_readers, is_reshape, merge_pairs
from deepshap.deep.trace.graph import Call, Graph, Value

aten = torch.ops.aten


def fold_weights(graph: Graph) -> Graph:
    """Move per-channel scales and shifts, such as a norm's, into a neighbouring layer's weights."""
    readers = count_readers(graph)
    calls = {call.out: call for call in graph.calls}

    def find_producer(value: Value, axis: int) -> tuple[Call | None, int]:
        """Return the call that produces only `value`, through views, and its matching axis."""
        while (call := calls.get(value)) and readers[value] == 1 and len(call.operands) == 1:
            value, rank = call.operands[0], len(call.out.shape)
            if call.op_packet is aten.permute:
                axis = call["dims"][axis] % rank
            elif is_reshape(call) and value.shape == call.out.shape:
                continue
            elif is_reshape(call) and axis == rank - 1 and value.shape[-1:] == call.out.shape[-1:]:
                axis = len(value.shape) - 1
            else:
                return call, axis
        return None, axis

    def fold_step(layer: Call, step: Call, new_args: dict[str, Any]) -> None:
        calls[layer.out] = replace(layer, args=layer.args | new_args)
        args = {"self": step.operands[0], "size": step.out.shape}
        calls[step.out] = replace(step, op=aten.view.default, args=args)

    for step in filter(_is_scale_or_shift, graph.calls):
        for axis in range(len(step.out.shape)):
            layer, layer_axis = find_producer(step.operands[0], axis)
            is_foldable = layer is not None and layer_axis == 1 and _is_layer(layer)
            if (
                layer
                and is_foldable
                and (constants := _get_channel_constants(step, axis)) is not None
            ):
                fold_step(layer, step, _fold_into_outputs(layer, step, constants))
                break
    for dense in (call for call in graph.calls if call.op_packet is aten.linear):
        before, axis = find_producer(dense["input"], 1)
        steps = []
        while before and _is_scale_or_shift(before):
            if (constants := _get_channel_constants(before, axis)) is None:
                break
            steps.append((before, constants))
            before, axis = find_producer(before.operands[0], axis)
        # Only a norm's: elsewhere a shift may cancel large numbers, and must come first.
        if before and before.op_packet is aten.native_layer_norm:
            for step, constants in steps:
                fold_step(
                    calls[dense.out], step, _fold_into_inputs(calls[dense.out], step, constants)
                )
    return merge_pairs(graph.with_calls(calls.values()), _drop_identity_view)


def _drop_identity_view(call: Call, view: Call) -> list[Call] | None:
    is_identity = is_reshape(view) and view.out.shape == call.out.shape
    return [replace(call, out=view.out)] if is_identity else None


def _is_layer(call: Call) -> bool:
    weighted = call.op_packet in (aten.convolution, aten.linear) and call.varies("input")
    return weighted and not call.args.get("transposed")


def _is_scale_or_shift(call: Call) -> bool:
    is_plain = call.op_packet in (aten.mul, aten.add) and call.args.get("alpha", 1) == 1
    kinds = [(value.shape, value.dtype.is_floating_point) for value in call.operands]
    return is_plain and kinds == [(call.out.shape, True)]


def _get_channel_constants(step: Call, axis: int) -> Tensor | None:
    """Return one finite number per index along `axis`, if that is all that the constant holds."""
    constant, out = step["other" if step.varies("self") else "self"], step.out
    dtype = torch.promote_types(out.dtype, torch.float32)
    expanded = torch.as_tensor(constant, dtype=dtype, device=out.device).expand(out.shape)
    others = [other for other in range(expanded.ndim) if other != axis]
    if any(expanded.stride(other) and expanded.shape[other] > 1 for other in others):
        return None
    constants = expanded.movedim(axis, -1)[(0,) * len(others)].contiguous()
    return constants if constants.isfinite().all() else None


def _fold_into_outputs(layer: Call, step: Call, constants: Tensor) -> dict[str, Any]:
    weight, bias = layer["weight"], layer["bias"]
    if step.op_packet is aten.add:
        return {"bias": constants if bias is None else bias + constants}
    scaled = weight * constants.view(-1, *[1] * (weight.ndim - 1))
    return {"weight": scaled, "bias": None if bias is None else bias * constants}


def _fold_into_inputs(layer: Call, step: Call, constants: Tensor) -> dict[str, Any]:
    weight, bias = layer["weight"], layer["bias"]
    if step.op_packet is aten.mul:
        return {"weight": weight * constants}
    shift = weight.to(constants.dtype) @ constants
    return {"bias": shift if bias is None else bias + shift}


def select_before_permute(graph: Graph) -> Graph:
    """Attention takes q, k and v from a permuted view. This spares their multipliers a copy."""
    producers = {call.out: call for call in graph.calls if call.out not in graph.sources}
    calls = []
    for call in graph.calls:
        permute = producers.get(call.operands[0])
        if call.op_packet is aten.select and permute and permute.op_packet is aten.permute:
            source, order = permute["self"], [dim % len(permute["dims"]) for dim in permute["dims"]]
            axis = order.pop(call["dim"])
            part = replace(call.out, shape=source.shape[:axis] + source.shape[axis + 1 :])
            calls.append(replace(call, args=call.args | {"self": source, "dim": axis}, out=part))
            args = {"self": part, "dims": [dim - (dim > axis) for dim in order]}
            call = replace(permute, args=args, out=call.out)
        calls.append(call)
    return graph.with_calls(calls)


def pool_before_relu(graph: Graph) -> Graph:
    """Swap ReLU and max-pooling, so that ReLU sees fewer elements.

    Under the cross rule the values are the same: the same winner gets the same difference.
    """

    def swap_calls(relu: Call, pool: Call) -> list[Call] | None:
        if relu.op_packet is not aten.relu or pool.op_packet is not aten.max_pool2d_with_indices:
            return None
        if pool.output_index:
            return None
        pooled = replace(relu.out, shape=pool.out.shape)
        return [
            replace(pool, args={**pool.args, "self": relu["self"]}, out=pooled),
            replace(relu, args={"self": pooled}, out=pool.out),
        ]

    return merge_pairs(graph, swap_calls)
