"""The blocks that families are built from. A `path` is where the checkpoint keeps a block's weights."""

from corewise._checkpoints import Config
from corewise._graph.ops import Activate, Attention, Linear, Norm, Normalizer, Tensor
from corewise._graph.views import Weight


def linear(x: Tensor, path: str, inputs: int, outputs: int, *, bias: bool) -> Tensor:
    weight = Weight(f"{path}.weight", (outputs, inputs))
    return Linear(x, weight, Weight(f"{path}.bias", (outputs,)) if bias else None)


def rms_norm(x: Tensor, path: str, config: Config) -> Tensor:
    return Norm(x, Normalizer(Weight(f"{path}.weight", (config.hidden_size,)), config.norm_eps))


def attention(x: Tensor, path: str, config: Config) -> Tensor:
    hidden, dim, bias = config.hidden_size, config.head_dim, config.attention_bias
    queries = linear(x, f"{path}.q_proj", hidden, config.num_heads * dim, bias=bias)
    keys = linear(x, f"{path}.k_proj", hidden, config.num_kv_heads * dim, bias=bias)
    values = linear(x, f"{path}.v_proj", hidden, config.num_kv_heads * dim, bias=bias)
    mixed = Attention(queries, keys, values, dim, dim**-0.5, config.rope)
    return linear(mixed, f"{path}.o_proj", config.num_heads * dim, hidden, bias=bias)


def gated_mlp(x: Tensor, path: str, config: Config) -> Tensor:
    hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
    gate = linear(x, f"{path}.gate_proj", hidden, inner, bias=bias)
    value = linear(x, f"{path}.up_proj", hidden, inner, bias=bias)
    return linear(Activate(gate, config.activation) * value, f"{path}.down_proj", inner, hidden, bias=bias)


def vocabulary(embedding: str, head: str, config: Config) -> tuple[Weight, Weight]:
    """The embedding table and the output head, which may be one matrix."""
    shape = (config.vocab_size, config.hidden_size)
    if config.tied_embeddings:
        table = Weight(f"{embedding}.weight", shape, copies=(f"{head}.weight",))
        return table, table
    return Weight(f"{embedding}.weight", shape), Weight(f"{head}.weight", shape)
