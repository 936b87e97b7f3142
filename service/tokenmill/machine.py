"""What this process may use, which in a container is less than the machine has."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def allowed_cpus(cgroup: Path = CGROUP) -> int:
    """Physical cores that the process may run on, capped by the container's CPU quota."""
    cores = len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})
    quota = _numbers(cgroup, "cpu.max") or _numbers(cgroup, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    # Rounded down: a thread beyond the quota gets every thread throttled.
    return max(1, min(cores, math.floor(quota[0] / quota[1]))) if quota else cores


def allowed_memory(cgroup: Path = CGROUP) -> int:
    """Bytes of memory in the machine, capped by the container's limit."""
    limit = _numbers(cgroup, "memory.max") or _numbers(cgroup, "memory/memory.limit_in_bytes")
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limit])


def _core_of(cpu: int) -> str:
    """Hyperthreads of one core share its matrix units, so they count once."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """The numbers in these files; none if a file is missing or says "max" or "-1", for no limit."""
    try:
        words = [word for name in names for word in (cgroup / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
