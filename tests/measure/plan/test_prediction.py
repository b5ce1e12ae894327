from dataclasses import replace

import pytest

from corewise import CorewiseError
from corewise._engine.memory import plan_memory
from corewise._kernels.formats import FP32
from corewise._measure.plan.hardware import HardwareSpec, LinkSpec, MemorySpec, open_hardware
from corewise._measure.plan.planner import plan_hardware
from corewise._measure.plan.prediction import Infeasible, predict
from corewise._measure.plan.roofline import OnCpu
from corewise._measure.plan.schedule import BurstWorkload
from corewise._measure.plan.shapes import MODEL_PRESETS
from corewise._models.graph import QuantSpec
from corewise._models.graph.sharding import AllReduce, Shard
from support.families import VARIANTS, write_variant
from support.tiny import ONE_RANK

BOX = HardwareSpec(
    name="box", isa="avx512vnni", cores=16, int8=10e12, memory=(MemorySpec("DDR", 64e9, 100e9),)
)
LLAMA = MODEL_PRESETS["llama2-7b"] | {"num_hidden_layers": 8}
ONE = BurstWorkload(1, 512, 32)


@pytest.fixture
def on_cpu(cost_of):
    def run(model=LLAMA, workload=ONE, hardware=BOX, **flags):
        cost, config = cost_of(model, **flags)
        return predict(cost, workload, config, OnCpu(hardware))

    return run


def test_one_user_waits_for_compute_and_then_for_memory(on_cpu):
    prediction = on_cpu()
    layer = 4 * 4096**2 + 3 * 4096 * 11_008
    read = 8 * layer * 4.25 / 8 + 32_000 * 4096
    assert read / 100e9 < prediction.tpot.p50 < 1.3 * read / 100e9
    assert 7 * 512 * 2 * layer / 10e12 < prediction.ttft.p50 < 1.3 * 8 * 512 * 2 * layer / 10e12
    assert prediction.e2e.p50 == pytest.approx(prediction.ttft.p50 + 31 * prediction.tpot.p50)
    assert [next(iter(prediction.prefill_shares)), next(iter(prediction.decode_shares))] == [
        "compute",
        "memory",
    ]


def test_a_token_reads_only_its_experts_and_a_batch_nearly_all(on_cpu):
    mixture = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    two_experts = LLAMA | {"intermediate_size": 2 * 11_008}
    assert on_cpu(mixture).tpot.p50 == pytest.approx(on_cpu(two_experts).tpot.p50, rel=0.01)
    batch = BurstWorkload(8, 1, 8)
    assert on_cpu(mixture, batch).tpot.p50 > 2.5 * on_cpu(two_experts, batch).tpot.p50


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_can_be_planned(on_cpu, variant):
    prediction = on_cpu(VARIANTS[variant], BurstWorkload(3, 50, 5))
    assert 0 < prediction.ttft.p50 < prediction.e2e.p50 < 0.1


def test_a_cache_helps_only_a_model_that_fits_it(on_cpu):
    def with_cache(size):
        return replace(BOX, memory=(MemorySpec("L3", size, 400e9, is_cache=True), *BOX.memory))

    assert on_cpu(hardware=with_cache(1.2e9)).tpot.p50 < 0.4 * on_cpu().tpot.p50
    assert on_cpu(hardware=with_cache(0.4e9)).tpot == on_cpu().tpot


def test_room_is_the_most_that_the_engine_would_accept(cost_of, on_cpu):
    small = replace(BOX, memory=(MemorySpec("DDR", 3e9, 100e9),))
    prediction = on_cpu(workload=ONE._replace(users=64), hardware=small)
    assert 1 < prediction.concurrency == prediction.capacity < 64
    needs, limits = (
        cost_of(LLAMA)[0].needs(512),
        {"model_context": 4096, "max_context": 544, "max_sequences": 64},
    )
    plan_memory("it", needs, int(3e9), kv_memory=prediction.kv_memory, **limits)
    with pytest.raises(CorewiseError, match="is available"):
        plan_memory("it", needs, int(3e9), kv_memory=prediction.kv_memory + 9 * needs.page, **limits)


def test_what_does_not_fit_is_skipped_with_its_reason(on_cpu):
    skipped = on_cpu(hardware=replace(BOX, memory=(MemorySpec("DDR", 1e9, 100e9),)))
    assert isinstance(skipped, Infeasible)
    assert "1.1 GB of weights" in skipped.reason
    assert skipped.reason.endswith("but 1.0 GB is available.")


def test_ranks_pay_for_a_slow_link_and_instances_do_not(cost_of):
    cost, config = cost_of(LLAMA)

    def best(link):
        hosts = replace(BOX, hosts=2, host_link=link)
        return plan_hardware(cost, ONE._replace(users=2), config, hosts, {}).best.placement.label

    assert [best(LinkSpec(50e9, 1e-6)), best(LinkSpec(0.1e9, 1e-3))] == ["CPU, 2 ranks", "CPU, 2 instances"]


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name not in ONE_RANK])
def test_ranks_are_charged_for_the_sums_that_a_shard_has(cost_of, variant):
    cost, _ = cost_of(VARIANTS[variant])
    shard = Shard(cost.shape.graph, lambda *_: QuantSpec(FP32), [1, 1], 0)
    assert cost.all_reduce_widths == [
        step.output.width for step in shard.fused_ops if isinstance(step, AllReduce)
    ]


def test_more_ranks_than_heads_are_skipped(cost_of):
    cost, config = cost_of(LLAMA)
    cluster = replace(BOX, hosts=33, host_link=LinkSpec(50e9, 1e-6))
    assert "32 attention heads" in predict(cost, ONE, config, OnCpu(cluster, ranks=33)).reason


@pytest.mark.parametrize(
    ("model", "kinds", "best"),
    [("opt-1.3b", ["cpu", "gpu"], "gpu"), ("opt-30b", ["cpu", "gpu", "offload", "split"], "split")],
)
def test_a_gpu_takes_what_it_can_hold(cost_of, model, kinds, best):
    cost, config = cost_of(model, weights="bf16")
    plan = plan_hardware(cost, ONE, config, open_hardware("a100"), {})
    assert ([option.placement.kind for option in plan.options], plan.best.placement.kind) == (kinds, best)


def test_an_mtp_head_s_keys_are_counted(on_cpu, tmp_path):
    model, workload = write_variant(tmp_path, "qwen3_5"), BurstWorkload(1, 100, 28)
    assert on_cpu(model, workload).footprint.kv > on_cpu(model, workload, speculate="off").footprint.kv
