"""A GGUF's hyperparameters, translated to transformers' standard config keys."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from corewise._checkpoints.gguf.header import FLOAT_BYTES, GgufHeader, GgufTensorInfo
from corewise._checkpoints.rope import MAX_POSITIONS, yarn_gain
from corewise._checks import ConfigReader, integer, quote
from corewise._errors import CorewiseError

# These bound the work done here. Each family has limits of its own.
_MAX_COUNT = 2**10
_MAX_WIDTH = 2**20
_MAX_EXPERTS = 2**17  # in all layers together

_INFORMATIONAL = ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned")
_NEUTRAL = {
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_feed_forward_length"), (0,)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), (0, 1)),
    **dict.fromkeys(("pooling_type", "attention.sliding_window"), (0,)),
    **dict.fromkeys(("attention.causal", "expert_gating_func", "rope.scaling.attn_factor"), (1,)),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
"""The values at which an unread key has no effect."""


@dataclass(frozen=True)
class GgufHparams(ConfigReader):
    """The keys under `<architecture>.`. It records which are read, so that the others can be refused."""

    tensors: dict[str, GgufTensorInfo]
    """Tensors that hold hyperparameters, such as `rope_freqs`, are removed as they are read."""
    _read: set[str] = field(default_factory=lambda: set(_INFORMATIONAL))

    @classmethod
    def of(cls, header: GgufHeader, prefix: str, source: str) -> Self:
        members = {
            key.removeprefix(prefix): plain(value)
            for key, value in header.metadata.items()
            if key.startswith((prefix, "prism."))  # the latter says that the weights have been rotated
        }
        return cls(members, source, dict(header.tensors))

    def get(self, key: str, default: object = None) -> Any:
        self._read.add(key)
        return super().get(key, default)

    def expect(self, key: str, value: object) -> None:
        """For a setting that may be stated, but has only one supported value."""
        if self.get(key, value) != value:
            raise self.unsupported(key, f"any value but {quote(value)} for this architecture")

    def refuse_unread(self) -> None:
        for key, value in self.members.items():
            if key not in self._read and value not in _NEUTRAL.get(key, ()):
                raise CorewiseError(
                    f"{self.source} sets {quote(key)} to {quote(value)}, which is not supported for its "
                    "architecture. Choose another model."
                )

    @property
    def mtp_blocks(self) -> range:
        """The trailing blocks, which belong to the heads for multi-token prediction."""
        blocks = self.integer("block_count", high=_MAX_COUNT)
        return range(blocks - self.integer("nextn_predict_layers", 0, low=0, high=blocks - 1), blocks)

    @property
    def layers(self) -> int:
        return self.mtp_blocks.start

    def per_layer(self, key: str, default: int | None = None, *, high: int = _MAX_WIDTH) -> list[int]:
        """A size for each layer, or 0 where a layer lacks that part. The file may give one for all."""
        if not isinstance(self.get(key), list):
            return [self.integer(key, default, low=0, high=high)] * self.layers
        return [integer(f"{self.source}: each of {key}", value, 0, high) for value in self._by_layer(key)]

    def layer_flags(self, key: str) -> list[bool] | None:
        if self.get(key) is None:
            return None
        if any(flag not in (False, True) for flag in self._by_layer(key)):
            raise self.invalid(key, "true or false for each layer")
        return [bool(flag) for flag in self._by_layer(key)]

    def _by_layer(self, key: str) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) not in (self.layers, self.mtp_blocks.stop):
            raise self.invalid(key, f"a list with an entry for each of the {self.layers} layers")
        return values[: self.layers]

    def has(self, *tensors: str) -> bool:
        """Whether any layer has one of these, named as in `attn_q.bias`."""
        return any(f"blk.{layer}.{name}" in self.tensors for layer in range(self.layers) for name in tensors)

    @property
    def hidden(self) -> int:
        return self.integer("embedding_length", high=_MAX_WIDTH)

    @property
    def expert_inner(self) -> int:
        return self.integer("expert_feed_forward_length", high=_MAX_WIDTH)

    @property
    def layer_heads(self) -> list[int]:
        heads = self.per_layer("attention.head_count", high=_MAX_COUNT)
        if len(set(heads) - {0}) > 1:
            raise self.invalid("attention.head_count", "the same in all layers with attention")
        return heads

    @property
    def layer_kv_heads(self) -> list[int]:
        key = "attention.head_count_kv"
        return self.per_layer(key, high=_MAX_COUNT) if key in self else self.layer_heads

    @property
    def heads(self) -> int:
        return integer(f"{self.source}: attention.head_count", max(self.layer_heads), 1, _MAX_COUNT)

    @property
    def kv_heads(self) -> int:
        """The most that a layer has."""
        return integer(f"{self.source}: attention.head_count_kv", max(self.layer_kv_heads), 1, _MAX_COUNT)

    @property
    def head_dim(self) -> int:
        dim = self.integer("attention.key_length", self.hidden // self.heads, high=_MAX_COUNT)
        self.expect("attention.value_length", dim)
        return dim

    @property
    def context(self) -> int:
        return self.integer("context_length", high=MAX_POSITIONS)

    @property
    def experts(self) -> int:
        return self.integer("expert_count", 0, low=0, high=_MAX_EXPERTS // self.layers)

    def shared(self, head_dim: int | None = None) -> dict[str, Any]:
        """The config keys that every architecture has. A size that differs by layer gives its largest value.

        `head_dim` is for an architecture that reads the lengths of its keys and values itself.
        """
        if "token_embd.weight" not in self.tensors:
            raise CorewiseError(f"{self.source} has no token_embd.weight, so it is not a whole model.")
        epsilon = self.get("attention.layer_norm_epsilon")
        return {
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "max_position_embeddings": self.context,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": max(self.per_layer("feed_forward_length", 0)) or None,
            "num_attention_heads": max(self.layer_heads),
            "num_key_value_heads": max(self.layer_kv_heads),
            "head_dim": head_dim or (self.head_dim if any(self.layer_heads) else None),
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon", epsilon, low=0, high=1),
        }

    def windows(self, period: int, default: int | None) -> dict[str, Any]:
        """`layer_types`: the last of every `period` layers has full attention, unless the file lists them."""
        key = "attention.sliding_window_pattern"
        if not (slides := isinstance(self.get(key), list) and self.layer_flags(key)):
            period = self.integer(key, period, low=0, high=_MAX_COUNT)
            slides = [not period or (index + 1) % period > 0 for index in range(self.layers)]
        window = self.integer("attention.sliding_window", default, low=0, high=MAX_POSITIONS)
        kinds = ["sliding_attention" if window and slide else "full_attention" for slide in slides]
        return {"sliding_window": window or self.context, "layer_types": kinds}

    def rope(self, *, may_be_partial: bool = False) -> dict[str, Any]:
        rope = {"rope_theta": self.get("rope.freq_base", 10_000.0), "rope_scaling": self._rope_scaling()}
        if not may_be_partial:
            self.expect("rope.dimension_count", self.head_dim)
            return rope
        rotary_dim = self.integer("rope.dimension_count", self.head_dim, high=self.head_dim)
        share = rotary_dim / self.head_dim
        if int(share * self.head_dim) < rotary_dim:  # as `rope.rotary_dim` will compute it
            share = float(np.nextafter(share, 1))
        return rope | {"partial_rotary_factor": share}

    def _rope_scaling(self) -> dict[str, Any]:
        kind = self.text("rope.scaling.type", "linear")
        factor = self.number("rope.scaling.factor", self.get("rope.scale_linear", 1), low=0, high=1e6) or 1
        trained = {"original_max_position_embeddings": self.get("rope.scaling.original_context_length")}
        if kind == "yarn":
            given = {
                key: self.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow", "truncate")
            }
            given["attn_factor"] = self._yarn_multiplier(factor)
            return {"rope_type": kind, "factor": factor} | trained | given
        if kind not in ("none", "linear", "longrope"):
            raise self.invalid("rope.scaling.type", "none, linear, yarn or longrope")
        if kind == "linear" and factor != 1:
            return {"rope_type": kind, "factor": factor}
        if kind == "longrope" or "rope_factors_long.weight" in self.tensors:
            factors = {f"{span}_factor": self._factors(f"rope_factors_{span}") for span in ("long", "short")}
            magnitude = self.get("rope.scaling.attn_factor", 1.0)
            return {"rope_type": "longrope", "attention_factor": magnitude} | trained | factors
        if "rope_freqs.weight" in self.tensors:
            return {"rope_type": "factors", "factors": self._factors("rope_freqs")}
        return {"rope_type": "default"}

    def _yarn_multiplier(self, factor: float) -> float | None:
        """llama.cpp's converter writes one key for both `attn_factor` and `attention_factor`.

        The first scales YaRN's gain. The second replaces it, and configs use it to state that very gain.
        """
        key = "rope.scaling.yarn_attn_factor"
        if self.get(key) is None:
            return None
        value = self.number(key, low=1e-3, high=1e6)
        return None if math.isclose(value, yarn_gain(factor), rel_tol=1e-4) else value

    def _factors(self, name: str) -> Any:
        match self.tensors.pop(f"{name}.weight", None):
            case GgufTensorInfo(shape=(count,)) as stored if (
                stored.kind in FLOAT_BYTES and count < _MAX_COUNT
            ):
                return stored.read(range(count)).tolist()
        raise CorewiseError(
            f"{self.source} needs {name}.weight, with a float for each pair of RoPE channels."
        )


def plain(value: Any) -> Any:
    """A metadata value as JSON would hold it, cut just past the length of the longest valid list."""
    if isinstance(value, np.ndarray):
        return value[: _MAX_COUNT + 1].tolist()
    return value[: _MAX_COUNT + 1] if isinstance(value, list) else value
