"""Embeds the rows of a file of any size, a few hundred at a time."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from corewise import __version__
from corewise import _checks as check
from corewise._engine.embedding.config import EncoderConfig
from corewise._engine.embedding.inputs import EncodedText, TextInputs
from corewise._engine.embedding.model import LoadedEncoder
from corewise._engine.embedding.source import EncoderSource
from corewise._engine.embedding.vector_files import VectorFormat
from corewise._errors import CorewiseError
from corewise._rows import Row, RowFile, find_column

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 1 << 20


class _Text(NamedTuple):
    label: dict[str, Any]
    """Its `line`, and its `id` if it has one."""
    text: str


@dataclass(frozen=True)
class VectorOptions:
    column: str = "text"
    prompt: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    normalize: bool = False


class FileJob:
    """Making one reads the whole input, so a faulty row stops the job before any weight is loaded."""

    def __init__(self, config: EncoderConfig, rows: RowFile, options: VectorOptions) -> None:
        self._config, self._rows, self._options = config, rows, options
        self._source = source = EncoderSource.open(config.model, config.revision, ["embedding"])
        plan = source.plan(config)
        assert isinstance(plan.inputs, TextInputs)
        self._inputs, self._prompt = (
            plan.inputs,
            plan.inputs.choose_prompt(options.prompt, options.prompt_name),
        )
        self.dimensions = source.dimensions
        if options.dimensions is not None:
            self.dimensions = check.integer("dimensions", options.dimensions, 1, source.dimensions)
        self.count = self.truncated = 0

        settings = __version__, source.fingerprint, plan.loader.weights, self._inputs.context, options
        digest = hashlib.sha256(repr(settings).encode())
        for texts in self._batches(0):
            self.count += len(texts)
            digest.update(ascii(texts).encode())
            if not config.truncate:  # it is hardly worth asking of a text with so few characters
                self._encode(
                    [each for each in texts if 2 * len(self._prompt + each.text) > self._inputs.context]
                )
        if not self.count:
            raise CorewiseError(f"{rows.name} has no texts. Give one on each line.")
        self.stamp = digest.hexdigest()[:12]
        """Of all that the vectors depend on."""

    @contextmanager
    def running(self, format: VectorFormat, done: int = 0) -> Iterator[Iterator[tuple[int, bytes]]]:
        """Loads the model. The rows after the first `done` come in batches: how many, and their bytes."""

        def embedded(texts: list[_Text]) -> tuple[int, bytes]:
            encoded, options = self._encode(texts), self._options
            self.truncated += sum(each.is_truncated for each in encoded)
            vectors = model.embed(encoded, dimensions=options.dimensions, normalize=options.normalize)
            return len(texts), format.encode([each.label for each in texts], vectors)

        with closing(LoadedEncoder(self._config, self._source)) as model:
            yield map(embedded, self._batches(done))

    def _encode(self, texts: list[_Text]) -> list[EncodedText]:
        return self._inputs.encode(
            [each.text for each in texts],
            lambda index: f"{self._rows.name}, line {texts[index].label['line']:,}: the text",
            truncate=self._config.truncate,
            prompt=self._prompt,
        )

    def _batches(self, start: int) -> Iterator[list[_Text]]:
        batch, characters = list[_Text](), 0
        for row in islice(self._rows, start, None):
            try:
                batch.append(self._text_of(row))
            except CorewiseError as error:
                raise CorewiseError(f"{self._rows.name}, line {row.line:,}: {error}") from None
            characters += len(row.text) + len(batch[-1].text)
            if len(batch) == _ROWS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
                yield batch
                batch, characters = [], 0
        if batch:
            yield batch

    def _text_of(self, row: Row) -> _Text:
        value, column, label = row.parse(), self._options.column, {"line": row.line}
        if isinstance(value, str):
            return _Text(label, value)
        if not isinstance(value, dict) or (key := find_column(value, column)) is None:
            raise CorewiseError(
                f"The row must be a string, or an object with {column!r}. --column names another."
            )
        if (id_key := find_column(value, "id")) is not None:
            label["id"] = value[id_key]
        return _Text(label, check.text(key, value[key]))
