"""Saving models in tests, and taking a saved file apart."""

import json
from pathlib import Path

import xxhash

from corewise import LLM
from corewise._engine.api.loading import ModelSource
from corewise._kernels import trusted_isa
from corewise._models.convert import WeightLoader, save_model
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.models import random_tokens

VERSION_1 = Path(__file__).with_name("version_1")
"""Files as releases wrote them. They stand for users' files, so they must never be written again."""
FIXTURE = VERSION_1 / "all_formats.safetensors"
TOKENS = random_tokens(12)


def save(folder, path, recipe="int4", *, quant_specs=None, **keywords):
    model = ModelSource.open(folder)
    quant_specs = quant_specs or WeightLoader(model.checkpoint, model.graph, recipe).quant_specs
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
