"""Layers on a GPU change no bit of a model's logits, whatever else the engine does."""

import gc
import logging

import numpy as np
import pytest

from corewise import LLM, CorewiseError, EngineError
from corewise._engine import layer_split
from corewise._engine.api.loading import ModelSource
from corewise._engine.split_runner import SplitRunner
from corewise._gpu import device
from corewise._gpu.lowering import StepShape
from corewise._gpu.rates import GpuRates
from corewise._kernels import KV_FORMATS
from corewise._models.graph import CacheLayout
from support.engine import engine_of, held, start_watched, wait_until
from support.families import write_variant
from support.models import random_tokens, write_model
from support.vision import chat_logits, write_vision_model

PROMPT = random_tokens(290)


def remote_layers(llm):
    runner = engine_of(llm).runner
    return sum(map(len, runner._kv.layout.remote_groups)) if isinstance(runner, SplitRunner) else 0


def all_logits(llm, length):
    """Of a prompt, and of decoding after it."""
    prompt = PROMPT[:length]
    _, decoded = start_watched(llm, prompt, max_tokens=3, ignore_eos=True, temperature=0)()
    return np.concatenate([llm.logits(prompt), decoded])


def assert_equal_bits(folder, layers, length=70, logits=all_logits, **options):
    with LLM(folder, **options) as llm:
        expected = logits(llm, length)
    with LLM(folder, gpu_layers=layers, **options) as llm:
        assert remote_layers(llm) == layers
        np.testing.assert_array_equal(logits(llm, length), expected)


@pytest.mark.parametrize(("weights", "layers"), [("int4", 1), ("int8", 2)])
def test_micro_batches_and_several_segments(tiny_model, weights, layers):
    assert_equal_bits(tiny_model, layers, len(PROMPT), weights=weights)


@pytest.mark.parametrize(
    "name",
    ["qwen2-sliding", "qwen3", "gemma2", "gemma3_text", "phi3-long", "ministral3", "olmo2", "falcon-rw"],
)
def test_dense_families(tmp_path, name):
    assert_equal_bits(write_variant(tmp_path, name), 2)


def test_a_key_bias_too_large_for_a_byte(tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.self_attn.k_proj.bias"] *= 100

    folder = write_variant(tmp_path, "qwen2", edit=enlarge)
    assert_equal_bits(folder, 1, 150)
    with LLM(folder, gpu_layers=1) as llm:
        launchers = engine_of(llm).runner.layers.launchers
        assert any(
            "turned_back" in each.source for _, launcher in launchers for each in launcher(StepShape(1, 1))
        )


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_images_with_bidirectional_attention_or_mrope(tmp_path, name):
    folder = write_vision_model(tmp_path, name)
    assert_equal_bits(folder, 1, logits=lambda llm, _: chat_logits(llm), max_context=320)


def test_a_matrix_larger_than_a_buffer_is_cut_into_rows(tmp_path, monkeypatch):
    upload = layer_split.Kernels.upload
    monkeypatch.setattr("corewise._gpu.lowering._MOST_BUFFER_BYTES", 1)
    sizes = []
    monkeypatch.setattr(
        layer_split.Kernels, "upload", lambda *both: sizes.append(both[1].shape) or upload(*both)
    )
    assert_equal_bits(write_model(tmp_path, attention_bias=True), 1)
    assert {shape[0] for shape in sizes if len(shape) == 4} == {4}


def test_batches_the_prefix_cache_preemption_and_speculation(tiny_model):
    prompts = [PROMPT[:60], [*PROMPT[:50], 9], PROMPT[100:160], PROMPT[10:20] * 6]

    def start(llm, prompt):
        return start_watched(llm, prompt, max_tokens=35, ignore_eos=True, seed=1, temperature=0.3)

    with LLM(tiny_model, speculate="off", prefix_cache=False) as llm:
        expected = [start(llm, prompt)()[1] for prompt in prompts]
    page_bytes = CacheLayout(ModelSource.open(tiny_model).graph, KV_FORMATS["int8"]).page_bytes
    with LLM(tiny_model, gpu_layers=1, speculate=3, draft=tiny_model, kv_memory=10 * page_bytes) as llm:
        with held(llm):
            waits = [start(llm, prompt) for prompt in prompts]
        results = [wait() for wait in waits] + [start(llm, prompt)() for prompt in prompts[:2]]
        for (_, rows), right in zip(results, expected * 2, strict=False):
            np.testing.assert_array_equal(rows, right)
        assert engine_of(llm).scheduler.preemptions
        assert any(output.stats.cached_tokens % 64 for output, _ in results), "a page was copied"
        assert any(output.stats.acceptance_rate for output, _ in results)


def test_the_cpu_starts_on_a_prompt_before_it_has_all_of_it_back(tiny_model, monkeypatch):
    with LLM(tiny_model, gpu_layers=1) as llm:
        runner, events = engine_of(llm).runner, []
        receive, run = runner.gpu._receive, runner.team.run
        llm.logits(PROMPT[1:])  # compiles the program
        monkeypatch.setattr(runner.gpu, "_receive", lambda: events.append("gpu") or receive())
        monkeypatch.setattr(
            runner.team, "run", lambda program, **named: events.append(program) or run(program)
        )
        llm.logits(PROMPT)
    assert events == [runner._before] * 2 + ["gpu", runner._after] * 2 + [runner._sampling]


def test_a_profile_shows_the_wait(tiny_model):
    with LLM(tiny_model, gpu_layers=1) as llm, llm.profile() as profile:
        llm.generate(PROMPT[:5], max_tokens=3, ignore_eos=True)
    kernels = profile.as_dict()["decode"]["kernels"]
    assert kernels["waiting for the GPU"]["seconds"] > 0
    assert kernels["attention"]["gb_per_s"] > 0


@pytest.mark.parametrize(
    ("name", "options", "layers", "reason"),
    [
        (
            "qwen3_moe-mixed",
            {},
            1,
            "Layer 1 of {} will run on the CPU, as the GPU has no kernel for FusedMoE.",
        ),
        (
            "llama",
            {"weights": "bf16"},
            0,
            "Layers 0-1 of {} will run on the CPU, as the GPU runs int4 and int8",
        ),
        ("llama", {"kv": "fp16"}, 0, "the GPU's KV cache is int8, not fp16"),
    ],
)
def test_what_the_gpu_cannot_run_stays_on_the_cpu(tmp_path, caplog, name, options, layers, reason):
    folder = write_variant(tmp_path, name)
    with LLM(folder, gpu_layers=99, **options) as split, LLM(folder, **options) as whole:
        assert remote_layers(split) == layers
        assert np.array_equal(split.logits(PROMPT[:9]), whole.logits(PROMPT[:9]))
    assert reason.format(folder) in caplog.text


@pytest.mark.parametrize(
    ("rates", "layers"), [(GpuRates(1e13, 1e15, 0, 0), 2), (GpuRates(1e13, 1e15, 1e-3, 0), 0)]
)
def test_auto_follows_its_trial(tiny_model, monkeypatch, rates, layers):
    monkeypatch.setattr(layer_split, "measure_rates", lambda kernels: rates)
    with LLM(tiny_model, gpu_layers="auto") as llm:
        assert remote_layers(llm) == layers
        assert llm.generate(PROMPT[:5], max_tokens=2, ignore_eos=True).token_ids


def test_auto_finds_no_gain_on_a_software_adapter(gpu, tiny_model, caplog):
    if gpu.adapter.kind != "software":
        pytest.skip("this is a real GPU")
    with LLM(tiny_model, gpu_layers="auto") as llm:
        assert remote_layers(llm) == 0
    assert "was no faster in a short trial" in caplog.text


def test_without_the_extra_a_number_is_refused_and_auto_uses_the_cpu(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(device, "find_spec", lambda name: None)
    with pytest.raises(CorewiseError, match="Install corewise with its gpu extra"):
        LLM(tiny_model, gpu_layers=1)
    with LLM(tiny_model, gpu_layers="auto") as llm:
        assert remote_layers(llm) == 0
    assert "gpu extra" in caplog.text


def test_no_driver_and_no_such_adapter_are_clear_errors(gpu, tiny_model, monkeypatch, tmp_path):
    monkeypatch.setenv("COREWISE_GPU", "Voodoo")
    with pytest.raises(CorewiseError, match=r"COREWISE_GPU is 'Voodoo'.* one of: 0, "):
        LLM(tiny_model, gpu_layers="auto")
    if {each.backend for each in gpu.adapters} == {"Vulkan"}:
        for variable in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
            monkeypatch.setenv(variable, str(tmp_path / "none.json"))
        with pytest.raises(CorewiseError, match="No GPU was found"):
            LLM(tiny_model, gpu_layers=1)


def test_too_little_memory_is_refused_before_any_weight_is_read(tiny_model, monkeypatch):
    monkeypatch.setattr(device.Gpu, "room_bytes", lambda self, enough: 1000)
    monkeypatch.delattr("corewise._engine.api.loading._load")
    with pytest.raises(CorewiseError, match=r"on the GPU .* has room for 1\.0 kB\. Lower gpu_layers to 0"):
        LLM(tiny_model, gpu_layers=2)


def test_a_lost_device_ends_only_its_own_model(tiny_model, llm, caplog):
    before = llm.logits(PROMPT[:9])
    with LLM(tiny_model, gpu_layers=1) as lost, LLM(tiny_model, gpu_layers=1) as other:
        engine_of(lost).runner.gpu.process.kill()  # as wgpu does to it
        for _ in range(2):
            with pytest.raises(EngineError, match=r"The GPU has failed \(its process"):
                lost.logits(PROMPT[:9])
        assert np.array_equal(other.logits(PROMPT[:9]), before)
    assert np.array_equal(llm.logits(PROMPT[:9]), before)
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]


def test_the_gpus_process_ends_with_its_model(tiny_model):
    llm = LLM(tiny_model, gpu_layers=1)
    process = engine_of(llm).runner.gpu.process
    del llm
    gc.collect()
    wait_until(lambda: process.poll() is not None)
    assert process.returncode == 0
