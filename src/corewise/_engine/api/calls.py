"""One call of `generate` or `chat`, from its prompts to their results, which are gathered as they finish."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any, TypeAlias

from corewise import _checks as check
from corewise._engine.api.model import LoadedModel
from corewise._engine.api.prompts import EncodedPrompt, is_batch
from corewise._engine.api.streams import Submit, as_output
from corewise._engine.outputs import Output, Piece
from corewise._engine.request_options import Keywords
from corewise._errors import CorewiseError, EngineError
from corewise._progress import progress
from corewise._stats import format_count

Encode: TypeAlias = Callable[[LoadedModel, Any, Mapping[str, Any]], list[EncodedPrompt]]
"""Takes one prompt or a batch, and the keywords."""


class CallKeywords(Keywords, total=False):
    progress: bool
    """Shows a bar on stderr."""
    on_result: Callable[[int, Any], object] | None
    """Is given each prompt's index and result as it finishes, in the caller's thread."""
    return_exceptions: bool
    """A prompt that fails gets its `CorewiseError` as its result, and the others go on."""


class Call:
    def __init__(self, given: Any, n: int | None, keywords: Mapping[str, Any]) -> None:
        self._given, self._n, self._keywords = given, n, dict(keywords)
        self._shows_progress = check.flag("progress", self._keywords.pop("progress", False))
        self._returns_errors = check.flag("return_exceptions", self._keywords.pop("return_exceptions", False))
        self._on_result = self._keywords.pop("on_result", None)
        if self._on_result is not None and not callable(self._on_result):
            raise check.invalid("on_result", self._on_result, "a function of an index and a result")
        self._prompts = given if is_batch(given) else [given]
        self._results: list[Any] = [None] * len(self._prompts)
        self._submitted = list(range(len(self._prompts)))
        """The index of each prompt that the engine got."""
        self._refused: dict[int, CorewiseError] = {}
        self._samples: dict[int, dict[int, Output]] = {}
        self._advance: Callable[[float], None] | None = None

    @property
    def result(self) -> Any:
        return self._results if is_batch(self._given) else self._results[0]

    def prepare(self, model: LoadedModel, encode: Encode) -> Submit:
        started, keywords, prompts = perf_counter(), with_json_schema(self._keywords), []
        if not self._returns_errors:
            prompts = encode(model, self._given, keywords)
        for index, prompt in enumerate(self._prompts if self._returns_errors else ()):
            try:
                if is_batch(prompt):
                    raise CorewiseError("A batch cannot hold another batch.")
                encoded = encode(model, prompt, keywords)
                model.prepare_images(encoded)
                prompts += encoded
            except CorewiseError as error:
                self._refused[index] = error.with_traceback(None)
        self._submitted = [index for index in self._submitted if index not in self._refused]
        return model.prepare(prompts, keywords, started=started, n=self._n)

    @contextmanager
    def gathering(self) -> Iterator[Callable[[int, Piece | Exception], None]]:
        """Yields a function that takes a request's end. Whatever stops a batch carries its results so far."""
        total = len(self._prompts)
        bar = progress(f"Answering {format_count(total, 'prompt')}", total) if self._shows_progress else None
        try:
            with bar or nullcontext() as self._advance:
                for index, error in self._refused.items():
                    self._finish(index, error)
                yield self._take
        except BaseException as stop:
            if is_batch(self._given):
                vars(stop)["results"] = self._results
                if finished := sum(result is not None for result in self._results):
                    stop.add_note(
                        f"{finished:,} of {total:,} prompts had finished. They are in this exception's "
                        "`results`, which an interactive session has as `sys.last_value.results`."
                    )
            raise

    def _take(self, request: int, end: Piece | Exception) -> None:
        place, sample = divmod(request, self._n or 1)
        index = self._submitted[place]
        if isinstance(end, Exception):
            if not self._returns_errors or isinstance(end, EngineError):
                raise copy.copy(end) from end.__cause__  # other callers may be handed the same exception
            if self._results[index] is None:
                self._finish(index, end)
            return
        samples = self._samples.setdefault(index, {})
        samples[sample] = output = as_output(end)
        if _is_class(schema := self._keywords.get("json_schema")):
            vars(output)["_schema_class"] = schema
        if len(samples) == (self._n or 1):
            self._finish(index, output if self._n is None else [samples[each] for each in range(self._n)])

    def _finish(self, index: int, result: object) -> None:
        self._results[index] = result
        if self._advance:
            self._advance(1)
        if self._on_result:
            self._on_result(index, result)


def with_json_schema(keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replaces a class that is given as `json_schema` with the schema that pydantic derives from it."""
    schema: Any = keywords.get("json_schema")
    if not _is_class(schema):
        return keywords
    import pydantic

    try:
        return {**keywords, "json_schema": pydantic.TypeAdapter(schema).json_schema()}
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        reason = error.message.splitlines()[0]
        raise CorewiseError(f"json_schema is {schema!r:.100}, which has no JSON Schema: {reason}") from None


def _is_class(schema: object) -> bool:
    """Also true of such types as `list[Cat]` and `Cat | Dog`."""
    return isinstance(schema, type) or hasattr(schema, "__args__")
