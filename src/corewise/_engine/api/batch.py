"""Offline batch inference: the rows of a file, answered concurrently, with no answer computed twice."""

import asyncio
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from corewise._engine.api.batch_results import (
    Outcome,
    Result,
    ResultsFile,
    RowCounts,
    RowLog,
    Stored,
    labels_hash,
)
from corewise._engine.api.batch_tasks import BatchDefaults, RowDialect, Task
from corewise._engine.api.conversation import build_prompt
from corewise._engine.api.dry_run import dry_run
from corewise._engine.api.llm import LLM
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError
from corewise._files import is_file, read_text
from corewise._rows import RowFile
from corewise._text.template import MAX_TEMPLATE_BYTES

_IN_FLIGHT = 2
"""Requests for each slot of the engine's batch, so that a slot is refilled in the step that frees it."""
_RIVALS = 16
"""The most stored answers to one request that are tried for a row, which keeps matching linear."""
_SETTINGS_DIGITS, _REQUEST_DIGITS = 10, 20


class RowKey(NamedTuple):
    """All that is kept in memory of a row of the input."""

    line: int
    request: str
    labels: int
    max_tokens: int | None

    @classmethod
    def of(cls, task: Task) -> "RowKey":
        """The order of a row's own keys does not matter. That of a schema's or a message's may."""
        request = hashlib.sha256(json.dumps(sorted(task.request.items())).encode()).hexdigest()
        return cls(task.line, request[:_REQUEST_DIGITS], labels_hash(task.labels), task.max_tokens)


class Batch:
    """Making one reads the input through, and checks all that needs no weights."""

    def __init__(
        self, config: EngineConfig, defaults: BatchDefaults, rows: RowFile, dialect: RowDialect
    ) -> None:
        self._config, self._defaults, self._rows, self._dialect = config, defaults, rows, dialect
        self.keys = list(map(RowKey.of, self._tasks()))
        if not self.keys:
            raise CorewiseError(
                f'{rows.name} is empty. Give it a line like {{"prompt": "Hi"}} for each prompt.'
            )
        sample = None if defaults.system is None else build_prompt("Hi", system=defaults.system, raw=False)
        self.source = dry_run(config, defaults.keywords, sample)
        self._model_context = self.source.checkpoint.config.max_positions
        self.settings = self._settings_digest()
        self.counts, self.unfinished = RowCounts(), 0
        """Of the final results. The second are those that the model's whole context would take further."""

    def stream(self, llm: LLM, write: Callable[[Result], None], on_row: Callable[[], None]) -> int:
        """Writes each result once those before it are written. Returns how many tokens were generated."""
        waiting: dict[int, Result] = {}

        def store(index: int, result: Result) -> None:
            waiting[index] = result
            while (ready := waiting.pop(self.counts.rows, None)) is not None:
                self._count(ready, Outcome.of(ready))
                write(ready)

        return self._answer(llm, lambda _: True, store, on_row)

    def _answer(
        self,
        llm: LLM,
        is_wanted: Callable[[int], bool],
        store: Callable[[int, Result], None],
        on_row: Callable[[], None],
    ) -> int:
        """Stores the results of the rows at the wanted indices, as they finish. Returns the new tokens."""
        pending = (
            (index, self._dialect.task(row)) for index, row in enumerate(self._rows) if is_wanted(index)
        )
        answer, new = self._dialect.answerer(llm), RowCounts()

        async def work() -> None:
            for index, task in pending:
                store(index, result := self._head(index, task) | await answer(task))
                new.add(result)
                on_row()

        async def work_in_parallel() -> None:
            await asyncio.gather(*(work() for _ in range(_IN_FLIGHT * self._config.limits.max_sequences)))

        asyncio.run(work_in_parallel())
        return new.generated_tokens

    def _tasks(self) -> Iterator[Task]:
        return map(self._dialect.task, self._rows)

    def _head(self, index: int, task: Task) -> dict[str, Any]:
        return {"line": task.line, "stamp": f"{self.settings}-{self.keys[index].request}", **task.labels}

    def _count(self, result: Result, outcome: Outcome) -> None:
        self.unfinished += outcome.lacks_room(self.keys[self.counts.rows].max_tokens, self._model_context)
        self.counts.add(result)

    def _settings_digest(self) -> str:
        """Of all besides a row that decides its answer.

        Threads, batching, caching and speculation change none. The context and `max_tokens` only cut answers
        short, which each row's `Outcome` shows.
        """
        checkpoint, config, (keywords, system, raw) = self.source.checkpoint, self._config, self._defaults
        text = checkpoint.text_fingerprint(), sorted(checkpoint.generation.eos_token_ids)
        unlimited = {name: value for name, value in keywords.items() if name != "max_tokens"}
        return _digest(self._model(), text, config.weights, config.kv, self._shares(), unlimited, system, raw)

    def _model(self) -> tuple[object, ...]:
        checkpoint, template = self.source.checkpoint, self._config.template
        if template and is_file(Path(template)):
            template = read_text(template, MAX_TEMPLATE_BYTES)
        return checkpoint.fingerprint, dict(checkpoint.generation.sampling), template

    def _shares(self) -> object:
        """Those of the ranks decide how sums round, and their hosts do not."""
        return self._config.layout and self._config.layout.shares


class ResumableBatch(Batch):
    """One whose results go to a file, where earlier runs may have left some."""

    def resume(self, results: ResultsFile) -> None:
        """Refuses a file that is another job's, and leaves it as it is."""
        self._results, main = results, results.main
        self._restamp_first_release(main)
        answers = [row for row in main.rows if not row.outcome.is_error]
        if any(row.settings != self.settings for row in answers):
            raise main.refusal("was made with another model, other flags or another version of corewise")
        if len(answers) > 1 and {key.request for key in self.keys}.isdisjoint(
            row.request for row in main.rows
        ):
            raise main.refusal("holds the results of another input or prompt template")
        self._stored = [row for row in results.resume() if row.settings == self.settings]
        self.choose(self._config.max_context or self._model_context)

    def choose(self, context: int) -> None:
        """Decides which stored answers stay, if the others are to be computed within this context."""
        self._chosen = match_rows(self.keys, self._stored, context)
        self.missing = self._chosen.count(None)

    def answer_missing(self, llm: LLM, on_row: Callable[[], None]) -> int:
        """Returns how many tokens were generated."""

        def store(index: int, result: Result) -> None:
            self._chosen[index] = self._results.main.append(result)

        return self._answer(llm, lambda index: self._chosen[index] is None, store, on_row)

    def finish(self) -> int:
        """Leaves one result for each row, in order. Returns how many answers were superseded."""
        chosen = list(filter(None, self._chosen))

        def results() -> Iterator[Result]:
            self.counts, self.unfinished = RowCounts(), 0
            for index, (task, row) in enumerate(zip(self._tasks(), chosen, strict=True)):
                self._count(result := row.relabelled(self._head(index, task)), row.outcome)
                yield result

        return self._results.finish(chosen, results)

    def _restamp_first_release(self, log: RowLog) -> None:
        """0.1.0 stamped a row with a digest of the whole input, and knew it by its line."""
        config, model, shares = self._config, self._model(), self._shares()
        settings = _digest(
            "0.1.0", model, config.weights, config.kv, config.max_context, shares, self._defaults
        )
        if not (old := {row.request for row in log.rows if row.settings == settings}):
            return
        whole = hashlib.sha256()
        for each in self._rows:
            whole.update(f"{each.line} {each.text}\n".encode(errors="surrogatepass"))
        if old != {whole.hexdigest()[:_SETTINGS_DIGITS]} or self._dialect.template:
            raise log.refusal("was made by corewise 0.1.0 from another input, or the input has changed since")
        requests = {key.line: key.request for key in self.keys}
        log.rows = [
            row._replace(settings=self.settings, request=requests.get(row.line, ""))
            if row.settings == settings
            else row
            for row in log.rows
        ]


def match_rows(keys: Sequence[RowKey], stored: Sequence[Stored], context: int) -> list[Stored | None]:
    """For each row, a final answer to its request. Equal rows each keep their own, if they can."""
    chosen: list[Stored | None] = [None] * len(keys)
    free: Iterable[Stored] = (row for row in stored if not row.outcome.is_error)
    for fields in (("request", "labels", "line"), ("request", "labels"), ("request",)):
        identity, rivals = attrgetter(*fields), defaultdict[object, list[Stored]](list)
        for row in free:
            rivals[identity(row)].append(row)
        for candidates in rivals.values():
            candidates.reverse()  # so that the first is the cheapest to take
        for index, key in enumerate(keys):
            candidates = [] if chosen[index] else rivals.get(identity(key), [])
            for place in range(len(candidates))[::-1][:_RIVALS]:
                if candidates[place].outcome.is_final(key.max_tokens, context):
                    chosen[index] = candidates.pop(place)
                    break
        free = [row for candidates in rivals.values() for row in reversed(candidates)]
    return chosen


def _digest(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:_SETTINGS_DIGITS]
