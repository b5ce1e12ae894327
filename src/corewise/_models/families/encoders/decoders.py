"""Decoders that embed or rerank, such as Qwen3-Embedding, Qwen3-Reranker and EmbeddingGemma.

Each is its own family's graph, less the head, with attention that keeps no cache.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from typing import Any

from corewise._checkpoints import PretrainedConfig
from corewise._checkpoints.rope import MAX_POSITIONS
from corewise._models.families import gemma3, llama, mistral, qwen2, qwen3
from corewise._models.families.encoders.family import EncoderFamily, head_layer, with_members
from corewise._models.families.family import Family
from corewise._models.graph.ops import Attention, Linear, Tensor, nodes_of
from corewise._models.graph.ops.packed_attention import PackedAttention, RopeAngles
from corewise._models.graph.ops.pooling import Pool
from corewise._models.graph.views import Weight


def as_encoder(family: Family, *, may_be_bidirectional: bool = False) -> EncoderFamily:
    def forward(config: PretrainedConfig) -> Tensor:
        if "AutoModel" in config.table("auto_map"):  # which typically makes the attention bidirectional
            raise config.unsupported("auto_map", "decoders that embed through code of their own")
        if is_bidirectional := may_be_bidirectional and config.flag("use_bidirectional_attention", False):
            radius = config.integer("sliding_window", low=2, high=MAX_POSITIONS) // 2
            config = with_members(config, use_bidirectional_attention=False, sliding_window=radius)
        return _without_cache(_head_of(family.forward(config)).x, is_bidirectional=is_bidirectional)

    def language_head(config: PretrainedConfig) -> Weight:
        config.require("final_logit_softcapping", None, "a soft cap on a reranker's logits")
        return _head_of(family.forward(config)).weight

    shared = {each.name: getattr(family, each.name) for each in fields(Family)}
    own: dict[str, Any] = {"forward": forward, "unused": r"^(lm_head|score)\.", "mtp": None}
    return EncoderFamily(**shared | own, classifier=_classifier, language_head=language_head)


def _classifier(config: PretrainedConfig, x: Tensor) -> Tensor:
    return head_layer(Pool(x, "last"), "score", 2 if config.flag("is_yes_or_no", False) else 1, bias=False)


def _head_of(logits: Tensor) -> Linear:
    return next(node for node in reversed(nodes_of(logits)) if isinstance(node, Linear))


def _without_cache(output: Tensor, *, is_bidirectional: bool) -> Tensor:
    """Records the graph again. A bidirectional layer's `window` is its reach on either side."""
    copies: dict[Tensor, Tensor] = {}
    angles: Callable[..., Tensor] = cache(RopeAngles)
    for node in nodes_of(output):
        sources = {name: copies[x] for name, x in vars(node).items() if isinstance(x, Tensor)}
        if not isinstance(node, Attention):
            copies[node] = replace(node, **sources)  # type: ignore[arg-type]
            continue
        assert not any((node.slopes, node.soft_cap, node.sinks, node.kv_source))
        copies[node] = PackedAttention(
            queries=copies[node.queries],
            keys=copies[node.keys],
            values=copies[node.values],
            head_dim=node.head_dim,
            scale=node.scale,
            angles=angles(node.rope, node.rotary_dim or node.head_dim),
            rotary_dim=node.rotary_dim,
            before=node.window if is_bidirectional else node.window and node.window - 1,
            after=node.window if is_bidirectional else 0,
            query_norm=node.query_norm,
            key_norm=node.key_norm,
        )
    return copies[output]


GEMMA3_TEXT = as_encoder(gemma3.GEMMA3_TEXT, may_be_bidirectional=True)
LLAMA, MISTRAL, QWEN2, QWEN3 = map(as_encoder, (llama.LLAMA, mistral.MISTRAL, qwen2.QWEN2, qwen3.QWEN3))
