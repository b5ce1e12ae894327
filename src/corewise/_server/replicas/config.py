"""What each instance is told to load, and on which share of the machine."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from corewise._engine.api.loading import within_memory
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError
from corewise._runtime.placement import partition_machine
from corewise._runtime.topology import detect_topology

_log = logging.getLogger("corewise")


class ReplicaConfig(NamedTuple):
    arguments: dict[str, Any]
    """Of `LLM`, as JSON can hold them."""
    name: str
    max_queue: int

    @property
    def place(self) -> str:
        keys = ("cores", "numa", "threads")
        return " ".join(f"{key}={value}" for key in keys if (value := self.arguments[key]))


def plan_instances(
    arguments: Mapping[str, Any], count: int | str, *, name: str, max_queue: int = 256
) -> list[ReplicaConfig]:
    """`cores` and `numa` are divided between the instances. Every other argument applies to each of them.

    Memory is planned now, before any is taken, so that all have the same context, and at every start.
    """
    if spanning := [key for key in ("ranks", "nodes") if arguments.get(key) not in (None, 1)]:
        raise CorewiseError(
            f"--instances does not go with --{spanning[0]}. Instances each hold the whole model, and "
            "serve more requests; ranks divide one model, and answer each sooner. Choose one."
        )
    places = partition_machine(
        detect_topology(), count, cores=arguments.get("cores"), numa=arguments.get("numa", "auto")
    )
    threads = arguments.get("threads")
    if any(place.oversubscribed or (threads or 1) > place.threads for place in places):
        _log.warning("The instances have more threads than cores, which is slow. Use fewer of either.")
    memory_bytes = min(place.memory_bytes for place in places)
    arguments = within_memory(EngineConfig(**arguments), memory_bytes, "each instance").as_dict()
    return [
        ReplicaConfig(
            {**arguments, "cores": place.cores, "numa": place.numa, "threads": threads or place.threads},
            name,
            max_queue,
        )
        for place in places
    ]
