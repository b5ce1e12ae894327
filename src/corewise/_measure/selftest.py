"""Whether the kernels are right on this machine: a tiny random Llama through `LLM`, against plain NumPy."""

import io
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._engine.api.llm import LLM
from corewise._errors import CorewiseError
from corewise._models.families import FAMILIES, record
from corewise._models.graph import Graph, NumpyReference
from corewise._runtime.placement import place
from corewise._runtime.topology import detect_topology
from corewise._text.backend import BYTE_LEVEL_ALPHABET

_Floats = NDArray[np.float32]
_ALL = slice(None)

_CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
_PROMPT_LENGTHS = (150, 5, 1)
"""The first takes the kernels' path for prefill, across pages, and the others their paths for decoding."""

_CASES = (("fp32", "fp32", 1e-4), ("int4", "int8", 0.4))
"""Weights, KV, and the error allowed. Four bits cost these random weights 0.3; unrelated logits give 1.4."""


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def self_test() -> list[Check]:
    """Changes the environment while it runs, so no other thread may be loading a model."""
    graph = record(PretrainedConfig.parse(ConfigReader(_CONFIG, "the self-test's config"), FAMILIES))
    random = np.random.default_rng(0)
    tensors = _random_tensors(graph, random)
    prompts = [random.integers(graph.vocab_size, size=length).tolist() for length in _PROMPT_LENGTHS]
    expected = NumpyReference(lambda name, rows=_ALL: tensors[name][rows], prompts).run(graph.logits)
    try:
        with _scratch_folder() as folder:
            _write_model(folder, tensors)
            return [check for case in _CASES for check in _compare(folder, prompts, expected, *case)]
    except OSError as error:
        return [Check("writing the test model", False, f"{error}. Set TMPDIR to a writable folder.")]


def _compare(
    model: Path, prompts: list[list[int]], expected: _Floats, weights: str, kv: str, tolerance: float
) -> list[Check]:
    def logits(threads: int) -> _Floats:
        with LLM(model, weights=weights, kv=kv, threads=threads) as llm:
            return np.concatenate([llm.logits(prompt) for prompt in prompts])

    name, threads = f"{weights} weights, {kv} KV", max(2, place(detect_topology()).topology.threads)
    try:
        shared, alone = logits(threads), logits(1)
    except CorewiseError as failure:
        return [Check(name, False, str(failure))]
    error = float(np.linalg.norm(shared - expected) / np.linalg.norm(expected))
    differing = np.count_nonzero(shared.view(np.uint32) != alone.view(np.uint32))
    return [
        Check(
            f"{name}: against NumPy", error <= tolerance, f"relative error {error:.2g}, limit {tolerance:g}"
        ),
        Check(
            f"{name}: 1 and {threads} threads",
            not differing,
            f"{differing:,} of {alone.size:,} logits differ",
        ),
    ]


def _random_tensors(graph: Graph, random: np.random.Generator) -> dict[str, _Floats]:
    """The embedding is small beside what the blocks add, so that a fault in any of them shows."""

    def draw(shape: tuple[int, ...]) -> NDArray[np.float64]:
        return (
            random.uniform(0.5, 1.5, shape) if len(shape) == 1 else random.normal(0, shape[1] ** -0.5, shape)
        )

    return {weight.name: draw(weight.shape).astype(np.float32) for weight in graph.weights}


def _write_model(folder: Path, tensors: Mapping[str, _Floats]) -> None:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {letter: index for index, letter in enumerate(BYTE_LEVEL_ALPHABET)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "model.safetensors").write_bytes(_safetensors(tensors))


def _safetensors(tensors: Mapping[str, _Floats]) -> bytes:
    entries, data = {}, b""
    for name, tensor in tensors.items():
        span = [len(data), len(data) + tensor.nbytes]
        entries[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": span}
        data += tensor.astype("<f4").tobytes()
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + data


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """It stands in for the cache too, so that the compiler is really tested and nothing is left behind."""
    previous = os.environ.get("COREWISE_CACHE")
    with tempfile.TemporaryDirectory(prefix="corewise-") as folder, redirect_stderr(io.StringIO()):
        os.environ["COREWISE_CACHE"] = folder
        try:
            yield Path(folder)
        finally:
            if previous is None:
                del os.environ["COREWISE_CACHE"]
            else:
                os.environ["COREWISE_CACHE"] = previous
