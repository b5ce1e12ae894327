"""GLM-4.5 and its successors with the same attention."""

from dataclasses import replace

from corewise._checkpoints.gguf.architectures.common import LAYER, LLAMA, like_llama, under
from corewise._checkpoints.gguf.architectures.experts import DEEPSEEK_EXPERTS, DEEPSEEK_MTP, deepseek_experts
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping


def glm4moe(hparams: GgufHparams) -> HfMapping:
    names = LLAMA | DEEPSEEK_EXPERTS | under(LAYER, post_attention_norm="post_attention_layernorm")
    del names["ffn_norm"]
    config = deepseek_experts(hparams, "sigmoid") | {"use_qk_norm": hparams.has("attn_q_norm.weight")}
    mapping = like_llama(hparams, "glm4_moe", names, partial=True, **config)
    return replace(mapping, layer_names=dict.fromkeys(hparams.mtp_blocks[:1], DEEPSEEK_MTP))
