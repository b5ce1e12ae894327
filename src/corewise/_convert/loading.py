"""Gets a model's weights into memory: from a saved file or the cache, or else by conversion."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from corewise._checkpoints import Checkpoint, RandomCheckpoint, SavedCheckpoint, Tensors
from corewise._checkpoints.fields import quote
from corewise._convert import store
from corewise._convert.cache import Entry
from corewise._convert.conversion import convert, working_bytes
from corewise._convert.forms import KEPT, choose_forms
from corewise._convert.inventory import checked_tensors
from corewise._convert.manifest import stored_forms
from corewise._convert.noise import random_view, random_weights
from corewise._errors import CorewiseError
from corewise._graph import Graph, Weights
from corewise._runtime import Team
from corewise._text import Tokenizer

_SAVED_HOLDING: store.Holding = "mapped"
"""benchmarks/mapping.py measures it against `copied`."""


class Loader:
    """One model's weights, as `auto` or one of `WEIGHTS`.

    Making one reads no weights, but for this: where a quantized checkpoint repeats its tied head, the two
    are compared.
    """

    def __init__(self, checkpoint: Checkpoint, graph: Graph, name: str) -> None:
        self._source: _Saved | _Random | _Converted
        if isinstance(checkpoint, SavedCheckpoint):
            self._source = _Saved(checkpoint, graph, name)
        elif isinstance(checkpoint, RandomCheckpoint):
            self._source = _Random(graph, name)
        else:
            self._source = _Converted(checkpoint, graph, name)
        self.name, self.forms = self._source.name, self._source.forms
        self.weight_bytes = Weights.size(graph, self.forms)

    @property
    def working_bytes(self) -> int:
        return self._source.working_bytes

    def load(self, tokenizer: Tokenizer, team: Team, *, copied: bool = False) -> Weights:
        """For kernels to run on. With `copied`, even a saved file's are in pages of this process's own."""
        return self._source.load(tokenizer, team, copied)

    def view(self, tokenizer: Tokenizer, team: Team) -> Weights:
        """To copy a part from: read-only and mapped, so only the pages that are touched take memory."""
        return self._source.view(tokenizer, team)


class _Saved:
    working_bytes = 0

    def __init__(self, checkpoint: SavedCheckpoint, graph: Graph, name: str) -> None:
        if name not in ("auto", checkpoint.recipe):
            raise CorewiseError(
                f"{checkpoint.name} was saved as {quote(checkpoint.recipe)}, so it cannot run as {name}. "
                "Leave weights at auto, or use the unquantized model."
            )
        self.name, self.forms = checkpoint.recipe, stored_forms(checkpoint, graph)
        self._stored = store.Stored(checkpoint.container, graph, self.forms)

    def load(self, tokenizer: Tokenizer, team: Team, copied: bool) -> Weights:
        return self._stored.load("copied" if copied else _SAVED_HOLDING, team.size)

    def view(self, tokenizer: Tokenizer, team: Team) -> Weights:
        return self._stored.load("viewed", team.size)


class _Random:
    working_bytes = 0

    def __init__(self, graph: Graph, name: str) -> None:
        self._graph = graph
        self.name, self.forms = choose_forms(name, graph, None)

    def load(self, tokenizer: Tokenizer, team: Team, copied: bool) -> Weights:
        return random_weights(self._graph, self.forms, team)

    def view(self, tokenizer: Tokenizer, team: Team) -> Weights:
        return random_view(self._graph, self.forms, team)


class _Converted:
    """Of processes that ask at once, one converts. With no writable cache, each converts in memory."""

    def __init__(self, checkpoint: Checkpoint, graph: Graph, name: str) -> None:
        self._checkpoint, self._graph = checkpoint, graph
        self.name, self.forms = choose_forms(name, graph, self._tensors if checkpoint.keeps_formats else None)

    @property
    def working_bytes(self) -> int:
        return working_bytes(self._graph, self.forms, keeps_formats=self.name == KEPT)

    def load(self, tokenizer: Tokenizer, team: Team, copied: bool) -> Weights:
        if self.name == KEPT:  # this only moves bits about, which is not worth a second copy on disk
            return self._in_memory(tokenizer, team)
        entry = self._entry(team)
        with self._cached(entry, "copied") as weights:
            if not weights:
                weights = self._in_memory(tokenizer, team)
                entry.save(weights.copy_to)
        return weights

    def view(self, tokenizer: Tokenizer, team: Team) -> Weights:
        entry = self._entry(team)
        with self._cached(entry, "viewed") as weights:
            if not weights:
                entry.save(partial(self._convert, tokenizer, team))
        return weights or entry.load("viewed") or self._in_memory(tokenizer, team)

    @contextmanager
    def _cached(self, entry: Entry, holding: store.Holding) -> Iterator[Weights | None]:
        """The entry's weights. If it has none, other processes wait while the block makes them."""
        if weights := entry.load(holding):
            yield weights
            return
        _ = self._tensors  # a faulty checkpoint is refused before any wait for the lock
        with entry.exclusive():
            yield entry.load(holding)  # another process may just have made them

    @cached_property
    def _tensors(self) -> Tensors:
        return checked_tensors(self._checkpoint, self._graph)

    def _entry(self, team: Team) -> Entry:
        return Entry(self._checkpoint, self._graph, self.name, self.forms, team.size)

    def _in_memory(self, tokenizer: Tokenizer, team: Team) -> Weights:
        weights = Weights(self._graph, self.forms)
        self._convert(tokenizer, team, weights)
        return weights

    def _convert(self, tokenizer: Tokenizer, team: Team, out: Weights) -> None:
        model = self._checkpoint.name
        title = f"Loading {model}" if self.name == KEPT else f"Converting {model} to {self.name}"
        convert(self._checkpoint, self._tensors.read, self._graph, out, tokenizer, team, title)
