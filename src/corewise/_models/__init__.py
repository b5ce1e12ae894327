"""Model families: one short file each, over shared blocks. Nothing outside this package names a family."""

from corewise._checkpoints import Config
from corewise._graph import Graph
from corewise._models import llama

FAMILIES = {"llama": llama.forward}
"""By the `model_type` of config.json."""


def record(config: Config) -> Graph:
    return Graph(FAMILIES[config.family](config))
