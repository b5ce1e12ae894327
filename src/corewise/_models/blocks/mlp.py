"""Feed-forward blocks: plain, gated, and the sizes of a mixture of gated ones."""

from corewise._graph.ops import Activation, MLPWeights, Tensor
from corewise._models.blocks.decoder import DecoderConfig
from corewise._models.blocks.weights import affine, linear, outputs_of

MAX_EXPERTS = 2**10
MAX_EXPERTS_IN_ALL = 2**16


def mlp(
    x: Tensor, up: str, down: str, model: DecoderConfig, *, bias: bool = True, transposed: bool = False
) -> Tensor:
    hidden, inner = model.hidden_size, model.intermediate_size
    x = Activation(linear(x, affine(up, hidden, inner, bias=bias, transposed=transposed)), model.activation)
    return linear(x, affine(down, inner, hidden, bias=bias, transposed=transposed))


def gated_mlp(x: Tensor, weights: MLPWeights, model: DecoderConfig) -> Tensor:
    return linear(Activation(linear(x, weights.gate), model.activation) * linear(x, weights.up), weights.down)


def separate_gate(
    path: str,
    model: DecoderConfig,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    *,
    bias: bool = False,
) -> MLPWeights:
    gate, up, down = (f"{path}.{name}" for name in names)
    hidden, inner = model.hidden_size, model.intermediate_size
    return MLPWeights(
        affine(gate, hidden, inner, bias=bias),
        affine(up, hidden, inner, bias=bias),
        affine(down, inner, hidden, bias=bias),
    )


def stacked_gate(gate_up: str, down: str, model: DecoderConfig, *, bias: bool = False) -> MLPWeights:
    """The gate is the first half of one matrix."""
    hidden, inner = model.hidden_size, model.intermediate_size
    whole = affine(gate_up, hidden, 2 * inner, bias=bias)
    gate, up = outputs_of(whole, range(inner)), outputs_of(whole, range(inner, 2 * inner))
    return MLPWeights(gate, up, affine(down, inner, hidden, bias=bias))


def expert_counts(model: DecoderConfig) -> tuple[int, int]:
    """How many experts a layer has, and how many of them a token goes through."""
    most = min(MAX_EXPERTS, MAX_EXPERTS_IN_ALL // len(model.windows))
    experts = model.config.integer("num_local_experts", high=most)
    return experts, model.config.integer("num_experts_per_tok", high=experts)
