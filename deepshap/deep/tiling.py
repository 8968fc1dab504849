"""The number of rows per pass and of cached recordings, given the available memory."""

from collections.abc import Sequence
from typing import NamedTuple

from deepshap.core.errors import DeepShapError
from deepshap.deep.program import Program
from deepshap.runtime.memory import format_memory_error

RESIDENT_BYTES = 1_300_000_000  # of recordings on a CPU, whose memory other programs share
MAX_RESIDENT_BYTES = 3_000_000_000  # a large model may use this much to keep 16 references
_USABLE_FRACTION = 0.85  # of the available memory; kernels need workspace too


class Tiling(NamedTuple):
    """How a sweep divides its work."""

    forward_rows: int  # per forward pass
    backward_rows: int  # pairs times targets per backward pass
    resident_rows: int  # whose recordings stay in memory while the other side is streamed
    segments: Sequence[range] = ()  # calls to record at a time, if one pair's records do not fit


def plan_tiling(program: Program, batch_size: int | None, available_bytes: int) -> Tiling:
    """Return the fastest tiling that fits in `available_bytes`.

    Raises:
        DeepShapError: If not even the records of one call fit.
    """
    usable, working = int(_USABLE_FRACTION * available_bytes), program.working_bytes
    is_cpu = program.device.type == "cpu"
    # A CPU's allocator loses about as much to fragmentation as the records occupy.
    overhead = 2 if is_cpu else 1
    row_bytes = overhead * program.row_bytes
    if usable < 2 * row_bytes + working:
        largest = max(program.record_bytes, default=0)
        if usable < 2 * largest + working:
            required = (2 * largest + working) / _USABLE_FRACTION
            raise DeepShapError(format_memory_error(required, available_bytes))
        segment_bytes = max(largest, (usable - working) // (2 * overhead))
        return Tiling(1, 1, 0, _split_into_segments(program.record_bytes, segment_bytes))
    cpu_resident = min(max(RESIDENT_BYTES, 16 * program.row_bytes), MAX_RESIDENT_BYTES)
    resident = overhead * cpu_resident if is_cpu else usable
    # The program halves a tile as layers widen. Equal halves can share their prepared weights.
    rows = _floor_power_of_two(program.rows_per_pass)
    forward_rows = min(
        batch_size or _floor_power_of_two(min(max(4, rows), resident // row_bytes // 3)),
        _floor_power_of_two(usable // 2 // (2 * row_bytes + working)),
    )
    backward_rows = min(batch_size or 8 * rows, _floor_power_of_two(usable // 4 // working))
    remaining = usable - 2 * forward_rows * row_bytes - max(forward_rows, backward_rows) * working
    return Tiling(forward_rows, backward_rows, max(0, min(resident, remaining)) // row_bytes)


def _split_into_segments(record_bytes: list[int], max_bytes: int) -> list[range]:
    """Return consecutive ranges of calls whose records fit in `max_bytes`."""
    starts, used_bytes = [0], 0
    for index, size in enumerate(record_bytes):
        if used_bytes + size > max_bytes:
            starts.append(index)
            used_bytes = 0
        used_bytes += size
    return [range(*ends) for ends in zip(starts, [*starts[1:], len(record_bytes)], strict=True)]


def _floor_power_of_two(limit: int) -> int:
    return 1 << max(0, limit.bit_length() - 1)
