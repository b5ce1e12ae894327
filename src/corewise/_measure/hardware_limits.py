"""The measurements of `corewise doctor --measure`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from corewise._errors import CorewiseError
from corewise._kernels import trusted_isa
from corewise._kernels.roofline import measure_bandwidth, measure_matmul, stream_arrays
from corewise._runtime.cpu import choose_isa, host_isas
from corewise._runtime.jit import Isa
from corewise._runtime.placement import Placement, place
from corewise._runtime.team import Team
from corewise._runtime.topology import NumaNode, Topology, format_cpu_list

WIDTHS, TOKENS = [1024, 4096], [1, 16, 256]
LEAST_ARRAY_BYTES, ARRAY_BYTES_PER_CORE = 256 << 20, 16 << 20
"""Three such arrays are several times the size of any L3 cache."""

Row = dict[str, Any]


def measure(machine: Topology, placement: Placement) -> dict[str, list[Row]]:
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
        whole = place(machine, cores=cpus if machine.can_pin else None, numa=numa)
        size = max(LEAST_ARRAY_BYTES, ARRAY_BYTES_PER_CORE * whole.topology.threads)
        with whole.applied():
            arrays = stream_arrays(min(size, whole.topology.memory_bytes // 6))
    except CorewiseError as refusal:
        yield {"node": label, "skipped": str(refusal)}
        return
    most = whole.topology.threads
    for count in sorted({*(1 << power for power in range(most.bit_length())), most}):
        cores = format_cpu_list(cpu for core in whole.topology.cores[:count] for cpu in core)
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
