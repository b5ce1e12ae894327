"""The blocks that recurrent families share."""

from corewise._checks import ConfigReader
from corewise._kernels import StateHeads
from corewise._models.families.decoder import MAX_LAYERS
from corewise._models.graph.ops import CausalConv, Tensor
from corewise._models.graph.views import Weight

MAX_CONV_TAPS = 16
MAX_STATE_FLOATS = 2**30
"""Of one sequence, in all layers together."""


def conv(x: Tensor, path: str, config: ConfigReader, taps_key: str, *, bias: bool = False) -> Tensor:
    weight = Weight(f"{path}.weight", (x.width, 1, config.integer(taps_key, low=2, high=MAX_CONV_TAPS)))
    return CausalConv(x, weight, Weight(f"{path}.bias", (x.width,)) if bias else None)


def checked_heads(heads: StateHeads, config: ConfigReader, key_heads_key: str) -> StateHeads:
    if heads.num_heads % heads.num_key_heads:
        raise config.invalid(key_heads_key, f"a divisor of the {heads.num_heads} heads")
    most_layers = MAX_STATE_FLOATS // (max(heads.key_dim, MAX_CONV_TAPS) * heads.value_width)
    config.integer("num_hidden_layers", high=min(MAX_LAYERS, most_layers))
    return heads
