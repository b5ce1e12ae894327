"""What surrounds an embedding model's or a reranker's transformer: prompts, pooling and the last layers.

A folder says so in sentence-transformers' files, and a GGUF in its metadata.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from corewise import _checks as check
from corewise._checkpoints.checkpoint import Checkpoint, TransformersCheckpoint
from corewise._checkpoints.kinds import (
    MODULES,
    SETTINGS,
    TRANSFORMER_SETTINGS,
    module_type,
    read_modules,
    read_optional,
)
from corewise._checkpoints.rope import MAX_POSITIONS
from corewise._checkpoints.shards import Shards
from corewise._checkpoints.tensors import QuantizedTensor, StoredFormat, Tensors
from corewise._checks import ConfigReader
from corewise._errors import CorewiseError

_MAX_FEATURES = 2**16
_FOLDER = re.compile(r"\w[\w.-]*", re.ASCII)
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each mode's key in older files, in the order in which several are concatenated."""
_ACTIVATIONS = {
    "Identity": None,
    **{name: name.lower() for name in ("Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")},
}


class Dense(NamedTuple):
    path: str
    """Of its `.weight` and `.bias` among the model's tensors."""
    inputs: int
    outputs: int
    has_bias: bool = False
    activation: str | None = None


@dataclass(frozen=True)
class Pipeline:
    pooling: tuple[str, ...] = ("mean",)
    """In sentence-transformers' names. The results of several lie side by side."""
    pools_prompt: bool = True
    layers: tuple[Dense | None, ...] = ()
    """What follows the pooling, in order. None scales the vector to unit length."""
    dimensions: int | None = None
    """How many leading dimensions are kept, if not all."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    max_tokens: int | None = None
    lowercases: bool = False
    applies_sigmoid: bool = True
    """To a reranker's logit."""
    answer_ids: tuple[int, ...] = ()
    """For a language model that reranks: the tokens for yes and, unless only that logit counts, for no."""
    uses_chat_template: bool = False
    """Whether a reranker's query and document are messages with those roles."""
    weight_files: Mapping[str, str] = field(default_factory=dict)
    """The file of each dense layer that has one of its own, by the prefix of its tensors' names."""

    @property
    def normalizes(self) -> bool:
        return self.layers[-1:] == (None,)


def read_pipeline(checkpoint: Checkpoint) -> Pipeline:
    if isinstance(checkpoint, TransformersCheckpoint):
        return _from_files(checkpoint)
    # A GGUF does not say whether its model normalizes, and llama.cpp and Ollama always do.
    dense = (Dense(*each) for each in checkpoint.config.get("dense_layers", ()))
    return Pipeline((checkpoint.config.get("pooling_mode", "mean"),), layers=(*dense, None))


def _from_files(checkpoint: TransformersCheckpoint) -> Pipeline:
    def read(file: str) -> ConfigReader:
        return read_optional(checkpoint.name, checkpoint.source, file)

    transformer, settings = read(TRANSFORMER_SETTINGS), read(SETTINGS)
    transformer.require("processing_kwargs", {}, "settings for a processor")
    uses_chat_template = "message" in transformer.table("modality_config")
    if uses_chat_template and checkpoint.kind == "embedding":
        raise transformer.unsupported("modality_config", "embedding models that take chat messages")
    prompts = settings.section("prompts")
    texts = {name: prompts.text(name, "") for name in prompts.members}
    default = settings.choice("default_prompt_name", texts) if "default_prompt_name" in settings else None
    return Pipeline(
        dimensions=_optional_size(settings, "truncate_dim"),
        prompts=texts,
        default_prompt=texts[default] if default else "",
        max_tokens=_optional_size(transformer, "max_seq_length"),
        lowercases=transformer.flag("do_lower_case", False),
        applies_sigmoid=_applies_sigmoid(checkpoint, settings),
        uses_chat_template=uses_chat_template,
        **(_modules(checkpoint) if checkpoint.source.has(MODULES) else {}),
    )


def _modules(checkpoint: TransformersCheckpoint) -> dict[str, Any]:
    """The fields of `Pipeline` that modules.json decides."""
    name, source, found = checkpoint.name, checkpoint.source, dict[str, Any](layers=(), weight_files={})
    for index, module in enumerate(read_modules(name, source)):
        kind, folder = module_type(module), module.text("path", "")
        if (index, kind, folder) == (0, "Transformer", "") or kind == "Dropout":
            continue
        if not _FOLDER.fullmatch(folder):
            raise module.unsupported("type", "this module outside a folder of its own")
        config = read_optional(name, source, f"{folder}/config.json")
        is_pooled = "pooling" in found
        if kind in ("Pooling", "Dense", "LogitScore") and not config.members:
            raise CorewiseError(f"{config.source} is missing or empty. Fetch all of the model's files.")
        if kind == "Pooling" and not is_pooled and checkpoint.kind == "embedding":
            found |= {"pooling": _pooling_modes(config), "pools_prompt": config.flag("include_prompt", True)}
        elif kind == "Normalize" and is_pooled:
            found["layers"] += (None,)
        elif kind == "Dense" and is_pooled:
            found["layers"] += (_dense(config, f"{folder}/linear"),)
            found["weight_files"][f"{folder}/"] = _weight_file(checkpoint, folder)
        elif kind == "LogitScore":
            keys = ["true_token_id", *(["false_token_id"] if "false_token_id" in config else [])]
            last = checkpoint.config.vocab_size - 1
            found["answer_ids"] = tuple(config.integer(key, low=0, high=last) for key in keys)
        else:
            raise module.unsupported("type", f"this module in place {index + 1} of such a model")
    if checkpoint.kind == "embedding" and "pooling" not in found:
        raise CorewiseError(
            f"{name} has no Pooling module, so it gives no single vector. Choose another model."
        )
    return found


def _pooling_modes(config: ConfigReader) -> tuple[str, ...]:
    flagged = [mode for mode, key in _POOLING_FLAGS.items() if config.flag(key, False)]
    name, modes = config.entry("pooling_mode", flagged or "mean")
    listed = modes if isinstance(modes, list) and 0 < len(modes) <= len(_POOLING_FLAGS) else [modes]
    return tuple(check.choice(name, mode, _POOLING_FLAGS) for mode in listed)


def _dense(config: ConfigReader, path: str) -> Dense:
    config.require("use_residual", False, "residual dense layers")
    for key in ("module_input_name", "module_output_name"):
        config.require(key, "sentence_embedding", "dense layers on anything but the pooled vector")
    inputs, outputs = (config.integer(key, high=_MAX_FEATURES) for key in ("in_features", "out_features"))
    activation = _activation(config, "activation_function", "Tanh")
    return Dense(path, inputs, outputs, config.flag("bias", True), activation)


def _weight_file(checkpoint: TransformersCheckpoint, folder: str) -> str:
    for file in (f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin"):
        if checkpoint.source.find(file):
            return file
    raise CorewiseError(f"{checkpoint.name} has no {folder}/model.safetensors. Fetch all of its files.")


def _activation(config: ConfigReader, key: str, default: str) -> str | None:
    package, _, name = config.text(key, f"torch.nn.{default}").rpartition(".")
    if not package.startswith("torch.nn") or name not in _ACTIVATIONS:
        raise config.unsupported(key, "this activation")
    return _ACTIVATIONS[name]


def _applies_sigmoid(checkpoint: TransformersCheckpoint, settings: ConfigReader) -> bool:
    """Each generation of CrossEncoder has kept its activation in another place."""
    config = checkpoint.config
    places = [(settings, "activation_fn"), (config.section("sentence_transformers"), "activation_fn")]
    for holder, key in [*places, (config, "sbert_ce_default_activation_function")]:
        if key in holder and checkpoint.kind == "reranker":
            if (activation := _activation(holder, key, "Sigmoid")) not in (None, "sigmoid"):
                raise holder.unsupported(key, "this activation of a score")
            return activation is not None
    return True


def _optional_size(config: ConfigReader, key: str) -> int | None:
    return config.integer(key, high=MAX_POSITIONS) if key in config else None


class PipelineTensors(Tensors):
    """The transformer's tensors, and each dense layer's under its folder's name."""

    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        checkpoint.source.fetch(list(pipeline.weight_files.values()))
        parts: dict[str, Tensors] = {"": checkpoint.tensors()}
        for prefix, file in pipeline.weight_files.items():
            parts[prefix] = Shards(checkpoint.name, [checkpoint.folder / file])
        self._homes = {prefix + name: (part, name) for prefix, part in parts.items() for name in part}
        super().__init__(checkpoint.name, {name: part[own] for name, (part, own) in self._homes.items()})

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        part, own = self._homes[name]
        return part.read(own, rows)

    def storage(self, name: str) -> StoredFormat:
        part, own = self._homes[name]
        return part.storage(own)
