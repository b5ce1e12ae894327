"""A rank's loop. Rank 0 hears the driver and tells the others."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from corewise._errors import CorewiseError
from corewise._parallel import World
from corewise._ranks.rank import Rank
from corewise._ranks.wire import Bytes, Channel, StepMessage, pack, unpack

STEP = b""
_CLOSE, _LEAVE = b"close", b"leave"
_CALLS = {call.__name__.encode(): call for call in (Rank.init_worker, Rank.load, Rank.bind, Rank.ceilings)}


def lead(world: World, channel: Channel) -> None:
    """Serves one model, until its driver hangs up."""
    with _all_or_none(world), _serving(world) as rank:
        with suppress(ConnectionError):
            while True:
                verb, *arguments = unpack(world.broadcast(channel.receive()))
                if verb.tobytes() == STEP:
                    order = StepMessage.decode(arguments[0])
                    runner = rank.runners[order.model]
                    times = runner.step(order, arguments[1:])
                    channel.send(pack([runner.tokens(), *times]), runner.logits(order.wanted_rows))
                else:
                    channel.send(json.dumps(_call(world, rank, verb, *arguments)).encode())
        world.broadcast(pack([_CLOSE]))


def dismiss(world: World) -> None:
    """By rank 0, when there will be no further model."""
    world.broadcast(pack([_LEAVE]))
    world.leave()


def follow(world: World) -> None:
    """Serves one model after another, until dismissed."""
    with _all_or_none(world):
        while _follow_one(world):
            pass
    world.leave()


def _follow_one(world: World) -> bool:
    with _serving(world) as rank:
        while True:
            verb, *arguments = unpack(world.broadcast())
            if verb.tobytes() == STEP:
                order = StepMessage.decode(arguments[0])
                rank.runners[order.model].step(order, arguments[1:])
            elif arguments:
                _call(world, rank, verb, *arguments)
            else:
                return verb.tobytes() == _CLOSE


def _call(world: World, rank: Rank, verb: Bytes, arguments: Bytes) -> list[dict[str, object]]:
    """Every rank's result or refusal."""
    try:
        outcome: dict[str, object] = {
            "result": _CALLS[verb.tobytes()](rank, **json.loads(arguments.tobytes()))
        }
    except CorewiseError as error:
        if verb.tobytes() == b"bind":  # others may be waiting in one of its collectives
            raise
        outcome = {"refusal": str(error)}
    return world.exchange(outcome)


@contextmanager
def _serving(world: World) -> Iterator[Rank]:
    """Freeing a window waits for every rank, so one that has failed must not try: the others never come."""
    with Rank(world) as rank:
        yield rank
    world.free_slots()


@contextmanager
def _all_or_none(world: World) -> Iterator[None]:
    try:
        yield
    except CorewiseError as error:
        world.abort(f"Rank {world.rank}: {error}")
    except BaseException as error:
        traceback.print_exc()
        world.abort(f"Rank {world.rank} has failed ({type(error).__name__}: {error}).")
