import os
import threading
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from queue import Queue

import numpy as np
import pytest

from corewise import CorewiseError, EngineError
from corewise._cnn.batcher import DynamicBatcher
from corewise._cnn.engines import InferenceInstance, compile_openvino
from corewise._cnn.loading import open_onnx_model
from corewise._cnn.profile import profile
from corewise._cnn.runtimes import installed_engines
from corewise._cnn.settings import CnnSettings
from corewise._runtime.placement import place
from corewise._runtime.topology import detect_topology
from support.cnn_zoo import CLASSIFIERS, Net
from support.cnns import tiny_cnn
from support.engine import wait_until

needs_two_cores = pytest.mark.skipif(
    detect_topology().threads < 2 or not detect_topology().can_pin, reason="needs two cores to pin to"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_onnx_model(tiny_cnn(tmp_path_factory.mktemp("cnn") / "tiny.onnx"))


def thread_masks():
    """The affinity mask of each of this process's threads, by thread id."""
    masks = {}
    for task in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):  # it has just ended
            masks[int(task.name)] = frozenset(os.sched_getaffinity(int(task.name)))
    return masks


def test_a_batch_starts_when_it_is_full_or_the_window_ends(model):
    batches, samples = Queue(), model.noise(4)
    with DynamicBatcher(
        model, CnnSettings("onnxruntime", "fp32", 1, 1, 3), window_s=3600, on_batch=batches.put
    ) as batcher:
        futures = [batcher.submit(sample) for sample in samples]
        assert (batches.get(timeout=60).size, batcher.waiting) == (3, 1)
    assert futures[3].cancelled()
    with DynamicBatcher(
        model, CnnSettings("onnxruntime", "fp32", 1, 1, 3), window_s=0.02, on_batch=batches.put
    ) as batcher:
        assert batcher.submit(samples[1]).result(60) == pytest.approx(futures[1].result(), abs=1e-5)
    assert batches.get().waits_s[0] >= 0.02


def test_cancelled_samples_are_not_run_and_a_failure_costs_one_batch(model, monkeypatch):
    go, sizes, run = threading.Event(), [], InferenceInstance.run

    def running(instance, samples):
        sizes.append(len(samples))
        if go.wait(60) and len(sizes) == 1:
            raise CorewiseError("It broke.")
        return run(instance, samples)

    monkeypatch.setattr(InferenceInstance, "run", running)
    with DynamicBatcher(model, CnnSettings("onnxruntime", "fp32", 1, 1, 8)) as batcher:
        first = batcher.submit(model.noise(1)[0])
        wait_until(lambda: sizes)
        others = [batcher.submit(sample) for sample in model.noise(3)]
        others[0].cancel()
        go.set()
        assert (str(first.exception(60)), others[2].result(60).shape, sizes) == ("It broke.", (10,), [1, 2])


def in_one_batch(model, samples):
    with DynamicBatcher(
        model, CnnSettings("onnxruntime", "fp32", 1, 1, len(samples)), window_s=3600
    ) as batcher:
        futures = [batcher.submit(sample) for sample in samples]
        return [future.exception(60) or future.result().tolist() for future in futures]


def test_a_sample_that_the_engine_refuses_fails_alone(tmp_path, capfd):
    net = Net("y = Gather(I(10, 11, 12), x)", "int64[n, 1] x", "int64[n, 1] y")
    first, bad, last = in_one_batch(open_onnx_model(net.save(tmp_path / "a.onnx")), np.array([[2], [7], [0]]))
    assert (first, last, capfd.readouterr().err) == ([12], [10], "")
    assert type(bad) is CorewiseError


def test_a_model_that_fails_on_batches_blames_no_sample(tmp_path):
    model = open_onnx_model(CLASSIFIERS["built_in_batch"].save(tmp_path / "a.onnx"))
    for error in in_one_batch(model, model.noise(2)):
        assert isinstance(error, EngineError)
        assert "use a batch of 1" in str(error)


@needs_two_cores
@pytest.mark.parametrize("engine", installed_engines())
def test_instances_run_at_once_and_share_what_waits(model, monkeypatch, engine):
    both, run = threading.Barrier(2), InferenceInstance.run

    def running(instance, samples):
        both.wait(60)
        return run(instance, samples)

    before = os.sched_getaffinity(0)
    with DynamicBatcher(model, CnnSettings("onnxruntime", "fp32", 1, 1, 1)) as batcher:
        wanted = [batcher.submit(sample).result(60) for sample in model.noise(2)]
    monkeypatch.setattr(InferenceInstance, "run", running)
    with DynamicBatcher(model, CnnSettings(engine, "fp32", 1, 2, 8)) as batcher:
        wait_until(lambda: batcher._idle == 2)
        with batcher._changed:
            futures = [batcher.submit(sample) for sample in model.noise(2)]
        assert np.allclose([future.result(60) for future in futures], wanted, atol=1e-4)
    assert os.sched_getaffinity(0) == before


@needs_two_cores
@pytest.mark.parametrize("engine", installed_engines())
def test_two_instances_compute_on_different_cores(model, engine):
    """OpenVINO pins its streams' threads only while they compute, so the masks are sampled under load."""
    before, seen, samples = thread_masks(), set(), model.noise(64)

    def has_seen_disjoint_masks():
        futures = [batcher.submit(sample) for sample in samples]
        while True:
            seen.update(thread_masks().items() - before.items())
            if all(future.done() for future in futures):
                return any(a != b and not ours & theirs for (a, ours), (b, theirs) in combinations(seen, 2))

    with DynamicBatcher(model, CnnSettings(engine, "fp32", 1, 2, 8)) as batcher:
        wait_until(has_seen_disjoint_masks)


@needs_two_cores
@pytest.mark.skipif("openvino" not in installed_engines(), reason="needs OpenVINO")
def test_openvino_has_a_stream_for_each_instance(model):
    assert compile_openvino(model, CnnSettings("openvino", "fp32", 1, 2, 8)).get_property("NUM_STREAMS") == 2


@pytest.mark.parametrize("engine", installed_engines())
def test_a_profile_tells_the_kinds_of_convolution_apart(model, engine):
    ops = [op for op in profile(model, CnnSettings(engine, "fp32", 1, 1, 2), runs=2) if "Conv" in op.op]
    assert [op.kind for op in ops] == ["other", "1x1", "depthwise", "1x1", "3x3"]
    assert all(op.is_float and op.seconds >= 0 for op in ops)


@needs_two_cores
def test_an_instance_with_a_thread_for_each_core_pins_them_all(model):
    cores, before = place(detect_topology()).topology.cores, thread_masks()
    with DynamicBatcher(model, CnnSettings("onnxruntime", "fp32", len(cores), 1, 1)) as batcher:
        batcher.submit(model.noise(1)[0]).result(60)
        wait_until(
            lambda: all(
                set(core) in map(thread_masks().get, thread_masks().keys() - before) for core in cores
            )
        )
