"""Images among the engine's batches and caches."""

from itertools import count, groupby

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine import engine, images
from corewise._engine.api.llm import model_of
from corewise._engine.machine import this_machine
from corewise._engine.tower_runner import TowerRunner
from support.engine import engine_of, held, recorded_steps
from support.vision import CHAT, EXACT, encoded_spans, picture, start_chat, user, write_vision_model

PLAIN = EXACT | {"kv": "int8", "threads": 1, "speculate": "off", "prefix_cache": False}
CHATS = [
    CHAT,
    CHAT[:1],
    [user(picture(2), "What is this?")],  # the same tokens as the one before
    [user("Hello world. " * 9)],
    [user("Hello world, " * 11, picture(1, (30, 101)), picture(0), "?")],
]


def run(llm, together):
    def start(chat):
        return start_chat(llm, chat, max_tokens=30, ignore_eos=True, temperature=0.3, seed=1)

    if not together:
        return [start(chat)() for chat in CHATS]
    with held(llm):
        waits = [start(chat) for chat in CHATS]
    return [wait() for wait in waits]


@pytest.mark.parametrize(
    ("name", "step_tokens"),
    [("smolvlm", 7), ("qwen3_vl", 33), ("qwen3_5", 33), ("gemma3", 70), ("gemma4-31b", 75)],
)
def test_batches_chunks_caches_preemption_and_drafts_change_no_bit(
    vision_model, monkeypatch, name, step_tokens
):
    folder = vision_model(name)
    with LLM(folder, **PLAIN) as llm:
        wanted = run(llm, together=False)
    assert not np.array_equal(wanted[1][1][0], wanted[2][1][0])

    busy = {"threads": 2, "max_batch_tokens": step_tokens, "prefix_cache": True, "speculate": 3}
    busy |= {} if name == "qwen3_5" else {"draft": folder}  # that one has an MTP head
    monkeypatch.setattr(images, "CACHE_BYTES", 0)
    with LLM(folder, **PLAIN | busy) as llm:
        scheduler, steps = engine_of(llm).scheduler, count(1)
        schedule = scheduler.schedule

        def preempting(budget):
            if next(steps) % 13 == 0 and scheduler.running:
                scheduler.remove(youngest := scheduler.running[-1])
                scheduler.waiting.appendleft(youngest)
            return schedule(budget)

        start_chat(llm, [user(picture(9), "Load it.")], max_tokens=1)()
        monkeypatch.setattr(scheduler, "schedule", preempting)
        results = run(llm, together=True) + run(llm, together=False)
        assert scheduler.pool.available == scheduler.pool.size
    for (_, rows), (_, right_rows) in zip(results, wanted * 2, strict=True):
        assert np.array_equal(rows, right_rows)
    assert any(output.stats.cached_tokens > 64 for output, _ in results)
    assert any(output.stats.drafted_tokens for output, _ in results)


def test_a_follow_up_decodes_and_encodes_nothing(smolvlm, monkeypatch):
    chat, before = [user(picture(10), "What is this?")], encoded_spans(smolvlm)
    first = smolvlm.chat(chat, max_tokens=3, n=2)[0]
    assert encoded_spans(smolvlm) == before + 5
    monkeypatch.setattr("corewise._images.clean", pytest.fail)
    chat += [{"role": "assistant", "content": "A cat."}, user("Whose?")]
    assert smolvlm.chat(chat, max_tokens=3).stats.cached_tokens >= first.stats.prompt_tokens
    moved = smolvlm.chat([{"role": "system", "content": "Be brief."}, *chat], max_tokens=3)
    assert moved.stats.cached_tokens < 10
    assert encoded_spans(smolvlm) == before + 5


def test_tenants_share_no_rows(smolvlm):
    before = encoded_spans(smolvlm)
    for tenant in ("a", "b", "a"):
        start_chat(smolvlm, [user(picture(11), "?")], max_tokens=1, tenant=tenant)()
    assert encoded_spans(smolvlm) == before + 10


def test_the_prompt_cache_tells_images_and_their_scalings_apart(vision_model, tmp_path):
    def ask(seed, **options):
        chat = [user(picture(seed), "Hello world. " * 54)]
        with LLM(vision_model("qwen3_vl"), **EXACT, prompt_cache=tmp_path / "cache", **options) as llm:
            output, rows = start_chat(llm, chat, max_tokens=1)()
            assert output.stats.prompt_tokens > 256
            return output.stats.cached_tokens, encoded_spans(llm), rows

    *first, rows = ask(0)
    *again, same_rows = ask(0)
    assert (first, again) == ([0, 1], [256, 0])
    assert np.array_equal(rows, same_rows)
    assert ask(1)[:2] == ask(0, max_image_tokens=30)[:2] == (0, 1)


def test_a_stream_goes_on_while_the_tower_runs(smolvlm, monkeypatch):
    smolvlm.chat([user(picture(0), "Load it.")], max_tokens=1)
    events, encode = [], TowerRunner.encode

    def watched(*arguments):
        encoding = encode(*arguments)
        try:
            while True:
                events.append("tower")
                yield next(encoding)
        except StopIteration as finished:
            return finished.value

    monkeypatch.setattr(TowerRunner, "encode", watched)
    monkeypatch.setattr(engine_of(smolvlm).core._chunker, "gap_s", lambda _: 1e-9)
    monkeypatch.setattr(engine_of(smolvlm).runner, "post_step_hooks", [lambda: events.append("step")])
    monkeypatch.setattr(engine, "_TOWER_TURN_S", 1e-9)  # for the step in which the stream is still a prompt
    with held(smolvlm):
        stream = smolvlm.stream("Hello", max_tokens=300, ignore_eos=True, temperature=2.0, seed=0)
        wait = start_chat(smolvlm, [user(picture(12), "?")], max_tokens=1)
    with stream:
        wait()
    assert [kind for kind, _ in groupby(events)].count("tower") > 10


def test_text_loads_no_tower_and_keeps_its_bits(vision_model, tmp_path):
    (write_vision_model(tmp_path, "qwen3_vl") / "preprocessor_config.json").unlink()
    with LLM(vision_model("qwen3_vl"), **EXACT) as llm, LLM(tmp_path, **EXACT) as blind:
        with pytest.raises(CorewiseError, match="takes no images"):
            blind.chat(CHAT)
        assert np.array_equal(llm.logits(range(3, 90)), blind.logits(range(3, 90)))
        assert model_of(llm).weight_bytes == model_of(blind).weight_bytes
        llm.chat(CHAT, max_tokens=1)
        assert model_of(llm).weight_bytes > model_of(blind).weight_bytes


def test_a_tower_that_does_not_fit_is_refused_until_it_does(vision_model):
    with LLM(vision_model("smolvlm"), **EXACT) as llm:
        with this_machine().memory.reserving(2**50), pytest.raises(CorewiseError, match="more memory"):
            llm.chat(CHAT)
        assert llm.chat(CHAT, max_tokens=1).token_ids


def test_a_bidirectional_image_is_one_chunk_or_refused(vision_model, monkeypatch):
    with LLM(vision_model("gemma3"), **EXACT, max_batch_tokens=64) as llm:
        with recorded_steps(llm, monkeypatch) as batches:
            llm.chat(CHAT[:1], max_tokens=1)
        assert [len(chunk.tokens) for (chunk,) in batches if chunk.images] == [64]
    with (
        LLM(vision_model("gemma3"), **EXACT, max_batch_tokens=63) as llm,
        pytest.raises(CorewiseError, match=r"64 tokens.*max_batch_tokens is 63"),
    ):
        llm.chat(CHAT)
