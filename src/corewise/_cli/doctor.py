"""`corewise doctor`: what this machine offers, what was chosen and why, and whether the kernels are right."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise import __version__
from corewise._cache import cache_folder, kernels_folder, weights_folder
from corewise._cli import doctor_machine, terminal
from corewise._cli.flags import JsonFlag
from corewise._errors import format_bytes

if TYPE_CHECKING:
    from corewise._runtime.placement import Placement
    from corewise._runtime.team import Team
    from corewise._runtime.topology import Topology

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def doctor(
    measure: Annotated[
        bool, typer.Option("--measure", help="Also measure memory bandwidth and the matmul.")
    ] = False,
    cores: Annotated[
        str | None, typer.Option(metavar="LIST", help="Show the placement for these CPUs.")
    ] = None,
    numa: Annotated[
        str, typer.Option(metavar="NODES", help="Show it for these nodes, or this policy.")
    ] = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Describe this machine, say what corewise chooses on it, and test the kernels.

    The exit status is 1 if the self-test fails.
    """
    from corewise._measure.selftest import self_test
    from corewise._runtime.placement import place
    from corewise._runtime.topology import detect_topology

    machine = detect_topology()
    placement = place(machine, cores=cores, numa=numa)
    facts = _examine(machine, placement)
    if not as_json:  # first, since wrong machine code can end the process
        terminal.write_table(_describe(facts))
    terminal.note("Compiling and testing the kernels...")
    checks = self_test()
    passed = all(check.passed for check in checks)
    if not as_json:
        terminal.write("\n")
        terminal.write_table([("ok" if c.passed else "FAILED", c.name, c.detail) for c in checks])
    if measure and passed:
        facts["measured"] = _measure(machine, placement, shows=not as_json)
    if as_json:
        terminal.write(terminal.json_line(facts | {"self_test": list(map(asdict, checks)), "passed": passed}))
    if not passed:
        terminal.note("The self-test failed. Try COREWISE_ISA=generic, and report both results as a bug.")
        raise typer.Exit(1)


def _measure(machine: "Topology", placement: "Placement", *, shows: bool) -> dict[str, Any]:
    from corewise._measure.hardware_limits import measure

    terminal.note("Measuring memory and the matmul...")
    measured = measure(machine, placement)
    for row in measured["bandwidth"]:
        if "skipped" in row:
            terminal.note(f"Node {row['node']} was not measured. {row['skipped']}")
    if shows:
        terminal.write("\n")
        terminal.write_table(doctor_machine.bandwidth_table(measured["bandwidth"]))
        terminal.write("\n")
        terminal.write_table(doctor_machine.matmul_table(measured["matmul"]))
    return measured


def _examine(topology: "Topology", placement: "Placement") -> dict[str, Any]:
    from corewise._kernels import trusted_isa
    from corewise._runtime.cpu import choose_isa, host_isas
    from corewise._runtime.jit import LLVM_VERSION
    from corewise._runtime.team import Team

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
            **doctor_machine.examine_placement(topology, placement),
            "cache_folder": str(cache_folder()),
            "cache_writable": all(map(_is_writable, (kernels_folder(), weights_folder()))),
        }


def _describe(facts: dict[str, Any]) -> list[tuple[str, str]]:
    huge_pages = {None: "not offered", "never": "never (decoding is faster with madvise)"}
    unwritable = "not writable, so every start compiles and converts again; set COREWISE_CACHE"
    return [
        ("Software", "corewise {version}, Python {python}, LLVM {llvm}, {system}".format_map(facts)),
        ("CPU", facts["cpu"]),
        ("Cores", "{physical_cores} physical, {logical_cpus} logical".format_map(facts)),
        *doctor_machine.describe_topology(facts),
        ("CPU quota", f"{facts['cpu_quota']:g} CPUs" if facts["cpu_quota"] else "none"),
        (
            "Caches",
            f"{facts['l1_bytes'] >> 10} KiB of L1 data and {facts['l2_bytes'] >> 10} KiB of L2 a core",
        ),
        ("Memory", f"{format_bytes(facts['available_memory_bytes'])} available"),
        ("Huge pages", huge_pages.get(facts["huge_pages"], facts["huge_pages"])),
        ("Instruction sets", ", ".join(facts["isas"])),
        ("Chosen set", "{isa} ({isa_reason})".format_map(facts)),
        ("Threads", "{threads} ({threads_reason})".format_map(facts)),
        ("Pinned", f"{'yes' if facts['pinned'] else 'no'} ({facts['pinned_reason']})"),
        *doctor_machine.describe_placement(facts),
        (
            "Cache folder",
            f"{facts['cache_folder']} ({'writable' if facts['cache_writable'] else unwritable})",
        ),
    ]


def _pinned_reason(team: "Team", topology: "Topology") -> str:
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
    import tempfile

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"corewise")
    except OSError:
        return False
    return True
