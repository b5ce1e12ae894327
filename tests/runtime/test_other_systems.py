"""What Windows and macOS say of a machine, as their headers and `sysctl` lay it out."""

import struct
import sys

import pytest

from corewise import CorewiseError
from corewise._runtime import macos, windows
from corewise._runtime.placement import place
from corewise._runtime.topology import detect_topology, topology_of


def affinities(cpus):
    groups = sorted({cpu // 64 for cpu in cpus})
    masks = (sum(1 << cpu % 64 for cpu in cpus if cpu // 64 == group) for group in groups)
    return struct.pack("<H", len(groups)) + b"".join(map(struct.Struct("<QH6x").pack, masks, groups))


def record(relationship, body):
    return struct.pack("<II", relationship, 8 + len(body)) + body


def core(cpus, efficiency_class=0):
    return record(0, bytes([len(cpus) > 1, efficiency_class]) + bytes(20) + affinities(cpus))


def cache(level, size, cpus, kind=0):
    return record(2, struct.pack("<BBHII", level, 8, 64, size, kind) + bytes(18) + affinities(cpus))


def test_windows_with_three_processor_groups():
    records = [core([cpu, cpu + 1]) for cpu in range(0, 192, 2)]
    records += [cache(3, 32 << 20, range(cpu, cpu + 16)) for cpu in range(0, 192, 16)]
    records += [record(3, bytes(22) + affinities(range(192))), record(4, bytes(72))]
    topology = topology_of(windows.parse_processors("Threadripper", b"".join(records), set(range(64))), 1)
    assert (topology.threads, len(topology.cache_domains()), topology.sockets) == (96, 12, (topology.cpus,))
    assert [cpus[0] for cpus in topology.spread(96)] == [0] * 32 + [64] * 32 + [128] * 32
    assert [cpus[0] for cpus in topology.spread(3)] == [0, 64, 128]


def test_windows_with_efficiency_cores_and_an_affinity_mask():
    records = [core([0, 1], 1), cache(1, 32 << 10, [0, 1], kind=1), cache(1, 48 << 10, [0, 1], kind=2)]
    records += [
        cache(2, 1280 << 10, [0, 1]),
        *(core([cpu]) for cpu in range(2, 6)),
        cache(2, 2 << 20, range(2, 6)),
    ]
    whole, masked = (
        windows.parse_processors("", b"".join(records), mask) for mask in (set(range(6)), {1, 4})
    )
    assert (whole.slow_cpus, whole.l1_bytes, whole.l2_bytes) == ({2, 3, 4, 5}, 48 << 10, 512 << 10)
    assert masked.cores == ((1,), (4,))
    assert topology_of(whole, 1).spread(5) == []


M1_PRO = {
    "hw.nperflevels": 2,
    "hw.l1dcachesize": 65_536,
    "hw.l2cachesize": 4 << 20,
    "hw.perflevel0.physicalcpu": 8,
    "hw.perflevel0.logicalcpu": 8,
    "hw.perflevel0.cpusperl2": 4,
    "hw.perflevel0.l1dcachesize": 131_072,
    "hw.perflevel0.l2cachesize": 12 << 20,
    "hw.perflevel1.physicalcpu": 2,
    "hw.perflevel1.logicalcpu": 2,
}
OLD_INTEL = {"hw.physicalcpu": 2, "hw.logicalcpu": 4, "hw.l1dcachesize": 32_768, "hw.l2cachesize": 262_144}


@pytest.mark.parametrize(
    ("values", "cores", "slow_cpus", "caches"),
    [
        (M1_PRO, [(cpu,) for cpu in range(10)], {8, 9}, (131_072, 3 << 20)),
        (OLD_INTEL, [(0, 1), (2, 3)], set(), (32_768, 262_144)),
    ],
)
def test_macos(monkeypatch, values, cores, slow_cpus, caches):
    values = values | {"hw.memsize": 16 << 30, "kern.memorystatus_level": 75}
    stored = {name: value.to_bytes(8 if value >> 31 else 4, sys.byteorder) for name, value in values.items()}
    stored["machdep.cpu.brand_string"] = b"A  Mac\0"
    monkeypatch.setattr(macos, "sysctl", lambda name: stored.get(name, b""))
    topology = place(topology_of(macos.describe_processors(), macos.available_bytes())).topology
    assert (topology.cpu_name, list(topology.cores), topology.slow_cpus) == ("A Mac", cores, slow_cpus)
    assert (topology.l1_bytes, topology.l2_bytes, topology.memory_bytes) == (*caches, 12 << 30)


def test_the_user_may_state_the_memory(monkeypatch):
    monkeypatch.setenv("COREWISE_MEMORY", "3 TiB")
    assert detect_topology().memory_bytes == 3 << 40
    monkeypatch.setenv("COREWISE_MEMORY", "lots")
    with pytest.raises(CorewiseError, match="COREWISE_MEMORY"):
        detect_topology()


@pytest.mark.skipif(sys.platform != "win32", reason="calls Windows")
def test_a_windows_thread_can_be_moved():
    import ctypes
    from concurrent.futures import ThreadPoolExecutor

    def moved(cpu):
        windows.set_thread_affinity([cpu])
        return ctypes.windll.kernel32.GetCurrentProcessorNumber()

    cpus = sorted(detect_topology().cpus)[:2]
    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(moved, cpus)) == cpus
