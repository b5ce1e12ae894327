"""An embedding model or a reranker of which only the small files have been read."""

import hashlib
import os
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple, Self

from corewise._checkpoints import Checkpoint, QuantScheme, Tensors, open_checkpoint
from corewise._checkpoints.kinds import ModelKind, has_classifier
from corewise._checkpoints.pipeline import PipelineTensors, read_pipeline
from corewise._engine.embedding.config import EncoderConfig
from corewise._engine.embedding.inputs import PairInputs, TextInputs, calibration_state
from corewise._engine.memory import tokenizer_bytes
from corewise._errors import CorewiseError
from corewise._models.convert.conversion import checked_tensors
from corewise._models.convert.encoder_weights import EncoderLoader
from corewise._models.convert.mixed_precision import NATIVE, already_quantized
from corewise._models.families.encoders import ENCODERS, max_positions, record_embedder, record_reranker
from corewise._models.graph import BatchCapacity
from corewise._models.graph.encoder import encoder_buffer_bytes
from corewise._text.encoder_tokenizer import EncoderTokenizer
from corewise._text.vocabularies import read_spec

STEP_TOKENS = 1024
"""A step takes texts up to this many tokens: enough to repay reading the weights, yet mostly in the cache."""
_STEP_TEXTS = 256


class EncoderPlan(NamedTuple):
    """All that a config decides before any weight is read."""

    loader: EncoderLoader
    inputs: TextInputs | PairInputs
    capacity: BatchCapacity

    @property
    def buffer_bytes(self) -> int:
        graph = self.loader.graph
        return encoder_buffer_bytes(graph, self.capacity) + tokenizer_bytes(graph.vocab_size)


class EncoderSource:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.kind, config = checkpoint, checkpoint.kind, checkpoint.config
        if config.family not in ENCODERS:
            raise config.unsupported("model_type", "embedding models and rerankers of this family")
        self.pipeline = read_pipeline(checkpoint)
        if self.kind == "embedding":
            self.graph = record_embedder(config, self.pipeline)
            return
        answer_ids = self.pipeline.answer_ids
        if not (answer_ids or has_classifier(config)) and ENCODERS[config.family].language_head:
            answer_ids = tuple(map(self.tokenizer.token_id, ("yes", "no")))
        self._is_prompted = bool(answer_ids or config.get("is_yes_or_no")) or self.pipeline.uses_chat_template
        self.graph = record_reranker(config, answer_ids)

    @classmethod
    def open(
        cls,
        name: str | os.PathLike[str],
        revision: str | None = None,
        kinds: Collection[ModelKind] = ("embedding", "reranker"),
    ) -> Self:
        return cls(open_checkpoint(name, revision, families=ENCODERS, kinds=kinds))

    @cached_property
    def tokenizer(self) -> EncoderTokenizer:
        return EncoderTokenizer(read_spec(self.checkpoint.text), lowercases=self.pipeline.lowercases)

    @property
    def dimensions(self) -> int:
        return min(self.graph.logits.width, self.pipeline.dimensions or self.graph.logits.width)

    @property
    def context(self) -> int:
        """Where sentence-transformers cuts a text, which may be well short of the model's last position."""
        positions = max_positions(self.checkpoint.config, self.graph)
        return min(self.pipeline.max_tokens or self.tokenizer.max_tokens or positions, positions)

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever a text's result can have changed, given the format."""
        checkpoint = self.checkpoint
        return _digest(
            checkpoint.fingerprint, checkpoint.text_fingerprint(), self.pipeline, self._last_layers
        )

    def download(self) -> None:
        self.checkpoint.download()
        self.checkpoint.source.fetch(list(self.pipeline.weight_files.values()))

    def plan(self, config: EncoderConfig) -> EncoderPlan:
        context = config.max_context or self.context
        if context > (positions := max_positions(self.checkpoint.config, self.graph)):
            raise CorewiseError(
                f"max_context is {context:,}, but {self.checkpoint.name} holds {positions:,} tokens. "
                "Lower it."
            )
        loader = EncoderLoader(
            self.checkpoint,
            self.graph,
            self._format(config.weights),
            lambda: self._tensors,
            lambda: calibration_state(self._inputs(self.context), self.graph),
            part=self._last_layers,
        )
        capacity = BatchCapacity(max(context, STEP_TOKENS), _STEP_TEXTS, context)
        return EncoderPlan(loader, self._inputs(context), capacity)

    def _inputs(self, context: int) -> TextInputs | PairInputs:
        if self.kind == "embedding":
            return TextInputs(self.checkpoint, self.pipeline, self.tokenizer, context)
        return PairInputs(
            self.checkpoint, self.pipeline, self.tokenizer, context, is_prompted=self._is_prompted
        )

    def _format(self, asked: str) -> str:
        """A GGUF in floats is converted like any other model, since `int8` is several times as fast."""
        stored = self.graph.weights if self.checkpoint.keeps_formats else ()
        schemes = (self._tensors.storage(weight.name).scheme for weight in stored)
        if not (names := {each.name for each in schemes if isinstance(each, QuantScheme)}):
            return "int8" if asked == "auto" else asked
        if asked != "auto":
            raise already_quantized(self.checkpoint.name, ", ".join(sorted(names)), asked)
        return NATIVE

    @cached_property
    def _tensors(self) -> Tensors:
        family, stored = (
            ENCODERS[self.checkpoint.config.family],
            PipelineTensors(self.checkpoint, self.pipeline),
        )
        return checked_tensors(self.checkpoint, self.graph, family, stored)

    @cached_property
    def _last_layers(self) -> str:
        """Identifies the weights that the checkpoint's own fingerprint does not cover, if there are any."""
        files, rows = list(self.pipeline.weight_files.values()), self.graph.weights[-1].selection
        return _digest(self.checkpoint.source.identify(files), rows)[:8] if files or rows else ""


def _digest(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()
