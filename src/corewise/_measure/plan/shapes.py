"""A model's config and graph, from a preset, a config.json or a model's name. No weight is read."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from corewise._checkpoints import Checkpoint, PretrainedConfig
from corewise._checkpoints.links import parse_link
from corewise._checks import ConfigReader
from corewise._engine.api.loading import ModelSource
from corewise._errors import CorewiseError
from corewise._files import is_file, read_json
from corewise._models.families import FAMILIES, record
from corewise._models.graph import Graph


def _opt(hidden: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "opt",
        "vocab_size": 50_272,
        "max_position_embeddings": 2048,
        "hidden_size": hidden,
        "ffn_dim": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def llama_config(hidden: int, inner: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    """With Llama 2's vocabulary and context."""
    return {
        "model_type": "llama",
        "vocab_size": 32_000,
        "max_position_embeddings": 4096,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-5,
    }


_LLAMA3 = {"vocab_size": 128_256, "max_position_embeddings": 8192, "rope_theta": 500_000.0}

MODEL_PRESETS = {
    "opt-1.3b": _opt(2048, 24, 32),
    "opt-2.7b": _opt(2560, 32, 32),
    "opt-6.7b": _opt(4096, 32, 32),
    "opt-13b": _opt(5120, 40, 40),
    "opt-30b": _opt(7168, 48, 56),
    "opt-66b": _opt(9216, 64, 72),
    "llama2-7b": llama_config(4096, 11_008, 32, 32, 32),
    "llama2-13b": llama_config(5120, 13_824, 40, 40, 40),
    "llama2-70b": llama_config(8192, 28_672, 80, 64, 8),
    "llama3-8b": llama_config(4096, 14_336, 32, 32, 8) | _LLAMA3,
    "llama3-70b": llama_config(8192, 28_672, 80, 64, 8) | _LLAMA3,
}
"""Each model's config.json, without the keys that the family's defaults supply."""


class ModelShape(NamedTuple):
    name: str
    config: PretrainedConfig
    graph: Graph
    checkpoint: Checkpoint | None = None
    """None for a preset or a bare config, which have neither weights nor a tokenizer."""


def open_shape(model: str, revision: str | None = None) -> ModelShape:
    """A path on disk takes precedence over a preset of the same name."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib's raises on an unknown user)
    exists = os.path.exists(path)  # noqa: PTH110
    if not exists and model.lower() in MODEL_PRESETS:
        fields = ConfigReader(MODEL_PRESETS[model.lower()], model)
    elif path.suffix.lower() == ".json" and not os.path.isdir(path) and (exists or not parse_link(model)):  # noqa: PTH112
        fields = ConfigReader(read_json(path), model)
    elif is_file(path / "config.json") and _has_only_small_files(path):
        fields = ConfigReader(read_json(path / "config.json"), str(path / "config.json"))
    else:
        return _of_model(model, revision, may_be_preset=not exists and "/" not in model)
    if revision is not None:
        raise CorewiseError(f"{model} is not on the hub, so it has no revisions. Leave out the revision.")
    config = PretrainedConfig.parse(fields, FAMILIES)
    return ModelShape(model, config, record(config))


def _has_only_small_files(folder: Path) -> bool:
    return not any(file.suffix in (".safetensors", ".bin", ".gguf") for file in folder.glob("*"))


def _of_model(name: str, revision: str | None, *, may_be_preset: bool) -> ModelShape:
    try:
        model = ModelSource.open(name, revision)
    except CorewiseError as error:
        if may_be_preset:
            raise CorewiseError(f"{error} The presets are {', '.join(MODEL_PRESETS)}.") from None
        raise
    return ModelShape(model.checkpoint.name, model.checkpoint.config, model.graph, model.checkpoint)
