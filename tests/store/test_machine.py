import os

import pytest

from tokenmill import machine
from tokenmill.machine import allowed_cpus, allowed_memory

V2 = "30 24 0:26 {subtree} {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "31 24 0:27 {subtree} {mount}/cpu,cpuacct rw shared:5 - cgroup cgroup rw,cpu,cpuacct\n"
    "32 24 0:28 {subtree} {mount}/memory rw - cgroup cgroup rw,memory\n"
    "33 24 0:29 {subtree} {mount}/unified rw - cgroup2 cgroup2 rw"
)
UNIT = r"system.slice/llm\x2dserver.service"


def limits(version, folder, cores, memory):
    if version == 2:
        return {
            f"{folder}/cpu.max": f"{int(cores * 1000) if cores else 'max'} 1000",
            f"{folder}/memory.max": memory or "max",
        }
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": int(cores * 1000) if cores else -1,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 1000,
        f"memory/{folder}/memory.limit_in_bytes": memory or 2**63 - 4096,
    }


@pytest.fixture
def allowed(tmp_path, monkeypatch):
    """What a process in the given cgroup is allowed, on a machine of 16 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(machine, "_core_of", str)

    def allowed(version, own, files, subtree="/"):
        for name, value in files.items():
            (path := tmp_path / "c group" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        mounts = (V2 if version == 2 else V1).format(
            subtree=subtree.replace("\\", r"\134"), mount=rf"{tmp_path}/c\040group"
        )
        (tmp_path / "mountinfo").write_text(f"24 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}\n")
        (tmp_path / "cgroup").write_text(
            f"0::{own}\n" if version == 2 else f"4:memory:{own}\n3:cpu,cpuacct:{own}\n0::/\n"
        )
        return allowed_cpus(tmp_path), allowed_memory(tmp_path)

    return allowed


@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_limit_of_a_unit_and_its_ancestors_counts(allowed, version):
    files = limits(version, ".", None, None) | limits(version, "user.slice", 1, 1)
    files |= limits(version, "system.slice", 3.5, 9000) | limits(version, UNIT, 8, 5000)
    assert allowed(version, f"/{UNIT}/worker", files) == (3, 5000)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("own", "subtree"),
    [("/", "/"), (f"/{UNIT}", f"/{UNIT}"), ("/", "/docker/1f")],
    ids=["namespace", "bind", "both"],
)
def test_a_container_sees_its_cgroup_at_the_mount_point(allowed, version, own, subtree):
    assert allowed(version, own, limits(version, ".", 0.5, 7000), subtree) == (1, 7000)


def test_a_cgroup_under_a_mounted_subtree_is_found(allowed):
    assert allowed(2, f"/{UNIT}/worker", limits(2, "worker", 2, 7000), f"/{UNIT}") == (2, 7000)


def test_throttling_and_hidden_ancestors_limit_memory(allowed):
    assert allowed(2, "/", {"memory.high": 6000}) == (16, 6000)
    assert allowed(1, "/", {"memory/memory.stat": "rss 1\nhierarchical_memory_limit 4000"}) == (16, 4000)


def test_without_cgroups_the_machine_is_the_limit(allowed, tmp_path):
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert (allowed_cpus(tmp_path), allowed_memory(tmp_path)) == (16, whole)
    assert allowed(2, "/", limits(2, ".", None, None)) == (16, whole)
