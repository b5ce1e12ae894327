"""The part of `corewise doctor` that shows the topology, the placement and the measurements."""

from itertools import groupby
from typing import TYPE_CHECKING, Any

from corewise._cli.terminal import counted
from corewise._errors import format_bytes

if TYPE_CHECKING:
    from corewise._runtime.placement import Placement
    from corewise._runtime.topology import NumaNode, Topology


def examine_placement(machine: "Topology", placement: "Placement") -> dict[str, Any]:
    from corewise._runtime.host import read_governors
    from corewise._runtime.topology import format_cpu_list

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


def _examine_node(node: "NumaNode") -> dict[str, Any]:
    from corewise._runtime.topology import format_cpu_list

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


def _advice(machine: "Topology", placement: "Placement") -> list[str]:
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


def describe_topology(facts: dict[str, Any]) -> list[tuple[str, str]]:
    sockets, l3_groups = facts["sockets"], facts["l3_groups"]
    rows = [("Sockets", f"{len(sockets)}, with CPUs {' and '.join(sockets)}")]
    rows += [("L3 caches", f"{len(l3_groups)}, the first shared by CPUs {l3_groups[0]}")] if l3_groups else []
    rows += [("Slow cores", f"CPUs {facts['slow_cpus']}")] if facts["slow_cpus"] else []
    return rows + [(f"Node {node['id']}", _describe_node(node)) for node in facts["nodes"]]


def _describe_node(node: dict[str, Any]) -> str:
    parts = [
        f"CPUs {node['cpus']}" if node["cpus"] else "{kind} memory beside node {nearest}".format_map(node),
        f"{format_bytes(node['available_bytes'])} of {format_bytes(node['total_bytes'])} available",
        node["rated_mb_per_s"] and f"rated at {format_bytes(node['rated_mb_per_s'] * 1e6)}/s",
        node["distances"][1:] and f"distances {' '.join(map(str, node['distances']))}",
        not node["allowed"] and "outside this process's cpuset",
    ]
    return "; ".join(part for part in parts if isinstance(part, str))


def describe_placement(facts: dict[str, Any]) -> list[tuple[str, str]]:
    placement = facts["placement"]
    tiers = ", then ".join(f"node {tier}" for tier in placement["tiers"]) or "left to the system"
    governors = (" ".join(filter(None, governor.values())) for governor in facts["governors"])
    return [
        ("Team's cores", "CPUs {cores} ({cores_reason})".format_map(placement)),
        (
            "Team's memory",
            f"{format_bytes(placement['memory_bytes'])}, {tiers} ({placement['memory_reason']})",
        ),
        ("Governor", "; ".join(governors) or "not shown by this system"),
        *(("Warning", warning) for warning in facts["warnings"]),
        *(("Advice", advice) for advice in facts["advice"]),
    ]


def bandwidth_table(rows: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    kinds = "read", "copy", "triad"
    return [
        ("Node", "Cores", *(f"{kind.title()} GB/s" for kind in kinds)),
        *(
            (
                "any" if row["node"] is None else str(row["node"]),
                str(row["cores"]),
                *(f"{row[f'{kind}_bytes_per_s'] / 1e9:.1f}" for kind in kinds),
            )
            for row in rows
            if "skipped" not in row
        ),
    ]


def matmul_table(rows: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    tokens = dict.fromkeys(row["tokens"] for row in rows)
    return [
        ("int4 matmul, GOP/s", "Matrix", *(counted(count, "token") for count in tokens)),
        *(
            (isa, f"{width}×{width}", *(f"{row['operations_per_s'] / 1e9:,.0f}" for row in run))
            for (isa, width), run in groupby(rows, lambda row: (row["isa"], row["width"]))
        ),
    ]
