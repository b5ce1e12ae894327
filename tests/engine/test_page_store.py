"""A pool with a store behind it, in the simulation, which checks every page that a step reads."""

import random
from copy import deepcopy

import pytest

from corewise._engine.pages import CacheNamespace, PagingSpec
from corewise._engine.scheduler import BatchLimits
from support.simulation import Simulation

WINDOWS = [(None,), (100, None), (70,), (64, 200, None)]
TEXT = list(range(100, 4100))


class Store:
    """`kept` outlives a simulation, as a folder does a process. None there is a damaged file."""

    def __init__(self, world, kept):
        self.memory, self.kept, self.loaded = world.memory, kept, 0
        world.pool.store = self

    def has(self, sequence, slot):
        return key(sequence, slot) in self.kept

    def load(self, sequence, pages, copies):
        for source, destination in copies:
            self.memory[destination] = deepcopy(self.memory[source])
        damaged = [slot for slot in pages if self.kept[key(sequence, slot)] is None]
        for slot, own in pages.items():
            for page in own:
                self.memory[page] = deepcopy(self.kept[key(sequence, slot)]) or (None, [None] * 64)
                self.loaded += 1
        for slot in damaged:
            del self.kept[key(sequence, slot)]
        return not damaged

    def save(self, sequence, pages):
        for slot, own in pages.items():
            for page in own:
                contents = deepcopy(self.memory[page])
                assert self.kept.setdefault(key(sequence, slot), contents) in (contents, None)


def key(sequence, slot):
    return sequence.namespace, tuple(sequence.tokens[: (slot.block + 1) * 64]), slot.group


def restarted(kept, windows=(None,), state_pages=0):
    world = Simulation(400, BatchLimits(512, 4), windows, state_pages)
    Store(world, kept)
    return world


@pytest.mark.parametrize("state_pages", [0, 3])
@pytest.mark.parametrize("seed", range(8))
def test_with_restarts_damage_and_too_few_pages_all_finish_and_no_page_leaks(seed, state_pages):
    dice, kept, loaded = random.Random(seed), {}, 0
    windows = WINDOWS[seed % len(WINDOWS)]
    stems = [[dice.randrange(3) for _ in range(600)] for _ in range(2)]
    namespaces = [CacheNamespace(), CacheNamespace(guarded=True)]
    for _ in range(3):
        step_tokens = dice.choice([50, 512])
        pages = PagingSpec(windows, step_tokens, state_pages).footprint(704) + dice.choice([0, 4, 12, 40])
        world = Simulation(pages, BatchLimits(step_tokens, 4), windows, state_pages)
        store, arrivals = Store(world, kept), 8
        while arrivals or not world.scheduler.is_idle:
            while arrivals and (world.scheduler.is_idle or dice.random() < 0.2):
                arrivals -= 1
                prompt = dice.choice(stems)[: dice.choice([30, 256, 257, 400, 600])] + [7] * dice.randrange(3)
                boundaries = range(1, len(prompt), 131)
                world.add(prompt, dice.choice([1, 5, 70]), dice.choice(namespaces), boundaries=boundaries)
            world.step(refused_drafts=dice.choice([0, 5]), right_drafts=dice.choice([0, 9]))
        assert set(world.finished) == set(world.lengths)
        world.assert_nothing_leaked()
        loaded += store.loaded
        for each in dice.sample(list(kept), len(kept) // 10):
            kept[each] = None
    assert loaded


@pytest.mark.parametrize("guarded", [False, True])
def test_a_stored_match_ends_only_at_the_end_of_a_block(guarded):
    kept, namespace = {}, CacheNamespace(guarded=guarded)
    restarted(kept).complete(TEXT[:1000], 1, namespace)
    guesses = [[*TEXT[:length], 7] for length in (640, 641, 703, 704)]
    cached = [restarted(dict(kept)).complete(guess, 1, namespace).cached_tokens for guess in guesses]
    assert cached == [640, 640, 640, 704]


def test_only_the_pages_that_a_window_reaches_and_memory_lacks_are_loaded():
    kept, namespace = {}, CacheNamespace()
    restarted(kept, (100, None)).complete(TEXT[:1000], 1, namespace)
    world = restarted(kept, (100, None))
    assert world.complete([*TEXT[:640], 7], 1, namespace).cached_tokens == 640
    assert world.pool.store.loaded == 2 + 10
    assert world.complete(TEXT[:1000], 1, namespace).cached_tokens == 960
    assert world.pool.store.loaded == 2 + 10 + 2 + 5


def test_an_answer_is_stored_with_its_prompt_once_the_two_are_long():
    kept, namespace = {}, CacheNamespace()
    restarted(kept).complete(TEXT[:200], 50, namespace)
    assert not kept
    first = restarted(kept).complete(TEXT[:200], 150, namespace)
    assert restarted(kept).complete(first.tokens, 1, namespace).cached_tokens == 320


def test_a_recurrent_model_resumes_before_a_boundary_or_where_an_earlier_prompt_left_the_store():
    kept, namespace = {}, CacheNamespace()

    def cached(length, tag, boundaries=()):
        prompt = [*TEXT[:length], *[tag] * 200]
        return restarted(kept, state_pages=3).complete(prompt, 1, namespace, boundaries).cached_tokens

    assert [cached(1000, tag, [1000]) for tag in (1, 2)] == [0, 960]
    assert [cached(3000, tag) for tag in (3, 4, 5)] == [960, 2048, 2944]
