"""The lines of OpenAI's Batch API. Each goes through the server's own routes, with no socket."""

import json
import logging
import sys
from collections.abc import Mapping
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

import httpx2

from corewise import _checks as check
from corewise._engine.api.batch_results import count_cut_short
from corewise._engine.api.batch_tasks import (
    Answer,
    BatchDefaults,
    PromptTemplate,
    Task,
    checked_id,
    parse_shallow,
)
from corewise._engine.api.llm import LLM, model_of
from corewise._engine.request_options import LENGTH, REQUEST_OPTIONS, SAMPLING
from corewise._errors import CorewiseError
from corewise._rows import Row
from corewise._server.app import create_app
from corewise._server.http import Access
from corewise._server.http.ignored import HEADER as IGNORED_HEADER
from corewise._server.pool import ModelPool

_log = logging.getLogger("corewise")

_MAX_WARNINGS = 20
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
"""Every route takes each of these spellings."""


class OpenAIRows:
    """Whichever `model` a line names, the loaded one answers. Flags fill in what a body leaves out."""

    template: PromptTemplate | None = None

    def __init__(self, defaults: BatchDefaults) -> None:
        self._defaults, self.unread = defaults.keywords, dict[str, None]()
        allowed = (name for name, option in REQUEST_OPTIONS.items() if option.group in (SAMPLING, LENGTH))
        refused = sorted(defaults.keywords.keys() - {*allowed})
        if refused := refused + ["system"] * (defaults.system is not None) + ["raw"] * defaults.raw:
            raise CorewiseError(
                f"--{refused[0].replace('_', '-')} does not apply to OpenAI's lines. Say it in each body."
            )

    def task(self, row: Row) -> Task:
        custom_id, error = None, None
        request: dict[str, Any] = {"row": row.text}
        try:
            if not isinstance(line := parse_shallow(row), dict):
                raise check.invalid("A line", line, "an object with custom_id, url and body")
            custom_id = checked_id("custom_id", line.get("custom_id"))
            request = self._request(line)
        except CorewiseError as refusal:
            error = str(refusal)
        id = uuid5(NAMESPACE_OID, json.dumps([row.line, custom_id])).hex
        return Task(row.line, {"id": f"batch_req_{id}", "custom_id": custom_id}, request, error=error)

    def answerer(self, llm: LLM) -> Answer:
        model = model_of(llm)
        name = str(model.config.model)
        models = ModelPool.holding(model, name, max_queue=sys.maxsize)
        transport = httpx2.ASGITransport(create_app(models, Access(), log=lambda _: None))

        ignored: set[str] = set()

        async def answer(task: Task) -> dict[str, Any]:
            if task.error:
                return {"response": None, "error": {"code": "invalid_request", "message": task.error}}
            request = httpx2.Request(
                "POST",
                f"http://localhost{task.request['url']}",
                headers={"content-type": "application/json"},
                content=json.dumps(task.request["body"] | {"model": name}),
            )
            reply = await transport.handle_async_request(request)
            body = json.loads(await reply.aread())
            for field in filter(None, reply.headers.get(IGNORED_HEADER, "").split(", ")):
                if field not in ignored and len(ignored) < _MAX_WARNINGS:
                    ignored.add(field)
                    _log.warning(f"The field {field} has no effect, on line {task.line:,} or any other.")
            if reply.is_server_error:
                model.engine.check()  # a failed engine is not this line's fault, so it must not be recorded
            response = {"status_code": reply.status_code, "request_id": f"req_{uuid4().hex}", "body": body}
            cause = {"max_context": llm.max_context} if _met_context(body, llm.max_context) else {}
            return {"response": response, "error": None, **cause}

        return answer

    def _request(self, line: Mapping[str, Any]) -> dict[str, Any]:
        if line.get("custom_id") is None:
            raise CorewiseError("The line has no custom_id. Give each line one.")
        check.choice("method", line.get("method", "POST"), ["POST"])
        url = check.choice("url", line.get("url"), _ROUTES)
        if not isinstance(given := line.get("body"), dict):
            raise check.invalid("body", given, "an object")
        if given.get("stream"):
            raise CorewiseError("A batch's answers cannot stream. Leave out stream.")
        body = {key: value for key, value in given.items() if value is not None and key != "model"}
        displaced = _LIMITS if body.keys() & _LIMITS else ()
        defaults = {name: value for name, value in self._defaults.items() if name not in displaced}
        return {"url": url, "body": dict(sorted((defaults | body).items()))}


def _met_context(body: Mapping[str, Any], context: int) -> bool:
    """Whether the context refused the prompt, or may have cut an answer short."""
    if error := body.get("error"):
        return bool(error["code"] == "context_length_exceeded")
    return count_cut_short(body) > 0 and body["usage"]["total_tokens"] >= context
