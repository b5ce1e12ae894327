"""The machine: its topology, its memory, and a team of threads that runs kernels without knowing any."""

from corewise._runtime.cpu import choose_isa, host_isas
from corewise._runtime.member import Member, kernel
from corewise._runtime.memory import Spec, allocate, carve, packed_size, reserve, round_up
from corewise._runtime.team import Program, Team
from corewise._runtime.topology import Topology, detect_topology

__all__ = [
    "Member", "Program", "Spec", "Team", "Topology", "allocate", "carve", "choose_isa", "detect_topology",
    "host_isas", "kernel", "packed_size", "reserve", "round_up",
]  # fmt: skip
