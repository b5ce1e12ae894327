"""Offline batch inference: a JSON Lines file of prompts, answered concurrently and written in order."""

import asyncio
import difflib
import hashlib
import json
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from corewise import __version__
from corewise import _checks as check
from corewise._checkpoints import Checkpoint
from corewise._engine.api.batch_results import (
    ResultsFile,
    Row,
    RunStamp,
    as_record,
    open_results,
    outputs_of,
)
from corewise._engine.api.conversation import build_prompt, system_messages
from corewise._engine.api.dry_run import dry_run
from corewise._engine.api.llm import LLM
from corewise._engine.api.prompts import is_batch, is_chat
from corewise._engine.config import EngineConfig
from corewise._engine.outputs import Output
from corewise._engine.request_options import CONSTRAINTS, REQUEST_OPTIONS
from corewise._errors import ContextError, CorewiseError, EngineError
from corewise._files import is_file, read_text
from corewise._rows import Row as JsonLine
from corewise._rows import read_json_lines
from corewise._text.template import MAX_TEMPLATE_BYTES

MAX_ID_CHARACTERS = 1000
WINDOW = 8
"""The lines that are held in memory, finished or not, as a multiple of those in flight."""

_IN_FLIGHT = 2
"""Requests for each slot of the engine's batch, so that a slot is refilled in the step that frees it."""
_DIGEST_DIGITS = 10
_KEYS = ("prompt", "messages", "id", "raw", "n", "tools", *REQUEST_OPTIONS)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class BatchDefaults(NamedTuple):
    """What applies to a line that does not say otherwise."""

    keywords: Mapping[str, Any]
    system: str | None
    raw: bool


@contextmanager
def open_batch(
    config: EngineConfig, defaults: BatchDefaults, source: Path, target: Path
) -> Iterator["BatchJob"]:
    """Checks all that needs no weights, locks `target`, and takes in the rows that it already has."""
    with suppress(OSError):
        if source.samefile(target):
            raise CorewiseError(f"--input and --output are the same file, {source}. Name another --output.")
    total, input_digest = _scan_input(source)
    sample = None if defaults.system is None else build_prompt("Hi", system=defaults.system, raw=False)
    checkpoint = dry_run(config, defaults.keywords, sample).checkpoint
    stamp = RunStamp(_settings_digests(config, checkpoint, defaults), input_digest)
    with open_results(target, stamp, partial(read_json_lines, source)) as results:
        yield BatchJob(config, defaults, source, results, total, checkpoint.config.max_positions)


class BatchJob:
    """It runs in two passes: `redo` replaces failed and truncated rows, and `answer` appends the missing."""

    def __init__(
        self,
        config: EngineConfig,
        defaults: BatchDefaults,
        source: Path,
        results: ResultsFile,
        total: int,
        model_context: int,
    ) -> None:
        self._config, self._defaults, self._source, self._model_context = (
            config,
            defaults,
            source,
            model_context,
        )
        self.results, self.total = results, total
        self.found = results.counts.rows
        """The rows that earlier runs left."""

    def has_work(self) -> bool:
        """Whether the model need be loaded."""
        return self.found < self.total or any(
            self._lines_to_redo(self._config.max_context or self._model_context)
        )

    def count_to_redo(self, context: int) -> int:
        return sum(1 for _ in self._lines_to_redo(context))

    def redo(self, llm: LLM, on_row: Callable[[], None]) -> int:
        """Returns how many tokens were generated."""
        with self.results.revising() as replace:
            return asyncio.run(self._run(llm, self._lines_to_redo(llm.max_context), replace, on_row))

    def answer(self, llm: LLM, on_row: Callable[[], None]) -> int:
        """Returns how many tokens were generated."""
        lines = islice(read_json_lines(self._source), self.found, None)
        return asyncio.run(self._run(llm, lines, self.results.append, on_row))

    def count_unfinished(self) -> int:
        """The rows that a run with the model's whole context would redo."""
        return sum(self._needs_more_context(*each, self._model_context) for each in self.results.rows())

    async def _run(
        self,
        llm: LLM,
        lines: Iterator[JsonLine],
        store: Callable[[int, Row], None],
        on_row: Callable[[], None],
    ) -> int:
        tokens, in_flight = 0, _IN_FLIGHT * self._config.limits.max_sequences
        async with aclosing(
            map_in_order(partial(_answer_line, llm, self._defaults), lines, in_flight)
        ) as rows:
            async for line, row in rows:
                store(line.line, row)
                tokens += sum(output["stats"]["generated_tokens"] for output in outputs_of(row))
                on_row()
        return tokens

    def _lines_to_redo(self, context: int) -> Iterator[JsonLine]:
        """Any error may have been its run's doing, and one that was the line's own costs little to repeat."""
        for line, row in self.results.rows():
            if "error" in row or self._needs_more_context(line, row, context):
                yield line

    def _needs_more_context(self, line: JsonLine, row: Row, context: int) -> bool:
        """Whether a shorter context than this one refused the prompt or truncated one of its answers."""
        for output in outputs_of(row):
            if output["finish_reason"] == "length":
                stats, asked = output["stats"], {**self._defaults.keywords, **_fields(line.parse())}
                if stats["generated_tokens"] != asked.get("max_tokens"):
                    return bool(stats["prompt_tokens"] + stats["generated_tokens"] < context)
        return (row.get("max_context") or context) < context


def _scan_input(source: Path) -> tuple[int, str]:
    """How many lines there are to answer, and a digest of them that ignores encoding and line endings."""
    total, digest = 0, hashlib.sha256()
    for line in read_json_lines(source):
        total += 1
        digest.update(f"{line.line} {line.text}\n".encode(errors="surrogatepass"))
    if not total:
        raise CorewiseError(f'{source} is empty. Give it a line like {{"prompt": "Hello"}} for each prompt.')
    return total, digest.hexdigest()[:_DIGEST_DIGITS]


def _settings_digests(
    config: EngineConfig, checkpoint: Checkpoint, defaults: BatchDefaults
) -> tuple[str, str]:
    """Digests of all that decides an answer: as this release writes it, and as 0.1.0 wrote it.

    Threads, batching, caching and speculation change no answer, so a run may resume with others. The length
    of the context only truncates answers, and those rows are redone.
    """
    template = config.template
    if template and is_file(Path(template)):
        template = read_text(template, MAX_TEMPLATE_BYTES)
    model = checkpoint.fingerprint, dict(checkpoint.generation.sampling), template
    text = checkpoint.text_fingerprint(), sorted(checkpoint.generation.eos_token_ids)
    shares = config.layout and config.layout.shares  # they decide how sums round, and the hosts do not
    return (
        _digest(__version__, model, text, config.weights, config.kv, shares, defaults),
        _digest("0.1.0", model, config.weights, config.kv, config.max_context, shares, defaults),
    )


def _digest(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:_DIGEST_DIGITS]


async def _answer_line(llm: LLM, defaults: BatchDefaults, line: JsonLine) -> dict[str, Any]:
    """The line's `id`, with its output or its `error`."""
    echo = {}
    try:
        fields = _fields(line.parse())
        if "id" in fields:
            echo["id"] = _checked_id(fields.pop("id"))
        return echo | as_record(await _generate(llm, fields, defaults))
    except EngineError:  # not this line's fault, so it must not be recorded as final
        raise
    except ContextError as error:
        return echo | {"error": str(error), "max_context": llm.max_context}
    except CorewiseError as error:
        return echo | {"error": str(error)}


def _fields(value: object) -> dict[str, Any]:
    """A data frame exports a missing value as null, and the integers of that column as floats."""
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise check.invalid("A line", value, 'an object like {"prompt": "Hello"}, or a string')
    return {
        key: member if key == "id" else check.int_if_whole(member)
        for key, member in value.items()
        if member is not None
    }


def _checked_id(value: object) -> object:
    with suppress(ValueError, RecursionError):
        if len(json.dumps(value, ensure_ascii=False, allow_nan=False)) <= MAX_ID_CHARACTERS:
            return value
    raise check.invalid("id", value, f"strict JSON of at most {MAX_ID_CHARACTERS:,} characters")


async def _generate(llm: LLM, fields: dict[str, Any], defaults: BatchDefaults) -> Output | list[Output]:
    for key in fields:
        if key not in _KEYS:
            likely = difflib.get_close_matches(key[:100].lower(), _KEYS, n=1)
            advice = f"Did you mean {likely[0]}?" if likely else f"The keys are {', '.join(_KEYS)}."
            raise CorewiseError(f"There is no key {key!r:.100}. {advice}")
    request = _prompt(
        fields.pop("prompt", None), fields.pop("messages", None), fields.pop("raw", None), defaults
    )
    displaced = CONSTRAINTS if fields.keys() & CONSTRAINTS else ()  # a request has only one constraint
    keywords = {name: value for name, value in defaults.keywords.items() if name not in displaced} | fields
    result: Output | list[Output] = await (llm.achat if is_chat(request) else llm.agenerate)(
        request, **keywords
    )
    return result


def _prompt(prompt: Any, messages: Any, raw_field: object, defaults: BatchDefaults) -> Any:
    """Text to continue, token ids, or messages."""
    if (prompt is None) == (messages is None):
        raise CorewiseError("A line needs either prompt or messages, and not both.")
    raw = None if raw_field is None else check.flag("raw", raw_field)
    if isinstance(prompt, str):
        return build_prompt(prompt, system=defaults.system, raw=defaults.raw if raw is None else raw)
    if prompt is not None:
        if not isinstance(prompt, list) or is_batch(prompt) or is_chat(prompt):
            raise check.invalid("prompt", prompt, "a string or a list of token ids")
        if raw is False:
            raise CorewiseError("Token ids cannot go through the chat template. Leave out raw.")
        return prompt
    if not is_chat(messages):
        raise check.invalid("messages", messages, 'a list like [{"role": "user", "content": "Hello"}]')
    if raw:
        raise CorewiseError("Messages need the chat template. Leave out raw.")
    has_system = messages[0].get("role") in ("system", "developer")
    return messages if has_system else [*system_messages(defaults.system), *messages]


async def map_in_order(
    work: Callable[[_Item], Coroutine[Any, Any, _Result]], items: Iterator[_Item], in_flight: int
) -> AsyncGenerator[tuple[_Item, _Result], None]:
    """A sliding window with `in_flight` tasks. A slow item holds back later results, but not their work."""
    window: deque[tuple[_Item, asyncio.Task[_Result]]] = deque()
    running: set[asyncio.Task[_Result]] = set()
    try:
        while True:
            for item in islice(items, min(in_flight - len(running), WINDOW * in_flight - len(window))):
                running.add(task := asyncio.create_task(work(item)))
                window.append((item, task))
            if not window:
                return
            _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            while window and window[0][1] not in running:
                item, task = window.popleft()
                yield item, task.result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in window), return_exceptions=True)
