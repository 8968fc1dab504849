"""Tracks each tensor's content during capture, through views and in-place writes.

Tensors are identified by their memory location, so every alias sees a write. After

    part = y[:, :2]; part.relu_()

y's storage has two writes: the old y and `relu(part)`. All other views are invalidated, and one
that is read again is gathered from the writes. Writes and reads take time proportional to the
view's size, so filling a tensor step by step takes linear time. No tensor is kept alive.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from deepshap.deep.trace.graph import Value

aten = torch.ops.aten

Content = Value | Tensor  # varying, or a snapshot of a constant
Emit = Callable[..., Value]  # (op, the result's shape, *args) records a call


class _View(NamedTuple):
    shape: torch.Size
    stride: Sequence[int]
    offset: int
    dtype: torch.dtype

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "_View":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def apply_to(self, storage: Tensor) -> Tensor:
        return storage.as_strided(self.shape, self.stride, self.offset)


@dataclass
class _StorageState:
    """The content of one storage. A constant storage has no writes."""

    storage: weakref.ref[torch.UntypedStorage]
    views: dict[_View, Content] = field(default_factory=dict)  # only those that are up to date
    writes: list[tuple[_View, Content]] = field(default_factory=list)  # oldest first
    # Per storage element, (index of its last write << 40) + offset in that write.
    _sources: Tensor | None = None
    _mapped_write_count: int = 0

    def locate_elements(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Return for each element the index of its last write, and its offset in that write."""
        if self._sources is None:
            self._sources = torch.zeros(_get_storage_length(tensor), dtype=torch.long, device="cpu")
        for write_index, (view, _) in enumerate(
            self.writes[self._mapped_write_count :], self._mapped_write_count
        ):
            offsets = torch.arange(view.shape.numel(), device="cpu").view(view.shape)
            view.apply_to(self._sources).copy_(offsets + (write_index << 40))
        self._mapped_write_count = len(self.writes)
        encoded = _View.from_tensor(tensor).apply_to(self._sources).flatten()
        return encoded >> 40, encoded % (1 << 40)


class AliasTracker:
    """Maps tensors to their content. `emit` records the calls that reassemble a view."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._states: dict[int, _StorageState] = {}

    def is_varying(self, tensor: Tensor) -> bool:
        """Return whether the storage of `tensor` holds anything that depends on the input."""
        state = self._get_state(tensor)
        return state is not None and bool(state.writes)

    def has_current_view(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is varying, and can be read without gathering."""
        state = self._get_state(tensor)
        return state is not None and bool(state.writes) and _View.from_tensor(tensor) in state.views

    def bind_content(self, tensor: Tensor, content: Content) -> None:
        """Set the content of a new tensor, or of a new view of a varying one."""
        if isinstance(content, Value) and _get_address(tensor):
            state, view = (
                self._get_state(tensor) or self._create_state(tensor),
                _View.from_tensor(tensor),
            )
            state.views[view] = content
            state.writes = state.writes or [(view, content)]

    def read_content(self, tensor: Tensor) -> Content:
        """Return the `Value` that `tensor` holds, or a copy of it if it is constant."""
        if not _get_address(tensor):
            return _copy_detached(tensor)
        state, view = (
            self._get_state(tensor) or self._create_state(tensor),
            _View.from_tensor(tensor),
        )
        if view not in state.views:
            # Constants are copied because the model, or later its owner, may overwrite them.
            state.views[view] = (
                self._gather_view(state, tensor) if state.writes else _copy_detached(tensor)
            )
        return state.views[view]

    def record_write(self, tensor: Tensor, content: Content) -> None:
        """Record that `tensor` is about to be overwritten, which invalidates its aliases."""
        if not _get_address(tensor):
            return
        state = self._get_state(tensor) if self.is_varying(tensor) else None
        element_count = state.writes[0][0].shape.numel() if state else _get_storage_length(tensor)
        if tensor.numel() == element_count or (state is None and isinstance(content, Tensor)):
            self._create_state(tensor)
            self.bind_content(tensor, content)
            return
        if state is None:
            state, flat = self._create_state(tensor), tensor.as_strided([element_count], [1], 0)
            state.writes.append((_View.from_tensor(flat), _copy_detached(flat)))
        state.writes.append((_View.from_tensor(tensor), content))
        state.views = {_View.from_tensor(tensor): content} if isinstance(content, Value) else {}

    def _get_state(self, tensor: Tensor) -> _StorageState | None:
        """Return None if the storage is unknown, or was freed and its address reused."""
        state = self._states.get(address := _get_address(tensor))
        storage = state.storage() if state else None
        return state if storage is not None and storage.data_ptr() == address else None

    def _create_state(self, tensor: Tensor) -> _StorageState:
        state = self._states[_get_address(tensor)] = _StorageState(
            weakref.ref(tensor.untyped_storage())
        )
        return state

    def _gather_view(self, state: _StorageState, tensor: Tensor) -> Value:
        """Concatenate the elements that each write contributes, and restore the view's order."""
        write_indices, offsets = state.locate_elements(tensor)
        order = write_indices.argsort(stable=True)
        used_writes, counts = write_indices[order].unique_consecutive(return_counts=True)
        writes = [state.writes[write_index][1] for write_index in used_writes.tolist()]
        parts = [*map(self._select_elements, writes, offsets[order].split(counts.tolist()))]
        if not any(isinstance(part, Value) for part in parts):
            # A view of a varying storage must be a Value, so append one varying element.
            varying = next(content for _, content in state.writes if isinstance(content, Value))
            parts.append(self._select_elements(varying, offsets.new_zeros(1)))
        size = sum(part.shape[0] for part in parts)
        joined = self._emit(aten.cat.default, [size], parts, 0) if len(parts) > 1 else parts[0]
        flat = self._select_elements(joined, order.argsort())
        return self._emit(aten.view.default, tensor.shape, flat, tensor.shape)

    def _select_elements(self, content: Content, offsets: Tensor) -> Content:
        if isinstance(content, Tensor):
            return content.flatten()[offsets]
        size = content.shape.numel()
        flat = self._emit(aten.view.default, [size], content, [size])
        if len(offsets) == size and offsets.equal(torch.arange(size, device="cpu")):
            return flat
        return self._emit(
            aten.index_select.default, offsets.shape, flat, 0, offsets.to(flat.device)
        )


def _get_address(tensor: Tensor) -> int:
    """Return the storage's address, or 0 for a sparse or empty tensor, which cannot vary."""
    is_dense = tensor.layout is torch.strided and tensor.numel() > 0
    return tensor.untyped_storage().data_ptr() if is_dense else 0


def _get_storage_length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _copy_detached(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
