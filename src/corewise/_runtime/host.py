"""The host as reports and `doctor` describe it: a hardware summary, and CPU frequency governors."""

import platform
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from corewise import __version__
from corewise._runtime.cpu import choose_isa
from corewise._runtime.topology import detect_topology, read_sysfs

_SELF_GOVERNING_DRIVERS = ("intel_pstate", "amd-pstate-epp")
"""Their `powersave` follows the load, steered by a preference. Any other driver's holds the lowest clock."""

_NUMERIC_BALANCE = 128  # Intel takes a preference from 0, for performance, to 255


def describe_machine() -> dict[str, Any]:
    """The hardware and software for a report. Nothing in it varies between runs or identifies the host."""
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


class Governor(NamedTuple):
    """A cpufreq governor, with its driver and energy-performance preference."""

    name: str
    driver: str
    preference: str

    @property
    def warning(self) -> str | None:
        if self.name == "conservative":
            return "The conservative governor raises the clock slowly. Choose the performance governor."
        if self.name != "powersave":
            return None
        if self.driver not in _SELF_GOVERNING_DRIVERS:
            return (
                "The powersave governor holds cores at their lowest clock. Choose the performance governor."
            )
        if self.preference in ("power", "balance_power") or (
            self.preference.isdecimal() and int(self.preference) > _NUMERIC_BALANCE
        ):
            return f"The cores' energy preference, {self.preference}, saves power. Set it to performance."
        return None


def read_governors(cpus: Iterable[int], root: Path = Path("/")) -> list[Governor]:
    """The distinct governors of these CPUs. Virtual machines usually have none."""
    files = "scaling_governor", "scaling_driver", "energy_performance_preference"
    folders = (root / f"sys/devices/system/cpu/cpu{cpu}/cpufreq" for cpu in cpus)
    found = {Governor(*(read_sysfs(folder / file) for file in files)) for folder in folders}
    return sorted(governor for governor in found if governor.name)
