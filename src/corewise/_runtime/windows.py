"""What Windows says of its processors, and how a thread moves between their groups.

A CPU's number here is 64 times its processor group, plus its bit in that group's masks.
"""

import ctypes
import struct
import sys
from collections.abc import Iterator, Sequence, Set

from corewise._runtime.system import Processors

_CORE, _CACHE, _PACKAGE, _ALL = 0, 2, 3, 0xFFFF  # LOGICAL_PROCESSOR_RELATIONSHIP
_INSTRUCTION_CACHE = 1

_HEADER = struct.Struct("<II")  # relationship, size
_PROCESSOR = struct.Struct("<xB20xH")  # efficiency class, count of affinities
_CACHE_INFO = struct.Struct("<B3xII18xH")  # level, bytes, type, count of affinities
_AFFINITY = struct.Struct("<QH6x")  # mask, group


def parse_processors(name: str, records: bytes, mask: Set[int]) -> Processors:
    """`records` are GetLogicalProcessorInformationEx's, and `mask` is the process's affinity.

    That mask covers one group. Unless it leaves out a part of a group, every CPU may be used.
    """
    classes: dict[frozenset[int], int] = {}
    sockets: list[frozenset[int]] = []
    caches: list[tuple[int, int, frozenset[int]]] = []
    for relationship, body in _records(records):
        if relationship == _CACHE:
            level, size, kind, count = _CACHE_INFO.unpack_from(body)
            if kind != _INSTRUCTION_CACHE:  # the count is 0 before Windows 11, and means 1
                caches.append((level, size, _cpus(body[_CACHE_INFO.size :], count or 1)))
        elif relationship in (_CORE, _PACKAGE):
            efficiency_class, count = _PROCESSOR.unpack_from(body)
            cpus = _cpus(body[_PROCESSOR.size :], count)
            if relationship == _CORE:
                classes[cpus] = efficiency_class
            else:
                sockets.append(cpus)
    every = frozenset[int]().union(*classes)
    groups = [
        frozenset(cpu for cpu in every if cpu // 64 == group) for group in sorted({c // 64 for c in every})
    ]
    is_whole = not mask or any(mask == {cpu % 64 for cpu in group} for group in groups)
    allowed = every if is_whole else every & mask

    def share(level: int) -> int:
        """The least that any core has."""
        own = ((size, cpus) for each, size, cpus in caches if each == level)
        return min((size // max(1, sum(core <= cpus for core in classes)) for size, cpus in own), default=0)

    return Processors(
        name=name,
        cores=tuple(tuple(sorted(core & allowed)) for core in classes if core & allowed),
        l1_bytes=share(1),
        l2_bytes=share(2),
        slow_cpus=frozenset(cpu for core in classes if classes[core] < max(classes.values()) for cpu in core),
        sockets=tuple(sockets),
        l3_groups=tuple(cpus for level, _, cpus in caches if level == 3),
        groups=tuple(groups),
    )


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start < len(data):
        relationship, size = _HEADER.unpack_from(data, start)
        yield relationship, data[start + _HEADER.size : start + size]
        start += size


def _cpus(affinities: bytes, count: int) -> frozenset[int]:
    pairs = _AFFINITY.iter_unpack(affinities[: count * _AFFINITY.size])
    return frozenset(64 * group + bit for mask, group in pairs for bit in range(64) if mask >> bit & 1)


if sys.platform == "win32":
    import winreg

    import psutil

    def describe_processors() -> Processors:
        query, size = ctypes.windll.kernel32.GetLogicalProcessorInformationEx, ctypes.c_ulong(0)
        query(_ALL, None, ctypes.byref(size))
        if not query(_ALL, records := ctypes.create_string_buffer(size.value), ctypes.byref(size)):
            raise ctypes.WinError()
        with winreg.OpenKey(
            winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        ) as key:
            name = " ".join(winreg.QueryValueEx(key, "ProcessorNameString")[0].split())
        return parse_processors(name, records.raw[: size.value], set(psutil.Process().cpu_affinity()))

    def set_thread_affinity(cpus: Sequence[int]) -> None:
        """To some CPUs of one group. If that fails, the thread stays where it is, which is still correct."""
        affinity = _AFFINITY.pack(sum(1 << cpu % 64 for cpu in cpus), cpus[0] // 64)
        this_thread = ctypes.c_void_p(-2)  # GetCurrentThread's constant
        ctypes.windll.kernel32.SetThreadGroupAffinity(
            this_thread, ctypes.create_string_buffer(affinity), None
        )
