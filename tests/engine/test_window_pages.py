"""What windows save, and what they must not cost, in the simulated cache and in the memory plan."""

import pytest

from corewise import CorewiseError
from corewise._engine.memory import MemoryRequirements, plan_memory
from corewise._engine.pages import CacheNamespace, PagingSpec
from corewise._engine.profile import _attended
from corewise._engine.scheduler import BatchLimits, TokenBudget
from corewise._models.graph import BatchCapacity, SequenceChunk
from corewise._models.graph.batch import BatchArrays
from corewise._models.graph.kv_cache import group_capacity
from support.simulation import Simulation

MIXED, WINDOWED = (128, 128, None), (128,)
both = pytest.mark.parametrize("windows", [MIXED, WINDOWED], ids=["mixed", "windowed"])


def tight(windows, context, limits):
    return Simulation(PagingSpec(windows, limits.max_tokens).footprint(context), limits, windows)


@pytest.mark.parametrize(("windows", "most"), [(MIXED, 32 + 2 * 4), (WINDOWED, 5)])
def test_a_long_sequence_holds_only_its_window_and_its_step(windows, most):
    world = Simulation(200, BatchLimits(100, 4), windows)
    world.complete(range(1000), 1040, CacheNamespace(retains=False))
    assert world.most_in_use == most
    assert sum(group is not None for group, _ in world.memory) == most


@both
def test_a_second_turn_hits_in_a_pool_that_holds_just_one_context(windows):
    world, namespace = tight(windows, 1500, BatchLimits(64, 4)), CacheNamespace()
    first = world.complete(range(1000), 300, namespace)
    assert world.complete([*first.tokens, *range(100)], 100, namespace).cached_tokens == 1299


@both
def test_pages_behind_the_window_stay_cached_until_they_are_evicted(windows):
    for world, cached in [
        (Simulation(99, BatchLimits(64, 4), windows), 500),
        (tight(windows, 1000, BatchLimits(64, 4)), 0),
    ]:
        namespace = CacheNamespace()
        world.complete(range(999), 1, namespace)
        assert world.complete([*range(500), 7], 1, namespace).cached_tokens == cached
        assert world.complete([*range(500), 8], 1, namespace).cached_tokens == 500


def test_a_match_falls_back_to_the_last_place_whose_window_is_whole():
    world, namespace = Simulation(99, BatchLimits(64, 4), MIXED), CacheNamespace()
    world.complete(range(999), 1, namespace)
    sequence = world.add(range(999), 9, namespace)
    world.step()
    world.pool._forget(sequence.path[6].pages[1])  # which the windows of rows 7 and 8 reach
    cached = [world.complete([*range(length), 7], 1, namespace).cached_tokens for length in (580, 570)]
    assert cached == [580, 6 * 64]


@both
@pytest.mark.parametrize("length", [575, 576, 577, 600])
def test_samples_share_a_prompt_longer_than_the_window_even_with_no_cache(windows, length):
    world, namespace = Simulation(60, BatchLimits(100, 8), windows), CacheNamespace(retains=False)
    leader = world.add(range(length), 5, namespace)
    followers = [world.add(range(length), 5, namespace, leader) for _ in range(3)]
    world.run()
    assert [follower.cached_tokens for follower in followers] == [length - 1] * 3
    assert len(world.pool._free) == 60


@both
def test_a_prompt_waits_until_its_window_would_fit(windows):
    world = tight(windows, 1000, BatchLimits(64, 4))
    world.add([1], 60, CacheNamespace())
    world.add(range(999), 1, CacheNamespace())
    world.run()
    assert world.scheduler.preemptions == 0


def test_copying_a_row_survives_the_eviction_of_its_source():
    world, namespace = Simulation(3, BatchLimits(64, 1), MIXED), CacheNamespace()
    assert [world.complete([*range(20), tag], 2, namespace).cached_tokens for tag in (1, 2, 3)] == [0, 20, 20]


def test_every_entry_that_a_window_reaches_is_checked_and_no_other():
    batch = BatchArrays(BatchCapacity(8, 1, 512), vocab_size=1, pages=9, windows=[66, None])
    batch.fill([SequenceChunk([0], 129, [-1, 0, 1, 2, 3, 4], 0)])
    for position, pages in [
        (128, [-1, 0, 1, 2, 3, 4]),
        (129, [0, -1, 1, 2, 3, 4]),
        (129, [-1, 0, 1, 2, 9, 4]),
        (129, [-1, 0, 1, 2, 3]),
    ]:
        with pytest.raises(AssertionError, match="page"):
            batch.fill([SequenceChunk([0], position, pages, 0)])


@pytest.mark.parametrize(
    ("counts", "size"),
    [([32], 32), ([13, 13], 13), ([13, 12], 13), ([22, 4], 4), ([29, 5], 5), ([52, 10], 5)],
)
def test_groups_are_as_large_as_little_padding_allows(counts, size):
    assert group_capacity([[1] * count for count in counts]) == size


def plan(target, **given):
    settings = {"model_context": 32_768, "max_context": None, "kv_memory": None, "max_sequences": 2} | given
    return plan_memory("m", target, 10**10, **settings)


def test_the_plan_counts_a_window_once_however_long_the_context():
    mixed, windowed = (
        MemoryRequirements(0, 0, 1000, PagingSpec(windows, 512))
        for windows in [(1024,) * 5 + (None,), (1024,)]
    )
    assert plan(mixed) == (32_768, 2 * (5 * 25 + 512))
    assert plan(mixed, kv_memory=225_000) == (6400, 225)
    assert plan(windowed, kv_memory=25_000) == (32_768, 25)
    assert plan(windowed, kv_memory=24_999) == (24 * 64, 24)
    with pytest.raises(CorewiseError, match="Raise kv_memory"):
        plan(mixed, kv_memory=636_999, max_context=32_768)


def test_a_draft_model_gets_the_pages_that_its_own_windows_need():
    target, draft = (
        MemoryRequirements(0, 0, 1000, PagingSpec([1024], 512)),
        MemoryRequirements(0, 0, 10, PagingSpec([None], 512)),
    )
    budget = plan(target, draft=draft, kv_memory=2 * (25_000 + 5120))
    assert (budget.context, budget.pages, budget.pages_of(draft, target)) == (32_768, 50, 1024)


def test_attention_costs_no_more_past_the_window():
    assert [TokenBudget(1, 100, (100, None)).weight(position) for position in (50, 900)] == [1.5, 6]
    batch = [SequenceChunk([0] * 4, 1, [], 0), SequenceChunk([0], 50, [], 0)]
    assert _attended(batch, None) == (5 + 51, 2 + 3 + 4 + 5 + 51)
    assert _attended(batch, 3) == (5 + 3, 2 + 3 + 3 + 3 + 3)
