"""GPT-J: parallel attention and MLP after one norm, partial interleaved RoPE, and a head with a bias."""

from dataclasses import replace

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks
from corewise._models.families.blocks import layer_norm
from corewise._models.families.decoder import DecoderConfig
from corewise._models.families.family import sizes
from corewise._models.families.gpt2 import GPT2
from corewise._models.graph.ops import Embed, Linear, Tensor
from corewise._models.graph.views import Weight


def forward(config: PretrainedConfig) -> Tensor:
    model = DecoderConfig.read(config)
    positions = blocks.partly_rotary(
        model, config.integer("rotary_dim", high=model.head_dim), interleaved=True
    )
    embedding, head = blocks.embedding_and_head("transformer.wte", "lm_head", model)
    x: Tensor = Embed(embedding)
    for layer in model.layers("transformer.h"):
        normed = layer_norm(x, f"{layer}.ln_1", model)
        qkv, out = blocks.separate_qkv(f"{layer}.attn", model), blocks.o_proj(f"{layer}.attn.out_proj", model)
        x = x + blocks.attention(normed, qkv, out, layer, positions)
        x = x + blocks.mlp(normed, f"{layer}.mlp.fc_in", f"{layer}.mlp.fc_out", model)
    return Linear(
        layer_norm(x, "transformer.ln_f", model), head, Weight("lm_head.bias", (config.vocab_size,))
    )


GPTJ = replace(
    GPT2,
    forward=forward,
    defaults=sizes(vocab=50_400, context=2048, hidden=4096, layers=28, heads=16)
    | {"hidden_act": "gelu_new", "rotary_dim": 64},
)
