"""The activations that a forward pass records for a grid of rows, and views of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from deepshap.deep.trace.graph import map_leaves

INPUTS, REFERENCES = 1, 2  # two of the leading axes; axis 0 indexes the targets

Records = dict[int, Any]  # by call index


class RecomputedRecords(dict[int, Any]):
    """Records that do not fit in memory together; each segment is recomputed on first access."""

    def __init__(self, segments: Sequence[range], compute: Callable[[range], Records]) -> None:
        self._segments, self._compute = segments, compute

    def __missing__(self, call_index: int) -> Any:
        self.clear()
        self.update(self._compute(next(calls for calls in self._segments if call_index in calls)))
        return self.get(call_index)


@dataclass(frozen=True)
class Recording:
    """A forward pass on inputs (n, 1), shared references (1, k) or per-input references (n, k)."""

    scores: Tensor
    sources: Sequence[Tensor]
    records: Records  # of the entire pass
    window: tuple[range, range] | None = None  # the rows of that pass which this view covers

    def __getitem__(self, index: slice) -> "Recording":
        """Return a view of the rows `index` along the inputs' axis."""
        return self.select_rows(INPUTS, index)

    def select_rows(self, axis: int, index: slice) -> "Recording":
        """Return a view of the rows `index` along `axis`, unless that axis broadcasts."""
        row_count = self.scores.shape[axis]
        if row_count in (1, len(range(row_count)[index])):
            return self
        n, k = self.window or map(range, self.scores.shape[INPUTS : REFERENCES + 1])
        scores, *sources = (slice_axis(t, axis, index) for t in (self.scores, *self.sources))
        window = (n[index], k) if axis == INPUTS else (n, k[index])
        return Recording(scores, sources, self.records, window)

    def get_record(self, call_index: int) -> Any:
        """Return one call's record, restricted to this view's rows."""
        record = self.records[call_index]
        if self.window is None or record is None:
            return record
        n, k = (slice(rows.start, rows.stop, rows.step) for rows in self.window)
        return map_leaves(lambda t: t[:, n, k] if isinstance(t, Tensor) else t, record)


def slice_axis(tensor: Tensor, axis: int, index: slice) -> Tensor:
    """Return the view of `tensor` with `index` applied to `axis`."""
    return tensor[(*[slice(None)] * axis, index)]
