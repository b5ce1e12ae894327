"""Saved models for tests, and the version-1 fixture: `PYTHONPATH=tests python -m support.saved_files`.

Once a release has written version 1, the fixture stands for users' files, and must never be made again.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import xxhash

from corewise import LLM, __version__
from corewise._engine.api.loading import ModelSource
from corewise._kernels import trusted_isa
from corewise._kernels.formats import FORMATS, INT8
from corewise._models.convert import WeightLoader, save_model
from corewise._models.graph import QuantSpec
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.models import random_tokens, write_model

FIXTURE = Path(__file__).with_name("version_1.safetensors")
FIXTURE_LOGITS = FIXTURE.with_suffix(".npy")
TOKENS = random_tokens(12)


def save(folder, path, recipe="int4", *, choose_forms=None, **keywords):
    model = ModelSource.open(folder)
    quant_specs = (
        choose_forms(model.graph)
        if choose_forms
        else WeightLoader(model.checkpoint, model.graph, recipe).quant_specs
    )
    with Team(trusted_isa(), detect_topology(), threads=1) as team:
        save_model(
            path,
            model.checkpoint,
            model.graph,
            model.tokenizer,
            team,
            recipe=recipe,
            quant_specs=quant_specs,
            **keywords,
        )
    return path


def logits(model, **settings):
    with LLM(model, threads=1, **settings) as llm:
        return llm.logits(TOKENS)


def split(data):
    """The header, with the JSON in its metadata parsed, and the data."""
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    metadata = header["__metadata__"]
    metadata |= {key: json.loads(text) for key, text in metadata.items() if text.startswith("{")}
    return header, bytearray(data[start:])


def join(header, data):
    """A file with the right checksums, made as docs/file-format.md says and not by our own writer."""
    chunks = (data[start : start + (4 << 20)] for start in range(0, len(data), 4 << 20))
    metadata = {k: v if isinstance(v, str) else json.dumps(v) for k, v in header["__metadata__"].items()}
    metadata["data_checksum"] = xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, chunks)))
    text = json.dumps(header | {"__metadata__": metadata}, separators=(",", ":")).encode()
    opening, rest = (text + b" " * (-(8 + len(text)) % 64)).split(metadata["header_checksum"].encode())
    text = opening + xxhash.xxh3_128_hexdigest(rest).encode() + rest
    return len(text).to_bytes(8, "little") + text + data


def _every_format(graph):
    """The later formats, which have groups, get the matrices that are two groups wide."""
    layers = [matrix for matrix in graph.matrices if matrix.role == "layer"]
    formats = [format for format in reversed(FORMATS.values()) if format is not INT8]
    chosen = dict(zip(sorted(layers, key=lambda matrix: -matrix.width), formats, strict=False))
    return lambda matrix, _: QuantSpec(chosen.get(matrix, INT8))


def write_fixture():
    sizes = {"head_dim": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    layers = -(-(len(FORMATS) - 1) // 4)
    with tempfile.TemporaryDirectory() as name:
        folder = write_model(
            Path(name, "tiny"), num_hidden_layers=layers, attention_bias=True, mlp_bias=True, **sizes
        )
        save(
            folder,
            FIXTURE,
            "mixed",
            choose_forms=_every_format,
            origin={"corewise": __version__},
            replace=True,
        )
    np.save(FIXTURE_LOGITS, logits(FIXTURE, kv="fp32").astype(np.float16))


if __name__ == "__main__":
    write_fixture()
