"""`corewise doctor`."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, option
from corewise._errors import format_bytes
from corewise._files import check_output, json_line, unwritable
from corewise._stats import format_count

if TYPE_CHECKING:
    from corewise._runtime.placement import Placement
    from corewise._runtime.topology import Topology


def doctor(
    measure: Annotated[
        bool, typer.Option("--measure", help="Also measure memory bandwidth and the matmul.")
    ] = False,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Also measure barriers and speed by thread count, and save it all as JSON."
        ),
    ] = None,
    cores: Annotated[str | None, option("Placement", "LIST", "Show the placement for these CPUs.")] = None,
    numa: Annotated[
        str, option("Placement", "NODES", "Show it for these NUMA nodes, or this policy. Default: auto.")
    ] = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Describe this machine, say what corewise chooses on it, and test the kernels.

    The exit status is 1 if the self-test fails.
    """
    from corewise._measure.doctor import examine_machine
    from corewise._measure.selftest import self_test
    from corewise._runtime.placement import place
    from corewise._runtime.topology import detect_topology

    if report:
        check_output(report, replace=False, source="", belongs=lambda _: False, advice="Choose another name.")
    machine = detect_topology()
    placement = place(machine, cores=cores, numa=numa)
    facts = examine_machine(machine, placement)
    if not as_json:  # first, since wrong machine code can end the process
        terminal.write_table(_describe(facts))
    terminal.note("Compiling and testing the kernels...")
    checks = self_test(has_gpu=bool(facts["gpus"]))
    passed = all(check.passed for check in checks)
    if not as_json:
        terminal.write("\n")
        terminal.write_table([("ok" if c.passed else "FAILED", c.name, c.detail) for c in checks])
    if (measure or report) and passed:
        facts["measured"] = _measure(machine, placement, shows=not as_json)
    facts |= {"self_test": list(map(asdict, checks)), "passed": passed}
    if report:
        _report(report, facts, placement, shows=not as_json)
    if as_json:
        terminal.write(json_line(facts))
    if not passed:
        terminal.note("The self-test failed. Try COREWISE_ISA=generic, and report both results as a bug.")
        raise typer.Exit(1)


def _measure(machine: "Topology", placement: "Placement", *, shows: bool) -> dict[str, Any]:
    from corewise._measure.doctor import measure_hardware

    terminal.note("Measuring memory and the matmul...")
    measured = measure_hardware(machine, placement)
    for row in measured["bandwidth"]:
        if "skipped" in row:
            terminal.note(f"Node {row['node']} was not measured. {row['skipped']}")
    if shows:
        terminal.write("\n")
        terminal.write_table(_bandwidth_table(measured["bandwidth"]))
        terminal.write("\n")
        terminal.write_table(_matmul_table(measured["matmul"]))
    return measured


def _report(path: Path, facts: dict[str, Any], placement: "Placement", *, shows: bool) -> None:
    """Adds to `facts`. The file leaves out the one that may name the user."""
    from corewise._measure.scaling import measure_scaling
    from corewise._runtime.atomic import write_atomically

    terminal.note("Measuring each number of threads...")
    facts["scaling"] = rows = measure_scaling(placement) if facts["passed"] else []
    if shows and rows:
        terminal.write("\n")
        terminal.write_table(_scaling_table(rows))
    try:
        with write_atomically(path) as file:
            file.write(
                json_line({key: value for key, value in facts.items() if key != "cache_folder"}).encode()
            )
    except OSError as error:
        raise unwritable(path, error) from None


def _scaling_table(rows: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    shapes = [name for name in rows[0]["tokens_per_s"] if all(name in row["tokens_per_s"] for row in rows)]
    return [
        ("Threads", "Barrier, ns", *(f"{name}: prefill, decode" for name in shapes)),
        *(
            (
                str(row["threads"]),
                f"{row['barrier_s'] * 1e9:,.0f}",
                *(
                    "{prefill:,.0f}, {decode:,.1f} tokens/s".format_map(row["tokens_per_s"][name])
                    for name in shapes
                ),
            )
            for row in rows
        ),
    ]


def _describe(facts: dict[str, Any]) -> list[tuple[str, str]]:
    huge_pages = {None: "not offered", "never": "never (decoding is faster with madvise)"}
    unwritable = "not writable, so every start compiles and converts again; set COREWISE_CACHE"
    return [
        ("Software", "corewise {version}, Python {python}, LLVM {llvm}, {system}".format_map(facts)),
        ("CPU", facts["cpu"]),
        ("Cores", "{physical_cores} physical, {logical_cpus} logical".format_map(facts)),
        *describe_topology(facts),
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
        *describe_placement(facts),
        *(_describe_gpus(facts["gpus"]) or [("GPU", f"none. {facts['gpus_reason']}")]),
        (
            "Cache folder",
            f"{facts['cache_folder']} ({'writable' if facts['cache_writable'] else unwritable})",
        ),
    ]


def _describe_gpus(gpus: list[dict[str, Any]]) -> list[tuple[str, str]]:
    return [
        (
            f"GPU {index}",
            "{name} ({kind}, {backend}, {driver})".format_map(gpu) + ", for --gpu-layers" * gpu["chosen"],
        )
        for index, gpu in enumerate(gpus)
    ]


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


def _bandwidth_table(rows: list[dict[str, Any]]) -> list[tuple[str, ...]]:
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


def _matmul_table(rows: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    tokens = dict.fromkeys(row["tokens"] for row in rows)
    return [
        ("int4 matmul, GOP/s", "Matrix", *(format_count(count, "token") for count in tokens)),
        *(
            (isa, f"{width}×{width}", *(f"{row['operations_per_s'] / 1e9:,.0f}" for row in run))
            for (isa, width), run in groupby(rows, lambda row: (row["isa"], row["width"]))
        ),
    ]
