import json
import re

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api.llm import model_of
from support.engine import held, recorded_steps, wait_until
from support.models import log_softmax, random_tokens, write_model
from support.tokenizer import VOCAB_SIZE

CHAT = [{"role": "user", "content": "Hello world"}]
LONG = {"max_tokens": 60, "ignore_eos": True, "temperature": 1.5}


def test_greedy_generation_follows_the_logits(llm):
    prompt = random_tokens(70)
    output = llm.generate(prompt, max_tokens=20, temperature=0, ignore_eos=True)
    assert llm.logits(prompt + output.token_ids)[69:-1].argmax(axis=1).tolist() == output.token_ids
    assert output.finish_reason == "length"
    assert (output.stats.prompt_tokens, output.stats.generated_tokens) == (70, 20)
    assert output.stats.tokens_per_s == 1 / output.stats.tpot_s
    assert output.stats.ttft_s > 0


def test_text_ids_and_messages_are_the_same_prompt(llm):
    text = "<|im_start|>user\nHello world<|im_end|>\n<|im_start|>assistant\n"
    ids = model_of(llm).prompts.prompt(text, 100).tokens
    outputs = [
        llm.chat(CHAT, seed=1, **LONG),
        *llm.generate([text, ids, np.array(ids), tuple(ids)], seed=1, **LONG),
    ]
    assert len({(output.text, tuple(output.token_ids)) for output in outputs}) == 1


@pytest.mark.parametrize("seed", range(5))
def test_joined_pieces_are_the_output(llm, seed):
    """A random model's bytes split and break characters all the time."""
    whole, pieces = (
        llm.chat(CHAT, seed=seed, logprobs=0, **LONG),
        list(llm.stream(CHAT, seed=seed, logprobs=0, **LONG)),
    )
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [entry for piece in pieces for entry in piece.logprobs] == whole.logprobs
    assert [bool(piece.stats) for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert [piece.finish_reason for piece in pieces[-2:]] == [None, "length"]


def test_seeds(llm):
    def tokens(**keywords):
        return tuple(llm.generate("a", **LONG, **keywords).token_ids)

    assert tokens(seed=0) == tokens(seed=0)
    assert len({tokens(seed=0), tokens(seed=1), tokens(seed=-1), tokens(), tokens()}) == 5


def test_a_stop_string_is_never_shown_even_in_part(llm):
    keywords = {"regex": "Hello world and the rest", "temperature": 0, "stop": ["never", "o wor"]}
    pieces = list(llm.stream("a", **keywords))
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == ("Hell", "stop")


def test_every_end_token_stops_and_ignore_eos_ignores_them_all(tmp_path):
    write_model(tmp_path, eos_token_id=100)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [101, 102]}')
    with LLM(tmp_path) as llm:
        for end in (2, 100, 101, 102):
            output = llm.generate("a", logit_bias={end: 100})
            assert (output.token_ids, output.text, output.finish_reason) == ([end], "", "stop")
            assert (output.stats.tpot_s, output.stats.tokens_per_s) == (None, None)
            assert (
                llm.generate("a", logit_bias={end: 100}, ignore_eos=True, max_tokens=3).token_ids == [end] * 3
            )


def test_unset_sampling_values_come_from_the_model_and_then_the_defaults(tmp_path, llm):
    keywords = {"seed": 3, "max_tokens": 100, "ignore_eos": True}
    assert (
        llm.generate("a", **keywords).text
        == llm.generate("a", temperature=0.7, top_p=0.9, top_k=50, **keywords).text
    )
    (write_model(tmp_path) / "generation_config.json").write_text('{"temperature": 3.0, "top_k": 0}')
    with LLM(tmp_path) as hot:
        assert (
            hot.generate("a", **keywords).text == llm.generate("a", temperature=3, top_k=0, **keywords).text
        )
        assert (
            hot.generate("a", temperature=0, **keywords).text
            == llm.generate("a", temperature=0, **keywords).text
        )


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_output_runs_to_the_end_of_the_context(llm, max_tokens):
    output = llm.generate(random_tokens(500), max_tokens=max_tokens, ignore_eos=True)
    assert (len(output.token_ids), output.finish_reason, llm.max_context) == (12, "length", 512)
    assert llm.logits(random_tokens(512)).shape == (512, 320)


def test_a_second_turn_reuses_the_first_answer_too(llm):
    prompt = random_tokens(100, seed=11)
    first = llm.generate(prompt, **LONG)
    second = llm.generate([*prompt, *first.token_ids, 5, 6], max_tokens=1)
    assert (first.stats.cached_tokens, second.stats.cached_tokens) == (0, 159)


def test_n_samples_differ_share_the_prompt_and_begin_with_the_lone_one(llm):
    prompt = random_tokens(100, seed=12)
    samples = llm.generate(prompt, n=4, seed=1, **LONG)
    assert [sample.stats.cached_tokens for sample in samples] == [0, 99, 99, 99]
    assert len({sample.text for sample in samples}) == 4
    assert samples[0].text == llm.generate(prompt, seed=1, **LONG).text
    assert [[s.text for s in each] for each in llm.generate([prompt] * 2, n=4, seed=1, **LONG)] == [
        [s.text for s in samples]
    ] * 2
    streamed = [""] * 4
    for piece in llm.stream(prompt, n=4, seed=1, **LONG):
        streamed[piece.index] += piece.text
    assert streamed == [sample.text for sample in samples]


@pytest.mark.parametrize("max_tokens", [0, 1, 9])
def test_log_probabilities_are_the_model_s_own_also_on_a_cached_prompt(llm, max_tokens):
    prompt = random_tokens(80)
    llm.generate(prompt, max_tokens=1)
    keywords = {"logprobs": 3, "prompt_logprobs": 1, "ignore_eos": True, "logit_bias": {9: 4}, "seed": 0}
    output = llm.generate(prompt, max_tokens=max_tokens, **keywords)
    tokens = prompt + output.token_ids
    entries = output.prompt_logprobs + output.logprobs
    assert (len(entries), entries[0], output.finish_reason) == (80 + max_tokens, None, "length")
    for row, token, entry in zip(log_softmax(llm.logits(tokens)), tokens[1:], entries[1:], strict=False):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token], abs=1e-5))
        assert list(entry.top) == np.argsort(-row)[: len(entry.top)].tolist()
        assert list(entry.top.values()) == pytest.approx(row[list(entry.top)], abs=1e-5)
    assert [len(entry.top) for entry in entries[1:]] == [1] * 79 + [3] * max_tokens


def test_constraints_hold_for_a_model_that_knows_nothing(llm):
    schema = {
        "type": "object",
        "properties": {"age": {"type": "integer", "minimum": 1, "maximum": 99}, "ok": {"type": "boolean"}},
        "required": ["age", "ok"],
        "additionalProperties": False,
    }
    for output in llm.chat(CHAT, json_schema=schema, n=8, seed=0):
        value = json.loads(output.text)
        assert (1 <= value["age"] <= 99, type(value["ok"]), output.finish_reason) == (True, bool, "stop")
    assert all(
        re.fullmatch(r"\d{3}-é", output.text)
        for output in llm.generate("a", regex=r"[0-9]{3}-é", n=8, seed=0)
    )
    choices = llm.generate("a", choice=["yes", "no", "a.b"], n=40, seed=0, temperature=50, top_p=1)
    assert {output.text for output in choices} == {"yes", "no", "a.b"}


def test_a_list_shares_its_steps(llm, monkeypatch):
    with recorded_steps(llm, monkeypatch) as steps:
        llm.generate([[5, 6], [7], [8, 9, 10]], max_tokens=4, ignore_eos=True)
    assert len(steps[0]) == 3
    assert len(steps) <= 4


def test_a_long_prompt_is_cut_small_only_beside_a_stream(tiny_model, monkeypatch):
    monkeypatch.setattr(
        "corewise._engine.scheduler.PrefillChunker.observe", lambda *_: None
    )  # stay with the prior
    with LLM(tiny_model, speculate="off") as llm, recorded_steps(llm, monkeypatch) as steps:
        llm.generate(random_tokens(400), max_tokens=1)
        assert [len(span.tokens) for (span,) in steps] == [400]
        with held(llm):
            stream = llm.stream([5], max_tokens=200, ignore_eos=True)
            wait_until(lambda: len(steps) == 2)
            long = llm.stream(random_tokens(400, 1), max_tokens=1)
        assert list(long)[-1].finish_reason == list(stream)[-1].finish_reason == "length"
    assert max(len(span.tokens) for batch in steps[1:] for span in batch) <= 32


def test_a_batching_window_gathers_requests_until_the_batch_is_full(tiny_model, monkeypatch):
    with (
        LLM(tiny_model, batch_window_ms=60_000, max_batch_sequences=3) as llm,
        recorded_steps(llm, monkeypatch) as steps,
    ):
        for stream in [llm.stream([token], max_tokens=1) for token in (5, 6, 7)]:
            next(stream)
    assert [len(batch) for batch in steps] == [3]


def test_a_model_without_a_template_takes_a_built_in_one(tmp_path):
    write_model(tmp_path, chat_template=None)
    with LLM(tmp_path, template="instruction") as llm:
        output = llm.chat(CHAT, regex="Hi\n### Instruction: more")
    assert (output.text, output.finish_reason) == ("Hi", "stop")


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.cluster)])
def test_no_id_is_drawn_that_the_tokenizer_lacks(tmp_path, ranks):
    with LLM(write_model(tmp_path, vocab_size=2 * VOCAB_SIZE), threads=1, ranks=ranks) as llm:
        assert llm.logits(random_tokens(50)).argmax(axis=1).max() >= VOCAB_SIZE
        for keywords in (
            {"temperature": 0},
            {"temperature": 9, "top_k": 0},
            {"logit_bias": {VOCAB_SIZE: 99}},
        ):
            outputs = llm.generate(
                [[id] for id in random_tokens(20)], max_tokens=20, ignore_eos=True, **keywords
            )
            assert max(id for output in outputs for id in output.token_ids) < VOCAB_SIZE
