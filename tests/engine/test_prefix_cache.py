"""What the prefix cache lets a caller see of another's prompt, and what it keeps."""

import pytest

from corewise import LLM
from corewise._engine.pages import CacheNamespace
from corewise._engine.scheduler import BatchLimits
from support.engine import engine_of
from support.models import random_tokens
from support.simulation import Simulation

TEXT = list(range(100, 300))


@pytest.fixture
def cached():
    """Runs a prompt in one guarded scope, and returns how much of it came from the cache."""
    world, namespace = Simulation(400, BatchLimits(512, 4)), CacheNamespace(guarded=True)
    return lambda prompt, boundaries=(): world.complete(prompt, 1, namespace, boundaries).cached_tokens


def test_a_guarded_match_stops_at_a_page_a_message_or_a_prompt(cached):
    cached(TEXT[:150], boundaries=[10, 140])
    hits = {
        shared: cached([*TEXT[:shared], 7, shared]) for shared in (9, 10, 63, 64, 127, 139, 140, 149, 150)
    }
    assert hits == {9: 0, 10: 10, 63: 10, 64: 64, 127: 64, 139: 128, 140: 140, 149: 140, 150: 150}


@pytest.mark.parametrize("length", [30, 64, 128, 150])
def test_a_repeated_prompt_is_a_whole_hit(cached, length):
    assert [cached(TEXT[:length]), cached(TEXT[:length])] == [0, length - 1]


@pytest.mark.parametrize("guess", [TEXT[20], 7], ids=["right", "wrong"])
def test_boundaries_that_a_guesser_plants_tell_nothing(cached, guess):
    cached(TEXT[:50])
    probes = [TEXT[:20], [*TEXT[:20], guess], [*TEXT[:20], guess, 8], [*TEXT[:20], guess, TEXT[21], 8]]
    assert [cached(probe, boundaries=range(1, len(probe))) for probe in probes] == [0, 20, 21, 21]


def test_an_interrupted_prefill_leaves_no_boundary():
    world, namespace = Simulation(8, BatchLimits(20, 1)), CacheNamespace(guarded=True)
    interrupted = world.add(TEXT, 1, namespace)
    world.step()
    world.scheduler.remove(interrupted)
    assert world.complete([*TEXT[:20], 7], 1, namespace).cached_tokens == 0


def test_each_turn_reuses_all_of_the_one_before():
    world, namespace, chat = Simulation(8, BatchLimits(512, 1)), CacheNamespace(guarded=True), []
    for turn in range(8):
        sequence = world.complete([*chat, *TEXT[turn : turn + 9]], 11, namespace)
        assert sequence.cached_tokens == max(len(chat) - 1, 0)
        chat = sequence.tokens


@pytest.mark.parametrize("pages", [1, 3])
def test_rows_that_are_never_reused_recycle_each_others_pages(pages):
    world, namespace, preamble = Simulation(5000, BatchLimits(512, 1)), CacheNamespace(), TEXT[:130]
    valuable = [*range(1000, 2000)]
    world.complete(valuable, 1, namespace)
    for row in range(600):
        assert world.complete(
            [*preamble, *[row] * (64 * pages - 10)], 1, namespace
        ).cached_tokens >= 130 * bool(row)
    assert sum(group is not None for group, _ in world.memory) < 140 * pages + 20
    assert world.complete(valuable, 1, namespace).cached_tokens == 999
    world.assert_nothing_leaked()


def test_a_batch_of_tiny_rows_touches_few_pages(tiny_model):
    with LLM(tiny_model) as llm:
        llm.generate([random_tokens(8, seed) for seed in range(500)], max_tokens=1)
        assert engine_of(llm).runner.pool.size > 500
        assert len(engine_of(llm).runner.pool.unheld()[0]) < 200
