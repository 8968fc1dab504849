"""The memory that this process can still allocate, within a container's limit too."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# By controller, for cgroup v2 and v1: the limit files, the usage file, and the prefix of the
# hierarchical counters in memory.stat. Above memory.high the kernel throttles the process.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
_PAGE_CACHE_COUNTERS = "active_file", "inactive_file"  # the kernel reclaims both on demand


def get_available_memory(device: torch.device) -> int:
    """Return the bytes available on `device`. Devices other than CUDA share the CPU's memory."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        reserved = statistics["reserved_bytes"]["all"]["current"]
        allocated = statistics["allocated_bytes"]["all"]["current"]
        limit = total * torch.cuda.get_per_process_memory_fraction(device.index)
        return int(min(free + reserved, limit) - allocated)
    system_available = psutil.virtual_memory().available
    return max(0, min([system_available, *_read_rlimit_headroom(), *_read_cgroup_headroom()]))


def format_memory_error(required: float, available: int) -> str:
    """Return the message for an input that needs `required` bytes where `available` remain."""
    return (
        f"one input of this size needs at least {required / 1e9:,.1f} GB of memory to explain, and "
        f"{max(0, available) / 1e9:,.1f} GB is available. Make the inputs smaller, or free memory."
    )


def _read_rlimit_headroom() -> Iterator[int]:
    """Yield the bytes left under `ulimit -v` and `ulimit -d`."""
    if psutil.LINUX:
        process = psutil.Process()
        for resource, field in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - getattr(process.memory_info(), field)


def _read_cgroup_headroom() -> Iterator[int]:
    """Yield the bytes left under each limit of this process's cgroup and of its ancestors."""
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_files, usage_file, prefix = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = _CGROUP_ROOT / controller / ancestor
            for limit_file in limit_files:
                with suppress(OSError, ValueError):  # the file is missing, or holds "max"
                    limit = int((directory / limit_file).read_text())
                    yield limit - _read_unreclaimable_usage(directory, usage_file, prefix)


def _read_unreclaimable_usage(directory: Path, usage_file: str, prefix: str) -> int:
    counters = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    page_cache = sum(int(counters.get(prefix + name, 0)) for name in _PAGE_CACHE_COUNTERS)
    return int((directory / usage_file).read_text()) - page_cache
