"""Backpropagation against a difference of two forward passes."""

import io

import numpy as np
import pytest

from corewise._engine.api.loading import ModelSource
from corewise._models.convert.conversion import checked_tensors
from corewise._models.graph import NumpyReference
from corewise._models.graph.reference import NumpyBackprop
from support.custom_families import FORWARDS, write_custom
from support.families import VARIANTS
from support.stored_logits import TOKENS

SEQUENCES = [TOKENS[:14], TOKENS[14:20]]
STEP = 2e-4


def direction(weight):
    random = np.random.default_rng(sum(weight.name.encode()))
    return random.standard_normal(weight.shape, np.float32) / weight.shape[1] ** 0.5


class Nudged(NumpyReference):
    step = 0

    def multiply(self, x, weight):
        return super().multiply(x, weight) + self.step * (x @ direction(weight).T)


class Slopes(NumpyBackprop):
    def multiply_back(self, gradient, x, weight):
        self.slopes.append((gradient * (x @ direction(weight).T)).sum(dtype=np.float64))
        return super().multiply_back(gradient, x, weight)


@pytest.mark.parametrize("name", [*VARIANTS, *FORWARDS])
def test_the_gradients_of_all_matrices_predict_a_small_change_of_them(variant, tmp_path, monkeypatch, name):
    folder = variant(name) if name in VARIANTS else write_custom(tmp_path, monkeypatch, FORWARDS[name])
    model = ModelSource.open(folder)
    read, logits = checked_tensors(model.checkpoint, model.graph).read, model.graph.logits
    seed = np.random.default_rng(0).standard_normal((20, model.graph.vocab_size), np.float32)
    backward, forward = Slopes(read, SEQUENCES), Nudged(read, SEQUENCES)
    backward.slopes, ends = [], []
    backward.backpropagate(logits, lambda _: seed, io.BytesIO())
    for forward.step in (STEP, -STEP):
        ends.append((forward.run(logits) * seed).sum(dtype=np.float64))
    measured = (ends[0] - ends[1]) / (2 * STEP)
    assert abs(sum(backward.slopes) - measured) < 0.02 * np.linalg.norm(backward.slopes)
