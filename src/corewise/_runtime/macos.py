"""What macOS says of its processors and memory, through `sysctl`."""

import ctypes
import sys
from itertools import count, islice

from corewise._runtime.system import Processors, libc


def sysctl(name: str) -> bytes:
    """Empty if there is no such value, as there is not for many on Intel's Macs."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = libc().sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def number(name: str) -> int:
    return int.from_bytes(sysctl(name), sys.byteorder)


def describe_processors() -> Processors:
    """Each kind of core is a *performance level*, the fastest first. The CPUs' numbers are made up."""
    levels = [f"hw.perflevel{level}" for level in range(number("hw.nperflevels"))] or ["hw"]
    cpus, kinds = count(), []
    for level in levels:
        physical = number(f"{level}.physicalcpu")
        kinds.append(
            [tuple(islice(cpus, number(f"{level}.logicalcpu") // physical)) for _ in range(physical)]
        )
    cores_per_l2 = number(f"{levels[0]}.cpusperl2") // len(kinds[0][0]) or 1
    return Processors(
        name=" ".join(sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode().split()) or "unknown CPU",
        cores=tuple(core for kind in kinds for core in kind),
        l1_bytes=number(f"{levels[0]}.l1dcachesize"),  # without a level, they are the efficiency cores'
        l2_bytes=number(f"{levels[0]}.l2cachesize") // cores_per_l2,
        slow_cpus=frozenset(cpu for kind in kinds[1:] for core in kind for cpu in core),
    )


def available_bytes() -> int:
    """All that the system would free, by dropping file caches and compressing other programs' idle pages.

    `memory_pressure` prints the same percentage. Free and inactive pages alone are often half of it.
    """
    return number("hw.memsize") * number("kern.memorystatus_level") // 100
