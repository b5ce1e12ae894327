"""The machine: its topology, its memory, and a team of threads that runs kernels without knowing any."""

from corewise._runtime.cpu import choose_isa, host_isas
from corewise._runtime.member import ThreadContext, kernel
from corewise._runtime.memory import ArraySpec, allocate, carve, packed_size, reserve, round_up
from corewise._runtime.nodes import NumaNode
from corewise._runtime.placement import Placement, place
from corewise._runtime.places import Partition, partition_machine
from corewise._runtime.sysfs import format_cpu_list
from corewise._runtime.team import Program, Team
from corewise._runtime.topology import Topology, detect_topology
from corewise._runtime.wishes import check_cores, check_numa

__all__ = [
    "ArraySpec",
    "NumaNode",
    "Partition",
    "Placement",
    "Program",
    "Team",
    "ThreadContext",
    "Topology",
    "allocate",
    "carve",
    "check_cores",
    "check_numa",
    "choose_isa",
    "detect_topology",
    "format_cpu_list",
    "host_isas",
    "kernel",
    "packed_size",
    "partition_machine",
    "place",
    "reserve",
    "round_up",
]  # fmt: skip
