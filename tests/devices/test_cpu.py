import os
import sys
from pathlib import Path

import psutil
import pytest

from moorage.plugins.llama.backends.cpu.device import on_linux
from moorage.sdk import GIB, KIB, MoorageError
from tests.devices.trees import host, write

V1 = "4:memory:/jobs/a\n3:cpu,cpuacct:/jobs/a\n0::/"
TOPOLOGY = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("cgroup", "files", "threads", "why"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, 64, "physical core"),
        ("0::/", {"sys/fs/cgroup/cpu.max": "400000 100000"}, 4, "control group allows 4 CPUs"),
        ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 2, "allows 2.5 CPUs"),
        ("0::/", {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1, "allows 0.5 CPUs"),
        ("0::/", {"proc/self/status": "Cpus_allowed_list:\t0-3"}, 4, "cpuset allows 4 of 64"),
        ("0::/", {"proc/self/status": "Cpus_allowed_list:\t0-255"}, 64, "physical core"),
        (
            "0::/a/b",
            {"sys/fs/cgroup/a/b/cpu.max": "800000 100000", "sys/fs/cgroup/a/cpu.max": "300000 100000"},
            3,
            "allows 3 CPUs",
        ),
        (
            V1,
            {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 600000, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000},
            6,
            "allows 6 CPUs",
        ),
        (
            V1,
            {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000},
            64,
            "physical core",
        ),
        ("0::/", {TOPOLOGY.format(n): f"{n % 32},{n % 32 + 32}" for n in range(64)}, 32, "physical core"),
        ("0::/", {"sys/devices/cpu_core/cpus": "0-7"}, 8, "performance core"),
        (
            "0::/",
            {"sys/devices/cpu_core/cpus": "0-7", "proc/self/status": "Cpus_allowed_list:\t10,12-13"},
            3,
            "allows 3 of 64",
        ),
    ],
)
def test_threads_follow_cores_affinity_and_quota_and_say_why(tmp_path, cgroup, files, threads, why):
    cpu = on_linux(write(host(tmp_path, cgroup=cgroup), files))
    assert cpu.threads == threads
    assert why in cpu.details["threads"]


def v2(limit, used, **stat):
    lines = "\n".join(f"{name} {size * GIB}" for name, size in stat.items())
    files = {
        "memory.max": (limit and limit * GIB) or "max",
        "memory.current": used * GIB,
        "memory.stat": lines,
    }
    return {f"sys/fs/cgroup/{name}": content for name, content in files.items()}


def v1(limit, used, **stat):
    lines = "\n".join(f"{name} {size * GIB}" for name, size in stat.items())
    files = {
        "limit_in_bytes": (limit and limit * GIB) or 2**63 - 4096,
        "usage_in_bytes": used * GIB,
        "stat": lines,
    }
    return {f"sys/fs/cgroup/memory/jobs/a/memory.{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("cgroup", "files", "total", "free"),
    [
        pytest.param("0::/", v2(16, 15, inactive_file=12), 16, 13, id="file cache is room"),
        pytest.param("0::/", v2(16, 15, active_file=12, file_mapped=6), 16, 7, id="running weights are not"),
        pytest.param("0::/", v2(None, 15, inactive_file=12), 128, 100, id="no limit"),
        pytest.param("0::/", v2(120, 1), 120, 100, id="the host has less free"),
        pytest.param("0::/", v2(16, 17), 16, 0, id="over the limit"),
        pytest.param("0::/", v2(16, 2) | {"sys/fs/cgroup/memory.high": 8 * GIB}, 8, 6, id="throttled first"),
        pytest.param("0::/a", v2(16, 10) | {"sys/fs/cgroup/a/memory.max": 12 * GIB}, 12, 6, id="busy parent"),
        pytest.param("0::/../b", v2(16, 10), 16, 6, id="outside the namespace"),
        pytest.param(V1, v1(16, 15, total_inactive_file=12), 16, 13, id="v1"),
        pytest.param(V1, v1(None, 15), 128, 100, id="v1 with no limit"),
        pytest.param(V1, v1(None, 2, hierarchical_memory_limit=8), 8, 6, id="v1 with an unseen ancestor"),
    ],
)
def test_memory_follows_the_control_group(tmp_path, cgroup, files, total, free):
    cpu = on_linux(write(host(tmp_path, cgroup=cgroup), files))
    assert (cpu.total_bytes, cpu.free_bytes) == (total * GIB, free * GIB)
    assert ("memory" in cpu.details) == (total < 128)


def test_mapped_files_are_not_free_on_the_host_either(tmp_path):
    sizes = {"MemTotal": 32, "MemAvailable": 30, "Mapped": 21, "Shmem": 1}
    meminfo = "\n".join(f"{name}: {size * GIB // KIB} kB" for name, size in sizes.items())
    assert on_linux(write(host(tmp_path), {"proc/meminfo": meminfo})).free_bytes == 10 * GIB


def test_instruction_sets_take_the_engines_names(tmp_path):
    cpu = on_linux(host(tmp_path, flags="sse2 avx2 avx512f avx512dq"))
    assert (cpu.name, cpu.features) == ("Simulated CPU", ("avx2", "avx512"))


def test_a_root_with_no_proc_is_explained(tmp_path):
    with pytest.raises(MoorageError, match="meminfo does not give the size of memory"):
        on_linux(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_this_machine_agrees_with_psutil():
    cpu = on_linux(Path("/"))
    assert 1 <= cpu.threads <= min(psutil.cpu_count(logical=False), len(os.sched_getaffinity(0)))
    assert 0 < cpu.free_bytes <= cpu.total_bytes <= psutil.virtual_memory().total
