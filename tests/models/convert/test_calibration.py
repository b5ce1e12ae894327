"""The built-in calibration text, and the statistics collected on it."""

from datetime import datetime

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api.loading import ModelSource
from corewise._kernels import trusted_isa
from corewise._models.convert import calibration, conversion
from corewise._models.convert.calibration import summarize_inputs
from corewise._models.convert.calibration_data import calibration_sequences
from corewise._models.convert.conversion import checked_tensors
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from corewise._text import ChatTemplate, Tokenizer
from support.families import write_variant
from support.models import random_tokens, write_model


def test_a_template_that_writes_the_date_always_gets_the_same_one(tmp_path):
    source = "{{ strftime_now('%d.%m.%Y') }}{% for message in messages %}{{ message.content }}{% endfor %}"
    folder = write_model(tmp_path, chat_template=source)
    tokenizer = Tokenizer.load(folder)
    sequences = calibration_sequences(tokenizer, ChatTemplate.load(folder), 64)
    text = " ".join(map(tokenizer.decode, sequences))
    assert "15.01.2025" in text
    assert datetime.now().strftime("%d.%m.%Y") not in text


def test_a_long_text_runs_in_batches_and_gives_the_sums_of_one(tmp_path, monkeypatch):
    model = ModelSource.open(write_variant(tmp_path, "qwen3_moe"))
    read, sequences = (
        checked_tensors(model.checkpoint, model.graph).read,
        [[5], *map(random_tokens, [9, 30, 7])],
    )
    rows, observe = [], calibration._Observer.observe
    monkeypatch.setattr(
        calibration._Observer, "observe", lambda self, x, w: rows.append(len(x)) or observe(self, x, w)
    )

    def run(limit):
        monkeypatch.setattr(calibration, "_BATCH_TOKENS", limit)
        rows.clear()
        with Team(trusted_isa(), detect_topology(), threads=1) as team:
            energies = summarize_inputs(model.graph, read, sequences, 64, team, (steps := []).append)
        return max(rows), {weight: each.energy.tobytes() for weight, each in energies.items()}, sum(steps)

    _, energies, progress = run(47)
    assert run(30) == (30, energies, pytest.approx(progress))


def test_six_bits_give_nearly_the_same_statistics_and_the_same_bits_on_any_threads(tmp_path, monkeypatch):
    model = ModelSource.open(write_model(tmp_path))
    read, sequences = checked_tensors(model.checkpoint, model.graph).read, [random_tokens(60), [5]]

    def run(threads):
        with Team(trusted_isa(), detect_topology(), threads=threads) as team:
            inputs = summarize_inputs(model.graph, read, sequences, 64, team, lambda _: None).values()
        directions = [each.directions.rows.ravel() for each in inputs if each.directions]
        return np.concatenate([each.energy for each in inputs]), np.concatenate(directions)

    exact, _ = run(1)
    monkeypatch.setattr(calibration, "_QUICK_WEIGHTS", 0)
    quick = run(1)
    assert 0 < abs(quick[0] / exact - 1).mean() < 0.03
    assert all(map(np.array_equal, quick, run(3)))


def test_only_int3_calibrates_on_the_supplement_and_with_more_directions(tmp_path, monkeypatch):
    folder, efforts = write_model(tmp_path, seed=192), []

    def recorded(graph, read, sequences, *rest):
        inputs = summarize_inputs(graph, read, sequences, *rest)
        efforts.append((len(sequences), max(len(x.directions.rows) for x in inputs.values() if x.directions)))
        return inputs

    monkeypatch.setattr(conversion, "summarize_inputs", recorded)
    for weights in ("int4", "int3"):
        LLM(folder, weights=weights).close()
    assert efforts == [(8, 64), (24, 192)]
