"""The scheduler and the page pool, against a simulated cache that remembers what was written where."""

import random

import pytest

from corewise._engine.pages import CacheNamespace, PagingSpec
from corewise._engine.scheduler import BatchLimits, TokenBudget
from support.simulation import Simulation

WINDOWS = [(None,), (100, None), (64,), (1,), (30, 30, 30, None), (129, 65, None)]


@pytest.mark.parametrize("state_pages", [0, 3])
@pytest.mark.parametrize("seed", range(48))
def test_with_arrivals_cancels_and_too_few_pages_all_finish_and_no_page_leaks(seed, state_pages):
    dice = random.Random(seed)
    windows, tokens = WINDOWS[seed % len(WINDOWS)], dice.choice([8, 50, 512])
    pages = PagingSpec(windows, tokens, state_pages).footprint(512) + dice.choice(
        [0, 1, 4, 12, 20 * state_pages]
    )
    world = Simulation(
        pages, BatchLimits(tokens, dice.randint(2, 8), static=seed % 5 == 0), windows, state_pages
    )
    stems, scopes = (
        [[dice.randrange(3) for _ in range(390)] for _ in range(2)],
        [CacheNamespace(), CacheNamespace(guarded=True)],
    )
    arrivals, cancelled = 12, []
    for _ in range(20_000):
        if arrivals and (world.scheduler.is_idle or dice.random() < 0.1):
            arrivals -= 1
            earlier = [sequence.tokens[:385] for sequence in world.finished]
            length = dice.choice([1, 63, 64, 65, 128, 190, 257, 320, 385])
            prompt = dice.choice(stems + earlier)[:length] + [7] * dice.randrange(3)
            namespace = dice.choice([*scopes, CacheNamespace(retains=False)])
            leader = world.add(prompt, dice.randint(1, 120), namespace, boundaries=range(1, len(prompt), 31))
            for _ in range(dice.choice([0, 0, 2])):
                world.add(prompt, dice.randint(1, 120), namespace, leader)
        if not world.scheduler.is_idle and dice.random() < 0.01:
            cancelled.append(dice.choice([*world.scheduler.running, *world.scheduler.waiting]))
            world.scheduler.remove(cancelled[-1])
        if not world.scheduler.is_idle:
            world.step(
                dice.choice([None, TokenBudget(20, 100)]), dice.choice([0, 0, 5]), dice.choice([0, 0, 1, 9])
            )
        elif not arrivals:
            break
    assert set(world.finished) == set(world.lengths) - set(cancelled)
    world.assert_nothing_leaked()


def test_the_youngest_is_preempted_and_still_finishes():
    world = Simulation(4, BatchLimits(512, 4))
    old, young = (world.add([tag] * 10, 200, CacheNamespace()) for tag in (1, 2))
    world.run()
    assert world.finished == [old, young]
    assert world.scheduler.preemptions == 1


def test_prefixes_match_to_the_token_and_only_within_a_scope():
    world, namespace, text = Simulation(32, BatchLimits(512, 4)), CacheNamespace(), list(range(200))
    cached = []
    for prompt, where in [
        (text, namespace),
        (text, namespace),
        ([*text[:130], 5, 5], namespace),
        (text[1:], namespace),
        (text, CacheNamespace()),
    ]:
        sequence = world.add(prompt, 1, where)
        world.run()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 199, 130, 0, 0]


@pytest.mark.parametrize(("tag", "left"), [(1, 128), (2, 64)])
def test_the_least_recently_used_prefix_goes_first_and_from_its_end(tag, left):
    world, namespace = Simulation(6, BatchLimits(512, 1)), CacheNamespace()

    def cached(tag, length=128):
        sequence = world.add([tag] * length + [0], 1, namespace)
        world.run()
        return sequence.cached_tokens

    assert [cached(1), cached(2), cached(1)] == [0, 0, 128]
    cached(3, 64)
    assert cached(tag) == left


@pytest.mark.parametrize("static", [False, True])
def test_samples_share_their_prompt_even_with_no_cache(static):
    world, namespace = Simulation(16, BatchLimits(512, 8, static)), CacheNamespace(retains=False)
    leader = world.add(range(600), 5, namespace)
    followers = [world.add(range(600), 5, namespace, leader) for _ in range(3)]
    world.run()
    assert [follower.cached_tokens for follower in followers] == [599] * 3
    assert world.computed == 600 + 3 + 4 * 4
    assert len(world.pool._free) == 16


def test_decoding_goes_on_beside_a_long_prompt_whose_chunks_shrink_with_depth():
    world = Simulation(80, BatchLimits(512, 4))
    stream = world.add([1], 500, CacheNamespace())
    world.step()
    long = world.add(range(4000), 1, CacheNamespace())
    steps = [dict(world.step(TokenBudget(100, 2000))) for _ in range(60)]
    assert all(step[stream] == 1 for step in steps)
    assert (steps[0][long], steps[-1][long]) == (100, 38)


def test_a_static_batch_admits_nobody_until_it_has_finished():
    world = Simulation(16, BatchLimits(512, 4, static=True))
    first = [world.add([tag], tag, CacheNamespace()) for tag in (2, 4)]
    world.step()
    late = world.add([9], 1, CacheNamespace())
    world.run()
    assert world.finished == [*first, late]


def test_a_large_step_scores_only_so_many_prompt_rows():
    world = Simulation(64, BatchLimits(4096, 4))
    world.add([1] * 1500, 1, CacheNamespace())
    world.add([2] * 1500, 1, CacheNamespace()).first_logit = 0
    assert [count for _, count in world.scheduler.schedule()] == [1500, 511]
