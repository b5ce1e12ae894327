"""The order and choice of measurements, on a simulated machine whose clock moves only as it works."""

import shlex
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from corewise import CorewiseError
from corewise._cli.bench import SettingFlags, WorkFlags
from corewise._measure.bench.llm import search
from corewise._measure.bench.llm.in_process import all_settings
from corewise._measure.bench.llm.job import _tune
from corewise._measure.bench.llm.perf_events import PerfEvents, ratios
from corewise._measure.bench.llm.results import ColdStart, PerfCounters, RequestTiming, Timing
from corewise._measure.bench.llm.subjects import Subject
from corewise._measure.bench.llm.sweep import ResultLog, Sweep, quick_table
from corewise._measure.bench.llm.targets import ProcessTarget, serve_arguments, served_threads
from corewise._measure.bench.llm.workloads import WARM_UP, RequestLengths, RunLength, Workload, parse_lengths
from corewise._runtime.processes import ChildProcess
from corewise._runtime.topology import Topology


class Simulated(Subject, ProcessTarget):
    """A step takes `step_s`, and `token_s` more for each token, over the root of the threads."""

    _start = _warm_up = _run = None

    def __init__(self, token_s=1e-3, step_s=0.02):
        self.record, self.settings = {"name": "m", "identity": "m"}, {"max_context": 8192}
        self.token_s, self.step_s, self.now, self.starts = token_s, step_s, 0, 0

    @contextmanager
    def start(self, setup):
        if setup.get("weights") == "fp32":
            raise CorewiseError("It does not fit.")
        self.starts, self.now, self.cold_start = self.starts + 1, self.now + 3, ColdStart(load_s=3, ttft_s=0)
        self.warm_up = self._timing({}, Workload(*WARM_UP, batch=1))
        yield self

    def measure(self, blank):
        return replace(blank, timing=self._timing(blank.asked, blank.workload))

    def _timing(self, setup, work):
        count, speed = work.batch or work.concurrency, setup.get("threads", 1) ** 0.5
        each = -(-count // setup.get("instances", 1))
        ttft_s, tpot_s = ((self.step_s + each * n * self.token_s) / speed for n in (work.prompt_tokens, 1))
        self.now += (seconds := ttft_s + tpot_s * (work.output_tokens - 1))
        return Timing.of(
            [RequestTiming(0, ttft_s, seconds, *work.lengths, work.output_tokens - 1)] * count, [], seconds
        )


def sweep_of(machine):
    return Sweep(machine, ResultLog(machine.record, {}, lambda _: None), lambda _: None)


@pytest.mark.parametrize(
    ("prefill_rate", "decode_rate", "rows", "prompt_tokens"),
    [(5000, 300, 5, 224), (450, 40, 5, 224), (90, 19, 3, 224), (18, 3.3, 3, 24), (2, 0.3, 1, 6)],
)
def test_the_quick_table_keeps_within_a_minute(monkeypatch, prefill_rate, decode_rate, rows, prompt_tokens):
    sweep = sweep_of(machine := Simulated(1 / prefill_rate, 1 / decode_rate))
    monkeypatch.setattr("corewise._measure.bench.llm.sweep.perf_counter", lambda: machine.now)
    quick_table(sweep, {})
    measured = [result.workload for result in sweep.result_log.results if result.timing]
    assert machine.now < 60
    assert (len(measured), measured[0].prompt_tokens, machine.starts) == (rows, prompt_tokens, 1)
    assert all("overrun" in result.skipped for result in sweep.result_log.results[rows:])


def test_a_model_that_no_longer_starts_costs_no_row_that_was_measured(monkeypatch):
    def refuse(setup):
        raise CorewiseError("It does not fit.")

    quick_table(sweep := sweep_of(machine := Simulated()), {})
    measured = list(sweep.result_log.results)
    sweep.close()
    monkeypatch.setattr(machine, "start", refuse)
    quick_table(sweep, {})
    assert sweep.result_log.results == measured


def test_a_process_is_used_again_only_for_more_memory_than_it_has_had():
    sweep, starts = sweep_of(machine := Simulated()), []
    for setup, clients in [({}, 1), ({}, 4), ({}, 3), ({"threads": 2}, 8), ({"weights": "fp32"}, 9), ({}, 4)]:
        sweep.measure(setup, Workload(10, 10, concurrency=clients), RunLength())
        starts.append(machine.starts)
    assert starts == [1, 1, 2, 3, 3, 3]
    assert [result.skipped for result in sweep.result_log.results] == [None] * 4 + ["It does not fit."]


def test_tuning_finds_the_layout_that_the_target_allows(monkeypatch):
    cores = tuple((cpu,) for cpu in range(4))
    monkeypatch.setattr(search, "detect_topology", lambda: Topology("", cores, None, 1, 1, 1 << 30, True))

    def tuned(**limits_s):
        slo = search.SLO(limits_s)
        results = search.tune(sweep_of(Simulated()), [{}], RequestLengths(100, 50), RunLength(), slo, ())
        layouts = {(each.asked["instances"], each.asked["threads"]) for each in results}
        assert layouts == {(1, 4), (1, 2), (2, 2), (4, 1)}
        return search.recommended(slo.best(results))

    assert tuned(tpot=0.0131) == {"instances": 1, "threads": 4, "max_batch_sequences": 6}
    assert tuned(tpot=0.0281) == {"instances": 4, "threads": 1, "max_batch_sequences": 8}


@pytest.mark.parametrize(("is_random", "name"), [(False, "m"), (True, "MODEL")])
def test_the_tuned_line_names_no_model_that_is_only_a_shape(is_random, name):
    machine = Simulated()
    machine.record |= {"revision": None, "random_weights": is_random}
    job = WorkFlags(tune=True, concurrency=["2"]).job(SettingFlags(instances=["1"], threads=["1"]))
    assert _tune(job, sweep_of(machine)).startswith(f"corewise serve {name} --threads 1")


@pytest.mark.parametrize(
    ("asked", "threads"),
    [
        ({}, 8),
        ({"instances": 4}, 2),
        ({"ranks": 2, "cores": "0-3"}, 2),
        ({"instances": 2, "threads": 3}, 3),
        ({"nodes": "a,b"}, None),
    ],
)
def test_a_server_has_the_threads_that_it_takes_by_default(asked, threads):
    machine = Topology("", tuple((cpu,) for cpu in range(8)), None, 1, 1, 1 << 30, True)
    assert served_threads(all_settings({"instances": 1, **asked}), machine) == threads


def test_a_search_ends_when_more_clients_gain_nothing():
    sweep = sweep_of(Simulated(step_s=0))
    results = search.measure_concurrencies(
        sweep, {}, RequestLengths(10, 10), RunLength(), search.SLO({"ttft": 1e9})
    )
    assert [result.workload.concurrency for result in results] == [1, 2, 4]


def test_keywords_become_the_flags_of_serve():
    keywords = {"model": "a b; $(c)", "prefix_cache": False, "kv": "fp16", "instances": 1, "revision": None}
    assert shlex.join(serve_arguments(keywords)) == "'a b; $(c)' --no-prefix-cache --kv fp16"
    assert serve_arguments({"model": "-m", "instances": 2}) == ["--instances", "2", "--", "-m"]


def test_mixes_divide_each_context():
    found = parse_lengths(["long/short", "Short/Long", "long/long", "128/1k"], ["256", "8K"])
    assert found == [(224, 32), (8160, 32), (32, 224), (32, 8160), (128, 128), (4096, 4096), (128, 1024)]


def test_counters_are_ratios_or_unavailable():
    assert ratios({}) == PerfCounters() == PerfCounters(ipc="unavailable")
    assert ratios({"cycles": 1000, "instructions": 2000, "cache_misses": 30}) == PerfCounters(
        ipc=2, llc_misses_per_1k_instructions=15, remote_reads_per_1k_instructions="unavailable"
    )


def test_events_are_counted_in_a_childs_threads_and_not_here():
    """With page faults, which the kernel counts even where the CPU's counters are hidden."""
    touch = "m = mmap.mmap(-1, 5000 * mmap.PAGESIZE); m[:: mmap.PAGESIZE] = bytes(5000)"
    script = f"import mmap, threading\ndef f(): {touch}\nthreading.Thread(target=f).start()"
    with PerfEvents({"faults": (1, 2)}) as events:
        if not (before := events.read()):
            pytest.skip("this system does not allow perf_event_open")
        exec(f"import mmap; {touch}")
        assert events.since(before) == {}
        subprocess.run([sys.executable, "-S", "-c", script], check=True)
        assert 5000 < events.since(before)["faults"] < 10_000


@pytest.mark.skipif(sys.platform == "win32", reason="it has no signals")
def test_a_killed_process_gives_its_reason():
    with ChildProcess([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as process:
        process.kill()
        assert "signal 9 (Killed), as happens when memory runs out" in str(process.exit_error())
