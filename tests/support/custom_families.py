"""Tiny models whose blocks no fusion pattern knows, as a new family would bring them."""

import numpy as np

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import FAMILIES, blocks, gemma, llama, record
from corewise._models.families.decoder import DecoderConfig
from corewise._models.families.family import Family
from corewise._models.graph.ops import Activation, Attention, Concat, Embed, Linear, Norm, NormWeights, Slice
from corewise._models.graph.views import Weight
from support.families import VARIANTS, write_checkpoint

CONFIG = VARIANTS["llama"] | {"model_type": "custom", "head_dim": 24}


def project(x, path, outputs):
    return Linear(x, Weight(f"{path}.weight", (outputs, x.width)))


def norm(x, path, width=None):
    return Norm(x, NormWeights(Weight(f"{path}.weight", (width or x.width,)), 1e-5))


def output_gate(config):
    """Qwen3-Next, if all its layers have full attention and a dense MLP."""
    model = DecoderConfig.read(config)

    def attention(x, layer):
        path, bias = f"{layer}.self_attn", config.flag("attention_bias", False)
        qkv, gate = blocks.gated_qkv(path, model, bias=bias)
        q, k = (gemma.norm_weights(f"{path}.{of}_norm", model.head_dim, model) for of in "qk")
        out, positions = blocks.o_proj(f"{path}.o_proj", model, bias=bias), blocks.partly_rotary(model)
        return blocks.attention(x, qkv, out, layer, positions, gate=gate, query_norm=q, key_norm=k)

    def zero_centred_norm(x, path):
        return Norm(x, gemma.norm_weights(path, model.hidden_size, model))

    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    x = Embed(embedding)
    for layer in model.layers("model.layers"):
        x = x + attention(zero_centred_norm(x, f"{layer}.input_layernorm"), layer)
        x = x + llama.mlp(zero_centred_norm(x, f"{layer}.post_attention_layernorm"), layer)
    return Linear(zero_centred_norm(x, "model.norm"), head)


def gated_norm(config):
    """Gated DeltaNet's ending: a norm of each head, times the SiLU of another slice of one projection."""

    def block(x, layer):
        both = project(x, f"{layer}.in_proj", 150)
        y = norm(Slice(both, 0, 75), f"{layer}.norm", 25) * Activation(Slice(both, 75, 150), "silu")
        return project(y, f"{layer}.out_proj", x.width)

    return llama.stack(DecoderConfig.read(config), mlp=block)


def low_rank(config):
    """As in MLA: Q and KV come through normed latents, and all KV heads share a part of their key."""

    def attention(x, layer):
        model = layer.model
        heads, kv_heads, dim = model.num_heads, model.num_kv_heads, model.head_dim
        q = project(norm(project(x, f"{layer}.q_a", 40), f"{layer}.q_a_norm"), f"{layer}.q_b", heads * dim)
        compressed = project(x, f"{layer}.kv_a", 29)
        latent, shared = norm(Slice(compressed, 0, 21), f"{layer}.kv_a_norm"), Slice(compressed, 21, 29)
        own = project(latent, f"{layer}.k_b", kv_heads * (dim - 8))
        by_head = [(shared, Slice(own, start, start + dim - 8)) for start in range(0, own.width, dim - 8)]
        k, v = Concat(sum(by_head, ())), project(latent, f"{layer}.v_b", kv_heads * dim)
        attended = Attention(q, k, v, dim, dim**-0.5, blocks.partly_rotary(model, 8).rope, 8)
        return project(attended, f"{layer}.o_proj", x.width)

    return llama.stack(DecoderConfig.read(config), attention)


def near_misses(config):
    """Each line almost fits a pattern. The second embedding is looked up after the last attention."""

    def block(x, layer):
        a, b, c, d, e, f, g = (project(x, f"{layer}.{name}", x.width) for name in "abcdefg")
        read_twice = a * Activation(a, "sigmoid")
        gated_then_summed = x + Activation(b, "silu") * c
        scaled_product = (d * e) * 0.5
        unlike_parts = Concat((Activation(f, "relu"), g))
        embedded = Embed(Weight(f"{layer}.embedding.weight", (config.vocab_size, x.width)))
        summed = read_twice + gated_then_summed + scaled_product + embedded
        return project(Concat((summed, unlike_parts)), f"{layer}.out", x.width) * 0.5

    return llama.stack(DecoderConfig.read(config), mlp=block)


FORWARDS = {forward.__name__: forward for forward in (output_gate, gated_norm, low_rank, near_misses)}


def write_custom(folder, patch, forward, **changes):
    """Registers `forward` as a family, through a `MonkeyPatch`, and writes a random model of it."""
    config, random = CONFIG | changes, np.random.RandomState(0)
    patch.setitem(FAMILIES, config["model_type"], Family(forward, llama.LLAMA.defaults))
    graph = record(PretrainedConfig.parse(ConfigReader(config, "config.json"), FAMILIES))

    def draw(weight):
        if len(shape := weight.stored_shape) == 1:
            return random.uniform(0.5, 1.5, shape) - weight.addend
        return random.standard_normal(shape) * 1.3 / shape[1] ** 0.5

    tensors = {weight.name: draw(weight).astype(np.float32) for weight in graph.weights}
    return write_checkpoint(folder, config, tensors)
