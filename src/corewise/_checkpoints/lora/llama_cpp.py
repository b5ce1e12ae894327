"""A LoRA adapter as llama.cpp's convert_lora_to_gguf.py writes it.

The converter splits and permutes the factors as it would the weights. So each pair's product is presented as
the tensor of a GGUF model, and the mapping that undoes a model's conversion undoes the adapter's too.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from corewise._checkpoints.adapter import Adapter, LazyTensor, as_floats, low_rank_product
from corewise._checkpoints.checkpoint import Checkpoint
from corewise._checkpoints.config import PretrainedConfig
from corewise._checkpoints.gguf.architectures import ARCHITECTURES
from corewise._checkpoints.gguf.blocks import BLOCKS
from corewise._checkpoints.gguf.header import FLOAT_BYTES, GgufTensorInfo, read_header
from corewise._checkpoints.gguf.hparams import GgufHparams, plain
from corewise._checkpoints.gguf.tensors import GgufTensors, HfMapping
from corewise._checkpoints.source import Download, Source
from corewise._checkpoints.tensors import StampedFile, consecutive
from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError

_ARCHITECTURE_OF = {
    **{family: family for family in ("gemma", "gemma2", "glm4", "gpt2", "granite", "olmo2", "phi3")},
    **{family: family for family in ("qwen2", "qwen3", "smollm3")},
    **dict.fromkeys(("llama", "mistral"), "llama"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "gemma3"),
    **dict.fromkeys(("mistral3", "ministral3"), "mistral3"),
    "olmo3": "olmo2",
}
"""The families whose mapping follows from their head counts. Others need the metadata of a GGUF base."""

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
}


def read_gguf_adapter(name: str, source: Source, file: str, base: Checkpoint) -> Adapter:
    metadata, stored = Download(source, [file], read_header)()
    general = ConfigReader({key: plain(value) for key, value in metadata.items()}, name)
    if (general.get("general.type"), general.get("adapter.type")) != ("adapter", "lora"):
        raise CorewiseError(f"{name} is a GGUF file, but not a LoRA adapter. Name one of those as lora.")
    if "adapter.alora.invocation_tokens" in metadata:
        raise CorewiseError(f"{name} is an activated LoRA, which applies to part of a prompt. Use another.")
    hparams, mapping = _layout_of(base, general)
    alpha = general.number("adapter.lora.alpha", 0, low=-1e9, high=1e9)
    products = {}
    for stem in dict.fromkeys(each[:-7] for each in stored if each.endswith((".lora_a", ".lora_b"))):
        a, b = (stored.pop(f"{stem}.lora_{letter}", None) for letter in "ab")
        if not (a and b):
            raise CorewiseError(f"{name} has only one of the two factors of {quote(stem)}. Convert it again.")
        products[stem] = _Products.tensor(name, stem, a, b, alpha)

    def unconverted(tensors: dict[str, GgufTensorInfo]) -> dict[str, LazyTensor]:
        views = GgufTensors(replace(hparams, source=name, tensors=tensors), mapping)
        return {each: LazyTensor.of(views, each) for each in views}

    return Adapter(
        name,
        [source.folder / file],
        deltas=unconverted(products),
        replacements=unconverted(stored),
        fingerprint=f"{file} {source.identify([file])}",
    )


def is_left_permuted(config: PretrainedConfig, tensor: str) -> bool:
    """Whether a GGUF model runs this tensor in llama.cpp's order, which a PEFT adapter does not have."""
    return bool(config.get("linear_heads_tiled")) and ".linear_attn." in tensor


def _layout_of(base: Checkpoint, general: ConfigReader) -> tuple[GgufHparams, HfMapping]:
    own = (
        base.gguf.metadata["general.architecture"] if base.gguf else _ARCHITECTURE_OF.get(base.config.family)
    )
    if own is None:
        raise CorewiseError(
            f"{general.source} is a GGUF adapter, which for a {base.config.family} model needs a GGUF base. "
            f"Name a GGUF of {base.name}, or the adapter as PEFT saved it."
        )
    if (architecture := general.text("general.architecture")) != own:
        raise CorewiseError(
            f"{general.source} is for the architecture {quote(architecture)}, and {base.name} has "
            f"{quote(own)}. Name the model that it was trained on."
        )
    if base.gguf:
        return base.gguf.tensors.hparams, base.gguf.tensors.mapping
    sizes = {key: base.config.get(theirs) for key, theirs in _SIZES.items()}
    embedding = GgufTensorInfo(_Products([]), 0, (base.config.vocab_size,), "F32")
    hparams = GgufHparams(
        sizes | {"attention.layer_norm_rms_epsilon": 0}, base.name, {"token_embd.weight": embedding}
    )
    return hparams, ARCHITECTURES[own](hparams)


class _Products(StampedFile):
    """Stands for a file of float32 matrices, one for each expert, and computes the rows that are read."""

    def __init__(self, matrices: Sequence[LazyTensor]) -> None:
        self._matrices = matrices

    @classmethod
    def tensor(
        cls, name: str, stem: str, a: GgufTensorInfo, b: GgufTensorInfo, alpha: float
    ) -> GgufTensorInfo:
        is_table = stem.endswith("token_embd.weight")  # its A is `[tokens, rank]`
        rank, stack = b.shape[-1], b.shape[:-2]
        is_shaped = len(a.shape) == len(b.shape) == 2 + stem.endswith("_exps.weight")
        if not is_shaped or a.shape[:-2] != stack or not 0 < rank == a.shape[-1 if is_table else -2]:
            raise CorewiseError(
                f"{name} is damaged: the factors of {quote(stem)}, {list(b.shape)} and {list(a.shape)}, have "
                "no common rank. Convert it again."
            )
        pairs = [(a.at(index), b.at(index)) for index in range(stack[0])] if stack else [(a, b)]
        scale = alpha / rank if alpha else 1  # llama.cpp's rule
        matrices = [
            low_rank_product(
                *((_lazy(a), _lazy(b).transposed()) if is_table else (_lazy(b), _lazy(a))), scale
            )
            for a, b in pairs
        ]
        return GgufTensorInfo(cls(matrices), 0, (*stack, *matrices[0].shape), "F32")

    def read(self, offset: int, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        height, width = self._matrices[0].shape
        first = offset // FLOAT_BYTES["F32"] // width
        stop = first + math.prod(shape[:-1])
        runs = [
            self._matrices[index].read(slice(max(first - index * height, 0), stop - index * height))
            for index in range(first // height, -(-stop // height))
        ]
        return (runs[0] if len(runs) == 1 else np.concatenate(runs)).reshape(shape)


def _lazy(tensor: GgufTensorInfo) -> LazyTensor:
    def read(rows: slice) -> NDArray[np.float32]:
        data = tensor.read(consecutive(rows, tensor.shape[0]))
        return as_floats(BLOCKS[tensor.kind].decode(data) if tensor.kind in BLOCKS else data)

    return LazyTensor(tensor.shape, read)
