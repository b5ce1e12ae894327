"""A model's architecture, read from config.json into one spelling and checked."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from corewise._checkpoints.fields import Fields, quote
from corewise._checkpoints.rope import MAX_POSITIONS, Rope
from corewise._errors import CorewiseError

# Several times any published model, yet small enough that sizing up an absurd one takes no time.
MAX_VOCAB_SIZE = 2**22
MAX_HIDDEN_SIZE = 2**17
MAX_INTERMEDIATE_SIZE = 2**20
MAX_LAYERS = 2**10
MAX_HEADS = 2**10
MAX_HEAD_DIM = 2**10


@dataclass(frozen=True)
class Config:
    """Everything, besides the weights, that decides a model's logits."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    activation: str
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope: Rope

    @classmethod
    def parse(cls, config: Fields, families: Collection[str]) -> Self:
        """Absent members get the defaults of transformers' `LlamaConfig`."""
        family = config.text("model_type")
        if family not in families:
            raise CorewiseError(
                f"{config.source}: the architecture {quote(family)} is not supported. "
                f"Choose a model of one of these families: {', '.join(sorted(families))}."
            )
        max_positions = config.integer("max_position_embeddings", 2048, high=MAX_POSITIONS)
        _refuse_other_weights(config)
        _refuse_other_attention(config, max_positions)

        hidden_size = config.integer("hidden_size", 4096, high=MAX_HIDDEN_SIZE)
        num_heads = config.integer("num_attention_heads", 32, high=MAX_HEADS)
        num_kv_heads = config.integer("num_key_value_heads", num_heads, high=MAX_HEADS)
        if num_heads % num_kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {num_heads} attention heads")
        if "head_dim" not in config and hidden_size % num_heads:
            raise config.invalid("head_dim", f"given, as {num_heads} heads do not divide {hidden_size}")
        head_dim = config.integer("head_dim", hidden_size // num_heads, high=MAX_HEAD_DIM)
        if head_dim % 2:
            raise CorewiseError(f"{config.source}: head_dim is {head_dim}, but must be even for RoPE.")

        return cls(
            family=family,
            vocab_size=config.integer("vocab_size", 32_000, high=MAX_VOCAB_SIZE),
            hidden_size=hidden_size,
            intermediate_size=config.integer("intermediate_size", 11_008, high=MAX_INTERMEDIATE_SIZE),
            num_layers=config.integer("num_hidden_layers", 32, high=MAX_LAYERS),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            max_positions=max_positions,
            norm_eps=config.number("rms_norm_eps", 1e-6, low=1e-30, high=1),
            activation=config.text("hidden_act", "silu"),
            attention_bias=config.flag("attention_bias", False),
            mlp_bias=config.flag("mlp_bias", False),
            tied_embeddings=config.flag("tie_word_embeddings", False),
            rope=Rope.parse(config, max_positions),
        )


def _refuse_other_weights(config: Fields) -> None:
    """What the tensors would reveal only after they had been downloaded."""
    for key in ("quantization_config", "compression_config", "quantization"):  # the last is MLX's
        if config.get(key):
            raise CorewiseError(
                f"{config.source} has {key}: the model is already quantized, which is not supported yet. "
                "Use its original, unquantized weights; corewise quantizes them itself."
            )
    if any(head in str(config.get("architectures")) for head in ("Classification", "QuestionAnswering")):
        raise config.unsupported("architectures", "models that do not generate text")
    if "transformers_weights" in config:
        raise config.unsupported("transformers_weights", "weights under another file name")


def _refuse_other_attention(config: Fields, max_positions: int) -> None:
    """Settings that leave no trace in the tensors, so that ignoring one would give wrong logits silently."""
    if not config.flag("is_causal", True):
        raise config.unsupported("is_causal", "bidirectional attention")
    if config.flag("rope_interleaved", False):
        raise config.unsupported("rope_interleaved", "interleaved RoPE")
    if config.get("per_layer_config"):
        raise config.unsupported("per_layer_config", "layers that differ from each other")
    layer_types = config.get("layer_types", [])
    if not isinstance(layer_types, list) or any(kind != "full_attention" for kind in layer_types):
        raise config.unsupported("layer_types", "layers other than full attention")
    for key in ("sliding_window", "attention_chunk_size"):
        window = config.integer(key, max_positions, low=0, high=MAX_POSITIONS)
        if 0 < window < max_positions and config.flag(f"use_{key}", True):
            raise config.unsupported(key, "attention over only part of the context")
