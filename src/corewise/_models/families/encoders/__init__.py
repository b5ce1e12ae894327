"""The families of embedding models and rerankers, and the graph from a text's tokens to its result."""

from collections.abc import Mapping

from corewise._checkpoints import PretrainedConfig
from corewise._checkpoints.kinds import has_classifier
from corewise._checkpoints.pipeline import Pipeline
from corewise._errors import CorewiseError
from corewise._kernels.pooling import PoolingMode
from corewise._models.families.encoders import bert, decoders, modernbert, nomic
from corewise._models.families.encoders.family import head_layer
from corewise._models.graph.encoder import EncoderGraph
from corewise._models.graph.ops import Concat, Norm, NormWeights, Tensor, nodes_of
from corewise._models.graph.ops.linear import ExactLinear
from corewise._models.graph.ops.packed_attention import RopeAngles
from corewise._models.graph.ops.pooling import Pool, PoolingShares

ENCODERS = {
    "bert": bert.BERT,
    "camembert": bert.ROBERTA,
    "distilbert": bert.DISTILBERT,
    "gemma3_text": decoders.GEMMA3_TEXT,
    "llama": decoders.LLAMA,
    "mistral": decoders.MISTRAL,
    "modernbert": modernbert.MODERNBERT,
    "mpnet": bert.MPNET,
    "nomic_bert": nomic.NOMIC_BERT,
    "qwen2": decoders.QWEN2,
    "qwen3": decoders.QWEN3,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.ROBERTA,
}
"""By the `model_type` of config.json."""

_MODES: Mapping[str, PoolingMode] = {
    "cls": "first",
    "lasttoken": "last",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt",
    "weightedmean": "mean",
}
_SHORTEST_VECTOR = 1e-12
"""As in torch's `normalize`, a shorter one is not stretched to unit length."""


def record_embedder(config: PretrainedConfig, pipeline: Pipeline) -> EncoderGraph:
    hidden = ENCODERS[config.family].forward(config)
    pooled = [_pooled(hidden, mode, pipeline) for mode in pipeline.pooling]
    x = Concat(tuple(pooled)) if pooled[1:] else pooled[0]
    for layer in pipeline.layers:
        if layer is None:
            x = Norm(x, NormWeights(None, _SHORTEST_VECTOR**2 / x.width, group=x.width)) * x.width**-0.5
        elif layer.inputs == x.width:
            x = head_layer(x, layer.path, layer.outputs, layer.activation, bias=layer.has_bias)
        else:
            raise CorewiseError(
                f"{config.source} implies vectors of {x.width:,} numbers, but {layer.path} takes "
                f"{layer.inputs:,}. Check that all of the model's files come from one model."
            )
    return EncoderGraph(x)


def record_reranker(config: PretrainedConfig, answer_ids: tuple[int, ...]) -> EncoderGraph:
    """It gives a logit for each sequence, or one for yes and one for no."""
    family = ENCODERS[config.family]
    if answer_ids and family.language_head:
        last = Pool(family.forward(config), "last")
        return EncoderGraph(ExactLinear(last, family.language_head(config).rows(answer_ids)))
    if not (family.classifier and has_classifier(config)):
        raise config.unsupported("architectures", "such rerankers")
    if len(config.table("id2label")) > 1:
        raise config.unsupported("id2label", "classifiers with several labels")
    return EncoderGraph(family.classifier(config, family.forward(config)))


def max_positions(config: PretrainedConfig, graph: EncoderGraph) -> int:
    """The longest sequence, which ends where RoPE would have to change its frequencies."""
    ropes = (node.rope for node in nodes_of(*graph.outputs) if isinstance(node, RopeAngles))
    stated = config.max_positions - ENCODERS[config.family].position_offset(config)
    return min([stated, *(threshold for rope in ropes for threshold in rope.thresholds)])


def _pooled(hidden: Tensor, mode: str, pipeline: Pipeline) -> Tensor:
    is_even = mode == "lasttoken" or (pipeline.pools_prompt and mode != "weightedmean")
    return Pool(hidden, _MODES[mode], None if is_even else PoolingShares(1, rising=mode == "weightedmean"))
