"""Communication between the processes that torchrun started. Without torchrun, there is one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

from torch import distributed

from deepshap.core.errors import DeepShapError, format_exception

T = TypeVar("T")
_COLLECTIVE_TIMEOUT = timedelta(days=30)  # a fast rank may wait long for a slow one
_GROUP_NUMBERS = count()


@dataclass(frozen=True)
class ProcessGroup:
    """The ranks of one run. Every method blocks until all ranks have called it."""

    rank: int = 0
    size: int = 1
    handle: Any = None

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            with _translate_errors():
                distributed.all_gather_object(values, value, self.handle)
        return values

    def broadcast(self, value: T) -> T:
        """Return the `value` of rank 0."""
        return self.scatter([value] * self.size)

    def scatter(self, values: Sequence[T]) -> T:
        """Return this rank's entry of the `values` of rank 0."""
        received = [values[0]]
        if self.size > 1:
            with _translate_errors():
                distributed.scatter_object_list(received, list(values), 0, self.handle)
        return received[0]

    def check_equal(self, description: str, value: object) -> None:
        """Raise a `DeepShapError` that names `description` unless all ranks pass equal values."""
        if any(other != value for other in self.gather(value)):
            raise DeepShapError(
                f"the ranks differ in their {description}. Give every rank the same command, "
                "package versions and complete data set: the audit divides the images itself."
            )


@contextmanager
def open_process_group() -> Iterator[ProcessGroup]:
    """Join the other ranks in a new group, which leaves any group of the user's unchanged."""
    if not _is_distributed():
        yield ProcessGroup()
        return
    # Gloo suits GPUs too, since only Python objects are exchanged.
    handle = None
    if distributed.is_initialized():
        handle = distributed.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
    else:
        store, rank, size = next(distributed.rendezvous("env://"))
        # The rendezvous store outlives a group, so each group needs its own keys.
        store = distributed.PrefixStore(f"deepshap{next(_GROUP_NUMBERS)}", store)
        distributed.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT
        )
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size(), handle)
    finally:
        distributed.destroy_process_group(handle)


def is_rank_zero() -> bool:
    """Return whether this process is the one that prints and writes the report."""
    return not _is_distributed() or os.environ["RANK"] == "0"


def get_local_rank() -> int:
    """Return the index of this process among the ranks on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_torchelastic_launched()


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeepShapError(
            f"another rank has stopped ({format_exception(error)}). "
            "See its message, then run the same command again."
        ) from None
