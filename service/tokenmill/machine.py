"""What this process may use, which in a container or a systemd unit is less than the machine has."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


def allowed_cpus(proc: Path = _PROC) -> int:
    """Physical cores that the process may run on, capped by the smallest CPU quota over it."""
    limits = [len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})]
    for cgroup in _cgroups(proc, "cpu"):
        if quota := _numbers(cgroup, "cpu.max") or _numbers(cgroup, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            limits.append(quota[0] // quota[1])  # One thread beyond the quota gets all of them throttled.
    return max(1, min(limits))


def allowed_memory(proc: Path = _PROC) -> int:
    """Bytes of memory in the machine, capped by the smallest memory limit over the process."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for cgroup in _cgroups(proc, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(cgroup, name)
        # Version 1 also reports the limit of ancestors that a container's mount hides.
        inherited = re.findall(
            r"^hierarchical_memory_limit (\d+)", _text(cgroup / "memory.stat"), re.MULTILINE
        )
        limits += map(int, inherited)
    if address_space := address_space_limit():
        limits.append(address_space)
    return min(limits)


def address_space_limit() -> int | None:
    """The bytes that `ulimit -v` allows, if it is set."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def _cgroups(proc: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of its ancestors, in cgroup versions 1 and 2."""
    memberships: dict[str, PurePosixPath] = {}  # By controller, which is "" for version 2.
    for line in _text(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        memberships |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    # See proc_pid_mountinfo(5): the mounted subtree, the mount point, and after "-" the type and options.
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", _text(proc / "mountinfo"), re.MULTILINE
    )
    for subtree, mount_point, kind, options in mounts:
        if kind == "cgroup" and controller not in options.split(","):
            continue
        own = memberships.get(controller if kind == "cgroup" else "", PurePosixPath("/"))
        inside = PurePosixPath()
        with suppress(ValueError):  # Outside the mounted subtree, only the mount's own limits can be read.
            inside = own.relative_to(_unescaped(subtree))
        if ".." not in inside.parts:
            yield from (Path(_unescaped(mount_point), level) for level in (inside, *inside.parents))


def _unescaped(field: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _core_of(cpu: int) -> str:
    """Hyperthreads of one core share its arithmetic units, so they count once."""
    return _text(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or str(cpu)


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """The numbers in these files; none if they are missing, or say "max" or "-1" for no limit."""
    words = [word for name in names for word in _text(cgroup / name).split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
