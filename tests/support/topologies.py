"""Machines described in a few numbers, and expanded into the files that Linux would show for them.

Node numbers and distances follow published `numactl -H` listings, but for the Xeon Max's distances in SNC4
mode, which are its flat ones with a step between quadrants. Bandwidth ratings are made up.
"""

import os
from typing import NamedTuple

import pytest

from corewise._runtime.topology import format_cpu_list, read_topology

GIB = 1 << 30


class Server(NamedTuple):
    """Two sockets with SMT. CPU nodes are numbered first, and each has one memory-only node or none."""

    name: str
    nodes_per_socket: int
    node_cores: int
    l3_cores: int
    node_gib: int
    distances: tuple  # to another CPU node of this socket, and of the other
    extra_gib: int = 0
    extra_distances: tuple = ()  # to its own memory-only node, another of this socket, and one of the other
    ratings: tuple = ()  # MB/s of CPU nodes, and of the others
    tiers: tuple = ()


XEON_MAX = "Intel(R) Xeon(R) CPU Max 9468"
MAX_FLAT = Server(XEON_MAX, 1, 48, 48, 256, (None, 21), 64, (13, None, 23))
MAX_SNC4 = Server(XEON_MAX, 4, 12, 48, 64, (12, 21), 16, (13, 14, 23))
EPYC_NPS4 = Server("AMD EPYC 9654 96-Core Processor", 4, 24, 8, 192, (12, 32))
XEON_CXL = Server(
    "Intel(R) Xeon(R) Platinum 8470", 1, 4, 4, 64, (None, 21), 128, (14, None, 24), tiers=(4, 22)
)


def write(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(f"{text}\n")


def write_core(root, cpus, socket, l3):
    folder = f"sys/devices/system/cpu/cpu{cpus[0]}"
    write(root, f"{folder}/topology/thread_siblings_list", format_cpu_list(cpus))
    write(root, f"{folder}/topology/core_siblings_list", format_cpu_list(socket))
    write(root, f"{folder}/cache/index3/shared_cpu_list", format_cpu_list(l3))


def write_node(root, node, cpus, gib, distances):
    folder, kilobytes = f"sys/devices/system/node/node{node}", gib << 20
    sizes = {"MemTotal": kilobytes, "MemFree": kilobytes // 2, "Inactive(file)": kilobytes // 2}
    write(root, f"{folder}/cpulist", format_cpu_list(cpus))
    write(root, f"{folder}/distance", " ".join(map(str, distances)))
    write(
        root,
        f"{folder}/meminfo",
        "\n".join(f"Node {node} {name}: {size:9} kB" for name, size in sizes.items()),
    )


def write_machine(root, name, nodes, gib):
    write(root, "proc/cpuinfo", f"model name\t: {name}")
    write(root, "proc/meminfo", f"MemAvailable: {gib << 20} kB")
    write(root, "sys/devices/system/node/online", format_cpu_list(range(nodes)))


def write_server(root, server):
    """Returns its CPUs."""
    per_socket, homes = server.nodes_per_socket, 2 * server.nodes_per_socket
    cores, nodes = homes * server.node_cores, homes * (2 if server.extra_gib else 1)

    def group(core, size):
        return [
            each + smt for each in range(core // size * size, (core // size + 1) * size) for smt in (0, cores)
        ]

    def distance(a, b):
        apart = (a % homes != b % homes) + (a % homes // per_socket != b % homes // per_socket)
        return (
            10
            if a == b
            else (server.extra_distances if max(a, b) >= homes else (10, *server.distances))[apart]
        )

    write_machine(root, server.name, nodes, homes * (server.node_gib + server.extra_gib))
    for core in range(cores):
        write_core(root, group(core, 1), group(core, cores // 2), group(core, server.l3_cores))
    for node in range(nodes):
        cpus = group(node * server.node_cores, server.node_cores) if node < homes else []
        gib = server.node_gib if cpus else server.extra_gib
        write_node(root, node, cpus, gib, [distance(node, other) for other in range(nodes)])
        if server.ratings:
            rating = server.ratings[not cpus]
            write(root, f"sys/devices/system/node/node{node}/access1/initiators/read_bandwidth", rating)
    for tier, members in zip(server.tiers, (range(homes), range(homes, nodes)), strict=False):
        write(
            root, f"sys/devices/virtual/memory_tiering/memory_tier{tier}/nodelist", format_cpu_list(members)
        )
    return set(range(2 * cores))


def write_laptop(root):
    """Six fast cores with SMT, then eight slow ones."""
    write_machine(root, "12th Gen Intel(R) Core(TM) i7-12700H", 1, 32)
    for cpus in [*([cpu, cpu + 1] for cpu in range(0, 12, 2)), *([cpu] for cpu in range(12, 20))]:
        write_core(root, cpus, range(20), range(20))
    write_node(root, 0, range(20), 32, [10])
    write(root, "sys/devices/cpu_atom/cpus", "12-19")
    return set(range(20))


def detect(root, cpus):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: set(cpus), raising=False)
        patch.setattr(os, "sched_setaffinity", None, raising=False)
        return read_topology(root)
