"""How much of a recurrent model's prompt is computed again."""

import random
from itertools import accumulate

import pytest

from corewise import LLM
from corewise._engine.pages import CacheNamespace
from corewise._engine.scheduler import BatchLimits
from support.engine import engine_of
from support.families import write_variant
from support.simulation import Simulation

TEXT = list(range(100, 6100))
GAP = 64


def recurrent(pages=2000, windows=(None,)):
    return Simulation(pages, BatchLimits(512, 4), windows, state_pages=5)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("windows", [(None,), (100, None)])
def test_an_edit_of_any_message_resumes_within_64_tokens_of_its_start(guarded, windows):
    dice = random.Random(0)
    starts = list(accumulate(dice.choice([3, 20, 60, 65, 130, 400]) for _ in range(24)))
    world, namespace = recurrent(windows=windows), CacheNamespace(guarded=guarded)
    world.complete(TEXT[: starts[-1] + 5], 9, namespace, starts)
    for index, start in enumerate(starts):
        edited = world.complete([*TEXT[: start + 1], 7, index], 1, namespace, starts[: index + 1])
        assert start - GAP <= edited.cached_tokens <= start + 1


@pytest.mark.parametrize("right_drafts", [0, 14])
def test_a_next_turn_resumes_where_the_answer_ended(right_drafts):
    world, namespace = recurrent(), CacheNamespace(guarded=True)
    first = world.add(TEXT[:200], 300, namespace)
    while not world.scheduler.is_idle:
        world.step(right_drafts=right_drafts)
    assert 499 - right_drafts <= world.complete([*first.tokens, 7, 7], 1, namespace).cached_tokens <= 499


def test_a_prefix_with_no_boundary_is_computed_twice_at_most():
    world, namespace = recurrent(), CacheNamespace()
    cached = [world.complete([*TEXT[:3000], *[tag] * 200], 1, namespace).cached_tokens for tag in range(4)]
    assert cached == [0, 2048, 3000, 3000]


def test_samples_share_their_prompt_even_where_nothing_is_retained():
    world, namespace = recurrent(), CacheNamespace(retains=False)
    leader = world.add(TEXT[:300], 20, namespace)
    follower = world.add(TEXT[:300], 20, namespace, leader)
    world.run()
    assert follower.cached_tokens == 299
    assert len(world.pool._free) == world.pool.size


def test_snapshots_take_at_most_half_of_the_pool_and_the_oldest_goes_first():
    world, namespace = recurrent(pages=100), CacheNamespace()
    for tag in range(12):
        world.complete([tag] * 70, 1, namespace)
    assert len(world.pool._by_page) == 50
    assert [world.complete([tag] * 70, 1, namespace).cached_tokens for tag in (11, 2, 1)] == [69, 69, 0]


def test_a_chat_of_2000_tokens_whose_template_drops_earlier_reasoning(tmp_path):
    folder = write_variant(tmp_path, "qwen3_5_text-odd", max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}"
        "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n(thinking){% endif %}"
    )
    roles = ["user", "assistant"] * 6 + ["user"]
    chat = [{"role": role, "content": f"{index} " * 70} for index, role in enumerate(roles)]
    options = {"max_tokens": 80, "ignore_eos": True, "temperature": 0}
    with LLM(folder) as llm, LLM(folder, prefix_cache=False) as uncached:

        def recomputed_before(messages, changed):
            """How many tokens in front of the first changed message were computed again."""
            output, fresh = llm.chat(messages, **options), uncached.chat(messages, **options)
            assert output.token_ids == fresh.token_ids
            unchanged = uncached.chat(messages[:changed], max_tokens=1).stats.prompt_tokens
            return unchanged - output.stats.cached_tokens

        assert llm.chat(chat, **options).stats.prompt_tokens > 2000
        chat += [{"role": "assistant", "content": "An answer."}, {"role": "user", "content": "And then?"}]
        assert recomputed_before(chat, 13) <= GAP
        chat[6] = {"role": "user", "content": "Something else."}
        assert recomputed_before(chat, 6) <= GAP
        assert engine_of(llm).runner.pool.available == engine_of(llm).runner.pool.size
