"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 with experts, but with the delta rule's projections fused."""

from itertools import accumulate, pairwise

from corewise._models.families import blocks, experts, qwen3_5
from corewise._models.families.decoder import DecoderLayer
from corewise._models.graph.ops import LinearWeights, Tensor


def delta_net(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path = layer.model, f"{layer}.linear_attn"
    heads = qwen3_5.state_heads(model.config)
    share = heads.num_heads // heads.num_key_heads

    def by_key_head(name: str, *widths: int) -> tuple[LinearWeights, list[list[int]]]:
        """A matrix that holds each key head's parts in turn, and the rows of each part."""
        firsts = range(0, heads.num_key_heads * sum(widths), sum(widths))
        spans = pairwise(accumulate(widths, initial=0))
        parts = [[first + row for first in firsts for row in range(*span)] for span in spans]
        return blocks.linear_weights(f"{path}.{name}", model.hidden_size, firsts.stop), parts

    ba, (b, a) = by_key_head("in_proj_ba", share, share)
    inputs = qwen3_5.separate_inputs(path, model, heads)
    inputs = inputs._replace(a=blocks.select_outputs(ba, a), b=blocks.select_outputs(ba, b))
    if model.config.flag("linear_qkvz_fused", True):  # most GGUFs have them apart
        qkvz, (q, k, v, z) = by_key_head("in_proj_qkvz", *[heads.key_dim] * 2, *[share * heads.value_dim] * 2)
        inputs = inputs._replace(qkv=blocks.select_outputs(qkvz, q + k + v), z=blocks.select_outputs(qkvz, z))
    return qwen3_5.delta_net(x, layer, inputs)


QWEN3_NEXT = qwen3_5.family(
    qwen3_5.MOE_DEFAULTS
    | {"vocab_size": 151_936, "intermediate_size": 5632, "num_hidden_layers": 48}
    | {"num_local_experts": 512, "num_experts_per_tok": 10},
    experts.qwen_shared,
    delta_net,
)
