"""What a rank does for the driver, from taking its place on the machine to giving it up."""

import os
import socket
import sys
from contextlib import ExitStack
from typing import Any, NamedTuple

from corewise._cache import source_digest
from corewise._checkpoints import open_checkpoint
from corewise._convert import WeightLoader
from corewise._graph import BatchCapacity, KVCache, PackedWeights
from corewise._graph.shard_lowering import CommOptions
from corewise._graph.sharding import Shard, ShardWeights
from corewise._kernels import KV_FORMATS, measure_roofline, trusted_isa
from corewise._models import FAMILIES, record
from corewise._parallel import World
from corewise._ranks.shard_runner import ShardRunner
from corewise._runtime import Team, detect_topology, partition_machine, place
from corewise._text import Tokenizer


class RankInfo(NamedTuple):
    """Where a rank has ended up."""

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
        rivals = [rank for rank in neighbours if masks[rank] == masks[world.rank]]
        own = partition_machine(machine, len(rivals), cores=cores, numa=numa)[rivals.index(world.rank)]
        self._threads = threads or own.threads
        self._placement = place(machine, cores=own.cores, numa=own.numa, threads=self._threads)
        memory_bytes = min(own.memory_bytes, machine.memory_bytes // len(neighbours))
        where = socket.gethostname(), os.getpid(), own.cores, own.numa
        oversubscribed = own.oversubscribed or self._threads > own.threads
        return RankInfo(*where, self._threads, memory_bytes, oversubscribed, code_digest())

    def load(self, models: list[Any], weights: str, kv: str, shares: list[float]) -> list[str]:
        """Returns a digest of each model."""
        if sys.platform == "linux":
            self.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        self.enter_context(self._placement.applied())
        self._team = self.enter_context(Team(trusted_isa(), self._placement.topology, self._threads))
        return [self._hold(ModelSpec(*each), weights, kv, shares) for each in models]

    def bind(self, savings: list[bool]) -> list[Any]:
        """Returns each model's work."""
        self._team.pin_leader()  # only now, since the threads that check a file would inherit it
        self.runners = [
            ShardRunner(*each, self._team, self._world, CommOptions(*savings)) for each in self._models
        ]
        return [runner.work for runner in self.runners]

    def ceilings(self, model: int) -> list[float]:
        return list(map(float, measure_roofline(self._team, self._models[model].weights.block)))

    def _hold(self, wanted: ModelSpec, weights: str, kv: str, shares: list[float]) -> str:
        checkpoint = open_checkpoint(wanted.name, wanted.revision, families=FAMILIES)
        graph = record(checkpoint.config)
        loader = WeightLoader(checkpoint, graph, weights)
        shard = Shard(graph, loader.quant_specs, shares, self._world.rank)
        own = ShardWeights(shard, loader.view(Tokenizer.load(checkpoint.text), self._team))
        cache = KVCache(shard, KV_FORMATS[kv], wanted.pages)
        self._models.append(_LoadedShard(shard, own, cache, BatchCapacity(*wanted.capacity)))
        return loader.digest


def code_digest() -> str:
    """Of this process's copy of corewise."""
    return source_digest("**/*.py")
