"""The sizes and settings that every family has, read from its config and checked."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Self

from corewise import _checks as check
from corewise._checkpoints import PretrainedConfig
from corewise._checkpoints.rope import MAX_POSITIONS
from corewise._errors import CorewiseError

# Several times any published model, yet small enough that recording an absurd one takes no time.
MAX_HIDDEN_SIZE = 2**17
MAX_INTERMEDIATE_SIZE = 2**20
MAX_LAYERS = 2**10
MAX_HEADS = 2**10
MAX_HEAD_DIM = 2**10
MAX_CHANNELS = 2**24
"""The inner widths of attention and the MLP, summed over the layers."""

ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}


@dataclass(frozen=True)
class DecoderConfig:
    config: PretrainedConfig
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    activation: str
    windows: tuple[int | None, ...]
    """Each layer's sliding window, or None for full attention."""

    @classmethod
    def read(
        cls,
        config: PretrainedConfig,
        *,
        slides: Callable[[int], bool] | None = None,
        activation: str | None = None,
        other_layers: Collection[str] = (),
    ) -> Self:
        """`slides(index)` says which layers have a sliding window, where the config has no `layer_types`.

        `activation` overrides the config's, for a family whose own code ignores that key. `other_layers` are
        the `layer_types` that the family has besides full and sliding attention.
        """
        _refuse_other_attention(config)
        hidden_size = config.integer("hidden_size", high=MAX_HIDDEN_SIZE)
        inner_size = config.integer("intermediate_size", 4 * hidden_size, high=MAX_INTERMEDIATE_SIZE)
        num_heads = config.integer("num_attention_heads", high=MAX_HEADS)
        num_kv_heads = config.integer("num_key_value_heads", num_heads, high=MAX_HEADS)
        if num_heads % num_kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {num_heads} attention heads")
        if "head_dim" not in config and hidden_size % num_heads:
            raise config.invalid("head_dim", f"given, as {num_heads} heads do not divide {hidden_size}")
        head_dim = config.integer("head_dim", hidden_size // num_heads, high=MAX_HEAD_DIM)
        most_layers = min(MAX_LAYERS, MAX_CHANNELS // (inner_size + num_heads * head_dim))
        return cls(
            config,
            hidden_size,
            inner_size,
            num_heads,
            num_kv_heads,
            head_dim,
            norm_eps=config.number("rms_norm_eps", 1e-5, low=1e-30, high=1),
            activation=activation or _activation(config),
            windows=_windows(
                config, config.integer("num_hidden_layers", high=most_layers), slides, other_layers
            ),
        )

    def layers(self, path: str) -> list["DecoderLayer"]:
        return [DecoderLayer(self, index, f"{path}.{index}") for index in range(len(self.windows))]


@dataclass(frozen=True)
class DecoderLayer:
    """One layer. It formats as its `path`, the prefix of its tensors' names."""

    model: DecoderConfig
    index: int
    path: str

    def __str__(self) -> str:
        return self.path

    @property
    def window(self) -> int | None:
        return self.model.windows[self.index]


def per_layer(config: PretrainedConfig, key: str, *, low: int = 1, high: int) -> list[int]:
    """A setting that lists a whole number for each layer."""
    layers, (name, values) = config.integer("num_hidden_layers", high=MAX_LAYERS), config.entry(key)
    if not isinstance(values, list) or len(values) != layers:
        raise config.invalid(key, f"a list with an entry for each of the {layers} layers")
    return [check.integer(f"{name}[{index}]", value, low, high) for index, value in enumerate(values)]


def sliding_layers(
    config: PretrainedConfig, layers: int, slides: Callable[[int], bool], others: Collection[str] = ()
) -> list[bool]:
    if "layer_types" not in config:
        return [slides(index) for index in range(layers)]
    kinds = config.get("layer_types")
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise config.invalid("layer_types", f"a list with an entry for each of the {layers} layers")
    if any(kind not in ("full_attention", "sliding_attention", *others) for kind in kinds):
        raise config.unsupported(
            "layer_types", f"layers other than {', '.join([*others, 'full'])} or sliding attention"
        )
    return [kind == "sliding_attention" for kind in kinds]


def _windows(
    config: PretrainedConfig, layers: int, slides: Callable[[int], bool] | None, others: Collection[str]
) -> tuple[int | None, ...]:
    window, sliding = (
        _attention_span(config, "sliding_window"),
        sliding_layers(config, layers, slides or _no_layer, others),
    )
    if slides is None and (window or any(sliding)):
        raise config.unsupported("sliding_window" if window else "layer_types", "windows in this family")
    return tuple(window if has_window else None for has_window in sliding)


def _no_layer(index: int) -> bool:
    return False


def _attention_span(config: PretrainedConfig, key: str) -> int | None:
    """A window or chunk size, or None if it is switched off or covers the whole context."""
    span = config.integer(key, 0, low=0, high=MAX_POSITIONS)
    is_on = config.flag(f"use_{key}", f"use_{key}" not in config.members)
    return span if is_on and 0 < span < config.max_positions else None


def _activation(config: PretrainedConfig) -> str:
    if (name := config.text("hidden_act", "silu")) not in ACTIVATIONS:
        raise CorewiseError(
            f"{config.source}: the activation {name!r:.80} is not supported. "
            f"Choose a model with one of: {', '.join(ACTIVATIONS)}."
        )
    return ACTIVATIONS[name]


def _refuse_other_attention(config: PretrainedConfig) -> None:
    """Settings that leave no trace in the tensors, so that ignoring one would give wrong logits silently."""
    config.require("is_causal", True, "bidirectional attention")
    config.require("use_bidirectional_attention", False, "bidirectional attention")
    config.require("rope_interleaved", False, "interleaved RoPE in this family")
    config.require("per_layer_config", {}, "layers that differ from each other")
    config.require("dual_chunk_attention_config", {}, "dual chunk attention")
    if _attention_span(config, "attention_chunk_size"):
        raise config.unsupported("attention_chunk_size", "attention in chunks")
