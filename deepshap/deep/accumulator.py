"""Summing the multipliers that reach a value along several paths."""

from collections.abc import Sequence

from torch import Tensor

from deepshap.deep.recording import slice_axis
from deepshap.deep.rules.hook import SliceGrad
from deepshap.deep.trace.graph import Graph, Value


class GradAccumulator:
    """The multipliers that have reached each value of `graph`, with leading axes `lead`."""

    def __init__(self, lead: Sequence[int], graph: Graph) -> None:
        self.totals: dict[Value, Tensor] = {}
        self.lead, self._graph = tuple(lead), graph
        self._writable: set[Value] = set()  # totals without an alias, so safe to update in place

    def select_rows(self, axis: int, index: slice) -> "GradAccumulator":
        """Return an accumulator of views of the rows `index` along a leading `axis`."""
        lead = list(self.lead)
        lead[axis] = len(range(lead[axis])[index])
        view = GradAccumulator(lead, self._graph)
        view.totals = {value: slice_axis(t, axis, index) for value, t in self.totals.items()}
        return view

    def add_grad(self, value: Value, grad: Tensor | SliceGrad) -> None:
        """Add `grad` to the total of `value`, if that lies between a source and the scores."""
        if value not in self._graph.path_values:
            return
        shape, total = (*self.lead, *value.shape), self.totals.get(value)
        if isinstance(grad, SliceGrad):
            if total is None:
                total = grad.allocate_operand(shape)
            elif value not in self._writable:
                total = total.clone()
            _, index, *trailing = grad.operand_index
            if isinstance(index, Tensor):
                total.index_add_(-1 - len(trailing), index, grad.grad)
            else:
                total[grad.operand_index].add_(grad.grad)
        else:
            if grad.shape != shape:  # the operand was broadcast
                grad = grad.sum_to_size(shape)
            if total is None:
                self.totals[value] = grad
                return
            total = total.add_(grad) if value in self._writable else total + grad
        self.totals[value] = total
        self._writable.add(value)
