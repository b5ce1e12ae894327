"""Placement on stored topologies."""

import errno
from dataclasses import replace
from functools import cache

import pytest

from corewise import CorewiseError
from corewise._cli.doctor import describe_placement, describe_topology
from corewise._measure.doctor import examine_placement
from corewise._runtime import mempolicy as binding
from corewise._runtime.host import read_governors
from corewise._runtime.mempolicy import MemoryPolicy, PolicyMode
from corewise._runtime.placement import check_cores, check_numa, partition_machine, place
from corewise._runtime.topology import format_cpu_list
from support import topologies
from support.topologies import EPYC_NPS4, GIB, MAX_FLAT, MAX_SNC4, XEON_CXL, detect, write


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    @cache
    def machine(server):
        root = tmp_path_factory.mktemp("machine")
        return detect(root, topologies.write_server(root, server))

    return machine


@pytest.fixture(autouse=True)
def _no_inherited_policy(monkeypatch):
    monkeypatch.setattr(binding, "thread_policy", MemoryPolicy)


def refuse(*_):
    raise OSError(errno.EPERM, "get_mempolicy: Operation not permitted")


def summary(placement):
    tiers = [format_cpu_list(node.id for node in tier) for tier in placement.tiers]
    return format_cpu_list(placement.topology.cpus), placement.topology.threads, tiers


@pytest.mark.parametrize(
    ("server", "keywords", "cores", "threads", "tiers", "mode"),
    [
        (MAX_FLAT, {}, "0-47,96-143", 48, ["2", "0", "1", "3"], PolicyMode.PREFERRED),
        (MAX_FLAT, {"threads": 96}, "0-191", 96, ["2-3", "0-1"], PolicyMode.INTERLEAVE),
        (MAX_FLAT, {"numa": "interleave"}, "0-191", 96, ["2-3", "0-1"], PolicyMode.INTERLEAVE),
        (MAX_FLAT, {"numa": 3}, "48-95,144-191", 48, ["3"], PolicyMode.BIND),
        (MAX_FLAT, {"cores": "48-55"}, "48-55", 8, ["3", "1", "0", "2"], PolicyMode.PREFERRED),
        (MAX_SNC4, {}, "0-47,96-143", 48, ["8-11", "0-3", "4-7", "12-15"], PolicyMode.INTERLEAVE),
        (MAX_SNC4, {"numa": "1,9"}, "12-23,108-119", 12, ["9", "1"], PolicyMode.PREFERRED),
        (EPYC_NPS4, {}, "0-95,192-287", 96, ["0-3", "4-7"], PolicyMode.INTERLEAVE),
        (EPYC_NPS4, {"cores": range(24, 32)}, "24-31", 8, ["1", "0,2-3", "4-7"], PolicyMode.PREFERRED),
        (XEON_CXL, {}, "0-3,8-11", 4, ["0", "2", "1", "3"], PolicyMode.PREFERRED),
    ],
)
def test_one_socket_and_its_fastest_memory_first(stored, server, keywords, cores, threads, tiers, mode):
    placement = place(stored(server), **keywords)
    assert (*summary(placement), placement.policy.mode) == (cores, threads, tiers, mode)


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"tiers": ()}, "slow"),
        ({"tiers": (4, 1)}, "fast"),
        ({"ratings": (250_000, 30_000), "tiers": (4, 1)}, "slow"),
        ({"ratings": (250_000, 800_000)}, "fast"),
        ({"ratings": (250_000, 3_000_000), "extra_distances": (80, None, 255)}, "slow"),
    ],
)
def test_memory_without_cpus_is_fast_only_on_evidence(stored, changes, kind):
    assert [node.kind for node in stored(XEON_CXL._replace(**changes)).nodes] == [
        "plain",
        "plain",
        kind,
        kind,
    ]


def test_the_plan_counts_only_memory_that_may_be_used(stored, monkeypatch):
    def gib(**keywords):
        return place(stored(MAX_FLAT), **keywords).topology.memory_bytes / GIB

    assert (gib(), gib(numa=2), gib(numa="0,2")) == (640, 64, 320)
    monkeypatch.setattr(binding, "thread_policy", lambda: MemoryPolicy(PolicyMode.BIND, frozenset({1})))
    assert (gib(), gib(numa="off"), place(stored(MAX_FLAT)).tiers) == (256, 256, ())


def test_a_second_process_takes_the_emptier_socket(stored):
    machine = stored(MAX_FLAT)
    nodes = tuple(replace(node, available_bytes=GIB) if node.id == 2 else node for node in machine.nodes)
    assert summary(place(replace(machine, nodes=nodes)))[0] == "48-95,144-191"


def test_a_hybrid_laptop(tmp_path, monkeypatch):
    monkeypatch.setattr(binding, "thread_policy", pytest.fail)
    laptop = detect(tmp_path, topologies.write_laptop(tmp_path))
    assert summary(place(laptop)) == ("0-19", 14, [])
    assert summary(place(laptop, threads=4)) == ("0-11", 6, [])
    assert [each.cores for each in partition_machine(laptop, 2)] == ["0-5,12-15", "6-11,16-19"]


def test_slow_cores_by_capacity_come_last(tmp_path):
    for cpu, capacity in enumerate([446, 446, 1024, 980]):
        write(tmp_path, f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity", capacity)
    assert detect(tmp_path, range(4)).cores == ((2,), (3,), (0,), (1,))


def test_a_container(tmp_path, monkeypatch):
    topologies.write_server(tmp_path, XEON_CXL)
    write(tmp_path, "proc/self/status", "Mems_allowed:\t0000000a\nMems_allowed_list:\t1,3")
    monkeypatch.setattr(binding, "thread_policy", refuse)
    container = replace(detect(tmp_path, {3, 4, 5, 6, 7}), quota=2.5)
    placement = place(container)
    assert (*summary(placement), placement.topology.memory_bytes) == ("4-7", 2, [], 192 * GIB)
    assert [each[:3] for each in partition_machine(container)] == [("3", "auto", 1), ("4-7", "auto", 1)]
    for keywords, message in [
        ({"numa": 1}, "refused.*SYS_NICE"),
        ({"numa": "interleave"}, "refused"),
        ({"numa": 0}, "names node 0.*only of node 1,3"),
        ({"cores": "2-4"}, "names CPU 2, .* only 3-7"),
    ]:
        with pytest.raises(CorewiseError, match=message):
            place(container, **keywords)


def test_a_system_that_cannot_place(tmp_path):
    machine = replace(detect(tmp_path, range(4)), can_pin=False)
    assert summary(place(machine)) == ("0-3", 4, [])
    assert [each.flags for each in partition_machine(machine, 2)] == [
        ["--numa", "auto", "--threads", "2"]
    ] * 2
    for keywords in ({"cores": "0"}, {"numa": 0}, {"numa": "interleave"}):
        with pytest.raises(CorewiseError, match=r"Leave \w+ out"):
            place(machine, **keywords)


@pytest.mark.parametrize(
    ("server", "count", "numa", "threads"),
    [
        (MAX_FLAT, "auto", ["0,2", "1,3"], [48, 48]),
        (MAX_FLAT, 1, ["0,2"], [48]),
        (MAX_FLAT, 3, ["0,2", "0,2", "1,3"], [24, 24, 48]),
        (MAX_SNC4, "auto", [f"{node},{node + 8}" for node in range(8)], [12] * 8),
        (EPYC_NPS4, 2, ["0-3", "4-7"], [96, 96]),
        (EPYC_NPS4, 24, [str(index // 3) for index in range(24)], [8] * 24),
    ],
)
def test_places_are_apart_and_each_within_a_socket(stored, server, count, numa, threads):
    machine = stored(server)
    places = partition_machine(machine, count)
    assert ([each.numa for each in places], [each.threads for each in places]) == (numa, threads)
    teams = [place(machine, cores=each.cores, numa=each.numa).topology for each in places]
    assert sum(len(team.cpus) for team in teams) == len({cpu for team in teams for cpu in team.cpus})
    assert all(len(team.split_by(team.sockets)) == 1 for team in teams)
    assert sum(each.memory_bytes for each in places) <= machine.memory_bytes


def test_more_places_than_cores_take_turns(tmp_path):
    machine = detect(tmp_path, range(2))
    assert [(each.cores, each.oversubscribed) for each in partition_machine(machine, 2)] == [
        ("0", False),
        ("1", False),
    ]
    assert [(each.cores, each.threads, each.oversubscribed) for each in partition_machine(machine, 3)] == [
        ("0-1", 1, True)
    ] * 3


def test_lists_have_one_spelling():
    assert check_cores(" 32, 0 - 15,7") == check_cores([*range(16), 32]) == "0-15,32"
    assert (check_numa(2), check_numa({3, 1}), check_numa("off")) == ("2", "1,3", "off")


@pytest.mark.parametrize(
    "value", ["", "3-1", "0,,1", "-1", "0 1", "all", "٣", "0-9999", [], [-1], True, 1.0, b"0"]
)
def test_bad_lists(value):
    for name, check in (("cores", check_cores), ("numa", check_numa)):
        with pytest.raises(CorewiseError, match=f"{name} must be"):
            check(value)


def test_doctor_says_why(stored):
    def report(server):
        facts = examine_placement(stored(server), place(stored(server)))
        return "\n".join(map(" ".join, describe_topology(facts) + describe_placement(facts)))

    flat = report(MAX_FLAT)
    for words in ("Node 2 fast memory beside node 0", "one socket of 2", "node 2, then node 0", "--ranks"):
        assert words in flat
    assert ("SNC" in flat, "SNC" in report(MAX_SNC4)) == (False, True)


@pytest.mark.parametrize(
    ("governor", "driver", "preference", "warns"),
    [
        ("powersave", "acpi-cpufreq", "", True),
        ("powersave", "intel_cpufreq", "performance", True),
        ("powersave", "amd-pstate", "", True),
        ("powersave", "intel_pstate", "balance_performance", False),
        ("powersave", "amd-pstate-epp", "performance", False),
        ("powersave", "amd-pstate-epp", "power", True),
        ("powersave", "intel_pstate", "192", True),
        ("schedutil", "acpi-cpufreq", "", False),
    ],
)
def test_governors(tmp_path, governor, driver, preference, warns):
    files = {
        "scaling_governor": governor,
        "scaling_driver": driver,
        "energy_performance_preference": preference,
    }
    for name, text in files.items():
        write(tmp_path, f"sys/devices/system/cpu/cpu1/cpufreq/{name}", text)
    assert [bool(each.warning) for each in read_governors([0, 1], tmp_path)] == [warns]
