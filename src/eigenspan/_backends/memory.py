"""How much host memory this process may use."""

import functools
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

# By the controllers that a line of /proc/self/cgroup lists: the mount point and the limit's file.
_CGROUP_LIMITS = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def get_host_memory_bytes() -> int:
    """The least of the physical memory, the cgroups' limits and the resource limits."""
    import psutil

    limits = [_get_fixed_limit()]
    if hasattr(psutil.Process, "rlimit"):
        process = _get_process(os.getpid())
        for resource in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                usage = process.memory_info()
                used = usage.vms if resource == psutil.RLIMIT_AS else usage.data
                limits.append(max(0, limit - used))
    return min(limits)


@functools.cache
def _get_process(process_id: int) -> Any:
    """Creating one reads a file, which takes a tenth of a mid-sized fit."""
    import psutil

    return psutil.Process(process_id)


@functools.cache
def _get_fixed_limit() -> int:
    import psutil

    return min([psutil.virtual_memory().total, *read_cgroup_limits(Path("/"))])


def read_cgroup_limits(root: Path) -> list[int]:
    """The limits of the process's cgroups and all their ancestors. psutil does not read them."""
    limits, lines = [], []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUP_LIMITS.keys() & controllers.split(","):
            mount_point, file_name = _CGROUP_LIMITS[controller]
            path = PurePosixPath(group.lstrip("/"))
            for directory in (path, *path.parents):
                with suppress(OSError, ValueError):  # A cgroup without a limit reads "max".
                    limits.append(int((root / mount_point / directory / file_name).read_text()))
    return limits
