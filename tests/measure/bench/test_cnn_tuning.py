"""The layouts that tuning tries, and its search, on scripted timings."""

from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import pytest

from corewise import CorewiseError
from corewise._cnn.batcher import BatchStats
from corewise._cnn.settings import CnnSettings
from corewise._measure.bench.cnn import timing
from corewise._measure.bench.cnn.timing import BatchRates, InterleavedTimer, TimedInterval
from corewise._measure.bench.cnn.tuning import (
    FINAL,
    HEAT,
    SearchSpace,
    ThreadLayout,
    candidate_layouts,
    search,
)
from corewise._runtime import mempolicy as binding
from corewise._runtime.placement import partition_machine
from corewise._runtime.topology import Topology
from support import topologies
from support.topologies import EPYC_NPS4, MAX_SNC4

LAYOUTS = [
    ThreadLayout(8, 1),
    ThreadLayout(1, 8),
    ThreadLayout(2, 4),
    ThreadLayout(4, 2),
    ThreadLayout(2, 8),
    ThreadLayout(4, 1),
]
FIELDS = [
    SearchSpace("onnxruntime", ["fp32", "int8"], LAYOUTS, [1, 2, 4, 8]),
    SearchSpace("openvino", ["fp32", "bf16", "int8"], LAYOUTS, [1, 2, 4, 8]),
]


@pytest.fixture(autouse=True)
def _no_system_calls(monkeypatch):
    monkeypatch.setattr(binding, "thread_policy", binding.MemoryPolicy)


def plain(cores, quota=None):
    return Topology("", tuple((cpu,) for cpu in range(cores)), quota, 1, 1, 1 << 30, True)


def layouts(machine, goal, *, threads=(), instances=(), most=1000):
    return candidate_layouts(machine, goal, threads, instances, most)


@pytest.fixture(scope="module")
def epyc(tmp_path_factory):
    root = tmp_path_factory.mktemp("epyc")
    return topologies.detect(root, topologies.write_server(root, EPYC_NPS4))


def test_192_cores_have_a_handful_of_layouts(epyc):
    assert layouts(epyc, "latency") == [(96, 1), (48, 1), (24, 1), (12, 1), (192, 1)]
    wanted = [(96, 1), (1, 192), (2, 96), (4, 48), (8, 24), (24, 8), (96, 2), (2, 192)]
    assert layouts(epyc, "throughput") == wanted


def test_instances_grow_where_there_is_room_for_fewer(epyc):
    assert layouts(epyc, "throughput", most=30) == [(96, 1), (8, 24), (24, 8), (96, 2), (16, 24)]
    assert layouts(epyc, "throughput", most=1) == [(96, 1)]


def test_every_instance_has_the_cores_for_its_threads(tmp_path):
    machine = topologies.detect(tmp_path, topologies.write_server(tmp_path, MAX_SNC4))
    _, *own_cores, both_threads = layouts(machine, "throughput", most=48)
    assert (own_cores, both_threads) == ([(2, 48), (4, 24), (12, 8), (48, 2)], (4, 48))
    for threads, instances in own_cores:
        assert {place.threads for place in partition_machine(machine, instances)} == {threads}


def test_a_laptop_tries_its_fast_cores_alone(tmp_path):
    laptop = topologies.detect(tmp_path, topologies.write_laptop(tmp_path))
    assert [threads for threads, _ in layouts(laptop, "latency")] == [14, 7, 3, 1, 6, 20]


@pytest.mark.parametrize(
    ("machine", "latency", "throughput"),
    [
        (plain(1), [(1, 1)], [(1, 1)]),
        (plain(2), [(2, 1), (1, 1)], [(2, 1), (1, 2)]),
        (plain(64, quota=4.5), [(4, 1), (2, 1), (1, 1)], [(4, 1), (1, 4), (2, 2)]),
    ],
)
def test_small_machines_and_quotas_bound_the_layouts(machine, latency, throughput):
    assert (layouts(machine, "latency"), layouts(machine, "throughput")) == (latency, throughput)


def test_given_threads_and_instances_are_kept():
    assert layouts(plain(8), "latency", threads=[2, 4]) == [(2, 1), (4, 1)]
    assert layouts(plain(8), "throughput", threads=[2]) == [(2, 1), (2, 4)]
    assert layouts(plain(8), "throughput", instances=[2, 8]) == [(4, 2), (1, 8)]


class Scripted:
    """A machine on which settings have a known speed, times whatever `weather` gives for each turn."""

    def __init__(self, monkeypatch, speed, weather=lambda turn: 1):
        monkeypatch.setattr(timing, "await_quiet", lambda: None)
        self.speed, self.weather, self.turns = speed, weather, count()
        self.loaded, self.most_loaded, self.races = set(), 0, []

    @contextmanager
    def enter(self, settings):
        def loop(seconds):
            rate = self.speed(settings) * self.weather(next(self.turns))
            return TimedInterval([1 / rate], rate)

        self.loaded.add(settings)
        self.most_loaded = max(self.most_loaded, len(self.loaded))
        try:
            yield loop
        finally:
            self.loaded.remove(settings)

    def search(self, goal, fields=FIELDS):
        def race(stage, entrants):
            self.races.append((stage, entrants))
            return timer.race(stage, entrants, 2)

        with InterleavedTimer(self.enter) as timer:
            tuning = search(goal, fields, race)
        self.failures = timer.failures
        return tuning


def speed(settings):
    """ONNX Runtime leads at the start. OpenVINO gains more from its best layout and batch."""
    is_ort = settings.engine == "onnxruntime"
    layout = 1.2 if settings[2:4] == ((1, 8) if is_ort else (2, 4)) else 1
    batch = 1 if is_ort else {1: 0.9, 2: 1, 4: 1.2, 8: 1.1}[settings.batch]
    return {"fp32": 10, "bf16": 20, "int8": 30}[settings.precision] * layout * batch


@pytest.mark.parametrize("goal", ["latency", "throughput"])
def test_the_search_finds_the_best_in_few_races_and_little_memory(monkeypatch, goal):
    tuning = (machine := Scripted(monkeypatch, speed)).search(goal)
    assert tuning.winner == CnnSettings("openvino", "int8", 2, 4, 4)
    assert tuning.baseline == CnnSettings("onnxruntime", "fp32", 8, 1, 1)
    assert tuning.speedup == pytest.approx(3 * 1.2 * 1.2)
    assert len({settings for _, entrants in machine.races for settings in entrants}) <= 25  # of 120
    assert (machine.most_loaded, machine.loaded) == (HEAT + 1, set())
    stage, finalists = machine.races[-1]
    assert (stage, CnnSettings("onnxruntime", "int8", 1, 8, 1) in finalists) == (FINAL, True)


@pytest.mark.parametrize("phase", range(0, 80, 10))
def test_a_machine_whose_speed_swings_twofold_has_the_same_winner(monkeypatch, phase):
    machine = Scripted(monkeypatch, speed, lambda turn: 1 + (turn + phase) // 40 % 2)
    assert machine.search("throughput").winner == CnnSettings("openvino", "int8", 2, 4, 4)


def test_the_second_precision_gets_a_try_with_the_best_settings(monkeypatch):
    def crossing(settings):
        return speed(settings) * (2 if settings.precision == "bf16" and settings.instances > 1 else 1)

    assert Scripted(monkeypatch, crossing).search("throughput").winner == ("openvino", "bf16", 2, 4, 4)


def test_what_cannot_run_drops_out_with_its_reason(monkeypatch):
    def fragile(settings):
        if settings.engine == "onnxruntime" or settings.batch == 4:
            raise CorewiseError("It cannot.")
        return speed(settings)

    machine = Scripted(monkeypatch, fragile)
    assert machine.search("throughput").winner == ("openvino", "int8", 2, 4, 8)
    assert (set(machine.failures.values()), len(machine.failures), machine.loaded) == (
        {"It cannot."},
        3,
        set(),
    )
    assert machine.search("throughput", FIELDS[:1]) is None


def test_rounds_alternate_and_each_turn_waits_for_quiet(monkeypatch):
    events = []
    monkeypatch.setattr(timing, "await_quiet", lambda: events.append("."))
    list(timing.alternate({name: lambda _, name=name: events.append(name) for name in "abc"}, 2, 0))
    assert "".join(events) == ".a.b.c.c.b.a"


@pytest.mark.parametrize(("turn_s", "rounds"), [(0.4, 10), (1.1, 6), (60, 3)])
def test_a_race_of_slow_batches_has_fewer_rounds(monkeypatch, turn_s, rounds):
    turns_taken = []
    machine = Scripted(monkeypatch, speed, lambda turn: turns_taken.append(turn) or 1)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: len(turns_taken) * turn_s))
    with InterleavedTimer(machine.enter) as timer:
        (turns,) = timer.race("", [CnnSettings("openvino", "int8", 1, 1, 1)], seconds=4).values()
    assert len(turns) == rounds


def test_a_turn_waits_until_no_thread_spins(monkeypatch):
    readings, sleeps = iter([0, 0.02, 0.02, 0.04, 0.04, 0.041]), []
    clock = SimpleNamespace(process_time=lambda: next(readings), sleep=sleeps.append)
    monkeypatch.setattr(timing, "time", clock)
    timing.await_quiet()
    assert len(sleeps) == 3


def test_a_full_queue_is_rated_without_its_first_batches():
    rates = BatchRates(2)
    for instance, end, size in [(0, 1.0, 1), (1, 1.5, 4), (0, 3.0, 4), (0, 5.0, 4)]:
        rates.add(instance, end, BatchStats(size, [], size / 2))
    assert rates.interval() is None
    rates.add(1, 5.5, BatchStats(4, [], 4.0))
    assert rates.interval() == ([2.0, 2.0, 4.0], 8 / 4 + 4 / 4)
