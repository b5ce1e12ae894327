"""The models that a server offers, as far as their small files describe them."""

import math
from dataclasses import dataclass
from typing import Self

from corewise._engine.api.loading import ModelSource
from corewise._engine.config import EngineConfig
from corewise._server.service import ModelKind


@dataclass(frozen=True)
class ServedModel:
    name: str
    """What clients call it."""
    config: EngineConfig
    """It may hold a path, which no client is shown."""
    kind: ModelKind
    family: str
    parameters: int
    format: str
    """Of its weights as they run, such as `int4`."""
    size_bytes: int
    """Of its weights in that format."""
    context: int
    """The most that it could have. Memory may allow less."""
    modified_at: float
    digest: str
    """64 hexadecimal digits that change with its config or its weights."""

    @classmethod
    def describe(cls, name: str, config: EngineConfig) -> Self:
        source = ModelSource.open(config.model, config.revision)
        checkpoint, loader = source.checkpoint, source.loader(config)
        return cls(
            name,
            config,
            kind="chat",
            family=checkpoint.config.family,
            parameters=sum(math.prod(weight.shape) for weight in source.graph.weights),
            format=loader.name,
            size_bytes=loader.weight_bytes,
            context=config.max_context or checkpoint.config.max_positions,
            modified_at=checkpoint.location.stat().st_mtime,
            digest=checkpoint.fingerprint.ljust(64, "0"),
        )

    def open(self) -> ModelSource:
        """Its tokenizer, template and config, without its weights. It blocks, for up to seconds."""
        return ModelSource.open(self.config.model, self.config.revision)
