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


def refusal(checkpoint: Checkpoint, *, has_projector: bool = False) -> str | None:
    """Why a model takes no images even in one process, if it does not. This reads no file."""
    name = checkpoint.name
    if checkpoint.config.family not in VISION_FAMILIES:
        return f"{name} takes no images. docs/images.md lists the models that do."
    if has_projector or checkpoint.has_tower:
        return None
    if isinstance(checkpoint, SavedCheckpoint):
        return f"{name} takes no images, since `corewise quantize` keeps no vision tower. Use its original."
    return (
        f"{name} takes no images. That needs a vision tower with its preprocessor_config.json, or a "
        "projector's GGUF, which lies beside the model or is set as mmproj."
    )


def _on_ranks(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.name} takes no images while it is split between ranks. Leave out ranks and nodes."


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
        reason = refusal(checkpoint, has_projector=bool(config.mmproj))
        reason = reason or (_on_ranks(checkpoint) if config.layout else None)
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
                return TowerSource(checkpoint, files, tower, config)
        raise CorewiseError(f"{files.config.source} has a tower that does not fit {checkpoint.name}.")

    def expand(
        self, tokens: list[int], pictures: Sequence["Picture"], tokenizer: Tokenizer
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
                "The chat template must write one marker for each image, and something after the last. "
                "Use the model's own template."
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
        return expanded, spans

    def prepare(self, spans: Sequence[ImageSpan], is_encoded: Callable[[ImageSpan], bool]) -> None:
        """Loads the tower and decodes the pictures, so that the engine's thread has neither to do.

        One caller does so at a time, since a picture at the limit takes a gigabyte.
        """
        assert self.host
        pictures = dict.fromkeys(span.picture for span in spans if not is_encoded(span))
        for picture in reversed(pictures):  # so that those which are needed first are kept
            with self._lock:
                if not picture.is_decodable:
                    self._views(picture)
                if not self._runner:
                    self._runner = self.host.load(self.source)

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


class ChatPictures:
    """Those of one chat."""

    def __init__(self, checkpoint: Checkpoint, vision: Vision | None, context: int) -> None:
        self._checkpoint, self._vision, self._context = checkpoint, vision, context
        self._pictures: list[Picture] = []
        self._tokens = 0

    def add(self, source: object, where: str) -> int:
        """Refuses the first picture that cannot fit, so that no further one is even opened."""
        if not self._vision:
            raise CorewiseError(refusal(self._checkpoint) or _on_ranks(self._checkpoint))
        from corewise._engine.api.pictures import Picture

        self._pictures.append(picture := Picture(source, where))
        layout = self._vision.source.tower.layout(*picture.size)
        self._tokens += sum(piece.tokens for piece in layout if isinstance(piece, TokenGrid))
        if self._tokens > self._context:
            raise ContextError(
                f"The images up to {where} have {self._tokens:,} tokens, and the context holds "
                f"{self._context:,}. Give fewer, or lower max_image_tokens."
            )
        return len(self._pictures) - 1

    def expand(
        self, tokens: list[int], order: Sequence[int], tokenizer: Tokenizer
    ) -> tuple[list[int], list[ImageSpan]]:
        """`order` has the number of the picture for each marker."""
        if not self._vision or not self._pictures:
            return tokens, []
        if sorted(order) != list(range(len(self._pictures))):
            raise CorewiseError("The chat template would leave out an image. Put it in a user's message.")
        return self._vision.expand(tokens, [self._pictures[number] for number in order], tokenizer)
