"""Qwen4's n-gram embeddings, which its config calls per-layer embeddings (PLE)."""

import math
from collections.abc import Sequence
from itertools import accumulate, count, islice

from corewise import _checks as check
from corewise._checkpoints import PretrainedConfig
from corewise._models.families import streams
from corewise._models.families.blocks import linear, linear_weights
from corewise._models.families.decoder import MAX_HIDDEN_SIZE, MAX_LAYERS, DecoderLayer
from corewise._models.families.recurrent import MAX_CONV_TAPS
from corewise._models.graph.batch import CONTEXT_TOKENS
from corewise._models.graph.ops import Activation, CausalConv, Tensor
from corewise._models.graph.ops.ngrams import EmbedNGrams, NGramHash
from corewise._models.graph.ops.streams import GateBySimilarity
from corewise._models.graph.views import Weight

MAX_TABLES = 8
MAX_HASH_HEADS = 64
MAX_HEAD_ROWS = 2**28
MAX_SHARDS = 2**12

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_SEED_STEP = 10_007
"""From one table's seed to the next."""


def block(x: Tensor, hash: NGramHash, layer: DecoderLayer) -> Tensor:
    """What n-grams add to the streams `x`: a value that each stream gates, and its dilated convolution."""
    model, path = layer.model, f"{layer}.ple"
    embedded = embed(f"{path}.ple_embedding", hash, model.config)
    keys = linear(embedded, linear_weights(f"{path}.key_proj", embedded.width, x.width))
    gated = GateBySimilarity(
        streams.norm(x, f"{path}.norm_query", model),
        streams.norm(keys, f"{path}.norm_key", model),
        linear(embedded, linear_weights(f"{path}.value_proj", embedded.width, model.hidden_size)),
    )
    size = model.config.integer("ple_conv_kernel_size", low=2, high=MAX_CONV_TAPS)
    taps = Weight(f"{path}.conv1d.weight", (x.width, 1, size))
    normed = streams.norm(gated, f"{path}.norm_conv", model)
    return gated + Activation(CausalConv(normed, taps, dilation=len(hash.multipliers)), "silu")


def hashes(config: PretrainedConfig) -> dict[int, NGramHash]:
    """For each layer that has a table, by its index. The heads' sizes are consecutive primes throughout."""
    name, listed = config.entry("ple_layer_ids", [])
    if not isinstance(listed, list) or len(listed) > MAX_TABLES:
        raise config.invalid("ple_layer_ids", f"a list of up to {MAX_TABLES} layer numbers")
    last = config.integer("num_hidden_layers", high=MAX_LAYERS)
    if not (layers := sorted({check.integer(f"{name}'s entry", number, 1, last) - 1 for number in listed})):
        return {}
    order = config.integer("ngram_size", low=2, high=CONTEXT_TOKENS + 1)
    heads = (order - 1) * config.integer("heads_per_ngram", high=MAX_HASH_HEADS // (order - 1))
    primes = filter(_is_prime, count(config.integer("ngram_vocab_size_base", low=2, high=MAX_HEAD_ROWS)))
    name, ends = config.entry("ngram_eos_token_id" if "ngram_eos_token_id" in config else "eos_token_id")
    end = check.integer(name, ends[0] if ends and isinstance(ends, list) else ends, 0, config.vocab_size - 1)
    result = {
        layer: NGramHash(_multipliers(config, order, table), tuple(islice(primes, heads)), end)
        for table, layer in enumerate(layers)
    }
    config.require(
        "ngram_vocab_sizes", list(result[layers[0]].sizes), "sizes that are not consecutive primes"
    )
    return result


def embed(path: str, hash: NGramHash, config: PretrainedConfig) -> Tensor:
    """The table is padded, and stored in shards of equal height, except for the last."""
    hidden = config.integer("hidden_size", high=MAX_HIDDEN_SIZE)
    width, heads = config.integer("ple_embed_dim", hidden, high=MAX_HIDDEN_SIZE), len(hash.sizes)
    if width % heads:
        raise config.invalid("ple_embed_dim", f"a multiple of the {heads} heads of the hash")
    multiple = config.integer("make_ngram_vocab_size_divisible_by", high=MAX_HASH_HEADS * 2 * MAX_HEAD_ROWS)
    rows = -(-sum(hash.sizes) // multiple) * multiple
    height = -(-rows // config.integer("split_ngram_parts", high=MAX_SHARDS))
    shards = (
        Weight(f"{path}.ngram_embedding.shard_{index}.weight", (min(height, rows - first), width // heads))
        for index, first in enumerate(range(0, rows, height))
    )
    return EmbedNGrams(tuple(shards), hash)


def constants(config: PretrainedConfig) -> dict[str, Sequence[int]]:
    """The hashes, as checkpoints repeat them in tensors."""
    return {
        f"model.layers.{layer}.ple.ple_embedding.{name}": values
        for layer, hash in hashes(config).items()
        for name, values in (
            ("layer_multipliers", hash.multipliers),
            ("ngram_heads_vocab_sizes", hash.sizes),
            ("ngram_heads_offsets", (0, *accumulate(hash.sizes[:-1]))),
        )
    }


def _multipliers(config: PretrainedConfig, order: int, table: int) -> tuple[int, ...]:
    """Odd, and small enough that no product with a token id reaches 2⁶³. A GGUF lists them, with no seed."""
    limit = (2**63 - 1) // config.vocab_size
    if "ngram_multipliers" in config:
        name, listed = config.entry("ngram_multipliers")
        if not isinstance(listed, list) or len(listed) != order:
            raise config.invalid("ngram_multipliers", f"a list of {order} integers")
        return tuple(check.integer(f"{name}'s entry", each, 1, limit) for each in listed)
    seed = config.integer("seed", low=0, high=2**63) + _SEED_STEP * table
    return tuple(2 * (_splitmix64(seed, index) % (limit // 2)) + 1 for index in range(1, order + 1))


def _splitmix64(seed: int, index: int) -> int:
    """Output number `index`, from 0, of the SplitMix64 generator."""
    x = (seed + (index + 1) * _GOLDEN_GAMMA) % 2**64
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> shift) * factor % 2**64
    return x ^ x >> 31


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
