"""Whether the kernels are right on this machine: a tiny random Llama through `LLM`, against plain NumPy."""

import io
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._engine.api.llm import LLM
from corewise._engine.api.loading import ModelSource
from corewise._errors import CorewiseError
from corewise._kernels import (
    MatmulInput,
    PackedInput,
    matmul,
    packed_input_layout,
    rotation_block,
    trusted_isa,
)
from corewise._kernels.formats import PANEL
from corewise._models.convert import WeightLoader
from corewise._models.families import FAMILIES, record
from corewise._models.graph import Graph, NumpyReference, PackedStack
from corewise._runtime.memory import allocate
from corewise._runtime.placement import place
from corewise._runtime.team import Program, Team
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

# Limits on the relative L2 error. Logits are held to them prompt by prompt, or prefill would hide decoding.
_FLOAT_LIMIT = 1e-4
"""Only the order of sums differs from NumPy's."""
_ROUNDING_LIMIT = 0.12
"""Of a matrix against its original. Four bits cost normally distributed weights 0.08 to 0.09."""
_INT8_LIMIT = 0.06
"""Against NumPy on the dequantized weights, which leaves the 0.03 that int8 activations and KV cost."""


@dataclass(frozen=True)
class SelfTestResult:
    name: str
    passed: bool
    detail: str


def self_test(*, has_gpu: bool = False) -> list[SelfTestResult]:
    """Changes the environment while it runs, so no other thread may be loading a model."""
    graph = record(PretrainedConfig.parse(ConfigReader(_CONFIG, "the self-test's config"), FAMILIES))
    random = np.random.default_rng(0)
    tensors = _random_tensors(graph, random)
    prompts = [random.integers(graph.vocab_size, size=length).tolist() for length in _PROMPT_LENGTHS]
    try:
        with _scratch_folder() as folder:
            _write_model(folder, tensors)
            model = _TestModel(
                folder, graph, tensors, prompts, max(2, place(detect_topology()).topology.threads)
            )
            return [
                *_unless_refused("fp32 weights", model.test_fp32),
                *_unless_refused("int4 weights", model.test_int4),
                *(_unless_refused("GPU", model.test_gpu) if has_gpu else ()),
            ]
    except OSError as error:
        return [SelfTestResult("writing the test model", False, f"{error}. Set TMPDIR to a writable folder.")]


def _unless_refused(name: str, test: Callable[[], list[SelfTestResult]]) -> list[SelfTestResult]:
    try:
        return test()
    except CorewiseError as failure:
        return [SelfTestResult(name, False, str(failure))]


class _TestModel(NamedTuple):
    folder: Path
    graph: Graph
    tensors: Mapping[str, _Floats]
    prompts: list[list[int]]
    threads: int

    def test_fp32(self) -> list[SelfTestResult]:
        return self._test_logits("fp32", "fp32", self.tensors, _FLOAT_LIMIT)

    def test_int4(self) -> list[SelfTestResult]:
        """Rounding to four bits moves the logits by 0.3, which would hide a fault. So it is tested apart."""
        source = ModelSource.open(self.folder)
        with Team(trusted_isa(), detect_topology(), self.threads) as team:
            weights = WeightLoader(source.checkpoint, source.graph, "int4").load(source.tokenizer, team)
            matrices = [piece for stack in source.graph.stacks for piece in weights.pieces(stack)]
            by_format = {matrix.format.name: matrix for matrix in matrices}
            products = [pair for matrix in by_format.values() for pair in _exact_products(matrix, team)]
        restored = {name: values for matrix in matrices for name, values in _dequantize(matrix).items()}
        originals = [(values, self.tensors[name]) for name, values in restored.items()]
        return [
            _compare("int4 weights: against the originals", originals, _ROUNDING_LIMIT),
            _compare("int4 matmul: against NumPy", products, _FLOAT_LIMIT),
            *self._test_logits("int4", "int8", {**self.tensors, **restored}, _INT8_LIMIT),
        ]

    def test_gpu(self) -> list[SelfTestResult]:
        """Every bit should be the CPU's. A driver that rounds otherwise still passes, within int8's error."""
        expected, actual = (self._logits(weights="int4", gpu_layers=layers) for layers in (0, 2))
        result = _compare("int4 on the GPU: against the CPU", zip(actual, expected, strict=True), _INT8_LIMIT)
        return [replace(result, detail=f"{result.detail}; {_differences(actual, expected)[1]}")]

    def _logits(self, **options: Any) -> list[_Floats]:
        with LLM(self.folder, **options) as llm:
            return [llm.logits(prompt) for prompt in self.prompts]

    def _test_logits(
        self, weights: str, kv: str, tensors: Mapping[str, _Floats], limit: float
    ) -> list[SelfTestResult]:
        def expected(prompt: list[int]) -> _Floats:
            return NumpyReference(lambda name, rows=_ALL: tensors[name][rows], [prompt]).run(
                self.graph.logits
            )

        name = f"{weights} weights, {kv} KV"
        parallel, serial = (self._logits(weights=weights, kv=kv, threads=each) for each in (self.threads, 1))
        return [
            _compare(
                f"{name}: against NumPy", zip(parallel, map(expected, self.prompts), strict=True), limit
            ),
            SelfTestResult(f"{name}: 1 and {self.threads} threads", *_differences(parallel, serial)),
        ]


def _differences(a: list[_Floats], b: list[_Floats]) -> tuple[bool, str]:
    """Whether all bits are equal, and words for it."""
    differs = np.concatenate(a).view(np.uint32) != np.concatenate(b).view(np.uint32)
    return not differs.any(), f"{differs.sum():,} of {differs.size:,} logits differ"


def _compare(name: str, pairs: Iterable[tuple[_Floats, _Floats]], limit: float) -> SelfTestResult:
    """By the worst of the `(actual, expected)` pairs. A NaN fails."""
    error = float(np.max([np.linalg.norm(actual - exact) / np.linalg.norm(exact) for actual, exact in pairs]))
    return SelfTestResult(name, error <= limit, f"relative error {error:.2g}, limit {limit:g}")


def _exact_products(packed: PackedStack, team: Team) -> Iterator[tuple[_Floats, _Floats]]:
    """The kernel's product and NumPy's, for inputs that quantize to int8 without error."""
    (rows, width), capacity = packed.stack[0].padded_shape, max(_PROMPT_LENGTHS)
    codes = np.random.default_rng(0).integers(-127, 128, (capacity, width)).astype(np.float32)
    codes[:, 0] = 127  # so that each row's scale is 1
    x = codes @ _hadamard(width) / np.float32(rotation_block(width))  # the kernel rotates these back to codes
    layout = packed_input_layout(packed.format, width, tokens=capacity, threads=team.size)
    out, count = np.zeros((capacity, rows), np.float32), np.zeros(1, np.int64)
    source = MatmulInput(x, channels=np.ones(width, np.float32))
    arguments = out, source, PackedInput(**allocate(layout)), count, packed.arrays, None, None
    program = Program([matmul.bind(team.isa, *arguments, format=packed.format, width=width)])
    expected = codes @ packed.format.dequantize(packed.arrays).T
    for tokens in _PROMPT_LENGTHS:
        out[:], count[0] = 0, tokens
        team.run(program)
        yield out[:tokens].copy(), expected[:tokens]


def _dequantize(packed: PackedStack) -> dict[str, _Floats]:
    """Each fused part of a matrix by its name, with the rotation and the channel scaling undone."""
    (matrix,) = packed.stack
    assert packed.channels is not None
    rotated = packed.format.dequantize(packed.arrays)
    rows = (rotated @ _hadamard(rotated.shape[1]) * packed.channels)[: matrix.rows, : matrix.width]
    if matrix.gated:  # gate and up alternate panel by panel
        rows = rows.reshape(-1, 2, PANEL, matrix.width).swapaxes(0, 1).reshape(rows.shape)
    parts = np.split(rows, np.cumsum(matrix.heights)[:-1])
    return {part.weight.name: values for part, values in zip(matrix.parts, parts, strict=True)}


def _hadamard(width: int) -> _Floats:
    """`[width, width]`, block-diagonal and not normalised, as the kernels rotate."""
    block = np.ones((1, 1))
    while len(block) < rotation_block(width):
        block = np.block([[block, block], [block, -block]])
    return np.kron(np.eye(width // len(block)), block).astype(np.float32)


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
    """Also the cache folder meanwhile, so that every kernel is compiled afresh and nothing is left behind."""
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
