"""The mixture-of-experts blocks that families share.

The config gives `num_local_experts` and `num_experts_per_tok`, which a family may spell otherwise. Experts
are named one by one here, and also load from checkpoints that fuse them into 3-D tensors.
"""

from dataclasses import replace
from typing import Literal

from corewise._kernels.moe import RouterSpec, RouterWeights
from corewise._models.families import blocks, llama
from corewise._models.families.decoder import MAX_INTERMEDIATE_SIZE, MAX_LAYERS, DecoderConfig, DecoderLayer
from corewise._models.graph.ops import MoE, Tensor
from corewise._models.graph.views import Weight

SOFTMAX = RouterSpec()
"""A softmax over the top k."""

GATED = ("gate_proj", "up_proj", "down_proj")
UNGATED = ("up_proj", "down_proj")
NUMBERED = ("w1", "w3", "w2")
"""Mixtral's names for gate, up and down."""


def routed(
    x: Tensor,
    path: str,
    model: DecoderConfig,
    router: RouterSpec = SOFTMAX,
    *,
    names: tuple[str, ...] = GATED,
    scores: Tensor | None = None,
    choice_bias: str | None = None,
    expert_scales: str | None = None,
    shared: Tensor | None = None,
    shared_gate: str | None = None,
) -> Tensor:
    """The experts `{path}.experts.N`, with `model`'s `intermediate_size` and activation, plus `shared`.

    `scores` are the router's logits, by default from `{path}.gate`. The strings are the whole names of the
    tensors that `RouterWeights` describes.
    """
    count, top_k = blocks.expert_counts(model)
    *ups, down = names
    inner = model.intermediate_size
    shapes = {**dict.fromkeys(ups, (x.width, inner)), down: (inner, x.width)}
    experts = tuple(
        tuple(blocks.linear_weights(f"{path}.experts.{index}.{name}", *shapes[name]) for name in names)
        for index in range(count)
    )
    weights = RouterWeights(
        Weight(choice_bias, (count,)) if choice_bias else None,
        Weight(expert_scales, (count,)) if expert_scales else None,
        Weight(shared_gate, (1, x.width)).at(0) if shared_gate else None,
    )
    scores = scores or router_logits(x, f"{path}.gate", model)
    return MoE(x, scores, experts, top_k, model.activation, router, weights, shared)


def router_logits(x: Tensor, path: str, model: DecoderConfig) -> Tensor:
    return blocks.linear(x, blocks.linear_weights(path, x.width, blocks.expert_counts(model)[0]))


def with_inner(model: DecoderConfig, key: str = "moe_intermediate_size", times: int = 1) -> DecoderConfig:
    """The model with MLPs whose inner width is `times` the config's `key`."""
    inner = model.config.integer(key, high=MAX_INTERMEDIATE_SIZE // times)
    return replace(model, intermediate_size=inner * times)


def shared_mlp(x: Tensor, path: str, model: DecoderConfig) -> Tensor:
    return blocks.gated_mlp(x, blocks.separate_gate_up(path, model), model)


def qwen(x: Tensor, layer: DecoderLayer, *, shared: bool = False) -> Tensor:
    """Qwen's block: softmax routing, in the layers that are not dense, and a `shared` expert with a gate."""
    model, config, path = layer.model, layer.model.config, f"{layer}.mlp"
    dense_layers = config.get("mlp_only_layers", [])
    if not isinstance(dense_layers, list) or any(type(index) is not int for index in dense_layers):
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    step = config.integer("decoder_sparse_step", 1, high=MAX_LAYERS)
    if layer.index in dense_layers or (layer.index + 1) % step:
        return llama.mlp(x, layer)
    router = RouterSpec(renormalize=config.flag("norm_topk_prob", False))
    if not shared:
        return routed(x, path, with_inner(model), router)
    output = shared_mlp(x, f"{path}.shared_expert", with_inner(model, "shared_expert_intermediate_size"))
    gate = f"{path}.shared_expert_gate.weight"
    return routed(x, path, with_inner(model), router, shared=output, shared_gate=gate)


def qwen_shared(x: Tensor, layer: DecoderLayer) -> Tensor:
    return qwen(x, layer, shared=True)


def grouped_router(model: DecoderConfig, scoring: Literal["softmax", "sigmoid"] = "sigmoid") -> RouterSpec:
    """DeepSeek's router, from `n_group`, `topk_group`, `norm_topk_prob` and `routed_scaling_factor`."""
    config, (count, top_k) = model.config, blocks.expert_counts(model)
    config.require("scoring_func", scoring, "another scoring of experts in this family")
    groups = config.integer("n_group", 1, high=count)
    top_groups = config.integer("topk_group", groups, high=groups)
    scale = config.number("routed_scaling_factor", 1.0, low=1e-6, high=1e6)
    router = RouterSpec(scoring, config.flag("norm_topk_prob", False), 1e-20, scale, groups, top_groups)
    if count % groups or (groups > 1 and count // groups < router.group_rankers):
        wanted = f"a divisor of the {count} experts that leaves {router.group_rankers} or more in a group"
        raise config.invalid("n_group", wanted)
    if top_groups * (count // groups) < top_k:
        raise config.invalid("topk_group", f"enough groups to hold the {top_k} experts of a token")
    return router


def deepseek(x: Tensor, layer: DecoderLayer, router: RouterSpec | None = None) -> Tensor:
    """DeepSeek's block, which GLM shares: `n_shared_experts`, and with sigmoids a bias for the choice."""
    model, path, router = layer.model, f"{layer}.mlp", router or grouped_router(layer.model)
    shared = None
    if count := model.config.integer("n_shared_experts", 0, low=0, high=blocks.MAX_EXPERTS):
        shared = shared_mlp(x, f"{path}.shared_experts", with_inner(model, times=count))
    bias = f"{path}.gate.e_score_correction_bias" if router.scoring == "sigmoid" else None
    return routed(x, path, with_inner(model), router, choice_bias=bias, shared=shared)


def is_leading_dense(layer: DecoderLayer) -> bool:
    return layer.index < layer.model.config.integer("first_k_dense_replace", 0, low=0, high=MAX_LAYERS)
