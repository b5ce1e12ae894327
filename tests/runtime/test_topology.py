import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from corewise._runtime.topology import detect_topology, read_topology

GB = 10**9
V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


class Machine:
    """A /sys and /proc in a folder: 8 cores of two logical CPUs each, numbered n and n + 8."""

    def __init__(self, root):
        self.root, self.allowed = root, set(range(16))
        self.write("proc", cpuinfo="processor\t: 0\nmodel name\t: Fast  CPU 9000\nflags\t: fpu")
        self.write("proc", meminfo="MemTotal:  99000000 kB\nMemAvailable:  62500000 kB")
        for cpu in range(16):
            siblings = f"{cpu % 8},{cpu % 8 + 8}"
            self.write(f"sys/devices/system/cpu/cpu{cpu}/topology", thread_siblings_list=siblings)

    def write(self, folder, files=None, **more):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in ((files or {}) | more).items():
            (self.root / folder / name).write_text(f"{text}\n")

    def add_cache(self, cpu, index, level, kind, size, shared):
        folder = f"sys/devices/system/cpu/cpu{cpu}/cache/index{index}"
        self.write(folder, level=level, type=kind, size=size, shared_cpu_list=shared)

    def detect(self):
        return read_topology(self.root)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: machine.allowed, raising=False)
    return machine


def test_a_plain_machine(machine):
    topology = machine.detect()
    assert topology.cpu_name == "Fast CPU 9000"
    assert topology.cores == tuple((cpu, cpu + 8) for cpu in range(8))
    assert (topology.threads, topology.quota, topology.memory_bytes) == (8, None, 64 * GB)
    assert "physical core" in topology.threads_reason
    assert (topology.l1_bytes, topology.l2_bytes) == (32 * 1024, 512 * 1024)


def test_cores_lie_within_the_affinity_mask(machine):
    machine.allowed = {1, 9, 2, 11}
    assert machine.detect().cores == ((1, 9), (2,), (11,))


def test_caches_are_the_smallest_share_of_a_core(machine):
    for cpu, l1, l2_shared in ((0, "48K", "0,8"), (7, "64K", "4-7,12-15")):
        machine.add_cache(cpu, 0, 1, "Data", l1, f"{cpu},{cpu + 8}")
        machine.add_cache(cpu, 1, 1, "Instruction", "16K", f"{cpu},{cpu + 8}")
        machine.add_cache(cpu, 2, 2, "Unified", "4096K", l2_shared)
    topology = machine.detect()
    assert (topology.l1_bytes, topology.l2_bytes) == (48 * 1024, 1024 * 1024)


@pytest.mark.parametrize(
    ("own", "parent", "quota", "threads"),
    [
        ("max", "max", None, 8),
        (450_000, "max", 4.5, 4),
        (600_000, 200_000, 2, 2),
        (50_000, "max", 0.5, 1),
        (1_200_000, "max", 12, 8),
    ],
)
def test_version_2_quota(machine, own, parent, quota, threads):
    machine.write("proc/self", cgroup="0::/pod/app", mountinfo=V2_MOUNT)
    machine.write("sys/fs/cgroup/pod/app", {"cpu.max": f"{own} 100000"})
    machine.write("sys/fs/cgroup/pod", {"cpu.max": f"{parent} 100000"})
    machine.write("sys/fs/cgroup/other", {"cpu.max": "1000 100000"})
    topology = machine.detect()
    assert (topology.quota, topology.threads) == (quota, threads)
    assert ("quota" in topology.threads_reason) == (threads < 8)


@pytest.mark.parametrize(
    ("group", "top", "limited"),
    [
        pytest.param("/docker/a", "/", "docker/a", id="host"),
        pytest.param("/docker/a", "/", "docker", id="ancestor"),
        pytest.param("/docker/a", "/docker/a", "", id="container"),
        pytest.param("/docker/a/job", "/docker/a", "job", id="nested"),
        pytest.param("/", "/docker/a", "", id="namespace"),
        pytest.param("/../b", "/", "", id="outside the namespace"),
        pytest.param("/my jobs/a:b", r"/my\040jobs", "a:b", id="escapes"),
    ],
)
@pytest.mark.skipif(sys.platform == "win32", reason="it joins paths as Linux does")
def test_version_1_quota(machine, group, top, limited):
    mounts = (
        V2_MOUNT.replace("/sys/fs/cgroup", "/sys/fs/cgroup/unified")
        + "31 23 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
        + f"32 23 0:28 {top} /sys/fs/cgroup/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct"
    )
    machine.write("proc/self", cgroup=f"3:cpuset:/\n2:cpu,cpuacct:{group}\n0::/", mountinfo=mounts)
    for folder, quota_us in (("", -1), (limited, 150_000)):
        files = {"cpu.cfs_quota_us": quota_us, "cpu.cfs_period_us": 50_000}
        machine.write(f"sys/fs/cgroup/cpu,cpuacct/{folder}", files)
    assert machine.detect().quota == 3


def test_a_mount_of_someone_elses_group_is_ignored(machine):
    other = "40 23 0:26 /other /mnt/other rw - cgroup2 cgroup2 rw\n"
    machine.write("proc/self", cgroup="0::/app", mountinfo=other + V2_MOUNT)
    machine.write("mnt/other", {"cpu.max": "100000 100000"})
    assert machine.detect().quota is None


@pytest.mark.parametrize(
    ("own", "parent", "free"),
    [
        ({"memory.max": "max"}, "max", 64 * GB),
        ({"memory.max": 8 * GB}, "max", 6 * GB),
        ({"memory.max": 8 * GB, "memory.high": 7 * GB}, "max", 5 * GB),
        ({"memory.max": 8 * GB}, 10 * GB, GB),
        ({"memory.max": GB}, "max", 0),
    ],
)
def test_version_2_memory(machine, own, parent, free):
    machine.write("proc/self", cgroup="0::/pod/app", mountinfo=V2_MOUNT)
    stat = f"anon {GB}\nfile {4 * GB}\nshmem {GB}\nactive_file {GB}\ninactive_file {2 * GB}"
    machine.write("sys/fs/cgroup/pod/app", own | {"memory.current": 5 * GB, "memory.stat": stat})
    machine.write("sys/fs/cgroup/pod", {"memory.max": parent, "memory.current": 9 * GB})
    assert machine.detect().memory_bytes == free


@pytest.mark.parametrize(
    ("own", "inherited", "free"),
    [(2**63 - 4096, 2**63 - 4096, 64 * GB), (8 * GB, 8 * GB, 6 * GB), (2**63 - 4096, 4 * GB, 2 * GB)],
)
def test_version_1_memory(machine, own, inherited, free):
    mount = "31 23 0:27 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory"
    machine.write("proc/self", cgroup="4:memory:/docker/a", mountinfo=mount)
    stat = f"hierarchical_memory_limit {inherited}\ntotal_active_file {GB}\ntotal_inactive_file {2 * GB}"
    files = {"memory.limit_in_bytes": own, "memory.usage_in_bytes": 5 * GB, "memory.stat": stat}
    machine.write("sys/fs/cgroup/memory", files)
    assert machine.detect().memory_bytes == free


def test_a_sandbox_without_sys_or_proc(machine):
    machine.allowed = {0, 1}
    topology = read_topology(machine.root / "nothing")
    assert (topology.cores, topology.quota) == (((0,), (1,)), None)
    assert 0 < topology.memory_bytes <= psutil.virtual_memory().total
    assert topology.cpu_name


@pytest.mark.parametrize(
    ("logical", "physical", "cores"),
    [(4, 2, ((0, 1), (2, 3))), (4, 3, ((0, 1), (2,), (3,))), (2, None, ((0,), (1,)))],
)
def test_other_systems_use_psutil(tmp_path, monkeypatch, logical, physical, cores):
    counts = {True: logical, False: physical}
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(os, "sched_setaffinity", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: counts[logical])
    monkeypatch.setattr(psutil, "Process", SimpleNamespace)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=3 * GB))
    topology = read_topology(tmp_path)
    assert (topology.cores, topology.memory_bytes, topology.can_pin) == (cores, 3 * GB, False)


def test_this_machine():
    topology = detect_topology()
    assert 1 <= topology.threads <= os.cpu_count()
    assert topology.l1_bytes <= topology.l2_bytes < topology.memory_bytes
