"""A rank's process: it takes its cores, loads its shard, and runs the steps that rank 0 broadcasts."""

import json
import os
import socket
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from corewise._cache import source_digest
from corewise._checkpoints import open_checkpoint
from corewise._engine.parallel.mpi import World
from corewise._engine.parallel.protocol import Bytes, Channel, StepMessage, pack, unpack
from corewise._engine.parallel.shard_runner import ShardRunner
from corewise._errors import CorewiseError
from corewise._kernels import KV_FORMATS, measure_roofline, trusted_isa
from corewise._models.convert import WeightLoader
from corewise._models.convert.lora import with_adapter
from corewise._models.families import FAMILIES, record
from corewise._models.graph import BatchCapacity, CacheLayout, KVCache, PackedWeights
from corewise._models.graph.sharding import Shard, ShardWeights
from corewise._runtime.placement import partition_machine, place
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from corewise._text import Tokenizer


class RankInfo(NamedTuple):
    """A rank's host, process and share of the machine."""

    host: str
    pid: int
    cores: str | None
    numa: str
    threads: int
    memory_bytes: int
    oversubscribed: bool
    code_digest: str


class ModelSpec(NamedTuple):
    """A model for the ranks to load."""

    name: str
    revision: str | None
    lora: str | None
    pages: int
    capacity: BatchCapacity


class _LoadedShard(NamedTuple):
    shard: Shard
    weights: PackedWeights
    kv: KVCache
    capacity: BatchCapacity


class Rank(ExitStack):
    """All ranks get the same calls, whose arguments and results are JSON.

    So that a refusal leaves no other rank waiting, none comes before a method's last collective.
    """

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world
        self._models: list[_LoadedShard] = []
        self.runners: list[ShardRunner] = []

    def init_worker(self, cores: str | None, numa: str, threads: int | None) -> RankInfo:
        """Ranks divide the CPUs that they have in common. Those that a launcher has bound keep theirs."""
        world, machine = self._world, detect_topology()
        hosts, masks = zip(*world.exchange([world.host, sorted(machine.cpus)]), strict=True)
        neighbours = [rank for rank in range(world.size) if hosts[rank] == world.host]
        same_mask = [rank for rank in neighbours if masks[rank] == masks[world.rank]]
        own = partition_machine(machine, len(same_mask), cores=cores, numa=numa)[same_mask.index(world.rank)]
        self._threads = threads or own.threads
        self._placement = place(machine, cores=own.cores, numa=own.numa, threads=self._threads)
        memory_bytes = min(own.memory_bytes, machine.memory_bytes // len(neighbours))
        where = socket.gethostname(), os.getpid(), own.cores, own.numa
        oversubscribed = own.oversubscribed or self._threads > own.threads
        return RankInfo(*where, self._threads, memory_bytes, oversubscribed, code_digest())

    def load(self, models: list[Any], weights: str, kv: str, shares: list[float]) -> list[str]:
        """Returns a digest of each model."""
        self.enter_context(self._placement.applied())
        self._team = self.enter_context(Team(trusted_isa(), self._placement.topology, self._threads))
        return [self._load_shard(ModelSpec(*each), weights, kv, shares) for each in models]

    def bind(self) -> list[Any]:
        """Returns each model's work."""
        self._team.pin_leader()  # only now, since the threads that check a file would inherit it
        self.runners = [ShardRunner(*each, self._team, self._world) for each in self._models]
        return [runner.work for runner in self.runners]

    def roofline(self, model: int) -> list[float]:
        return list(map(float, measure_roofline(self._team, self._models[model].weights.block)))

    def _load_shard(self, spec: ModelSpec, weights: str, kv: str, shares: list[float]) -> str:
        checkpoint = open_checkpoint(spec.name, spec.revision, families=FAMILIES)
        if spec.lora:
            checkpoint = with_adapter(checkpoint, spec.lora)
        graph = record(checkpoint.config, checkpoint)
        loader = WeightLoader(checkpoint, graph, weights)
        shard = Shard(graph, loader.quant_specs, shares, self._world.rank)
        own = ShardWeights(shard, loader.view(Tokenizer.load(checkpoint.text), self._team))
        cache = KVCache(CacheLayout(shard, KV_FORMATS[kv]), spec.pages)
        self._models.append(_LoadedShard(shard, own, cache, BatchCapacity(*spec.capacity)))
        return loader.digest


def code_digest() -> str:
    """Of this process's copy of corewise."""
    return source_digest("**/*.py")


STEP = b""
_CLOSE, _LEAVE = b"close", b"leave"
_CALLS = {call.__name__.encode(): call for call in (Rank.init_worker, Rank.load, Rank.bind, Rank.roofline)}


def lead(world: World, channel: Channel) -> None:
    """Serves one model, until its driver hangs up."""
    with _all_or_none(world), _serving(world) as rank:
        with suppress(ConnectionError):
            while True:
                verb, *arguments = unpack(world.broadcast(channel.receive()))
                if verb.tobytes() == STEP:
                    message = StepMessage.decode(arguments[0])
                    runner = rank.runners[message.model]
                    times = runner.step(message, arguments[1:])
                    channel.send(pack([runner.tokens(), *times]), runner.logits(message.wanted_rows))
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
                message = StepMessage.decode(arguments[0])
                rank.runners[message.model].step(message, arguments[1:])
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
