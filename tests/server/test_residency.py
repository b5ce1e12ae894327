"""Which models are in memory, with stand-ins that have only a name and a size."""

import asyncio
import math
import random
import threading
import weakref

import pytest

from corewise import CorewiseError, EngineError
from corewise._engine.memory import MemoryShortage
from corewise._server import residency
from corewise._server.residency import Loadable, Residency


class Model:
    def __init__(self, name, world):
        self.name, self.world, self.is_closed, self.has_failed = name, world, False, False

    def check(self):
        if self.has_failed:
            raise EngineError("It has failed.")

    def close(self):
        self.is_closed = True
        self.world.memory.remove(self)


class World:
    def __init__(self, capacity, keep_alive_s=math.inf, **sizes):
        self.sizes, self.memory, self.loads, self.peak = sizes, [], [], 0
        self.before_load = lambda name: None
        self.failures = []
        self.residency = Residency(capacity, keep_alive_s, self.prepare, self.on_failure, lambda line: None)
        self.holding = self.residency.holding

    def prepare(self, name):
        return Loadable(self.sizes[name], self.sizes[name], lambda: self.load(name))

    def on_failure(self, name, error):
        self.failures.append(name)
        return error

    def load(self, name):
        self.before_load(name)
        self.loads.append(name)
        self.memory.append(model := Model(name, self))
        self.peak = max(self.peak, sum(self.sizes[each.name] for each in list(self.memory)))
        return model

    @property
    def loaded(self):
        return "".join(sorted(model.name for model in list(self.memory)))

    async def use(self, name, seconds=0, **keywords):
        async with self.holding(name, **keywords) as model:
            await asyncio.sleep(seconds)
            assert (model.name, model.is_closed) == (name, False)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario, 60))


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(residency, "PATIENCE_S", 0.01)
    monkeypatch.setattr(residency.gc, "collect", lambda: None)


def test_many_requests_share_one_load_and_the_least_recently_used_goes():
    async def scenario():
        await asyncio.gather(*(world.use(name) for name in "abab"))
        await world.use("a")
        await world.use("c")

    world = World(2, a=1, b=1, c=1)
    run(scenario())
    assert (sorted(world.loads), world.loaded) == (["a", "b", "c"], "ac")


def test_a_small_model_stays_if_the_large_one_must_go_anyway():
    async def scenario():
        for name in "sab":
            await world.use(name)

    world = World(10, s=1, a=8, b=8)
    run(scenario())
    assert world.loaded == "bs"


def test_a_model_that_is_never_idle_is_drained_and_then_comes_back():
    async def scenario():
        async def keep_busy(offset_s):
            await asyncio.sleep(offset_s)
            while "b" not in world.loads:
                await world.use("a", 0.02)
            await world.use("a")

        async with world.holding("a"):
            clients = asyncio.gather(*(keep_busy(0.005 * index) for index in range(4)))
            await asyncio.sleep(0.02)
        await world.use("b")
        await clients

    world = World(1, a=1, b=1)
    run(scenario())
    assert (world.loads, world.peak) == (["a", "b", "a"], 1)


def test_one_long_request_holds_up_nobody_while_another_model_can_go():
    async def scenario():
        async with world.holding("a"):
            async with world.holding("b"):
                waiter = asyncio.create_task(world.use("c"))
                await until(lambda: world.residency._draining)
            await waiter
            await world.use("a")

    world = World(2, a=1, b=1, c=1)
    run(scenario())
    assert (world.loads, world.loaded) == (["a", "b", "c"], "ac")


def test_a_waiter_that_leaves_unloads_nothing_and_ends_the_drain():
    async def scenario():
        async with world.holding("a"):
            waiter = asyncio.create_task(world.use("b"))
            await until(lambda: world.residency._draining)
            held_up = asyncio.create_task(world.use("a"))
            await until(lambda: "a" in world.residency.waiting)
            waiter.cancel()
            await held_up
        await until(lambda: not world.residency.loading)

    world = World(1, a=1, b=1)
    run(scenario())
    assert (world.loads, world.loaded) == (["a"], "a")


def test_keep_alive_counts_from_the_last_request_and_stands_until_another():
    async def scenario():
        await world.use("a", 0.05)  # longer than its keep-alive
        await world.use("b", keep_alive_s=math.inf)
        await world.use("b")
        await world.use("c")
        await until(lambda: world.loaded == "b")
        async with world.holding("b"):
            world.residency.expire("b")
            await world.use("b")
        await until(lambda: not world.loaded)

    world = World(3, 0.01, a=1, b=1, c=1)
    run(scenario())
    assert world.loads == ["a", "b", "c"]


def test_a_slow_load_holds_up_no_other_and_a_failed_one_frees_its_room():
    def fail_slowly(name):
        if name == "a":
            may_fail.wait(60)
            raise CorewiseError("Damaged.")

    async def scenario():
        waiters = asyncio.gather(world.use("a"), world.use("a"), return_exceptions=True)
        await until(lambda: world.residency.is_converting)
        await world.use("b")
        may_fail.set()
        assert [str(error) for error in await waiters] == ["Damaged."] * 2
        await world.use("c")

    world, may_fail = World(2, a=1, b=1, c=1), threading.Event()
    world.before_load = fail_slowly
    run(scenario())
    assert (world.loaded, world.failures) == ("bc", ["a"])


def test_a_load_that_fails_after_all_have_left_is_reported_and_keeps_no_weights():
    def read_weights():
        weights = Model("a", world)
        partly_read.append(weakref.ref(weights))
        may_fail.wait(60)
        raise OSError

    def fail(name):
        try:
            read_weights()
        except OSError:
            raise CorewiseError("Damaged.") from None

    async def scenario():
        waiter = asyncio.create_task(world.use("a"))
        await until(lambda: partly_read)
        waiter.cancel()
        await until(lambda: not world.residency.waiting)
        may_fail.set()
        await until(lambda: not world.residency.used_bytes)
        assert (world.failures, partly_read[0]()) == (["a"], None)

    world, may_fail, partly_read = World(1, a=1), threading.Event(), []
    world.before_load = fail
    run(scenario())


def test_memory_that_other_programs_took_is_made_up_for_while_there_are_models_to_unload():
    def refuse(name):
        if name == "d" or len(world.memory) >= 2:
            raise MemoryShortage("Too little.")

    async def scenario():
        for name in "abc":
            await world.use(name)
        assert world.loaded == "bc"
        with pytest.raises(MemoryShortage):
            await world.use("d")

    world = World(10, a=1, b=1, c=1, d=1)
    world.before_load = refuse
    run(scenario())


@pytest.mark.parametrize("has_failed", [True, False])
def test_a_failed_or_retired_model_gets_no_new_request_and_is_loaded_afresh(has_failed):
    async def scenario():
        async with world.holding("a") as first:
            first.has_failed = has_failed
            if not has_failed:
                world.residency.retire("a", "it is outdated")
            second = asyncio.create_task(world.use("a"))
            await until(lambda: world.residency.waiting)
            assert not first.is_closed
        await second

    world = World(1, a=1)
    run(scenario())
    assert world.loads == ["a", "a"]


@pytest.mark.parametrize("seed", range(3))
def test_under_any_mix_all_are_served_within_the_budget(seed):
    async def client(draw):
        for _ in range(15):
            keep_alive_s = draw.choice([None, None, 0, 0.002, math.inf])
            request = world.use(draw.choice("abcde"), draw.random() / 200, keep_alive_s=keep_alive_s)
            if draw.random() < 0.2:
                task = asyncio.create_task(request)
                await asyncio.sleep(draw.choice([0, 0.001, 0.01]))
                task.cancel()
            else:
                await request

    async def scenario():
        await asyncio.gather(*(client(random.Random(seed * 100 + index)) for index in range(16)))
        await until(lambda: not world.residency._tasks)
        assert not any(each.requests for each in world.residency.residents.values())
        assert world.residency.used_bytes == sum(world.sizes[name] for name in world.loaded)

    world = World(10, a=1, b=3, c=4, d=6, e=10)
    run(scenario())
    assert world.peak <= 10
    assert set(world.loads) == set("abcde")
