"""Mamba-2, such as Codestral Mamba, which has no attention and no MLP. Hybrids borrow its `mixer`."""

import math
from itertools import accumulate, pairwise

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._kernels import StateHeads
from corewise._models.families import blocks, llama, recurrent
from corewise._models.families.blocks import linear, linear_weights, rms_norm
from corewise._models.families.decoder import (
    MAX_CHANNELS,
    MAX_HEAD_DIM,
    MAX_HEADS,
    DecoderConfig,
    DecoderLayer,
)
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Activation, Embed, Linear, Mamba2, Norm, NormWeights, Tensor
from corewise._models.graph.views import Weight

_MAX_EXPAND = 64
_MAX_DT = 1e30
_SAVED_INFINITY = {"__float__": "Infinity"}
"""As transformers 5 writes it."""


def mixer(x: Tensor, path: str, model: DecoderConfig, activation: str) -> Tensor:
    """Reads its settings under Granite's `mamba_` keys. `activation` follows the convolution."""
    config, heads = model.config, _state_heads(model)
    inner, bias = heads.value_width, config.flag("mamba_proj_bias", False)
    bounds = list(accumulate([0, inner, inner + 2 * heads.key_width, heads.num_heads]))
    config.integer("num_hidden_layers", high=MAX_CHANNELS // bounds[-1])
    in_proj = linear_weights(f"{path}.in_proj", model.hidden_size, bounds[-1], bias=bias)
    # As a linear of their own, the few rows of dt stay in fp32 while the rest is quantized.
    z, xbc, dt = (linear(x, blocks.select_outputs(in_proj, range(*span))) for span in pairwise(bounds))
    conv_bias = config.flag("mamba_conv_bias", True)
    xbc = recurrent.conv(xbc, f"{path}.conv1d", config, "mamba_d_conv", bias=conv_bias)
    a_log, dt_bias, d = (Weight(f"{path}.{name}", (heads.num_heads,)) for name in ("A_log", "dt_bias", "D"))
    y = Mamba2(Activation(xbc, activation), dt, heads, a_log, dt_bias, d, _dt_limits(config))
    group = inner // heads.num_key_heads
    norm = NormWeights(Weight(f"{path}.norm.weight", (inner,)), model.norm_eps, group=group)
    out_proj = linear_weights(f"{path}.out_proj", inner, model.hidden_size, bias=bias)
    return linear(Norm(y * Activation(z, "silu"), norm), out_proj)


def _state_heads(model: DecoderConfig) -> StateHeads:
    config, count = model.config, model.config.integer("mamba_n_heads", high=MAX_HEADS)
    if config.get("mamba_d_head", "auto") == "auto":
        inner = config.integer("mamba_expand", 2, high=_MAX_EXPAND) * model.hidden_size
        dim, rest = divmod(inner, count)
        if rest or dim > MAX_HEAD_DIM:
            raise config.invalid("mamba_n_heads", f"a divisor of {inner} that leaves {MAX_HEAD_DIM} or less")
    else:
        dim = config.integer("mamba_d_head", high=MAX_HEAD_DIM)
    groups = config.integer("mamba_n_groups", high=count)
    state = config.integer("mamba_d_state", high=MAX_HEAD_DIM)
    return recurrent.checked_heads(StateHeads(count, groups, state, dim), config, "mamba_n_groups")


def _dt_limits(config: ConfigReader) -> tuple[float, float]:
    """They hold for every token, as in training, though transformers skips them when it decodes."""
    limits = config.get("time_step_limit", [0, math.inf])
    if isinstance(limits, list | tuple) and len(limits) == 2:
        low, high = (math.inf if each == _SAVED_INFINITY else each for each in limits)
        if {type(low), type(high)} <= {int, float} and 0 <= low <= high and low < _MAX_DT:
            return float(low), float(high) if high < _MAX_DT else math.inf
    raise config.invalid("time_step_limit", "a least and a greatest time step, such as [0, Infinity]")


def decoder_layer(x: Tensor, layer: DecoderLayer, block: llama.Block) -> Tensor:
    return x + block(rms_norm(x, f"{layer}.norm", layer.model), layer)


def stack(model: DecoderConfig, block: llama.Block) -> Tensor:
    """A decoder with one block in each layer."""
    embedding, head = blocks.embedding_and_head("backbone.embeddings", "lm_head", model)
    x: Tensor = Embed(embedding)
    for layer in model.layers("backbone.layers"):
        x = decoder_layer(x, layer, block)
    return Linear(rms_norm(x, "backbone.norm_f", model), head)


def forward(config: PretrainedConfig) -> Tensor:
    # `norm_before_gate` is not read: Codestral's config sets it, yet its weights were trained gate first.
    config.require("rms_norm", True, "Mamba-2 with LayerNorm")
    model = DecoderConfig.read(config, other_layers=["linear_attention"])
    return stack(model, lambda x, layer: mixer(x, f"{layer}.mixer", model, model.activation))


PREFIXES = (("backbone.embeddings.", "backbone.embedding."), ("backbone.", "model."), ("backbone.", ""))
MAMBA2 = Family(
    forward,
    # The state has no length of its own, so the context is the one that GGUFs of these models state.
    sizes(vocab=32_768, context=2**20, hidden=4096, layers=64, heads=1)
    | {"head_dim": 64, "mamba_n_heads": 128, "mamba_d_head": 64, "mamba_n_groups": 8}
    | {"mamba_d_state": 128, "mamba_d_conv": 4},
    {
        "rms_norm_eps": "layer_norm_epsilon",
        "mamba_n_heads": "num_heads",
        "mamba_d_head": "head_dim",
        "mamba_expand": "expand",
        "mamba_n_groups": "n_groups",
        "mamba_d_state": "state_size",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_proj_bias": "use_bias",
    },
    prefixes=PREFIXES,
)
