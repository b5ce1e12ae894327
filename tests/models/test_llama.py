"""Tiny random models against logits stored from transformers."""

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api.loading import ModelSource
from corewise._models.graph import NumpyReference
from support.models import kl_divergence, write_model
from support.stored_logits import MODELS, PATH, POSITIONS, TOKENS


@pytest.fixture(scope="module")
def stored():
    return dict(np.load(PATH))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_model(tmp_path_factory.mktemp(name), **changes) for name, changes in MODELS.items()}


def logits(folder, **settings):
    with LLM(folder, **settings) as llm:
        return llm.logits(TOKENS)[POSITIONS]


@pytest.mark.parametrize("name", MODELS)
def test_fp32_kernels(folders, stored, name):
    assert abs(logits(folders[name], weights="fp32", kv="fp32") - stored[name]).max() < 2e-4


@pytest.mark.parametrize("name", MODELS)
def test_numpy_reference(folders, stored, name):
    model = ModelSource.open(folders[name])
    together = NumpyReference(model.checkpoint.tensors().read, [TOKENS[:9], TOKENS]).run(model.graph.logits)
    assert abs(together[9:][POSITIONS] - stored[name]).max() < 2e-4


def test_the_stored_logits_would_expose_a_slightly_wrong_rope(tmp_path, stored):
    wrong = logits(write_model(tmp_path, rope_theta=1100.0), weights="fp32", kv="fp32")
    assert abs(wrong - stored["plain"]).max() > 0.1


@pytest.mark.parametrize(
    ("weights", "kv", "bound"),
    [
        ("bf16", "fp16", 3e-4),
        ("fp32", "bf16", 2e-4),
        ("fp32", "int8", 1e-3),
        ("int8", "int8", 5e-3),
        ("int4", "int8", 0.15),
    ],
)
def test_smaller_formats_stay_close(folders, stored, weights, kv, bound):
    assert 0 < kl_divergence(stored["awkward"], logits(folders["awkward"], weights=weights, kv=kv)) < bound


def test_every_instruction_set_runs_a_whole_model(folders, stored, host_isa, monkeypatch):
    monkeypatch.setenv("COREWISE_ISA", host_isa.name)
    assert kl_divergence(stored["plain"], logits(folders["plain"], weights="int8")) < 5e-3


def test_channel_scaling_tames_outliers(tmp_path, folders):
    """Moving a factor from weights into the norm before them changes no logit, but makes outlier inputs."""

    def make_outliers(tensors):
        for layer in ("model.layers.0", "model.layers.1"):
            tensors[f"{layer}.post_attention_layernorm.weight"][::16] *= 100
            for name in ("gate", "up"):
                tensors[f"{layer}.mlp.{name}_proj.weight"][:, ::16] /= 100

    def error(folder):
        return kl_divergence(logits(folder, weights="fp32"), logits(folder, weights="int4"))

    assert error(write_model(tmp_path, edit=make_outliers)) < 1.2 * error(folders["plain"])
