"""The machine, as a report of measurements describes it."""

import platform
from collections.abc import Mapping
from typing import Any

import psutil

from corewise import __version__
from corewise._runtime.cpu import choose_isa
from corewise._runtime.topology import detect_topology


def describe_machine() -> dict[str, Any]:
    """Only what stays the same from one run to the next, and nothing that names the host."""
    topology = detect_topology()
    return {
        "cpu": topology.cpu_name,
        "isa": choose_isa().name,
        "physical_cores": len(topology.cores),
        "logical_cpus": sum(map(len, topology.cores)),
        "cpu_quota": topology.quota,
        "sockets": len(topology.sockets) or 1,
        "numa_nodes": len(topology.nodes) or 1,
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "corewise": __version__,
    }


def summarize_machine(machine: Mapping[str, Any]) -> str:
    return "{cpu}, {physical_cores} cores, {isa}, {memory_gb} GB".format_map(machine)
