"""What happens inside a worker, run here in the tests' own process."""

import pytest

from corewise import CorewiseError
from corewise._engine.api.llm import model_of
from corewise._measure.bench.llm.in_process import InProcessBench
from corewise._measure.bench.llm.subjects import LocalModel
from corewise._measure.bench.llm.workloads import DEFAULTS, RunLength, Workload


@pytest.fixture
def start(tiny_model):
    started = []

    def start(workload, **setup):
        sized_for = LocalModel(str(tiny_model), None).sized_for(setup, workload)
        started.append(local := InProcessBench({"model": tiny_model, "threads": 1, **DEFAULTS, **sized_for}))
        local.warm_up()
        local.prepare(workload)
        return local

    yield start
    for local in started:
        local.llm.close()


def measure(start, workload, **setup):
    local = start(workload, **setup)
    return local.run(workload, RunLength(repeats=1)), local.usage()


@pytest.mark.parametrize("batching", ["continuous", "static"])
def test_in_lockstep_the_whole_batch_decodes_together(start, batching):
    _, usage = measure(start, Workload(500, 4, batch=5, lockstep=True), batching=batching)
    assert (usage.prefill.steps, usage.decode.steps, usage.decode.mean_sequences) == (5, 3, 5)
    _, usage = measure(start, Workload(500, 4, batch=5), batching=batching)
    assert usage.decode.mean_sequences < 3


def test_whole_steps_count_the_work_that_a_profile_of_every_kernel_does(start):
    workload = Workload(300, 5, batch=2)
    local = start(workload)
    local.run(workload, RunLength(repeats=1))
    usage, model_of(local.llm).engine.core.profile = local.usage(), None
    with local.llm.profile() as profile:
        local.run(workload, RunLength(repeats=1))
    for name, tokens in (("prefill", 600), ("decode", 7)):
        phase, exact = getattr(usage, name), profile.as_dict()[name]
        assert phase.tokens_per_s * phase.seconds == pytest.approx(tokens)
        assert phase.gb_per_s * phase.seconds == pytest.approx(exact["gb_per_s"] * exact["seconds"])
        assert phase.gop_per_s * phase.seconds == pytest.approx(exact["gop_per_s"] * exact["seconds"])
    assert usage.decode.bandwidth_share == usage.decode.gb_per_s / usage.read_gb_per_s


def test_rejected_drafts_are_not_throughput(start):
    local = start(workload := Workload(400, 100, batch=1), speculate=4)
    local.run(workload, RunLength(repeats=1))
    ((stats,), decode) = local._requests, local.usage().decode
    assert stats.acceptance_rate < 1
    assert decode.tokens_per_s * decode.seconds == pytest.approx(99, abs=1)


@pytest.mark.parametrize("load", [{"concurrency": 1}, {"rate": 1000}])
def test_a_load_runs_in_process_on_prompts_that_no_cache_can_serve(start, load):
    local = start(workload := Workload(100, 4, **load), prefix_cache=True)
    timing = local.run(workload, RunLength(repeats=3))
    assert (timing.requests, timing.failures, timing.output_tokens, timing.cached_tokens) == (3, 0, 12, 0)
    assert 0 < timing.ttft_s.p50 <= timing.e2e_s.p50


@pytest.mark.parametrize(
    ("setup", "reason"),
    [({"max_batch_sequences": 2}, "2 sequences, not 8"), ({"kv_memory": "100kB"}, "pages of KV")],
)
def test_a_batch_that_would_run_in_turns_is_refused(start, setup, reason):
    with pytest.raises(CorewiseError, match=reason):
        start(Workload(100, 4, batch=8), **setup)
