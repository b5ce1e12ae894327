"""What a line of a batch asks for, and the result that it gets."""

import difflib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from corewise import _checks as check
from corewise._cli.answer import as_record
from corewise._cli.batch_results import Row, outputs_of
from corewise._cli.prompts import as_request, opening
from corewise._engine.api import LLM, Output
from corewise._engine.api.prompts import is_batch, is_chat
from corewise._engine.request_options import CONSTRAINTS, Keywords
from corewise._errors import ContextError, CorewiseError, EngineError
from corewise._files import JsonLine

MAX_ID_CHARACTERS = 1000

_KEYS = ("prompt", "messages", "id", "raw", "n", "tools", *Keywords.__annotations__)


class Defaults(NamedTuple):
    """What the flags say. A line may say otherwise."""

    keywords: Mapping[str, Any]
    system: str | None
    raw: bool


async def answer_line(llm: LLM, line: JsonLine, defaults: Defaults) -> dict[str, Any]:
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


def limiting_context(line: JsonLine, row: Row, defaults: Defaults) -> int | None:
    """The length of the context that refused this row's prompt or cut one of its answers, if one did."""
    for output in outputs_of(row):
        if output["finish_reason"] == "length":
            stats, asked = output["stats"], {**defaults.keywords, **_fields(line.parse())}
            if stats["generated_tokens"] != asked.get("max_tokens"):
                return int(stats["prompt_tokens"] + stats["generated_tokens"])
    return row.get("max_context")


def _fields(value: object) -> dict[str, Any]:
    """A table with gaps is exported with null in them, and with the rest of such a column as floats."""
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


async def _generate(llm: LLM, fields: dict[str, Any], defaults: Defaults) -> Output | list[Output]:
    for key in fields:
        if key not in _KEYS:
            likely = difflib.get_close_matches(key[:100].lower(), _KEYS, n=1)
            advice = f"Did you mean {likely[0]}?" if likely else f"The keys are {', '.join(_KEYS)}."
            raise CorewiseError(f"There is no key {key!r:.100}. {advice}")
    request = _request(
        fields.pop("prompt", None), fields.pop("messages", None), fields.pop("raw", None), defaults
    )
    displaced = CONSTRAINTS if fields.keys() & CONSTRAINTS else ()  # a request has only one constraint
    keywords = {name: value for name, value in defaults.keywords.items() if name not in displaced} | fields
    result: Output | list[Output] = await (llm.achat if is_chat(request) else llm.agenerate)(
        request, **keywords
    )
    return result


def _request(prompt: Any, messages: Any, raw_field: object, defaults: Defaults) -> Any:
    """Text to continue, token ids, or messages."""
    if (prompt is None) == (messages is None):
        raise CorewiseError("A line needs either prompt or messages, and not both.")
    raw = None if raw_field is None else check.flag("raw", raw_field)
    if isinstance(prompt, str):
        return as_request(prompt, system=defaults.system, raw=defaults.raw if raw is None else raw)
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
    return messages if has_system else [*opening(defaults.system), *messages]
