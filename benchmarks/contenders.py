"""Engines that can be timed on the same work. Every run has fresh random prompts and ignores end tokens."""

import json
import os
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from benchmarks.baseline import THREADS, gguf, run
from corewise import LLM

_random = np.random.default_rng()

_BENCH_SPELLINGS = {"--no-repack": ("--repack", 0)}
_WARM_UP_TOKENS = 32


class Work(NamedTuple):
    prompt: int
    new: int
    sequences: int = 1

    def prompts(self) -> list[list[int]]:
        return _random.integers(100, 30_000, (self.sequences, self.prompt)).tolist()


Rates = dict[str, float]
"""Tokens per second over all sequences, for `prefill` and `decode`."""


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def measure(self, work: Work) -> Rates: ...


class Corewise:
    name = "corewise"

    def __init__(self, model: str, weights: str, work: Work) -> None:
        # As in llama-batched-bench, all of a batch's prompts go first, so that decode is timed on its own.
        together = {"max_batch_tokens": work.prompt * work.sequences} if work.sequences > 1 else {}
        self.llm = LLM(model, weights=weights, prefix_cache=False, speculate="off", **together)
        self.measure(work)

    def measure(self, work: Work) -> Rates:
        outputs = self.llm.generate(work.prompts(), max_tokens=work.new + 1, ignore_eos=True)
        return {
            "prefill": work.prompt * work.sequences / max(output.stats.ttft_s for output in outputs),
            "decode": sum(output.stats.tokens_per_s or 0 for output in outputs),
        }


@dataclass(frozen=True)
class Llama:
    """llama.cpp or a fork of it. `llama-batched-bench` is expected beside `llama-bench`."""

    bench: Path
    model: str
    format: str
    flash: bool = True
    kv: str = "f16"
    switches: tuple[str, ...] = ()
    """Flags that only some forks have, as `llama-batched-bench` spells them."""

    @property
    def name(self) -> str:
        return " ".join(
            [self.format, f"-fa {self.flash:d}", f"-ctk {self.kv} -ctv {self.kv}", *self.switches]
        )

    def measure(self, work: Work) -> Rates:
        common = ["-m", gguf(self.model, self.format), "-t", THREADS, "-ctk", self.kv, "-ctv", self.kv]
        if work.sequences == 1 and (work.prompt == 1 or not work.new):
            prompts: list[object] = [0 if work.new else work.prompt]
            if not work.new and "--no-warmup" in _help(self.bench):  # its own would be the whole prompt again
                prompts = [f"{_WARM_UP_TOKENS},{work.prompt}", "--no-warmup"]
            sizes = ["-p", *prompts, "-n", work.new, "-r", 1, "-o", "json"]
            switches = [
                word for switch in self.switches for word in _BENCH_SPELLINGS.get(switch, (switch, 1))
            ]
            text = run(self.bench, *common, *sizes, "-fa", int(self.flash), *switches)
            rate = json.loads(re.findall(r'"avg_ts": ([\d.]+)', text)[-1])
            return {"decode" if work.new else "prefill": rate}
        sizes = ["-npp", work.prompt, "-ntg", work.new, "-npl", work.sequences]
        context = ["-c", work.sequences * (work.prompt + work.new + 255) // 256 * 256]
        flags = ["-fa", "on" if self.flash else "off", *self.switches]
        text = run(self.bench.with_name("llama-batched-bench"), *common, *sizes, *context, *flags)
        row = re.search(rf"^\|\s+{work.prompt} \|.*$", text, re.MULTILINE).group().split("|")
        return {"prefill": float(row[6]), "decode": float(row[8])}


def weight_settings(bench: Path, model: str, formats: list[str]) -> list[Llama]:
    """Each format with and without repacking, which helps some and hurts others."""
    repacks = [(), ("-rtr",) if "-rtr, " in _help(bench) else ("--no-repack",)]
    return [Llama(bench, model, format, switches=switches) for format in formats for switches in repacks]


def flag_settings(base: Llama, work: Work) -> list[Llama]:
    """The KV type matters only where there are some hundreds of keys to read."""
    variants = [base, replace(base, flash=False)]
    if work.prompt >= 512:
        variants.append(replace(base, kv="q8_0"))
    if "-thp, " in _help(base.bench):  # huge pages
        variants.append(replace(base, switches=(*base.switches, "-thp")))
    return variants


@cache
def _help(bench: Path) -> str:
    return run(bench, "--help")


class OpenVino:
    name = "Q4_0 GGUF"

    def __init__(self, model: str) -> None:
        os.environ.setdefault("CI", "true")  # which switches its telemetry off
        import openvino_genai

        self._pipeline = openvino_genai.LLMPipeline(
            str(gguf(model, "Q4_0")), "CPU", INFERENCE_NUM_THREADS=THREADS
        )
        self._warmed: set[Work] = set()

    def measure(self, work: Work) -> Rates:
        import openvino
        import openvino_genai

        if work not in self._warmed:  # it compiles for each new shape
            short = Work(min(work.prompt, 512 // work.sequences), min(work.new, 4), work.sequences)
            self._warmed |= {work, short}
            for _ in range(2):
                self.measure(short)
        tokens = np.array(work.prompts())
        ids = openvino_genai.TokenizedInputs(openvino.Tensor(tokens), openvino.Tensor(np.ones_like(tokens)))
        metrics = self._pipeline.generate(ids, max_new_tokens=work.new + 1, ignore_eos=True).perf_metrics
        steps_ms = metrics.raw_metrics.m_new_token_times[-work.new - 1 :]
        decode_s = (steps_ms[-1] - steps_ms[0]) / 1e3
        return _rates(work, metrics.get_generate_duration().mean / 1e3 - decode_s, decode_s)


class Transformers:
    name = "bf16"

    def __init__(self, model: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(THREADS)
        self._model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        self.measure(Work(16, 2))

    def measure(self, work: Work) -> Rates:
        import torch

        ids, past, times = torch.tensor(work.prompts()), None, [perf_counter()]
        with torch.inference_mode():
            for _ in range(work.new + 1):
                result = self._model(ids, past_key_values=past, use_cache=True, logits_to_keep=1)
                ids, past = result.logits.argmax(-1), result.past_key_values
                times.append(perf_counter())
        return _rates(work, times[1] - times[0], times[-1] - times[1])


def _rates(work: Work, prefill_s: float, decode_s: float) -> Rates:
    decode = work.sequences * work.new / decode_s if work.new else 0.0
    return {"prefill": work.sequences * work.prompt / prefill_s, "decode": decode}
