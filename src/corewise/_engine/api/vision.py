"""A model's images: from a chat's parts to spans of tokens that the engine can have encoded."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

from corewise._checkpoints import Checkpoint, SavedCheckpoint
from corewise._checkpoints.gguf.projector import open_projector
from corewise._checkpoints.source import LocalFolder
from corewise._engine.config import EngineConfig
from corewise._engine.images import Encoding, ImageSpan
from corewise._engine.tower_runner import TowerHost, TowerRunner, TowerSource
from corewise._errors import ContextError, CorewiseError
from corewise._files import is_file, user_path
from corewise._models.families.vision import VISION_FAMILIES
from corewise._models.graph import Graph
from corewise._models.graph.batch import TokenGrid
from corewise._text import Tokenizer

if TYPE_CHECKING:
    from corewise._engine.api.pictures import Picture, Views

_PREPARED_PICTURES = 4
"""So many are kept between their check and their encoding. Those of a longer queue are decoded again."""


def refusal(checkpoint: Checkpoint, config: EngineConfig | None = None) -> str | None:
    """Why a model takes no images, if it does not. This reads no file."""
    name, has_projector = checkpoint.name, bool(config and config.mmproj)
    if checkpoint.config.family not in VISION_FAMILIES:
        return f"{name} takes no images. docs/images.md lists the models that do."
    if config and config.layout:
        return f"{name} takes no images while it is split between ranks. Load it without ranks or nodes."
    if has_projector or checkpoint.has_tower:
        return None
    if isinstance(checkpoint, SavedCheckpoint):
        return f"{name} is from `corewise quantize`, which keeps no vision tower. Use the original."
    return f"{name} takes no images: it has no vision tower, and no projector is beside it or set as mmproj."


class Vision:
    """Thread-safe. Nothing of the tower is read until the first image comes."""

    def __init__(self, checkpoint: Checkpoint, graph: Graph, config: EngineConfig) -> None:
        self._checkpoint, self._config, family = checkpoint, config, VISION_FAMILIES[checkpoint.config.family]
        self._towers, self.markup, self.inputs = (
            family.towers,
            family.markup,
            family.inputs(checkpoint.config, graph),
        )
        self._lock = threading.Lock()
        self._runner: TowerRunner | None = None
        self.host: TowerHost | None = None
        """Set once the decoder runs."""
        if config.mmproj:
            _ = self.source  # what the user has named is checked at once

    @classmethod
    def of(cls, checkpoint: Checkpoint, graph: Graph, config: EngineConfig) -> "Vision | None":
        reason = refusal(checkpoint, config)
        if reason and config.mmproj:
            raise CorewiseError(f"mmproj is set, but {reason}")
        return None if reason else cls(checkpoint, graph, config)

    @cached_property
    def source(self) -> TowerSource:
        config, checkpoint = self._config, self._checkpoint
        if not config.mmproj:
            files = checkpoint.tower()
        elif is_file(path := user_path("mmproj", config.mmproj)):
            files = open_projector(LocalFolder(path.parent), path.name)
        else:
            raise CorewiseError(f"There is no file {path}. mmproj is the path of a projector's GGUF.")
        if kind := self._towers.get(files.config.text("model_type")):
            tower = kind(
                files.config, files.preprocessor, self.inputs.targets[0].width, config.max_image_tokens
            )
            if len(tower.projected) == len(self.inputs.targets):
                return TowerSource(checkpoint, files, tower, config.weights)
        raise CorewiseError(f"{files.config.source} has a tower that does not fit {checkpoint.name}.")

    def expand(
        self, tokens: list[int], pictures: Sequence["Picture"], tokenizer: Tokenizer, context: int
    ) -> tuple[list[int], list[ImageSpan]]:
        """Replaces each of the template's markers with its picture's tokens. No pixel is decoded."""
        marker, *others = tokenizer.encode(self.markup.marker, add_special_tokens=False)
        if others or marker not in tokenizer.control_ids:
            raise CorewiseError(
                f"The tokenizer of {self._checkpoint.name} has no control token {self.markup.marker}, so it "
                "is not that of a model which takes these images."
            )
        if tokens.count(marker) != len(pictures) or tokens[-1] == marker:
            raise CorewiseError(
                f"The chat has {len(pictures):,} images, but its template does not show each once, with "
                "something after it. Put them in the user's messages, or use the model's own template."
            )
        expanded: list[int] = []
        spans: list[ImageSpan] = []
        waiting = iter(pictures)
        for token in tokens:
            if token != marker:
                expanded.append(token)
                continue
            picture, first = next(waiting), len(spans)
            for piece in self.source.tower.layout(*picture.size):
                if isinstance(piece, str):
                    expanded += tokenizer.encode(piece, add_special_tokens=False)
                else:
                    spans.append(self._span(picture, len(spans) - first, piece, len(expanded)))
                    expanded += [
                        marker if self.inputs.token_id is None else self.inputs.token_id
                    ] * piece.tokens
            if len(expanded) > context:
                raise ContextError(
                    f"Up to {picture.name}, the prompt has {len(expanded):,} tokens, and the context holds "
                    f"{context:,}. Give fewer images, or lower max_image_tokens."
                )
        return expanded, spans

    def prepare(self, spans: Sequence[ImageSpan], is_encoded: Callable[[ImageSpan], bool]) -> None:
        """Loads the tower and decodes the pictures, so that the engine's thread has neither to do.

        One caller does so at a time, since a picture at the limit takes a gigabyte.
        """
        assert self.host
        for span in reversed([span for span in spans if not is_encoded(span)]):  # the first is needed first
            with self._lock:
                if not self._runner:
                    step_bytes = 3 * self.inputs.rows_spec(self._config.max_batch_tokens).nbytes
                    self._runner = self.host.load(self.source, step_bytes)
                self._views(span.picture)

    @cached_property
    def _views(self) -> Callable[["Picture"], "Views"]:
        """Pictures are told apart by identity, so no request's timing shows what another has sent."""
        tower = self.source.tower
        return lru_cache(_PREPARED_PICTURES)(lambda picture: picture.views(tower))

    def _span(self, picture: "Picture", index: int, grid: TokenGrid, start: int) -> ImageSpan:
        source, step_tokens = self.source, self._config.max_batch_tokens
        if self.inputs.bidirectional and grid.tokens > step_tokens:
            raise CorewiseError(
                f"{picture.name} has {grid.tokens:,} tokens, which {self._checkpoint.name} must read in one "
                f"step, but max_batch_tokens is {step_tokens:,}. Raise it."
            )
        settings = source.files.fingerprint, source.format.name, self._config.max_image_tokens, index
        key = hashlib.sha256(picture.digest + os.fsencode(repr(settings))).digest()
        encode = partial(self._encode, picture, index, grid)
        return ImageSpan(start, grid, ~int.from_bytes(key), bool(self.inputs.bidirectional), picture, encode)

    def _encode(self, picture: "Picture", index: int, grid: TokenGrid) -> Encoding:
        assert self._runner
        return self._runner.encode(self._views(picture)[index], grid)
