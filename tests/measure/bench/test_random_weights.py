import numpy as np
import pytest

from corewise import LLM
from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._engine.api.loading import ModelSource
from corewise._kernels import trusted_isa
from corewise._measure.bench.llm.subjects import random_weights_folder
from corewise._models.convert import WeightLoader
from corewise._models.families import FAMILIES, record
from corewise._models.graph.sharding import Shard, ShardWeights
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.models import BASE, random_tokens


def config_of(members):
    return PretrainedConfig.parse(ConfigReader(members, "a config"), FAMILIES)


@pytest.mark.parametrize("weights", ["int4", "fp32"])
def test_a_deep_model_keeps_its_activations_in_range_and_its_tokens_apart(weights):
    config = config_of(BASE | {"num_hidden_layers": 80, "tie_word_embeddings": False})
    with random_weights_folder(config) as folder, LLM(folder, weights=weights, threads=1) as llm:
        logits = llm.logits(sorted(set(random_tokens(40))))
        assert llm.generate([5], max_tokens=8, temperature=0).text
    assert 0.3 < logits.std(axis=1).min() <= logits.std(axis=1).max() < 0.8  # the head's gain is a half
    assert np.median(np.corrcoef(logits)) < 0.9


@pytest.mark.parametrize(
    "members",
    [
        {"model_type": "gemma3", "text_config": BASE | {"model_type": "gemma3_text"}},
        {"model_type": "baichuan", "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 100},
        {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "vocab_size": 100},
    ],
)
def test_a_stand_in_has_the_shape_of_its_config(members):
    with random_weights_folder(config := config_of(members)) as folder:
        model = ModelSource.open(folder)
    assert (model.graph.weights, model.checkpoint.config.max_positions) == (
        record(config).weights,
        config.max_positions,
    )


def test_a_rank_gets_its_part_from_the_memory_of_one_layer():
    with random_weights_folder(config_of(BASE | {"num_hidden_layers": 80})) as folder:
        model = ModelSource.open(folder)
    loader = WeightLoader(model.checkpoint, model.graph, "int4")
    with Team(trusted_isa(), detect_topology(), threads=1) as team:
        view = loader.view(None, team)
    assert (
        sum({id(array): array.nbytes for array in view.arrays.values()}.values()) < loader.weight_bytes / 20
    )
    downs = [view.pieces(stack)[0] for stack in model.graph.stacks if "down" in stack[0].parts[0].weight.name]
    spreads = {each.format.name: each.format.dequantize(each.arrays).std() for each in downs}
    assert spreads["int5"] == pytest.approx(spreads["int4"], rel=0.1)
    own = ShardWeights(Shard(model.graph, loader.quant_specs, [0.5, 0.5], 1), view)
    assert all(array.any() for array in own.arrays.values())
