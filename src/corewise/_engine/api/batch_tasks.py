"""From the rows of a batch's input to requests: prompts, chats, or columns that fill a template."""

import difflib
import json
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from corewise import _checks as check
from corewise._engine.api.conversation import build_prompt, system_messages
from corewise._engine.api.llm import LLM
from corewise._engine.api.prompts import is_batch, is_chat
from corewise._engine.outputs import Output
from corewise._engine.request_options import CONSTRAINTS, REQUEST_OPTIONS
from corewise._errors import ContextError, CorewiseError, EngineError
from corewise._files import deeper_than, expand_user
from corewise._rows import Row, RowFile, column_key, find_column

MAX_ID_CHARACTERS = 1000
_MAX_DEPTH = 200
"""Well within what `json` can write again, from any depth of the stack."""
_MAX_NAMED_COLUMNS = 20

_KEYS = ("prompt", "messages", "id", "system", "raw", "n", "tools", *REQUEST_OPTIONS)
_TEXT_KEYS = ("prompt", "id", "system", "regex", "suffix", "filename")
_REAL_KEYS = frozenset(key for key, option in REQUEST_OPTIONS.items() if option.flag_type is float)
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,\d\d?)")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.000")
"""As a German spreadsheet writes them. JSON would read 2.000 tokens as 2."""
_TYPO_SIMILARITY = 0.82
"""`max_new_tokens` is taken for a misspelt key, and `prompt_id` is not."""

_NAME = r"\w+(?:[ .-]\w+)*"
_PLACEHOLDER = re.compile(rf"(\\?)(\{{\{{ *{_NAME} *\}}\}}|\{{{_NAME}\}})")
_PLAIN_COLUMN = "text"
_IMAGES = "image versions"
"""A key of a request that only its stamp reads."""


class BatchDefaults(NamedTuple):
    """What applies to a row that does not say otherwise."""

    keywords: Mapping[str, Any]
    system: str | None
    raw: bool


class Task(NamedTuple):
    line: int
    labels: Mapping[str, Any]
    """What its result copies from the row. A change to these alone needs no new answer."""
    request: Mapping[str, Any]
    """All of the row that decides the answer, as JSON, but for `max_tokens`."""
    max_tokens: int | None = None
    error: str | None = None
    """Why the row is no request."""


Answer: TypeAlias = Callable[[Task], Awaitable[dict[str, Any]]]
"""Gives a result's own fields, also for a request that fails. It raises only if no other could succeed."""


class RowDialect(Protocol):
    """How rows are read and their results shaped."""

    template: "PromptTemplate | None"
    unread: dict[str, None]
    """The first few columns that were copied without having any effect."""

    def task(self, row: Row) -> Task: ...
    def answerer(self, llm: LLM) -> Answer: ...


class PromptTemplate:
    """Text in which `{name}` or `{{ name }}` stands for a column. Other braces, as of JSON, are text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = [found.strip("{ }") for escape, found in _PLACEHOLDER.findall(text) if not escape]
        if not self.columns:
            raise CorewiseError(
                f"--prompt-template is {check.quote(text)}, which is no file and names no column. Write one "
                'in braces, as in "Summarise: {text}".'
            )

    def check_header(self, rows: RowFile) -> None:
        """A column that a CSV file lacks would fail every row, after the model had been loaded."""
        if rows.columns:
            self.fill(dict.fromkeys(rows.columns, ""))

    def fill(self, columns: Mapping[str, Any]) -> str:
        """In one pass, so braces in a value stay text."""

        def value_of(match: re.Match[str]) -> str:
            if match[1]:
                return match[2]
            name = find_column(columns, wanted := match[2].strip("{ }"))
            if name is None or (value := columns[name]) is None:
                given = [each for each, value in columns.items() if value is not None]
                raise CorewiseError(
                    f"The template needs the column {wanted}, and the row has {check.quote(given)}. For "
                    f"braces that are text, write \\{match[2]}."
                )
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        return _PLACEHOLDER.sub(value_of, self._text)


class PromptRows:
    """corewise's own dialect. With a template every column is data, so none is taken for an option."""

    def __init__(self, defaults: BatchDefaults, template: PromptTemplate | None, *, is_csv: bool) -> None:
        self._defaults, self.template, self._is_csv = defaults, template, is_csv
        self.unread: dict[str, None] = {}

    def task(self, row: Row) -> Task:
        labels: dict[str, Any] = {}
        try:
            columns = self._columns(row)
            if (name := find_column(columns, "id")) and columns[name] is not None:
                labels["id"] = checked_id("id", columns[name])
            others = {key: value for key, value in columns.items() if key != name}
            copied = {key: value for key, value in others.items() if self.template or not _key_of(key)}
            labels |= {"columns": copied} if copied else {}
            self._note_unread(copied)
            request = {"prompt": self.template.fill(columns)} if self.template else self._request(others)
            limit = request.pop("max_tokens", self._defaults.keywords.get("max_tokens"))
            limit = None if limit is None else REQUEST_OPTIONS["max_tokens"].check("max_tokens", limit)
        except CorewiseError as error:
            return Task(row.line, labels, {"row": row.text}, error=str(error))
        images = [*_image_versions(request.get("messages"))]
        return Task(row.line, labels, request | ({_IMAGES: images} if images else {}), limit)

    def answerer(self, llm: LLM) -> Answer:
        return partial(self._answer, llm)

    def _columns(self, row: Row) -> dict[str, Any]:
        value = parse_shallow(row)
        if isinstance(value, str):
            return {_PLAIN_COLUMN if self.template else "prompt": value}
        if not isinstance(value, dict):
            raise check.invalid("A line", value, 'an object like {"prompt": "Hello"}, or a string')
        return value

    def _note_unread(self, names: Mapping[str, Any]) -> None:
        used = set(map(column_key, self.template.columns)) if self.template else ()
        for name in names:
            if len(self.unread) < _MAX_NAMED_COLUMNS and column_key(name) not in used:
                self.unread[name] = None

    def _request(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """A data frame exports a missing value as null, and the integers of that column as floats."""
        request: dict[str, Any] = {}
        for name, value in columns.items():
            if (key := _key_of(name)) is None:
                if likely := _likely_key(name):
                    raise CorewiseError(
                        f"There is no key {name!r:.100}. Did you mean {likely}? If it is data, rename it or "
                        "use --prompt-template."
                    )
            elif (value := _from_cell(key, value) if self._is_csv else value) is not None:
                if key in request:
                    raise CorewiseError(f"The row has {key} twice, in different spellings. Keep one.")
                request[key] = check.int_if_whole(value)
        if "prompt" in request and "messages" in request:
            raise CorewiseError("The row has both prompt and messages. Keep one.")
        if "prompt" not in request and "messages" not in request:
            raise CorewiseError(
                "The row has neither prompt nor messages. Fill one in, or make prompts of other columns with "
                "--prompt-template."
            )
        return request

    async def _answer(self, llm: LLM, task: Task) -> dict[str, Any]:
        if task.error:
            return {"error": task.error}
        fields = {**task.request, "max_tokens": task.max_tokens}
        fields.pop(_IMAGES, None)
        try:
            prompt = self._prompt(*(fields.pop(key, None) for key in ("prompt", "messages", "system", "raw")))
            displaced = CONSTRAINTS if fields.keys() & CONSTRAINTS else ()  # a request has only one
            keywords = {key: value for key, value in self._defaults.keywords.items() if key not in displaced}
            call: Any = llm.achat if is_chat(prompt) else llm.agenerate
            return as_record(await call(prompt, **keywords | fields))
        except EngineError:  # not this row's fault, so it must not be recorded
            raise
        except ContextError as error:
            return {"error": str(error), "max_context": llm.max_context}
        except CorewiseError as error:
            return {"error": str(error)}

    def _prompt(self, prompt: Any, messages: Any, own_system: Any, own_raw: Any) -> Any:
        """Text to continue, token ids, or messages."""
        system = self._defaults.system if own_system is None else check.text("system", own_system)
        raw = None if own_raw is None else check.flag("raw", own_raw)
        if isinstance(prompt, str):
            request = build_prompt(prompt, system=system, raw=self._defaults.raw if raw is None else raw)
        elif prompt is not None:
            if not isinstance(prompt, list) or is_batch(prompt) or is_chat(prompt):
                raise check.invalid("prompt", prompt, "a string or a list of token ids")
            if raw is False:
                raise CorewiseError("Token ids cannot go through the chat template. Leave out raw.")
            request = prompt
        elif not is_chat(messages):
            raise check.invalid("messages", messages, 'a list like [{"role": "user", "content": "Hello"}]')
        elif raw:
            raise CorewiseError("Messages need the chat template. Leave out raw.")
        elif messages[0].get("role") not in ("system", "developer"):
            return [*system_messages(system), *messages]
        elif own_system is None:
            return messages
        else:
            raise CorewiseError("The row has both system and a system message. Keep one.")
        if own_system is not None and not is_chat(request):
            raise CorewiseError("system needs the chat template, which a raw prompt skips. Leave out one.")
        return request


def has_openai_lines(rows: RowFile) -> bool:
    """Whether the first row that can be read is one of OpenAI's Batch API."""
    for row in rows:
        with suppress(CorewiseError):
            return isinstance(value := row.parse(), dict) and {"custom_id", "body"} <= value.keys()
    return False


def parse_shallow(row: Row) -> Any:
    if deeper_than([value := row.parse()], _MAX_DEPTH):
        raise CorewiseError(f"The line nests more than {_MAX_DEPTH} levels deep.")
    return value


def checked_id(name: str, value: object) -> object:
    with suppress(ValueError):
        if len(json.dumps(value, ensure_ascii=False, allow_nan=False)) <= MAX_ID_CHARACTERS:
            return value
    raise check.invalid(name, value, f"strict JSON of at most {MAX_ID_CHARACTERS:,} characters")


def as_record(result: Output | list[Output]) -> dict[str, Any]:
    """The fields of `Output`, less the reasoning, calls and log-probabilities that it does not have."""
    if isinstance(result, list):
        return {"outputs": [as_record(output) for output in result]}
    absent = {name for name in ("reasoning", "tool_calls") if not getattr(result, name)}
    return {name: value for name, value in asdict(result).items() if value is not None and name not in absent}


def _image_versions(messages: object) -> Iterator[tuple[int, int]]:
    """The size and time of each file that a chat names, so that a new picture gets a new answer."""
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            match part:
                case {"image": str(path)}:
                    with suppress(OSError, ValueError):  # which the request itself will report
                        status = expand_user(path).stat()
                        yield status.st_size, status.st_mtime_ns


def _key_of(column: str) -> str | None:
    return key if (key := column_key(column)) in _KEYS else None


@lru_cache(1024)
def _likely_key(column: str) -> str | None:
    keys = [key for key in _KEYS if key != "id"]
    return next(iter(difflib.get_close_matches(column_key(column[:100]), keys, 1, _TYPO_SIMILARITY)), None)


def _from_cell(key: str, cell: str) -> Any:
    """An empty cell is absent. One that is not text is JSON, or is left for its check to refuse."""
    if key in _TEXT_KEYS or (key == "stop" and not cell.startswith('["')):
        return cell or None
    text = cell.strip()
    if key in _REAL_KEYS and _DECIMAL_COMMA.fullmatch(text):
        return float(text.replace(",", "."))
    if key not in _REAL_KEYS and _THOUSANDS.fullmatch(text):
        return text
    with suppress(ValueError, RecursionError):
        value = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        return text if deeper_than([value], _MAX_DEPTH) else value
    return text or None
