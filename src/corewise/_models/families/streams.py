"""Gated residual streams (hyper-connections), which take the place of a model's residual sums and norms."""

from corewise._models.families import llama, qwen3_5
from corewise._models.families.blocks import linear, linear_weights
from corewise._models.families.decoder import MAX_HIDDEN_SIZE, DecoderConfig, DecoderLayer
from corewise._models.graph.ops import Activation, Concat, Norm, Tensor
from corewise._models.graph.ops.streams import AddToStreams, MixStreams
from corewise._models.graph.views import Weight

MAX_STREAMS = 16


def copies(x: Tensor, model: DecoderConfig) -> Tensor:
    return Concat((x,) * model.config.integer("hc_count", low=2, high=MAX_STREAMS))


def norm(streams: Tensor, path: str, model: DecoderConfig) -> Tensor:
    """Of each stream on its own."""
    return Norm(streams, qwen3_5.norm_weights(path, streams.width, model)._replace(group=model.hidden_size))


def mix(streams: Tensor, path: str, model: DecoderConfig) -> MixStreams:
    """The mean of the normed streams, under gates from a low-rank MLP."""
    normed, count = norm(streams, f"{path}.hc_norm", model), streams.width // model.hidden_size
    rank = model.config.integer("hc_lowrank", high=MAX_HIDDEN_SIZE)
    down = linear_weights(f"{path}.input_mix_weight_down", streams.width, rank)
    up = linear_weights(f"{path}.input_mix_weight_up", rank, streams.width)
    gates = linear(Activation(linear(normed, down) * (1 / count), "silu"), up)
    return MixStreams(normed, Activation(gates, "sigmoid"), count)


def decoder_layer(streams: Tensor, layer: DecoderLayer, mixer: llama.Block, mlp: llama.Block) -> Tensor:
    for path, block in (f"{layer}.attn_hyper_connection", mixer), (f"{layer}.mlp_hyper_connection", mlp):
        mixed = mix(streams, path, layer.model)
        gates = Weight(f"{path}.block_inject_weight.weight", (mixed.streams, streams.width))
        streams = AddToStreams(streams, block(mixed, layer), mixed.x, gates)
    return streams
