"""`corewise plan` on the papers' hardware, beside what they published. It prints papers.md's tables.

Nothing is measured, and no constant is set here: the efficiencies are those of every plan.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from statistics import geometric_mean
from typing import NamedTuple

from corewise._engine.config import MAX_BATCH_TOKENS, EngineConfig
from corewise._measure.plan.cost import ModelCost
from corewise._measure.plan.hardware import HardwareSpec, open_hardware
from corewise._measure.plan.prediction import PerfPrediction, predict
from corewise._measure.plan.roofline import ModelPlacement, Offloaded, OnCpu, OnGpu
from corewise._measure.plan.schedule import BurstWorkload
from corewise._measure.plan.shapes import open_shape

MODELS = ("opt-1.3b", "opt-6.7b", "llama2-7b", "opt-13b", "llama2-13b", "opt-30b", "opt-66b", "llama2-70b")
BATCHES = (1, 2, 4, 8, 16, 32)
TOLERANCE = 0.25

# The papers' engines hold everything in BF16, and run a batch's prompts together.
BF16 = EngineConfig("", weights="bf16", kv="bf16", max_batch_tokens=MAX_BATCH_TOKENS, batching="static")

ICE_LAKE, MAX, A100, H100 = map(open_hardware, ("xeon-8352y", "xeon-max-9468", "a100", "h100"))


class Row(NamedTuple):
    """A ratio above 1 means that what `claim` names first is the faster, as it is in every paper."""

    finding: str
    claim: str
    published: tuple[float, ...]
    """A figure, the two ends of a range, or nothing where only the winner is known."""
    predicted: tuple[float, ...]

    @property
    def same_winner(self) -> bool:
        return min(self.predicted) > 1

    @property
    def is_near(self) -> bool:
        return all(abs(a / b - 1) <= TOLERANCE for a, b in zip(self.predicted, self.published, strict=False))


@cache
def cost(model: str) -> ModelCost:
    return ModelCost.of(open_shape(model), BF16)


@cache
def run(
    on: ModelPlacement, model: str, batch: int = 1, prompt: int = 128, output: int = 32
) -> PerfPrediction:
    prediction = predict(cost(model), BurstWorkload(batch, prompt, output), BF16, on)
    assert isinstance(prediction, PerfPrediction), prediction.reason
    return prediction


def end_to_end(prediction: PerfPrediction) -> float:
    return prediction.e2e.mean


def by_batch(
    fast: ModelPlacement, slow: ModelPlacement, time: Callable[[PerfPrediction], float] = end_to_end
) -> list[float]:
    """For each batch size, the geometric mean over the models."""
    return [
        geometric_mean(time(run(slow, model, batch)) / time(run(fast, model, batch)) for model in MODELS)
        for batch in BATCHES
    ]


def overall(fast: ModelPlacement, slow: ModelPlacement) -> tuple[float]:
    return (geometric_mean(by_batch(fast, slow)),)


def single(fast: ModelPlacement, slow: ModelPlacement, *case: str | int) -> tuple[float]:
    return (end_to_end(run(slow, *case)) / end_to_end(run(fast, *case)),)


def as_cache(hardware: HardwareSpec) -> OnCpu:
    hbm, ddr = hardware.memory
    return OnCpu(replace(hardware, memory=(hbm._replace(is_cache=True), ddr)))


def clustered(hardware: HardwareSpec) -> OnCpu:
    """Sub-NUMA clustering at its best: a rank on each quarter of the socket, with its own memory."""
    memory = tuple(
        tier._replace(size=tier.size / 4, bandwidth=tier.bandwidth / 4) for tier in hardware.memory
    )
    quarters = replace(hardware, sockets=4, cores=hardware.cores // 4, int8=hardware.int8 / 4, memory=memory)
    return OnCpu(quarters, ranks=4)


def cpu_rows() -> Iterator[Row]:
    flat = OnCpu(MAX)
    for what, published, time in (
        ("throughput", (3.2, 6.3), end_to_end),
        ("prefill", (6.3, 9.1), lambda each: each.ttft.mean),
        ("decode", (2.7, 5.5), lambda each: each.tpot.mean),
    ):
        ratios = by_batch(flat, OnCpu(ICE_LAKE), time)
        yield Row("1", f"Max 9468 over 8352Y, {what}", published, (min(ratios), max(ratios)))
    yield Row("2", "Flat HBM over cache mode", (), overall(flat, as_cache(MAX)))
    yield Row("2", "One node over sub-NUMA clusters", (), overall(flat, clustered(MAX)))
    yield Row("3", "48 cores over 12", (1.8,), overall(flat, OnCpu(MAX.with_cores(12))))
    yield Row("3", "48 cores over 96 on two sockets", (), overall(flat, OnCpu(replace(MAX, sockets=2), 2)))


def gpu_rows() -> Iterator[Row]:
    cpu = OnCpu(MAX)
    a100, h100 = (Offloaded(each, each.gpu) for each in (A100, H100))
    yield Row("4", "A100 over CPU, OPT-13B", (2.9,), single(OnGpu(A100, A100.gpu), cpu, "opt-13b"))
    yield Row("4", "H100 over CPU, OPT-13B", (3.7,), single(OnGpu(H100, H100.gpu), cpu, "opt-13b"))
    yield Row("4", "CPU over offloading A100, OPT-30B", (12.7,), single(cpu, a100, "opt-30b"))
    yield Row("4", "CPU over offloading H100, OPT-66B", (5.0,), single(cpu, h100, "opt-66b"))
    yield Row("5", "CPU over offloading H100, prompts of 128", (), single(cpu, h100, "llama2-70b", 16, 128))
    for prompt in (256, 512, 1024):
        ratio = single(h100, cpu, "llama2-70b", 16, prompt)
        yield Row("5", f"Offloading H100 over CPU, prompts of {prompt:,}", (), ratio)
    ratios = [single(cpu, a100, "llama2-70b", 16, prompt)[0] for prompt in (128, 256, 512, 1024)]
    yield Row("5", "CPU over offloading A100, prompts of 128 to 1,024", (), (min(ratios), max(ratios)))


def tensor_parallel_tpot_s() -> tuple[float, float]:
    """Of Llama2-70B, on 2 sockets and on 8."""
    four_hosts = replace(open_hardware("xeon-8563c"), hosts=4)
    two, eight = (run(OnCpu(four_hosts, ranks=ranks), "llama2-70b", 1, 1024, 128) for ranks in (2, 8))
    return two.tpot.mean, eight.tpot.mean


def int4_tpot_s(model: str) -> float:
    """In Neural Speed's format, on its machine."""
    config = EngineConfig("", weights="int4-rtn-g32")
    on = OnCpu(open_hardware("xeon-8480").with_cores(48))
    return predict(ModelCost.of(open_shape(model), config), BurstWorkload(1, 32, 32), config, on).tpot.mean


def rows() -> list[Row]:
    two, eight = tensor_parallel_tpot_s()
    return [
        *cpu_rows(),
        *gpu_rows(),
        Row("He et al.", "8 sockets over 2, Llama2-70B", (2.85,), (two / eight,)),
    ]


def table() -> str:
    lines = ["| Finding | Ratio | Published | Predicted | Winner | Size |", "|---|---|---|---|---|---|"]
    for row in rows():
        published = "–".join(f"{each:g}" for each in row.published) + "×" if row.published else "over 1"
        predicted = "–".join(f"{each:.2f}" for each in row.predicted) + "×"
        size = ("near" if row.is_near else "**miss**") if row.published else ""
        cells = row.finding, row.claim, published, predicted, "same" if row.same_winner else "**other**", size
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def report() -> str:
    two, eight = (f"{1e3 * seconds:.1f}" for seconds in tensor_parallel_tpot_s())
    small, large = (f"{1e3 * int4_tpot_s(model):.1f}" for model in ("llama2-7b", "llama2-13b"))
    cases = [(Offloaded(A100, A100.gpu), "opt-30b"), (Offloaded(H100, H100.gpu), "opt-66b")]
    waits = [100 * run(*case, batch).decode_shares["link"] for case in cases for batch in BATCHES]
    return (
        f"{table()}\n\n"
        "| Figure | Published | Predicted |\n|---|---|---|\n"
        f"| Llama2-70B on 2 sockets, ms a token | 249.7 | {two} |\n"
        f"| Llama2-70B on 8 sockets in four machines, ms a token | 87.7 | {eight} |\n"
        f"| INT4 on a Xeon 8480+, ms a token | 20–80 (6–20B) | {small} (7B), {large} (13B) |\n"
        f"| A GPU's wait for PCIe (ours: in decode) | 59–95% | {min(waits):.0f}–{max(waits):.0f}% |"
    )


if __name__ == "__main__":
    print(report())
