"""What `corewise doctor` reports: the machine, the choices made on it, and its bandwidth and matmul rate."""

import os
import platform
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from corewise import __version__
from corewise._cache import cache_folder, kernels_folder, weights_folder
from corewise._errors import CorewiseError
from corewise._kernels import trusted_isa
from corewise._kernels.roofline import measure_bandwidth, measure_matmul, stream_arrays
from corewise._measure.gpu import examine_gpus
from corewise._measure.scaling import thread_counts
from corewise._runtime.cpu import choose_isa, host_isas
from corewise._runtime.host import read_governors
from corewise._runtime.jit import LLVM_VERSION, Isa
from corewise._runtime.placement import Placement, place
from corewise._runtime.team import Team
from corewise._runtime.topology import NumaNode, Topology, format_cpu_list

WIDTHS, TOKENS = [1024, 4096], [1, 16, 256]
LEAST_ARRAY_BYTES, ARRAY_BYTES_PER_CORE = 256 << 20, 16 << 20
"""Three such arrays are several times the size of any L3 cache."""

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")

Row = dict[str, Any]


def examine_machine(topology: Topology, placement: Placement) -> dict[str, Any]:
    """The facts, under the keys of `corewise doctor --json`."""
    isa = trusted_isa()
    reason = "set by COREWISE_ISA" if os.environ.get("COREWISE_ISA", "").strip() else "the fastest on offer"
    with placement.applied(), Team(isa, placement.topology) as team:
        return {
            "version": __version__,
            "python": platform.python_version(),
            "system": platform.platform(),
            "llvm": LLVM_VERSION,
            "cpu": topology.cpu_name,
            "physical_cores": len(topology.cores),
            "logical_cpus": sum(map(len, topology.cores)),
            "cpu_quota": topology.quota,
            "l1_bytes": topology.l1_bytes,
            "l2_bytes": topology.l2_bytes,
            "available_memory_bytes": topology.memory_bytes,
            "huge_pages": _huge_pages(),
            "isas": [offered.name for offered in host_isas()],
            "isa": isa.name,
            "isa_features": list(isa.features),
            "isa_reason": reason if isa == choose_isa() else "AMX failed its self-test",
            "threads": team.size,
            "threads_reason": placement.topology.threads_reason,
            "pinned": team.pinned,
            "pinned_reason": _pinned_reason(team, topology),
            **examine_placement(topology, placement),
            **examine_gpus(),
            "cache_folder": str(cache_folder()),
            "cache_writable": all(map(_is_writable, (kernels_folder(), weights_folder()))),
        }


def _pinned_reason(team: Team, topology: Topology) -> str:
    if team.pinned:
        return "there is a thread for every core"
    if not topology.can_pin:
        return "this system does not allow it"
    return "there is only one thread" if team.size == 1 else "other processes could choose the same cores"


def _huge_pages() -> str | None:
    """Linux lists the modes of transparent huge pages with the present one in brackets."""
    with suppress(OSError):
        if mode := re.search(r"\[(\w+)\]", _HUGE_PAGES.read_text()):
            return mode[1]
    return None


def _is_writable(folder: Path) -> bool:
    """By trying, since permission bits say nothing of a read-only mount or a full disk."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"corewise")
    except OSError:
        return False
    return True


def examine_placement(machine: Topology, placement: Placement) -> dict[str, Any]:
    team = placement.topology
    governors = read_governors(core[0] for core in team.cores)
    warnings = [governor.warning for governor in governors if governor.warning]
    return {
        "sockets": [format_cpu_list(socket.cpus) for socket in machine.split_by(machine.sockets)],
        "l3_groups": [format_cpu_list(group & machine.cpus) for group in machine.l3_groups],
        "slow_cpus": format_cpu_list(machine.slow_cpus & machine.cpus),
        "nodes": list(map(_examine_node, machine.nodes)),
        "placement": {
            "cores": format_cpu_list(team.cpus),
            "cores_reason": placement.cores_reason,
            "tiers": [format_cpu_list(node.id for node in tier) for tier in placement.tiers],
            "memory_reason": placement.memory_reason,
            "memory_bytes": team.memory_bytes,
        },
        "governors": [governor._asdict() for governor in governors],
        "warnings": list(dict.fromkeys(warnings)),
        "advice": _advice(machine, placement),
    }


def _examine_node(node: NumaNode) -> dict[str, Any]:
    return {
        "id": node.id,
        "cpus": format_cpu_list(node.cpus),
        "kind": node.kind,
        "nearest": format_cpu_list(node.nearest_cpu_nodes),
        "total_bytes": node.total_bytes,
        "available_bytes": node.available_bytes,
        "allowed": node.allowed,
        "rated_mb_per_s": node.rated_bandwidth,
        "distances": list(node.distances.values()),
    }


def _advice(machine: Topology, placement: Placement) -> list[str]:
    team, advice = placement.topology, []
    processes = "--ranks for one faster model, or serve --instances for more requests"
    if len(team.split_by(team.sockets)) > 1:
        advice.append(f"This team spans sockets, which is often slower than one alone. Use {processes}.")
    elif len(machine.split_by(machine.sockets)) > 1:
        advice.append(f"One team keeps to one socket. To put the others to work, use {processes}.")
    if sum(bool(node.cpus) for node in team.local_nodes) > len(team.split_by(team.sockets)):
        advice.append(
            "The firmware divides each socket into several nodes (SNC or NPS). One team does best with one "
            "node a socket; otherwise start a rank or an instance for each."
        )
    if any(node.cache_bytes for node in team.local_nodes):
        advice.append(
            "Fast memory is set up as a cache. In the firmware's flat mode, hot data is kept in it."
        )
    return advice


def measure_hardware(machine: Topology, placement: Placement) -> dict[str, list[Row]]:
    """Bandwidth from each of the placement's nodes, if it has chosen any, and the matmul on its cores."""
    nodes: list[NumaNode | None] = [node for tier in placement.tiers for node in tier]
    bandwidth = [row for node in nodes or [None] for row in _bandwidth(machine, placement, node)]
    return {"bandwidth": bandwidth, "matmul": list(_matmul(placement))}


def _bandwidth(machine: Topology, given: Placement, node: NumaNode | None) -> Iterator[Row]:
    """From the node's own cores where those may be used, and otherwise from the given ones."""
    own = {cpu for each in machine.nodes if node and each.id in node.nearest_cpu_nodes for cpu in each.cpus}
    cpus = given.topology.cpus if given.cores or not own & machine.cpus else own & machine.cpus
    label, numa = (node.id, str(node.id)) if node else (None, "off")
    try:
        placement = place(machine, cores=cpus if machine.can_pin else None, numa=numa)
        size = max(LEAST_ARRAY_BYTES, ARRAY_BYTES_PER_CORE * placement.topology.threads)
        with placement.applied():
            arrays = stream_arrays(min(size, placement.topology.memory_bytes // 6))
    except CorewiseError as refusal:
        yield {"node": label, "skipped": str(refusal)}
        return
    for count in thread_counts(placement.topology.threads):
        cores = format_cpu_list(cpu for core in placement.topology.cores[:count] for cpu in core)
        with _team(
            place(machine, cores=cores if machine.can_pin else None, numa=numa), trusted_isa(), count
        ) as team:
            rates = measure_bandwidth(team, arrays)._asdict()
        yield {"node": label, "cores": count} | {f"{name}_bytes_per_s": rate for name, rate in rates.items()}


def _matmul(placement: Placement) -> Iterator[Row]:
    for isa in host_isas():
        if isa.has_tiles and isa == choose_isa() != trusted_isa():
            continue
        with _team(placement, isa, placement.topology.threads) as team:
            for width in WIDTHS:
                for tokens, rate in zip(TOKENS, measure_matmul(team, width, TOKENS), strict=True):
                    yield {"isa": isa.name, "width": width, "tokens": tokens, "operations_per_s": rate}


@contextmanager
def _team(placement: Placement, isa: Isa, threads: int) -> Iterator[Team]:
    with placement.applied(), Team(isa, placement.topology, threads) as team:
        team.pin_leader()
        yield team
