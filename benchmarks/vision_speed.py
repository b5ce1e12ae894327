"""A CNN against its engines' defaults and against PyTorch: `python -m benchmarks.vision_speed MODEL INT8`.

Our side is tuned as by `corewise vision bench --tune`, and runs through its queue. Peers are called directly.
Each ratio is that of one round of short turns, and above 1 means that ours is faster.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks import report
from benchmarks.baseline import THREADS
from benchmarks.report import spread
from corewise._cnn.batcher import BatchStats
from corewise._cnn.loading import open_onnx_model
from corewise._cnn.model import OnnxModel
from corewise._cnn.runtimes import onnxruntime, openvino, openvino_core
from corewise._cnn.settings import CnnOverrides, CnnSettings, resolve_settings
from corewise._cnn.tuning_cache import load_tuning
from corewise._measure.bench.cnn import job
from corewise._measure.bench.cnn.job import CnnBenchJob
from corewise._measure.bench.cnn.timing import (
    BatchRates,
    TimedInterval,
    TimedLoop,
    alternate,
    full_queue,
    one_at_a_time,
    speedups,
    time_calls,
)

PARTS = ("int8", "latency", "throughput")
TURN_S = 0.25

Peers = Iterator[tuple[str, TimedLoop]]


def onnxruntime_peers(model: OnnxModel, batches: list[int]) -> Peers:
    session = onnxruntime().InferenceSession(model.path, providers=["CPUExecutionProvider"])
    for batch in batches:
        call = partial(session.run, None, {model.inputs[0].name: model.noise(batch)})
        yield f"ONNX Runtime, default, batch {batch}", partial(time_calls, call, batch)


def openvino_peers(model: OnnxModel, goal: str, precision: str) -> Peers:
    """It chooses bf16 by itself where it can. If ours may not, its hints are also run in fp32."""
    yield _openvino(model, None, None, {})
    yield _openvino(model, None, 1, {})
    hinted = [("LATENCY", 1), ("THROUGHPUT", 1), ("THROUGHPUT", 4)][: 1 if goal == "latency" else None]
    chooses_bf16 = "BF16" in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    for config in [{}, {"INFERENCE_PRECISION_HINT": "f32"}][: 1 + (chooses_bf16 and precision == "fp32")]:
        yield from (_openvino(model, hint, batch, config) for hint, batch in hinted)


def _openvino(
    model: OnnxModel, hint: str | None, batch: int | None, config: dict[str, str]
) -> tuple[str, TimedLoop]:
    """With no `batch`, the shape is left as the file has it."""
    network, samples = openvino_core().read_model(model.path), model.noise(batch or 1)
    if batch:
        network.reshape(list(samples.shape))
    compiled = openvino_core().compile_model(
        network, "CPU", config | ({"PERFORMANCE_HINT": hint} if hint else {})
    )
    floats = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    name = f"OpenVINO, {hint or 'default'}, floats in {floats}, {'static ' * bool(batch)}batch {len(samples)}"
    if hint == "THROUGHPUT":
        queue = openvino().AsyncInferQueue(compiled)  # of the optimal number of requests
        return f"{name}, {len(queue)} requests", partial(_keep_busy, queue, samples)
    return name, partial(time_calls, partial(compiled.create_infer_request().infer, [samples]), len(samples))


def _keep_busy(queue: Any, samples: Any, seconds: float) -> TimedInterval:
    """Counted as our own queue is."""
    tally, deadline = BatchRates(len(queue)), perf_counter() + seconds
    queue.set_callback(
        lambda request, slot: tally.add(
            slot, perf_counter(), BatchStats(len(samples), [], request.latency / 1e3)
        )
    )
    while perf_counter() < deadline or not (turn := tally.interval()):
        queue.start_async([samples], queue.get_idle_request_id())
    queue.wait_all()
    return turn


def torch_peers(name: str, model: OnnxModel) -> Peers:
    import torch
    from transformers import AutoModelForImageClassification

    torch.set_num_threads(THREADS)
    for title, layout in (("eager", torch.contiguous_format), ("eager, channels_last", torch.channels_last)):
        network = AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32).eval()
        pixels = torch.from_numpy(model.noise(1)).contiguous(memory_format=layout)
        call = torch.inference_mode()(partial(network.to(memory_format=layout), pixels))
        yield f"PyTorch, {title}", partial(time_calls, call, 1)


def tuned(model: OnnxModel, goal: str, options: argparse.Namespace) -> CnnSettings:
    """In the file's own precision, or in bf16 if that agrees on the calibration images."""
    if remembered := load_tuning(model, goal):
        return remembered[1]
    plan = CnnBenchJob(
        goal=goal,
        precisions=["int8"] if model.is_quantized else ["fp32", "bf16"],
        batches=[1] * (goal == "latency"),
        calibration=None if model.is_quantized else options.calibration,
        seconds=options.seconds,
    )
    found = job.measure(model, plan)
    for form in found.variants:
        if form.agreement is not None:
            print(f"{form} agrees on {form.agreement:.1%} of {found.calibration.held_out} images")
    return found.tuning.winner


def race(
    model: OnnxModel,
    goal: str,
    ours: dict[str, CnnSettings],
    peers: dict[str, TimedLoop],
    options: argparse.Namespace,
) -> dict[str, Any]:
    """Prints and returns each of ours against each peer."""
    enter = one_at_a_time if goal == "latency" else full_queue
    with ExitStack() as stack:
        own = {f"{name} ({each})": stack.enter_context(enter(model, each)) for name, each in ours.items()}
        others = list(peers.items())
        middle = len(others) // 2  # so that no peer runs long after ours
        contenders = {**dict(others[:middle]), **own, **dict(others[middle:])}
        for contender in contenders.values():
            contender(0)
        rounds = list(alternate(contenders, options.rounds, min(TURN_S, options.seconds)))
    turns = {name: [each[name] for each in rounds] for name in contenders}

    def figure(name: str) -> str:
        if goal == "latency":
            return f"{1e3 * median(each for turn in turns[name] for each in turn.latencies_s):.2f} ms"
        return f"{median(turn.images_per_s for turn in turns[name]):.1f} images/s"

    ratios = {name: {peer: speedups(goal, turns[name], turns[peer]) for peer in peers} for name in own}
    for name, by_peer in ratios.items():
        print(f"{model.name}, {goal}, {name}: {figure(name)}")
        for peer in sorted(by_peer, key=lambda peer: median(by_peer[peer])):
            print(f"  {spread(by_peer[peer])} × {peer}: {figure(peer)}", flush=True)
    return {"ratios": ratios, "figures": {name: figure(name) for name in turns}}


def run_part(part: str, fp32: OnnxModel, int8: OnnxModel, options: argparse.Namespace) -> dict[str, Any]:
    if part == "int8":
        ours = {"tuned": tuned(int8, "latency", options), "untuned": resolve_settings(int8, CnnOverrides())}
        peers = {f"fp32 in {name}": each for name, each in onnxruntime_peers(fp32, [1])}
        peers |= torch_peers(options.torch or options.model, fp32)
        return race(int8, "latency", ours, peers, options)
    results = {}
    for model in (fp32, int8):
        settings = tuned(model, part, options)
        peers = dict(onnxruntime_peers(model, [1] if part == "latency" else [1, 2, 4, 8]))
        peers |= openvino_peers(model, part, settings.precision)
        results[model.name] = race(model, part, {"tuned": settings}, peers, options)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="in FP32: a hub id, a folder or an ONNX file")
    parser.add_argument("int8", help="its file from `corewise vision quantize`")
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=PARTS,
        help="int8: against FP32 peers. latency, throughput: against the engines on the same file",
    )
    parser.add_argument("--calibration", type=Path, help="images, without which our side may not use bf16")
    parser.add_argument("--torch", metavar="MODEL", help="the hub id or folder, if MODEL is an ONNX file")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0, help="as for `corewise vision bench`")
    options = parser.parse_args()
    if "int8" in options.parts and options.model.endswith(".onnx") and not options.torch:
        parser.error("PyTorch cannot run an ONNX file: give --torch, or leave out the part int8")
    report.print_machine()
    fp32, int8 = map(open_onnx_model, (options.model, options.int8))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["COREWISE_CACHE"] = folder  # so that these tunings replace none of the user's
        for part in options.parts:
            report.save(f"vision-{part}", run_part(part, fp32, int8, options))


if __name__ == "__main__":
    main()
